import json
import pickle
import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from replay.disk import storage
from runner import train
from runner.output import console
from tests.helpers import (
    TINY_CARTPOLE,
    assert_same_outcome,
    cartpole_flags,
    metrics,
    outcome,
    train_cartpole,
)


@pytest.mark.slow
def test_debug_on_real_atari_goes_through_every_phase():
    small = [
        "--gin_bindings=import tests.parts",
        "--gin_bindings=RainbowAgent.network = @SmallNetwork",
    ]
    assert (
        train.main(["--gin_files=configs/rainbow.gin", "--game=ms_pacman", "--debug", *small]) == 0
    )
    (run,) = Path("runs/debug/rainbow/MsPacman").iterdir()
    last = metrics(run)[-1]
    assert (last["agent_steps"], last["frames"], last["updates"]) == (400, 1600, 63)
    assert last["eval_episode_lengths"] == [100]
    assert last["train_average_return"] >= 10  # Raw rewards.
    described = json.loads((run / "run.json").read_text())
    assert (described["format_version"], described["seed"]) == (3, 0)
    assert described["protocol"]["rom_md5"] == "87e79cd41ce136fd4f72cc6e2c161bee"
    assert described["versions"]["ale-py"]


def test_the_three_logs_agree_and_resuming_repeats_nothing():
    train_cartpole("run", "Runner.num_iterations = 2")
    run = train_cartpole("run", "Runner.num_iterations = 6")
    rows = metrics(run)
    returns = [row["train_average_return"] for row in rows]
    assert [row["iteration"] for row in rows] == list(range(6))
    assert all(
        sum(r["train_episode_lengths"][:-1]) < 100 <= sum(r["train_episode_lengths"]) for r in rows
    )
    assert [row["elapsed_seconds"] for row in rows] == sorted(
        row["elapsed_seconds"] for row in rows
    )

    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("Train/AverageReturns")
    assert [event.step for event in events] == list(range(6))
    assert [event.value for event in events] == pytest.approx(returns)

    assert sorted(path.name for path in (run / "logs").iterdir()) == [
        "log_2",
        "log_3",
        "log_4",
        "log_5",
    ]
    log = pickle.loads((run / "logs" / "log_5").read_bytes())
    assert [log[f"iteration_{k}"]["train_average_return"] for k in range(6)] == [
        [r] for r in returns
    ]
    assert log["iteration_0"]["eval_episode_returns"] == rows[0]["eval_episode_returns"]

    best = max(rows, key=lambda row: row["eval_average_return"])["iteration"]
    assert storage.load_tree(run / "checkpoints/weights.best.safetensors")["iteration"] == best
    assert len(list(run.glob("checkpoints/state.*"))) == 2


def test_the_schedule_without_evaluation_trains_the_same_weights():
    both, alone = (
        train_cartpole("both"),
        train_cartpole("alone", "create_runner.schedule = 'continuous_train'"),
    )
    assert outcome(alone)[1]["weights.2.safetensors"] == outcome(both)[1]["weights.2.safetensors"]
    assert {
        (row["eval_average_return"], row["eval_steps_per_second"]) for row in metrics(alone)
    } == {(None, None)}


def test_a_run_depends_on_its_seed_and_has_a_default_directory():
    flags = ["--gin_files=dqn_cartpole.gin", *(f"--gin_bindings={b}" for b in TINY_CARTPOLE)]
    for seed in (0, 1):
        assert (
            train.main(
                [
                    *flags,
                    "--game=Acrobot-v1",
                    f"--seed={seed}",
                    "--gin_bindings=Runner.num_iterations=1",
                ]
            )
            == 0
        )
    first, second = (outcome(f"runs/dqn_cartpole/Acrobot-v1/seed_{seed}")[1] for seed in (0, 1))
    assert first["weights.init.safetensors"] != second["weights.init.safetensors"]


@pytest.mark.slow
def test_equal_steps_give_equal_updates_with_any_number_of_environments():
    counts = set()
    for num_envs in (1, 3, 64):
        # Episodes of four steps, so that one environment also ends on the budget.
        bindings = [
            f"Runner.num_envs = {num_envs}",
            "Runner.training_steps = 128",
            "Runner.max_steps_per_episode = 4",
        ]
        last = metrics(train_cartpole(f"run_{num_envs}", *bindings, agent="rainbow"))[-1]
        counts.add((last["agent_steps"], last["updates"]))
    assert counts == {(384, (384 - 40) // 4)}


@pytest.mark.parametrize("binding", ["Runner.training_steps = 0", "Runner.num_envs = 100"])
def test_an_iteration_in_which_no_episode_ends_has_a_null_return(binding):
    (row,) = metrics(
        train_cartpole("run", binding, "Runner.num_iterations = 1", "Runner.num_eval_envs = 1")
    )
    assert (row["train_average_return"], row["train_episode_returns"]) == (None, [])
    assert row["eval_average_return"] > 0


def test_weights_can_be_thinned():
    run = train_cartpole("run", "Runner.num_iterations = 7", "Runner.keep_weights_every = 3")
    assert sorted(path.name.split(".")[1] for path in run.glob("checkpoints/weights.*")) == [
        "2",
        "5",
        "6",
        "best",
        "init",
    ]


def test_divergence_is_reported_and_the_log_stays_json(capsys):
    blow_up = ["create_optimizer.name = 'sgd'", "create_optimizer.learning_rate = 1e30"]
    assert train.main(cartpole_flags("run", *blow_up)) == 1
    assert "NaN" not in Path("run/metrics.jsonl").read_text()
    assert "diverged" in capsys.readouterr().err
    assert train.main(cartpole_flags("prioritized", *blow_up, agent="rainbow")) == 1
    assert "diverged" in capsys.readouterr().err


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_file(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_BARS", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    train_cartpole("run", "Runner.num_iterations = 2")
    errors = capsys.readouterr().err
    assert re.search(
        r"Iteration 1: train 50/100, [\d,]+ steps/s, "
        r"return \d+\.\d over \d+ episodes?, 0:00:\d\d left",
        errors,
    )
    assert ("\x1b[" in errors) == is_terminal


def test_a_successful_score_stops_the_run_and_a_higher_one_lets_it_go_on(capsys):
    assert len(metrics(train_cartpole("run", "Runner.successful_score = 0"))) == 1
    assert "successful_score within 1 iteration" in capsys.readouterr().err
    assert len(metrics(train_cartpole("run", "Runner.successful_score = 0"))) == 1
    train_cartpole("run", "Runner.successful_score = 500")
    assert_same_outcome("run", train_cartpole("unbroken"))


def test_exact_budgets_of_steps_and_of_evaluation_episodes():
    exact = ["Runner.finish_episodes = False", "Runner.evaluation_episodes = 7"]
    rows = metrics(train_cartpole("run", *exact, "Runner.num_eval_envs = 3"))
    assert [row["agent_steps"] for row in rows] == [100, 200, 300]
    assert {len(row["eval_episode_returns"]) for row in rows} == {7}


def test_evaluation_can_have_an_environment_of_its_own(capsys):
    own = "Runner.create_eval_environment_fn = @eval/create_gym_environment"
    other = "eval/create_gym_environment.environment_name = 'Acrobot-v1'"
    assert train.main(cartpole_flags("run", own, other)) == 1
    assert "Acrobot-v1 has 3 actions" in capsys.readouterr().err

    own = ["import tests.parts", "Runner.create_eval_environment_fn = @doubled_cartpole"]
    row = metrics(train_cartpole("run", *own))[-1]
    assert row["train_episode_returns"] == row["train_episode_lengths"]
    assert row["eval_episode_returns"] == [2 * length for length in row["eval_episode_lengths"]]
