"""An iteration's bookkeeping does as much work late in a run as early."""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from runner.training.trainer import Trainer
from tests.helpers import metrics, train_cartpole


@pytest.mark.parametrize("keep_replay", [False, True])
def test_bytes_written_and_calls_made_stay_level(keep_replay, monkeypatch):
    monkeypatch.setattr("runner.training.sinks.dopamine_log._LOGGED_ROWS_PER_ITERATION", 10)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    play, finish, calls, totals = Trainer._turns, Trainer._finish_iteration, [0], []

    def count(*_):
        calls[0] += 1

    def start_counting(trainer):
        sys.setprofile(count)
        return finish(trainer)

    def stop_counting(trainer):
        sys.setprofile(None)
        totals.append((psutil.Process().io_counters().write_chars, calls[0]))
        return play(trainer)

    monkeypatch.setattr(Trainer, "_finish_iteration", start_counting)
    monkeypatch.setattr(Trainer, "_turns", stop_counting)
    bindings = ["Runner.num_iterations = 122", "Runner.training_steps = 2"]
    bindings += ["Runner.finish_episodes = False", "Runner.evaluation_steps = 0"]
    bindings += ["Runner.successful_score = 999", f"Runner.keep_replay = {keep_replay}"]
    try:
        train_cartpole("run", *bindings, "DQNAgent.min_replay_history = 10")
    finally:
        sys.setprofile(None)
    early, late = (np.subtract(totals[start + 30], totals[start]) for start in (20, 90))
    assert (late < 1.1 * early).all(), (early, late)
    assert len(pickle.loads(Path("run/logs/log_121").read_bytes())) == len(metrics("run")) == 122
