"""Counting episodes, whether the host takes each step or the device many."""

import math

import jax
import numpy as np
import pytest

from agents.core.episodes import EndedEpisodes, EpisodeLog, RunningEpisodes
from runner.runs.metrics import episode_count
from runner.training.phase import PlayedPhase
from runner.training.stop_rules import MOST_LISTED, TrainingSteps

NOTHING = RunningEpisodes.new(2)


def test_the_devices_float32_loses_nothing_of_a_long_return():
    rewards = np.float32([np.full(27_000, 0.1), np.random.default_rng(0).normal(size=27_000)]).T
    on_device = jax.device_get(
        jax.lax.scan(lambda r, row: (r.after(row), None), NOTHING, rewards)[0]
    )
    assert on_device.returns == pytest.approx(list(map(math.fsum, rewards.T)), rel=1e-7)
    assert abs(on_device.totals[0] - 2_700) > 0.1  # A plain sum.


def test_a_chunks_log_gives_its_episodes_in_the_order_of_their_ends():
    @jax.jit
    def logged(ends):
        log, running = EpisodeLog.empty(2, 2, 1), NOTHING
        for t, ended in enumerate(ends):
            running = running.after(np.float32([0.5, -2]))
            log = log.add(ended, t, running, {"time": jax.numpy.full(2, t, "f4")})
            running = running.restarted(ended, jax.numpy)
        return log, log.is_full

    log, is_full = jax.device_get(logged(np.array([[0, 1], [0, 0], [1, 1]], bool)))
    envs, returns, lengths, infos = log.episodes(["time"])
    assert is_full
    assert np.array([envs, returns, lengths, infos["time"]]).T.tolist() == [
        [1, -2, 1, 0],
        [0, 1.5, 3, 2],
        [1, -4, 2, 2],
    ]


def test_a_million_episodes_all_count_and_only_the_last_are_listed():
    returns = np.random.default_rng(0).normal(size=1_000_000)

    def row(pieces):
        phase = PlayedPhase.__new__(PlayedPhase)
        phase.name, phase.rule, phase.seconds = "train", TrainingSteps(1), 1.0
        for piece in np.array_split(returns, pieces):
            ones = np.ones(len(piece), int)
            phase.rule.record(EndedEpisodes(ones, piece, ones, {"x": piece}), NOTHING, len(piece))
        return phase.take_metrics()

    found = row(3)
    assert found == row(300)
    assert episode_count(found, "train") == 1_000_000
    assert found["train_episode_returns"] == returns[-MOST_LISTED:].tolist()
    assert len(found["train_episode_lengths"]) == MOST_LISTED
    means = [found["train_average_return"], found["train_info/x"]]
    assert means == pytest.approx([returns.mean()] * 2, rel=1e-9)
