"""A stored run keeps the settings that nothing binds, and those of a preset that has changed."""

import json
import shutil
from pathlib import Path

import gin
import numpy as np
import pytest

from replay.errors import SettingError
from replay.fixed_replay_buffer import FixedReplayBuffer
from runner import sweep
from runner.pack import Pack
from runner.run_experiment import Runner, create_fork, create_runner, load_agent, load_gin_configs
from runner.runs import migrate
from runner.runs.migrate import Change
from runner.runs.run_directory import RunDirectory
from tests.helpers import ROOT, metrics, train_cartpole
from tests.runner.config.helpers import as_an_older_run

PRESET = "dqn_cartpole.gin"
COMMAND = ["MLPNetwork.hidden_units = 4", "Runner.num_iterations = 0"]
EARLIER = ["DQNAgent.cql_alpha = 0.5", "Runner.diagnostic_states = 7", "DQNAgent.update_period = 2"]


def store(folder, *, is_old):
    """As if cql_alpha and diagnostic_states were added since, and the preset's period corrected."""
    load_gin_configs(PRESET, COMMAND + EARLIER)
    create_runner(folder).run_experiment()
    if is_old:
        as_an_older_run(folder, "DQNAgent.cql_alpha", "Runner.diagnostic_states")


@pytest.fixture(autouse=True)
def changes(monkeypatch):
    changes = [
        Change("DQNAgent.cql_alpha", "0.5"),
        Change("Runner.diagnostic_states", "7"),
        Change("DQNAgent.update_period", "2", PRESET),
        Change("RainbowAgent.gamma", "0.1"),
        Change("DQNAgent.epsilon_eval", "0.001", matters=lambda description: False),
    ]
    monkeypatch.setattr(migrate, "CHANGES", changes)


def settings(runner):
    return runner.agent.cql_alpha, runner.diagnostic_states, runner.agent.update_period


def test_an_old_run_keeps_its_settings_each_time_and_a_new_one_does_not(capsys):
    store("run", is_old=True)
    assert load_agent("run").cql_alpha == 0.5
    load_gin_configs("run/config.gin")
    assert settings(create_runner("its_copy")) == (0.5, 7, 2)
    load_gin_configs(PRESET, COMMAND)
    for create in (create_runner, Runner):
        capsys.readouterr()
        runner = create("run")
        assert settings(runner) == (0.5, 7, 2)
        note = capsys.readouterr().err
        assert note.startswith("run keeps its stored") and all(each in note for each in EARLIER)
        runner.run_experiment()
    assert "DQNAgent.cql_alpha = 0.5\n" in Path("run/config.gin").read_text()
    assert settings(create_runner("new")) == (0.0, None, 4)


def test_what_the_user_binds_is_still_compared():
    store("run", is_old=True)
    load_gin_configs(PRESET, [*COMMAND, "DQNAgent.update_period = 4"])
    gin.bind_parameter("DQNAgent.cql_alpha", 0.99)
    with pytest.raises(SettingError, match=r"was 0.5, is now 0.99\n.*period: was 2, is now 4"):
        create_runner("run")


def test_a_run_of_this_release_is_not_taken_for_an_old_one():
    store("run", is_old=False)
    load_gin_configs(PRESET, COMMAND)
    with pytest.raises(
        SettingError, match=r"settings:\n  DQNAgent.update_period: was 2, is now 4\n"
    ):
        create_runner("run")


def test_a_sweep_takes_up_its_old_runs(capsys):
    store("sweep/CartPole-v1/seed_0", is_old=True)
    flags = [f"--gin_files={PRESET}", *(f"--gin_bindings={binding}" for binding in COMMAND)]
    assert sweep.main([*flags, "--base_dir=sweep", "--dry_run"]) == 0
    assert "keeps its stored DQNAgent.cql_alpha = 0.5" in capsys.readouterr().err


def test_a_resume_that_does_not_repeat_keep_replay_keeps_the_whole_dataset():
    small = ["ReplayBuffer.replay_capacity = 50", "Runner.finish_episodes = False"]
    keeping = ["Runner.keep_replay = True", "Runner.keep_weights_every = 2", "Runner.seed = 3"]
    train_cartpole("run", *small, *keeping, "Runner.num_iterations = 1")
    train_cartpole("run", *small)
    dataset = FixedReplayBuffer(
        "run/replay", None, (4,), 1, 1, 1, observation_dtype=np.float32, num_buffers=99
    )
    assert (
        sum(len(each.actions) for each in dataset.episodes()) == metrics("run")[-1]["agent_steps"]
    )
    assert list(RunDirectory("run").weights_by_iteration()) == [1, 2]
    assert all(f"{line}\n" in Path("run/config.gin").read_text() for line in keeping)


def test_a_resume_needs_no_binding_at_all_and_takes_what_is_bound():
    more = ["create_runner.schedule = 'continuous_train'", "Runner.keep_state_every = 2"]
    load_gin_configs(PRESET, [*COMMAND, *more, "DQNAgent.optimizer = @own/create_optimizer"])
    gin.bind_parameter("own/create_optimizer.learning_rate", 0.25)
    (first := create_runner("run")).run_experiment()
    load_gin_configs([])
    assert create_runner("run").config.values == first.config.values
    load_gin_configs([], "Runner.keep_state_every = None")
    assert create_runner("run").keep_state_every is None
    assert not gin.get_bindings("DQNAgent")


def test_each_seed_of_a_pack_and_a_fork_keep_their_own():
    for seed, keeps in enumerate([False, True]):
        load_gin_configs(PRESET, [*COMMAND, f"Runner.keep_replay = {keeps}"])
        Runner(f"pack/seed_{seed}", seed=seed).run_experiment()
    load_gin_configs(PRESET, COMMAND)
    assert [runner.keep_replay for runner in Pack("pack", [0, 1]).runners] == [False, True]

    shutil.copytree(ROOT / "tests/stored_runs/format_2_forks/parent", "parent")
    create_fork("parent", 0, "fork", "Runner.keep_replay = True").run_experiment()
    assert create_fork("parent", 0, "fork").keep_replay


def test_a_stored_config_that_imports_modules_of_a_release_opens():
    run = RunDirectory(shutil.copytree(ROOT / "tests/stored_runs/format_1", "run"))
    description = json.loads(run.run_json.read_text().replace("MLPNet", "networks.MLPNet"))
    description["imports"] = {"agents.dqn": None, "runner.session": None}
    run.run_json.write_text(json.dumps(description))
    text = run.config.read_text().replace("MLPNet", "networks.MLPNet")
    run.config.write_text(f"import agents.dqn\nimport runner.session\n{text}")
    stored = load_agent(ROOT / "tests/stored_runs/format_1").weights()
    np.testing.assert_equal(load_agent("run").weights(), stored)


def test_a_runners_settings_cannot_be_assigned():
    load_gin_configs(PRESET, COMMAND)
    with pytest.raises(SettingError, match="settings are fixed"):
        create_runner("run").num_iterations = 5
