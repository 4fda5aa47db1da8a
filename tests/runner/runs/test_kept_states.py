"""Kept states store each row of metrics once, and outlive crashes, damage and one another."""

import shutil

import pytest

from replay.disk import storage
from runner.runs import forks
from runner.runs.run_directory import RunDirectory
from tests.helpers import flip_a_bit


def keep(run, rows):
    storage.save_tree(run.weights(len(rows) - 1), {})
    state = {"rows": rows, "agent": {"replay": {"live": [], "kept": []}}}
    phases = {name: {"games": None, "rule": None} for name in ("training", "evaluation")}
    forks.keep(run, len(rows) - 1, state | phases)


@pytest.fixture
def rows():
    return [{"iteration": number, "returns": [number] * 1_000} for number in range(12)]


@pytest.fixture
def run(rows):
    run = RunDirectory("run")
    for count in range(1, 11):
        keep(run, rows[:count])
    return run


def test_disk_grows_with_the_rows_and_not_with_their_square(run, rows):
    size = sum(path.stat().st_size for path in run.states.rglob("*") if path.is_file())
    assert size < 2.5 * len(str(rows[:10]))  # The journal has two copies.
    for iteration in range(10):
        assert forks.state_after(run, iteration)["rows"] == rows[: iteration + 1]


def test_states_outlive_a_torn_line_a_repeat_a_deletion_and_damage(run, rows):
    with (run.states / "journal.0.jsonl").open("ab") as file:
        file.write(b'{"rows": [0, [{"itera')
    flip_a_bit(run.states / "journal.1.jsonl", at=0.1)
    for iteration in (3, 8):
        shutil.rmtree(run.states / str(iteration))
    rows[9] = {"iteration": 9, "returns": "of the second try"}
    for count in (10, 11, 12):
        keep(run, rows[:count])
    (run.states / "journal.0.jsonl").unlink()
    for iteration in {*range(12)} - {3, 8}:
        assert forks.state_after(run, iteration)["rows"] == rows[: iteration + 1]
