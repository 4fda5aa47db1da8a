"""A run's weights never meet edited code, and a stranger's code runs only with --trust_code."""

import json
import linecache
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from replay.errors import SettingError
from runner import coherence, collect, evaluate, train
from runner.loading import trust
from runner.run_experiment import create_runner, load_agent, load_gin_configs
from tests.helpers import cartpole_flags, snapshot, train_cartpole

NETWORK = """
import gin
from flax import linen as nn
import agents
{}

@gin.configurable
class Scaled(nn.Module):
    output_shape: tuple

    @nn.compact
    def __call__(self, states):
        x = scaled(states[..., 0])
        return agents.NetworkOutput(nn.Dense(2, name="head")(x), x, {{}})
"""
HELPER = "def scaled(x):\n    return 2 * x\n"
MARKS = "open({!r}, 'w').close()\n"
UNTRAINED = "Runner.num_iterations = 0"
OWN = ["import my_network", "DQNAgent.network = @Scaled", UNTRAINED]


def new_process():
    """Forgets what a fresh `python -m` would not know."""
    for name in ("my_network", "my_helper", "theirs"):
        sys.modules.pop(name, None)
    sys.path[:] = ["", *(folder for folder in sys.path if folder and "pytest-" not in folder)]
    sys.path_importer_cache.clear()
    trust._allowed.clear()


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    new_process()
    yield
    new_process()


@pytest.fixture
def run():
    """A run whose network is in my_network.py, which imports my_helper.py."""
    Path("my_helper.py").write_text(HELPER)
    Path("my_network.py").write_text(NETWORK.format("from my_helper import scaled"))
    train_cartpole("run", *OWN)
    new_process()
    return Path("run")


def features(agent):
    states = np.ones((1, 4, 1), np.float32)
    return float(agent.inspect(agent.weights(), states).features[0, 0])


@pytest.mark.parametrize(
    ("name", "edit"), [("my_helper.py", ("2 *", "-2 *")), ("my_network.py", ("(x), x", "(-x), x"))]
)
def test_every_command_refuses_an_edited_network(run, name, edit, capsys):
    before = snapshot(run)
    Path(name).write_text(Path(name).read_text().replace(*edit))
    for command, flags in [
        (evaluate, ["--checkpoint_dir=run"]),
        (coherence, ["--checkpoint_dir=run", "--debug_mode"]),
        (collect, ["--checkpoint_dir=run", "--steps=1", "--out=new"]),
        (train, cartpole_flags("run", *OWN)),
        (train, ["--gin_files=run/config.gin"]),
        (train, [*cartpole_flags("new", *OWN), "--init_from=run"]),
    ]:
        new_process()
        assert command.main(flags) == 1
        assert f"{name} has changed since" in capsys.readouterr().err
    assert snapshot(run) == before and not Path("new").exists()

    with pytest.raises(SettingError, match="--trust_code in a new process"):
        load_agent(run, trust_code=True)  # This process has imported the edited code.
    new_process()
    assert features(load_agent(run, trust_code=True)) == 2


def test_a_fork_refuses_an_edited_network(run, capsys):
    train_cartpole(run, *OWN, "Runner.num_iterations = 1")
    Path("my_helper.py").write_text(HELPER.replace("2", "30"))
    flags = ["--fork_from=run", "--base_dir=fork", "--gin_bindings=Runner.num_iterations=2"]
    for more in ([], ["--gin_bindings=import my_network"]):
        new_process()
        assert train.main([*flags, *more]) == 1
        assert "my_helper.py has changed since" in capsys.readouterr().err
    new_process()
    assert train.main([*flags, "--trust_code", "--dry_run"]) == 0


def test_the_users_own_modules_need_no_flag_from_anywhere_and_may_gain_comments(run, monkeypatch):
    Path("my_helper.py").write_text(f"# Doubles.\n{HELPER}")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert features(load_agent("../run")) == 2
    new_process()
    assert train.main(cartpole_flags("../run", UNTRAINED)[1:]) == 0  # It binds no network.


def test_a_network_that_a_notebook_has_redefined_is_refused():
    def define(helper):
        Path("cell.py").write_text(code := NETWORK.format(helper))
        linecache.clearcache()
        exec(compile(code, "cell.py", "exec"), {"__name__": "__main__"})

    load_gin_configs([])
    define(HELPER)
    load_gin_configs("dqn_cartpole.gin", ["DQNAgent.network = @__main__.Scaled", UNTRAINED])
    create_runner("run").run_experiment()
    define(HELPER)
    assert features(load_agent("run")) == 2
    define(HELPER.replace("2", "30"))
    for command in (load_agent, create_runner):
        with pytest.raises(SettingError, match="Scaled has been redefined"):
            command("run")


def test_weights_are_not_started_from_under_other_network_settings(capsys):
    train_cartpole("source", "MLPNetwork.input_bounds = None", UNTRAINED)
    assert train.main([*cartpole_flags("run"), "--init_from=source"]) == 1
    assert "the weights of --init_from were trained with None" in capsys.readouterr().err


def forge(run, setting=None, module=None, folder=None):
    """Changes a run's config.gin and run.json alike, as its author could."""
    description = json.loads((run / "run.json").read_text())
    text = (run / "config.gin").read_text()
    if module:
        description["imports"][module], text = folder, f"import {module}\n{text}"
    if setting:
        description["settings"][setting[0]] = setting[1]
        text += f"{setting[0]} = {setting[1]}\n"
    (run / "run.json").write_text(json.dumps(description))
    (run / "config.gin").write_text(text)


@pytest.mark.parametrize(
    ("route", "place", "cwd"),
    [
        ("import", "download", "download"),
        ("import", "download/code", "."),
        ("import", "download/run", "download/run"),
        ("import", "download/run/modules", "."),
        ("include", "download", "download"),
        ("id", "download", "download"),
        ("id", "download/run", "download/run"),
    ],
)
def test_a_strangers_code_is_executed_only_when_asked(route, place, cwd, capsys, monkeypatch):
    stored = Path(__file__).parents[2] / "stored_runs/format_2_forks/parent"
    run, mark = Path(shutil.copytree(stored, "download/run")).resolve(), Path("executed").resolve()
    Path(place).mkdir(exist_ok=True)
    Path(place, "theirs.py").write_text(MARKS.format(str(mark)))
    if route == "id":
        forge(run, ("create_gym_environment.environment_name", "'theirs:CartPole-v1'"))
    elif route == "include":
        (run / "more.gin").write_text("import theirs\n")
        (run / "config.gin").write_text("include 'more.gin'\n" + (run / "config.gin").read_text())
    else:
        forge(run, module="theirs", folder=str(Path(place).resolve()))
    new = Path("new").resolve()
    monkeypatch.chdir(cwd)
    commands = [
        (collect, [f"--checkpoint_dir={run}", "--steps=1", f"--out={new}"]),
        (train, [f"--gin_files={run}/config.gin", "--dry_run"]),
        (train, [f"--fork_from={run}", "--fork_iteration=0", f"--base_dir={new}"]),
        (evaluate, [f"--checkpoint_dir={run}", "--episodes=1"]),
    ]
    for command, flags in commands:
        new_process()
        assert command.main(flags) == 1
        assert "--trust_code" in capsys.readouterr().err
    new_process()
    train.main([f"--base_dir={run}", "--gin_bindings=Runner.num_iterations=2", "--dry_run"])
    assert not mark.exists()
    new_process()
    assert evaluate.main([*flags, "--trust_code"]) == 0
    assert mark.exists()


def test_the_module_of_the_users_own_environment_id_is_kept_and_trusted(monkeypatch):
    monkeypatch.setattr(gymnasium.envs.registration, "registry", dict(gymnasium.registry))
    Path("theirs.py").write_text("")
    flags = [*cartpole_flags("run", UNTRAINED), "--game=theirs:CartPole-v1"]
    assert train.main([*flags, "--gin_bindings=MLPNetwork.input_bounds=None"]) == 0
    assert Path("run/modules/theirs.py").exists()
    new_process()
    assert evaluate.main(["--checkpoint_dir=run", "--episodes=1"]) == 0


def test_a_config_that_was_edited_after_training_is_refused():
    config = train_cartpole("run", UNTRAINED) / "config.gin"
    text = config.read_text().replace("Runner.num_iterations = 0", "Runner.num_iterations = 9")
    config.write_text(text)
    load_agent("run")
    config.write_text(text.replace("layer_norm = False", "layer_norm = True"))
    with pytest.raises(SettingError, match=r"MLPNetwork\.layer_norm was False, and is True"):
        load_agent("run")
