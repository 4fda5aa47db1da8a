"""Whether a run's training reached a non-finite loss or weight, and where."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import UserError
from runner.output import console
from runner.runs import metrics, migrate
from runner.runs.run_directory import RunDirectory

_FILE = "diverged.json"


class Divergence(NamedTuple):
    message: str
    # The first iteration logged after the divergence. None if training stopped there.
    iteration: int | None


def record(run: RunDirectory, *, agent_steps: int, update: int) -> None:
    """Marks a run that stops at this update, whose saves are all from before it."""
    storage.save_json(run.root / _FILE, {"agent_steps": int(agent_steps), "update": int(update)})


def clear(run: RunDirectory) -> None:
    storage.remove(run.root / _FILE)


def describe(run: RunDirectory) -> str | None:
    """One sentence that names the run's divergence, or None if it has none."""
    rows = []
    with contextlib.suppress(UserError, OSError):  # Whoever needs the file reports its damage.
        rows = metrics.read(run.metrics)
    found = find(run, rows)
    return found.message if found else None


def warn(run: RunDirectory) -> None:
    if message := describe(run):
        console.warn(message)


def warn_of_replay(folder: Path) -> None:
    """Warns if `folder` is the replay of a run that diverged."""
    warn(RunDirectory(folder.resolve().parent))


def find(run: RunDirectory, rows: list[Tree]) -> Divergence | None:
    """The divergence of a run whose metrics are `rows`."""
    if (first := migrate.first_diverged_iteration(rows, run.weights_by_iteration)) is not None:
        return Divergence(
            f"{run.root} diverged: its loss or weights became non-finite by iteration {first}.",
            first,
        )
    if not (run.root / _FILE).exists():
        return None
    place = ""
    with contextlib.suppress(UserError, OSError), storage.loaded_json(run.root / _FILE) as mark:
        place = f" at update {mark['update']:,} (step {mark['agent_steps']:,})"
    return Divergence(f"{run.root} diverged{place}: its loss or weights became non-finite.", None)


def is_finite(weights: Tree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights))
