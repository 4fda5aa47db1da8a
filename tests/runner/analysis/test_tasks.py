"""Runs with changing tasks, and the feature diagnostics that are logged during training."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from replay.disk import storage
from runner.analysis import diagnostics
from tests.helpers import metrics, train_cartpole
from tests.runner.analysis.helpers import analyse, attempt, coherence_q99_by_hand

TASKS = ["Left-v0", "Right-v0"]


class OneSided(gymnasium.Env):
    """Every observation has the sign of `side`, so a state tells which task it is of."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, side):
        self.side = side

    def observe(self):
        return self.side * self.np_random.uniform(0.1, 1, 4).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps == 10, False, {}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on Left, Right and Left again, and the features and states of each diagnostic."""
    seen, scalars = [], diagnostics._feature_scalars

    def record(network, chunks, **options):
        states = np.concatenate(list(chunks))
        seen.append((states, network(states).features))
        return scalars(network, [states], **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagnostics, "_feature_scalars", record)
        for name, side in zip(TASKS, (-1, 1), strict=True):
            spec = gymnasium.envs.registration.EnvSpec(name, OneSided, kwargs={"side": side})
            patch.setitem(gymnasium.registry, name, spec)
        bindings = [
            f"Runner.tasks = {TASKS}",
            "Runner.num_envs = 2",
            "Runner.evaluation_steps = 0",
            "Runner.diagnostics = [@feature_diagnostics]",
            "MLPNetwork.input_bounds = None",
        ]
        return train_cartpole(tmp_path_factory.mktemp("tasks") / "run", *bindings), seen


@pytest.fixture
def run(trained, monkeypatch):
    monkeypatch.setattr("runner.analysis.plot.save", lambda *_: None)
    return Path(shutil.copytree(trained[0], "run"))


def sides_and_names(output):
    return {*np.sign(output["states.npz"]["state"]).flat}, {*output.column("states_task", str)}


def relabel(run, names, *, in_segments):
    """Turns the run into one on two modes of a game."""
    for path in (run / "metrics.jsonl", run / "run.json"):
        text = path.read_text()
        for task, name in zip(TASKS, names, strict=True):
            text = text.replace(json.dumps(task), json.dumps(name))
        path.write_text(text)
    for path in run.glob("replay/segment.*"):
        segment = storage.load_tree(path)
        task = names[TASKS.index(segment["game"])] if in_segments else None
        storage.save_tree(path, segment | {"game": "Side-v0", "task": task})


def test_the_states_are_of_the_latest_task_or_of_the_one_that_is_named(run):
    assert sides_and_names(analyse(run)) == ({-1}, {"Left-v0"})
    assert sides_and_names(analyse(run, "--game=Right-v0")) == ({1}, {"Right-v0"})
    assert attempt(run, "--game=Right-v0", "--batch_size=101") == 1  # It was played 100 steps.


def test_a_task_that_has_left_the_replay_is_refused(run, capsys):
    for path in run.glob("replay/segment.*"):
        if storage.load_tree(path)["game"] == "Right-v0":
            path.unlink()
    assert attempt(run, "--game=Right-v0") == 1
    assert "no states that are known to be of Right-v0. It holds Left-v0" in capsys.readouterr().err
    assert not (run / "coherence").exists()


def test_two_modes_of_one_game_are_kept_apart(run):
    relabel(run, ["Side-v0:mode=1", "Side-v0:mode=2"], in_segments=True)
    assert sides_and_names(analyse(run)) == ({-1}, {"Side-v0:mode=1"})
    assert sides_and_names(analyse(run, "--game=Side-v0:mode=2")) == ({1}, {"Side-v0:mode=2"})
    assert attempt(run, "--game=Side-v0") == 1


def test_modes_that_the_segments_do_not_tell_apart_are_refused(run, capsys):
    relabel(run, ["Side-v0:mode=1", "Side-v0:mode=2"], in_segments=False)
    assert attempt(run) == 1
    assert "in modes that it does not tell apart" in capsys.readouterr().err


def test_segments_name_their_task(run):
    names = [storage.load_tree(path)["task"] for path in sorted(run.glob("replay/segment.*"))]
    assert names == [*TASKS, TASKS[0]]


def test_training_logs_coherence_q99_on_distinct_states_of_the_current_task(trained):
    run, seen = trained
    for row, (states, features), side in zip(metrics(run), seen, (-1, 1, -1), strict=True):
        assert {*np.sign(states).flat} == {side}
        assert len(np.unique(states, axis=0)) == len(states) == row["diagnostic_states_used"] > 90
        assert row["diagnostic_states"] == 2048
        assert row["coherence_q99"] == pytest.approx(coherence_q99_by_hand(features), rel=1e-4)
        assert next(name for name in row if "coherence" in name) == "coherence_q99"


@pytest.mark.parametrize("count", [16, 90])
def test_training_logs_no_coherence_without_more_states_than_features(count):
    bindings = [
        "Runner.diagnostics = [@feature_diagnostics]",
        f"Runner.diagnostic_states = {count}",
    ]
    (row,) = metrics(train_cartpole("run", "Runner.num_iterations = 1", *bindings))
    assert (row["diagnostic_states_used"], "srank" in row) == (count, True)
    assert ("coherence" in row) == ("coherence_q99" in row) == (count > 16)
