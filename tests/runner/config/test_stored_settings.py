"""A run of an earlier release keeps its settings where a default or a preset has changed."""

from pathlib import Path

import gin
import pytest

from replay.errors import SettingError
from runner import sweep
from runner.config import stored_settings
from runner.config.stored_settings import Change
from runner.run_experiment import Runner, create_runner, load_agent, load_gin_configs
from tests.runner.config.helpers import as_an_older_run

PRESET = "dqn_cartpole.gin"
COMMAND = ["MLPNetwork.hidden_units = 4", "Runner.num_iterations = 0"]
EARLIER = ["DQNAgent.gamma = 0.5", "Runner.diagnostic_states = 7", "DQNAgent.update_period = 2"]


def store(folder, *, is_old):
    """As if gamma and diagnostic_states were added since, and the preset's period corrected."""
    load_gin_configs(PRESET, COMMAND + EARLIER)
    create_runner(folder).run_experiment()
    if is_old:
        as_an_older_run(folder, "DQNAgent.gamma", "Runner.diagnostic_states")


@pytest.fixture(autouse=True)
def changes(monkeypatch):
    changes = [
        Change("DQNAgent.gamma", "0.5"),
        Change("Runner.diagnostic_states", "7"),
        Change("DQNAgent.update_period", "2", PRESET),
        Change("RainbowAgent.gamma", "0.1"),
        Change("DQNAgent.epsilon_eval", "0.001", matters=lambda description: False),
    ]
    monkeypatch.setattr(stored_settings, "CHANGES", changes)


def settings(runner):
    return runner.agent.gamma, runner.diagnostic_states, runner.agent.update_period


def test_an_old_run_keeps_its_settings_each_time_and_a_new_one_does_not(capsys):
    store("run", is_old=True)
    assert load_agent("run").gamma == 0.5
    load_gin_configs("run/config.gin")
    assert settings(create_runner("its_copy")) == (0.5, 7, 2)
    load_gin_configs(PRESET, COMMAND)
    for create in (create_runner, Runner):
        capsys.readouterr()
        runner = create("run")
        assert settings(runner) == (0.5, 7, 2)
        note = f"run is from an earlier release, and keeps {', '.join(EARLIER)}.\n"
        assert capsys.readouterr().err == note
        runner.run_experiment()
    assert "DQNAgent.gamma = 0.5\n" in Path("run/config.gin").read_text()
    assert settings(create_runner("new")) == (0.99, 1_024, 4)


def test_what_the_user_binds_is_still_compared():
    store("run", is_old=True)
    load_gin_configs(PRESET, [*COMMAND, "DQNAgent.update_period = 4"])
    gin.bind_parameter("DQNAgent.gamma", 0.99)
    with pytest.raises(SettingError, match=r"was 0.5, is now 0.99\n.*period: was 2, is now 4"):
        create_runner("run")


def test_a_run_of_this_release_is_not_taken_for_an_old_one():
    store("run", is_old=False)
    load_gin_configs(PRESET, COMMAND)
    with pytest.raises(SettingError, match=r"gamma: was 0.5, is now 0.99"):
        create_runner("run")


def test_a_sweep_takes_up_its_old_runs(capsys):
    store("sweep/CartPole-v1/seed_0", is_old=True)
    flags = [f"--gin_files={PRESET}", *(f"--gin_bindings={binding}" for binding in COMMAND)]
    assert sweep.main([*flags, "--base_dir=sweep", "--dry_run"]) == 0
    assert "keeps DQNAgent.gamma = 0.5" in capsys.readouterr().err
