import dataclasses
import importlib
import re
import subprocess
import sys
from pathlib import Path

import gin
import pytest

import agents
from replay.errors import SettingError
from runner import cli, train
from runner.envs.atari_lib import create_atari_environment
from runner.envs.gym_lib import create_gym_environment
from runner.run_experiment import Runner, create_agent, create_runner, load_gin_configs
from tests.helpers import TINY_CARTPOLE, cartpole_flags, finish, start


@pytest.mark.parametrize("name", ["dqn", "rainbow"])
def test_presets_have_dopamines_defaults(name):
    load_gin_configs([f"configs/{name}.gin"], [])
    agent = create_agent(create_atari_environment())
    assert type(agent).__name__.lower() == f"{name}agent"
    assert (agent.gamma, agent.min_replay_history, agent.update_period) == (0.99, 20_000, 4)
    assert (agent.target_update_period, agent.epsilon_decay_period) == (8_000, 250_000)
    assert (agent.epsilon_train, agent.epsilon_eval) == (0.01, 0.001)
    assert (agent.update_horizon, agent.replay_scheme) == {
        "dqn": (1, "uniform"),
        "rainbow": (3, "prioritized"),
    }[name]
    assert (agent.replay.replay_capacity, agent.replay.batch_size) == (1_000_000, 32)
    assert gin.query_parameter("create_optimizer.learning_rate") == 6.25e-5


def test_an_include_is_found_beside_its_file_then_here_then_in_the_package():
    Path("deep").mkdir()
    Path("deep/main.gin").write_text("include 'dqn.gin'\ninclude 'a.gin'\ninclude 'b.gin'\n")
    Path("deep/a.gin").write_text("Runner.seed = 1")
    Path("a.gin").write_text("Runner.seed = 2")
    Path("b.gin").write_text("Runner.num_envs = 3")
    load_gin_configs(["deep/main.gin"], [])
    values = [
        gin.query_parameter(n)
        for n in ("Runner.seed", "Runner.num_envs", "create_agent.agent_name")
    ]
    assert values == [1, 3, "dqn"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(encoding, newline):
    text = newline.join(
        ["# Café, “quoted”", "NAME = 'é'", "create_gym_environment.version = %NAME"]
    )
    Path("my config.gin").write_bytes(text.encode(encoding))
    load_gin_configs("my config.gin")
    assert gin.get_bindings("create_gym_environment") == {"version": "é"}


def test_a_notebook_cell_can_run_twice():
    for seed in (1, 2):
        load_gin_configs(
            ["dqn_cartpole.gin"], [f"Runner.seed = {seed}"] + ["Runner.num_envs = 2"] * (seed == 1)
        )
        exec("import gin\n@gin.configurable\ndef from_a_cell(x=1): ...", {"__name__": "cell"})
        runner = create_runner("run")
        assert (runner.seed, runner.num_envs) == (seed, 3 - seed)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("DQNAgent.gama = 0.9", "line 2: There is no setting DQNAgent.gama. Did you mean gamma?"),
        ("DQNAgnt.gamma = 0.9", "line 2: Nothing is called DQNAgnt. Did you mean DQNAgent?"),
        ("DQNAgent.batch_size = 9", "Did you mean ReplayBuffer.batch_size or ReDo.batch_size?"),
        ("DQNAgent.seed = 9", "Did you mean Runner.seed?"),
        (
            "DQNAgent.network = @MLPNetwrk",
            "line 2: Nothing is called MLPNetwrk. Did you mean MLPNetwork?",
        ),
        ("DQNAgent.network = 'MLPNetwork'", "must be a reference such as @name"),
        ("DQNAgent.network = @NatureNetwork", "needs images"),
        ("DQNAgent.gamma = 1.5", "DQNAgent.gamma is 1.5, and must be a number from 0 to 1."),
        ("DQNAgent.gamma = '0.9'", "must be a number"),
        ("DQNAgent.gamma = %GAMA\nGAMMA = 1", "%GAMA is never defined. Did you mean GAMMA?"),
        ("DQNAgent.update_period = 0", "must be a whole number, 1 or more"),
        ("Runner.num_envs = 2.5", "must be a whole number"),
        ("Runner.keep_replay = 'no'", "must be True or False"),
        ("create_optimizer.learning_rate = -1", "0 or more"),
        ("create_agent.agent_name = 'rainbo'", "Did you mean rainbow?"),
        ("create_agent.agent_name = rainbow", "line 2: Unable to parse value. Text needs quotes"),
        ("create_runner.schedule = 'train'", "'continuous_train_and_eval' or 'continuous_train'"),
        ("create_gym_environment.environment_name = 'Cartpol-v1'", "Did you mean CartPole-v1?"),
        ("MLPNetwork.input_bounds = ((0,), (1,))", "4 numbers each"),
        ("ReplayBuffer.replay_capacity = 1", "not enough capacity"),
        ("ReplayBuffer.replay_capacity = 1e13", "GB of memory"),
        ("DQNAgent.network = @MLPNetwork()", "Write @MLPNetwork without brackets"),
        ("DQNAgent.epsilon_fn = @identity_epsilon()", "without brackets"),
        (
            "DQNAgent.loss_fn = @own_loss()",
            "line 2: @own_loss() calls own_loss without online, target, batch",
        ),
        ("DQNAgent.auxiliary_losses = [@a/own_loss()]", "Write @a/own_loss without brackets"),
        ("MLPNetwork.input_bounds = (-1, 1)", "4 numbers each"),
        ("create_optimizer.beta2 = 1", "below 1"),
        ("ReplayBuffer.batch_size = 1e12", "Lower ReplayBuffer.batch_size"),
        ("Runner.seed = (1,", "never closed"),
        ("include 'mine.gin'", "includes itself"),
        (
            "include 'rainbo.gin'",
            "line 2: There is no gin file rainbo.gin. Did you mean rainbow.gin?",
        ),
        ("import absent.module", "line 2: No module absent.module"),
    ],
)
def test_a_mistake_is_explained_before_anything_is_written(line, message, capsys):
    Path("mine.gin").write_text(f"include 'dqn_cartpole.gin'\n{line}\n")
    assert train.main(["--gin_files=mine.gin"]) == 1
    errors = capsys.readouterr().err
    assert message in errors
    assert len(errors.splitlines()) == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name a gin file"),
        (["--gin_file=dqn.gin"], "Did you mean: gin_files"),
        (["--gin_files", "dqn.gin", "rainbow.gin"], "'rainbow.gin' belongs to no flag"),
        (["--gin_files=dqn.gin", "--seed=-1"], "seed"),
        (["--gin_files=dqn.gin", "--game=Pnog"], "Did you mean Pong?"),
        (["--gin_files=dqn.gin", "--gin_bindings=Runner.sed=1"], "The binding 'Runner.sed=1'"),
    ],
)
def test_a_mistake_in_the_flags(flags, message, capsys):
    assert train.main(flags) == 1
    assert message in capsys.readouterr().err


def test_the_users_own_exception_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        train.main(
            cartpole_flags(
                "run", "import tests.parts", "Runner.create_environment_fn = @broken_environment"
            )
        )


@pytest.mark.parametrize("preset", ["dqn", "rainbow", "dqn_cartpole", "rainbow_cartpole", "demo"])
def test_a_dry_run_prints_the_config_and_writes_nothing(preset, capsys):
    assert train.main([f"--gin_files='{preset}.gin'", "--dry_run", "--seed=3"]) == 0
    output, warnings = capsys.readouterr()
    assert "Runner.seed = 3\n" in output
    assert f"# Directory: runs/{preset}/" in output
    assert "# Expected memory" in output
    assert (warnings, list(Path().iterdir())) == ("", [])


def test_a_binding_without_effect_is_reported(capsys):
    bindings = ["RainbowAgent.gamma = 0.5", "UNUSED = 1", "nowhere/DQNAgent.gamma = 0.1"]
    assert train.main([*cartpole_flags("run", *bindings), "--dry_run"]) == 0
    output, warnings = capsys.readouterr()
    reported = [line.split()[1] for line in warnings.splitlines()]
    assert reported == ["RainbowAgent.gamma", "UNUSED", "nowhere/DQNAgent.gamma"]
    assert "# Without effect:\nRainbowAgent.gamma = 0.5\nUNUSED = 1\n" in output


def test_the_saved_config_keeps_macros_constants_scopes_and_arguments():
    gin.constant("test_config.RATE", 0.125)
    bindings = [
        "GAMMA = 0.5",
        "DQNAgent.gamma = %GAMMA",
        "DQNAgent.optimizer = @mine/create_optimizer",
    ]
    load_gin_configs(
        "dqn_cartpole.gin",
        [*bindings, "mine/create_optimizer.learning_rate = %RATE", *TINY_CARTPOLE],
    )
    Runner("run", num_iterations=0, seed=9).run_experiment()
    text = Path("run/config.gin").read_text()
    for line in (
        "DQNAgent.gamma = 0.5",
        "mine/create_optimizer.learning_rate = 0.125",
        "Runner.seed = 9",
    ):
        assert f"\n{line}\n" in text
    load_gin_configs("run/config.gin")
    assert create_runner("run").preview().startswith(text)


@pytest.mark.slow
def test_a_users_module_is_found_beside_the_gin_file_by_every_command():
    Path("project").mkdir()
    Path("project/my_schedule.py").write_text(
        "import gin\n@gin.configurable\ndef half(*_): return 0.5\n"
    )
    Path("project/mine.gin").write_text("import my_schedule\nDQNAgent.epsilon_fn = @half\n")
    flags = cartpole_flags("run", "Runner.num_iterations = 1")
    assert finish(start("train", [*flags, "--gin_files=project/mine.gin"]))[0] == 0
    assert finish(start("evaluate", ["--checkpoint_dir=run", "--episodes=1"])) == (0, "")


def test_a_users_file_that_hides_a_package_is_named():
    Path("replay.py").touch()
    status, errors = finish(start("train", ["--help"]))
    assert status == 1
    assert errors.startswith(f"{Path('replay.py').resolve()} hides")


def test_importing_the_commands_together_starts_nothing():
    code = "import runner.train, runner.evaluate, runner.coherence, jax._src.xla_bridge as bridge"
    code += "; print(bridge._backends)"
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "{}\n"


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_shows_every_flag_and_an_example(command, capsys):
    module = importlib.import_module(f"runner.{command}")
    assert module.main(["--help"]) == 0
    text, names = capsys.readouterr().out, list(module._flags())
    assert f"Example:\n  python -m runner.{command} " in text
    assert re.findall(r"^  --(\w+)$", text, re.MULTILINE) == names
    assert [name for name in names if hasattr(cli.Flags, name)] == []


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Own.gamma = 1.5", "Own.gamma is 1.5, and must be a number from 0 to 1."),
        ("Own.update_period = 0", "Own.update_period is 0, and must be a whole number"),
        ("Own.replay_scheme = 'prioritised'", "Did you mean prioritized?"),
        ("Own.network = @OwnNetwork\nOwnNetwork.hidden_units = 0", "OwnNetwork.hidden_units is 0"),
    ],
)
def test_a_users_subclass_has_its_parents_checks(binding, message):
    load_gin_configs("base/cartpole.gin", ["create_agent.agent_name = @Own", binding])
    with pytest.raises(SettingError, match=re.escape(message)):
        create_runner("run")


@gin.configurable(denylist=["seed"])
@dataclasses.dataclass(eq=False, kw_only=True)
class Own(agents.DQNAgent):
    gamma: float = 0.9
    note: str = None


@gin.configurable
def own_loss(online, target, batch, key): ...


@gin.configurable
class OwnNetwork(agents.MLPNetwork):
    depth: int = 1


def test_a_binding_that_the_runner_overrides_is_reported():
    own = ["create_agent.agent_name = @Own", "Own.network = @MLPNetwork"]
    own += ["MLPNetwork.hidden_units = 1", "Own.num_envs = 8", "Own.pixel_range = None"]
    load_gin_configs("base/cartpole.gin", own)
    with pytest.warns(UserWarning, match="has no effect") as warnings:
        create_agent(create_gym_environment())
    assert [str(warning.message).split()[0] for warning in warnings] == ["Own.num_envs"]
