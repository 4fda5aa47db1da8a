"""Whether a run's training reached a non-finite loss or weight, and where."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import UserError
from runner.output import console
from runner.runs import metrics
from runner.runs.run_directory import RunDirectory

_FILE = "diverged.json"


class Divergence(NamedTuple):
    message: str
    iteration: int | None  # The first that was logged after it. None if training stopped there.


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
    # Up to release 0.2.0 a run trained on, so only its metrics and weights tell.
    if iterations := _non_finite_losses(rows) + _non_finite_weights(run):
        first = min(iterations)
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


def _non_finite_losses(rows: list[Tree]) -> list[int]:
    """JSON has no NaN, so a non-finite loss is logged as null though updates were made."""
    iterations, updates = [], 0
    for row in rows:
        loss, before, updates = row.get("loss", 0), updates, row.get("updates", updates)
        if (loss is None and updates != before) or (
            isinstance(loss, float) and not math.isfinite(loss)
        ):
            iterations.append(row["iteration"])
    # A loaded agent brings its count of updates along, and may make none in the first iteration.
    return [] if iterations == [0] else iterations


def _non_finite_weights(run: RunDirectory) -> list[int]:
    """Searches from the end, so a healthy run costs one file."""
    iterations = []
    with contextlib.suppress(UserError, OSError):
        for iteration, path in reversed(run.weights_by_iteration().items()):
            with contextlib.suppress(UserError):
                if is_finite(storage.load_tree(path)["params"]):
                    break
                iterations.append(iteration)
    return iterations
