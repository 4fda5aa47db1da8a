"""Reads and writes a run's metrics.jsonl, which has one JSON row for each finished iteration."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError


def write(path: Path, rows: list[Tree]) -> None:
    storage.write_text(path, "".join(map(_line, rows)))


def append(path: Path, row: Tree) -> None:
    with storage.appending(path) as file:
        file.write(_line(row).encode())


def _line(row: Tree) -> str:
    # JSON has no NaN, which the loss of a diverged run is.
    lost = [n for n, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps(row | dict.fromkeys(lost)) + "\n"


def read(path: Path) -> list[Tree]:
    """The rows of a metrics.jsonl, less a last line that is still being written."""
    with storage.explaining_read_errors(path):
        *lines, _ = path.read_bytes().split(b"\n") if path.exists() else [b""]
    try:
        rows = [json.loads(line) for line in lines]
        for iteration, row in enumerate(rows):
            if row["iteration"] != iteration:
                raise ValueError(f"line {iteration + 1} is iteration {row['iteration']}")
            float(score(row) or 0)  # Raises unless it is a number.
        return rows
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged: {error}.") from None


def score(row: Tree) -> float | None:
    """The iteration's evaluation return, or its training return if the run has no evaluation."""
    if row.get("evaluation_skipped"):
        return None
    # Batch training does not time its evaluations.
    evaluates = row["eval_steps_per_second"] or row.get("eval_average_return") is not None
    return row["eval_average_return" if evaluates else "train_average_return"]


def episode_count(row: Tree, phase: str) -> int:
    """The episodes that ended in "train" or "eval". A row states it if it lists only the last."""
    return row.get(f"{phase}_episodes") or len(row.get(f"{phase}_episode_returns", ()))


def column(rows: list[Tree], name: str) -> np.ndarray:
    return np.array([row.get(name) for row in rows], float)  # None becomes NaN.


def columns(rows: list[Tree], names: Iterable[str]) -> dict[str, np.ndarray]:
    """The named metrics as arrays [len(rows)], leaving out those that have no finite value."""
    return {name: values for name in names if np.isfinite(values := column(rows, name)).any()}


def names_in(rows: list[Tree]) -> list[str]:
    return list(dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys))
