"""A fork goes on from its parent's whole state."""

import json
import os
import shutil
from pathlib import Path

import gin
import numpy as np
import pytest

from runner import coherence, evaluate, report, sweep, train
from runner.reporting import run_table
from runner.run_experiment import create_fork
from tests.helpers import (
    TINY_CARTPOLE,
    assert_same_outcome,
    metrics,
    outcome,
    slow_except,
    snapshot,
    stop_at,
    train_cartpole,
    training_flags,
)
from tests.runner.analysis.helpers import analyse

KEEP = "Runner.keep_state_every = 1"
# The replay is so small that the parent deletes the segments of its early states.
RAINBOW = [*TINY_CARTPOLE, "RainbowAgent.min_replay_history = 40", "Runner.num_iterations = 5"]
RAINBOW += ["ReplayBuffer.replay_capacity = 120"]
PPO = [*TINY_CARTPOLE, "PPOAgent.rollout_length = 7", "Runner.num_envs = 2"]


def fork(parent, iteration, folder, *flags):
    given = [f"--fork_from={parent}", f"--fork_iteration={iteration}", f"--base_dir={folder}"]
    return train.main([*given, *flags])


def bind(*bindings):
    return [f"--gin_bindings={binding}" for binding in bindings]


@pytest.mark.parametrize(
    ("preset", "location", "seeds"),
    slow_except(
        [
            *(("rainbow", place, seeds) for place in ("host", "device") for seeds in ("", "0,1")),
            *(("ppo", "auto", seeds) for seeds in ("", "0,1")),
        ],
        ("rainbow", "host", ""),
    ),
)
def test_an_unchanged_fork_equals_its_parent_and_outlives_it(preset, location, seeds):
    bindings = [*(RAINBOW if preset == "rainbow" else PPO), KEEP]
    bindings.append(f"Runner.replay_location = '{location}'")
    flags = [f"--seeds={seeds}"] * bool(seeds)
    assert train.main([*training_flags(f"{preset}_cartpole.gin", "parent", bindings), *flags]) == 0
    before = snapshot("parent")
    gin.clear_config()  # A fork needs nothing that the parent's command left bound.
    if seeds:
        assert fork("parent", 0, "fork", *flags, *bind("Runner.num_iterations = 2")) == 0
    else:
        with stop_at(0):
            fork("parent", 0, "fork")
    assert snapshot("parent") == before

    shutil.copytree("parent", "reference")
    shutil.rmtree("parent")
    assert (
        fork(
            "parent",
            0,
            "fork",
            *flags,
            *bind(f"Runner.num_iterations = {5 if preset == 'rainbow' else 3}"),
        )
        == 0
    )
    for run in [f"seed_{seed}" for seed in seeds.split(",")] if seeds else [""]:
        assert_same_outcome(Path("fork", run), Path("reference", run))


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return train_cartpole(tmp_path_factory.mktemp("parent"), "Runner.keep_state_every = 2")


def test_another_seed_or_setting_changes_the_future_alone_and_resumes_exactly(parent):
    changes = bind("Runner.interventions = [@Resets()]", "Resets.period = 25")
    assert fork(parent, 1, "reset", *changes) == fork(parent, 1, "seeded", "--seed=5") == 0
    with stop_at(metrics(parent)[1]["agent_steps"] + 30):
        fork(parent, 1, "stopped", "--seed=5")
    assert train.main(["--gin_files=stopped/config.gin"]) == 0
    assert_same_outcome("stopped", "seeded")

    (rows, weights), last = outcome(parent), "weights.2.safetensors"
    for run in ("reset", "seeded"):
        assert outcome(run)[0][:2] == rows[:2]
        assert outcome(run)[1][last] != weights[last]
    assert metrics("reset")[2]["resets_count"] >= 4
    own = json.loads(Path("reset/run.json").read_text())["fork"]
    assert own["changes"]["Runner.interventions"] == ["()", "[@Resets()]"]
    assert [row["iteration"] for row in run_table(["reset"])] == [1, 2]


def test_it_shares_files_where_it_can_and_copies_them_where_not(parent, monkeypatch):
    create_fork(parent, None, "linked", "Runner.num_iterations = 4").run_experiment()
    for name in ("replay/segment.0.safetensors", "checkpoints/weights.2.safetensors"):
        assert Path("linked", name).samefile(parent / name)

    def refuse(*_, **__):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    create_fork(parent, 1, "copied", "Runner.num_iterations = 4").run_experiment()
    assert_same_outcome("copied", "linked")


@pytest.mark.parametrize(
    ("iteration", "flags", "message"),
    [
        (0, [], "It can be forked after 1, 2."),
        (2, [], "Bind it to 4 or more"),
        (1, bind("MLPNetwork.hidden_units = 9"), "MLPNetwork.hidden_units: was 16, is now 9"),
        (1, bind("Runner.num_envs = 2"), "A fork can change how the agent learns"),
        (1, bind("DQNAgent.target_tau = 1.0"), "do not fit this agent"),
        (1, bind("Runner.successful_score = 1"), "Bind a higher one"),
        (1, ["--game=Acrobot-v1"], "takes no --game"),
    ],
)
def test_what_cannot_apply_is_refused_with_what_can(parent, iteration, flags, message, capsys):
    assert fork(parent, iteration, "fork", *flags) == 1
    assert message in capsys.readouterr().err
    assert not Path("fork").exists()


def test_it_is_measured_on_its_parents_states_and_warns_of_an_idle_intervention(
    parent, capsys, monkeypatch
):
    monkeypatch.setattr("runner.analysis.plot.save", lambda *_: None)
    shutil.copytree(parent, "parent")
    idle = bind("Runner.interventions = [@Resets()]", "Resets.period = 170")
    assert fork("parent", 1, "fork", "--seed=4", *idle) == 0
    assert "Resets is not due between steps" in capsys.readouterr().err
    at_branch_point = analyse("parent")["features.npy"][2]
    np.testing.assert_array_equal(analyse("fork")["features.npy"][0], at_branch_point)


def test_a_fork_takes_no_other_runs_folder(parent, capsys):
    assert fork(parent, 1, parent) == fork(parent, 1, parent / "inside") == 1
    errors = capsys.readouterr().err
    assert "holds a run that is no fork" in errors
    assert "never writes to" in errors


@pytest.mark.slow
def test_a_sweep_forks_each_run_of_another_over_a_grid():
    flags = training_flags("rainbow_cartpole.gin", "parents", [*RAINBOW, KEEP])
    assert sweep.main([*flags, "--seeds=0-1"]) == 0
    flags = ["--fork_from=parents", "--fork_iteration=2", "--base_dir=forks"]
    assert sweep.main([*flags, "--grid=RainbowAgent.gamma=[0.99, 0.5]"]) == 0
    for run in ("CartPole-v1/seed_0", "CartPole-v1/seed_1"):
        assert_same_outcome(f"forks/RainbowAgent.gamma=0.99/{run}", f"parents/{run}")
        assert outcome(f"forks/RainbowAgent.gamma=0.5/{run}") != outcome(f"parents/{run}")
    shutil.move("parents", "moved")  # The forks go on without them.
    assert (
        sweep.main([*flags, "--grid=RainbowAgent.gamma=[0.5]", *bind("Runner.num_iterations = 6")])
        == 0
    )
    assert len(metrics("forks/RainbowAgent.gamma=0.5/CartPole-v1/seed_1")) == 6
    shutil.move("moved", "parents")
    assert report.main(["parents", "forks"]) == 0
    assert len({row["group"] for row in run_table(["parents", "forks"])}) == 3


@pytest.mark.slow
def test_a_seed_whose_parent_cannot_be_forked_stops_no_other(parent, capsys):
    shutil.copytree(parent, "parents/seed_0")
    train_cartpole("parents/seed_1", "Runner.num_iterations = 1", "Runner.seed = 1")
    assert fork("parents", 1, "forks", "--seeds=1,0") == 1
    assert "1 of 2 seeds did not finish" in capsys.readouterr().err
    assert_same_outcome("forks/seed_0", parent)


@pytest.mark.slow
def test_a_fork_to_another_game_knows_whose_steps_and_weights_it_has(capsys):
    bindings = [
        "Runner.num_iterations = 1",
        "Runner.training_steps = 300",
        "MinAtarNetwork.hidden_units = 4",
    ]
    bindings += ["create_minatar_environment.full_action_space = True"]
    assert train.main(training_flags("dqn_minatar.gin", "parent", bindings)) == 0
    assert (
        fork("parent", 0, "fork", *bind("Runner.tasks = ['Asterix']", "Runner.num_iterations = 2"))
        == 0
    )
    for iteration, game in enumerate(["Breakout-MinAtar", "Asterix-MinAtar"]):
        capsys.readouterr()
        flags = ["--checkpoint_dir=fork", f"--iteration={iteration}", "--episodes=1", "--json"]
        assert evaluate.main(flags) == 0
        assert (
            json.loads(capsys.readouterr().out)["game"]
            == metrics("fork")[iteration]["task"]
            == game
        )
    assert coherence.main(["--checkpoint_dir=fork", "--batch_size=64"]) == 0
    assert "Measured on 64 states of Asterix-MinAtar." in capsys.readouterr().out
