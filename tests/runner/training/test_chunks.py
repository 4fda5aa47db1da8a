"""Atari inside the compiled program, against the same run with the host taking each step."""

import time

import pytest

from agents.core.feed import Feed
from runner import train
from runner.training import loop
from tests.helpers import assert_same_outcome, metrics, slow_except, stop_at, training_flags

COMMON = [
    "create_atari_environment.game_name = 'Breakout'",
    "create_atari_environment.terminal_on_life_loss = True",
    "create_atari_environment.frame_size = 12",
    "Runner.num_iterations = 2",
    "Runner.evaluation_steps = 150",
    "Runner.num_eval_envs = 2",
    "Runner.max_steps_per_episode = 170",
    "ReplayBuffer.batch_size = 4",
    "Runner.interventions = [@Resets()]",
    "Resets.period = 250",
]
RAINBOW = [
    "RainbowNetwork.convolutions = [(2, 4, 4)]",
    "RainbowNetwork.hidden_units = 4",
    "RainbowAgent.num_atoms = 3",
    "RainbowAgent.min_replay_history = 50",
    "RainbowAgent.target_update_period = 70",
    "RainbowAgent.epsilon_decay_period = 400",
    "RainbowAgent.epsilon_train = 0.9",
    "RainbowAgent.epsilon_eval = 0.5",
]
PQN = [
    "PQNNetwork.convolutions = [(2, 4, 4)]",
    "PQNNetwork.hidden_units = 4",
    "PQNAgent.rollout_length = 9",
    "PQNAgent.epsilon_eval = 0.5",
    "Runner.evaluation_episodes = 2",
]
CASES = {
    "device": ("rainbow.gin", [*RAINBOW, "Runner.replay_location = 'device'"], 1),
    "device, 8": ("rainbow.gin", [*RAINBOW, "Runner.replay_location = 'device'"], 8),
    "host": ("rainbow.gin", RAINBOW, 2),
    "rollout": ("pqn.gin", PQN, 3),
}


def flags(case, folder, *more):
    preset, bindings, num_envs = CASES[case]
    sizes = [f"Runner.num_envs = {num_envs}", f"Runner.training_steps = {300 + 100 * num_envs}"]
    sizes += [f"ReplayBuffer.replay_capacity = {500 + 150 * num_envs}"]
    return training_flags(preset, folder, [*COMMON, *bindings, *sizes, *more])


@pytest.mark.parametrize("case", slow_except(CASES, "device, 8"))
def test_where_chunks_end_changes_nothing(case, optimised):
    """Through lost lives, games' ends, caps, interventions, a ring that wraps, and a stop."""
    assert train.main(flags(case, "steps", "Runner.chunk_steps = 0")) == 0
    with stop_at(333):
        train.main(flags(case, "chunks", "Runner.chunk_steps = 3"))
    assert train.main(flags(case, "chunks")) == 0
    assert_same_outcome("chunks", "steps")
    assert metrics("chunks")[-1]["resets_count"] >= 3
    assert [metrics(run)[-1]["chunk_seconds"] > 0 for run in ("steps", "chunks")] == [False, True]
    lengths = {length for row in metrics("steps") for length in row["train_episode_lengths"]}
    assert 170 in lengths and min(lengths) < 170


@pytest.mark.slow
def test_the_loops_of_a_fixed_length_that_a_gpu_gets_play_atari_as_single_steps_do(monkeypatch):
    """The warm-up is too short for a return, so updates are owed at first."""
    more = ["RainbowAgent.min_replay_history = 1", "RainbowAgent.update_horizon = 6"]
    more += ["RainbowAgent.update_period = 3"]
    monkeypatch.setattr("agents.backend.loops.tests_wait_for_host", lambda: True)
    assert train.main(flags("device", "steps", *more, "Runner.chunk_steps = 0")) == 0
    with stop_at(333):
        train.main(flags("device", "chunks", *more, "Runner.chunk_steps = 7"))
    assert train.main(flags("device", "chunks", *more)) == 0
    assert_same_outcome("chunks", "steps")


@pytest.mark.slow
def test_slow_steps_come_in_short_chunks_so_that_a_signal_is_heard(monkeypatch):
    """By this clock a step takes a fifth of what a chunk may."""
    lengths, receive, now = [], Feed.receive, time.perf_counter()

    def timed(feed, result):
        lengths.append((summary := receive(feed, result)).length)
        return summary

    monkeypatch.setattr(Feed, "receive", timed)
    monkeypatch.setattr(
        time, "perf_counter", lambda: now + sum(lengths) * loop._CHUNK_SECONDS / 4.9
    )
    assert train.main(flags("host", "run", "RainbowAgent.update_period = 100")) == 0
    assert max(lengths) == 5
