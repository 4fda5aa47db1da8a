"""Running the commands, and reading what they leave."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from agents.interventions.intervener import Intervener
from runner import train
from runner.training.trainer import Trainer

ROOT = Path(__file__).resolve().parents[1]
TIMINGS = ("elapsed_seconds", "train_steps_per_second", "eval_steps_per_second")
TIMINGS += ("emulator_seconds", "acting_seconds", "replay_seconds", "learning_seconds")
TIMINGS += ("chunk_seconds",)

TINY_CARTPOLE = [
    "MLPNetwork.hidden_units = 16",
    "ReplayBuffer.batch_size = 8",
    "Runner.num_iterations = 3",
    "Runner.training_steps = 100",
    "Runner.evaluation_steps = 30",
]


def slow_except(cases, *quick):
    """Parameters, of which all but those in `quick` run with the slow tests."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else (case,)),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def cartpole_flags(base_dir, *bindings, agent="dqn"):
    owner = {"dqn": "DQNAgent", "rainbow": "RainbowAgent"}[agent]
    settings = [*TINY_CARTPOLE, f"{owner}.min_replay_history = 40", *bindings]
    return training_flags(f"{agent}_cartpole.gin", base_dir, settings)


def training_flags(preset, base_dir, bindings):
    return [
        f"--gin_files={preset}",
        f"--base_dir={base_dir}",
        *(f"--gin_bindings={b}" for b in bindings),
    ]


def train_cartpole(base_dir, *bindings, agent="dqn"):
    assert train.main(cartpole_flags(base_dir, *bindings, agent=agent)) == 0
    return Path(base_dir)


def start(command, flags, **options):
    """A command in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", f"runner.{command}", *flags],
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process):
    """Returns the exit status and stderr."""
    _, errors = process.communicate(timeout=3600)
    return process.returncode, errors


def wait_until(condition, process):
    """Returns False if the process ends first."""
    while not condition():
        if process.poll() is not None:
            return False
        time.sleep(0.001)
    return True


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def outcome(run):
    """All of a run that must not depend on when it was stopped."""
    rows = [{k: v for k, v in row.items() if k not in TIMINGS} for row in metrics(run)]
    weights = {path.name: path.read_bytes() for path in Path(run, "checkpoints").glob("weights.*")}
    return rows, weights


def assert_same_outcome(run, reference):
    (rows, weights), (expected_rows, expected_weights) = outcome(run), outcome(reference)
    assert rows == expected_rows
    assert weights.keys() == expected_weights.keys()
    assert [name for name in weights if weights[name] != expected_weights[name]] == []


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def refuse(monkeypatch, function, name):
    """Denies `function` the paths that end in `name`. File modes would not bind root."""
    owner, attribute = function
    allowed = getattr(owner, attribute)

    def guarded(path, *args, **kwargs):
        if str(path).endswith(name):
            raise PermissionError(13, "Permission denied", str(path))
        return allowed(path, *args, **kwargs)

    monkeypatch.setattr(owner, attribute, guarded)


def flip_a_bit(path, at=0.7):
    data = bytearray(path.read_bytes())
    data[int(len(data) * at)] ^= 1
    path.write_bytes(data)


def assert_batches_equal(batch, other):
    assert batch._fields == other._fields
    for name, ours, theirs in zip(batch._fields, batch, other, strict=True):
        np.testing.assert_array_equal(ours, theirs, err_msg=name)


@contextlib.contextmanager
def stop_at(step):
    """The run inside gets SIGTERM once it has taken so many training steps."""
    between_steps, until_due = Trainer._between_steps, Intervener.steps_until_due

    def signalling(trainer, signals):
        if trainer._agent.training_steps >= step:
            signal.raise_signal(signal.SIGTERM)
        between_steps(trainer, signals)

    def until_stop(intervener):
        """Chunks are sized by the clock, so one could end anywhere past the step."""
        return min(until_due(intervener), step - intervener._agent.training_steps)

    with (
        mock.patch.object(Trainer, "_between_steps", signalling),
        mock.patch.object(Intervener, "steps_until_due", until_stop),
        pytest.raises(SystemExit),
    ):
        yield
