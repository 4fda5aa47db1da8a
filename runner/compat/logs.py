"""Dopamine's logs: `logs/log_N` and `metrics/pickle/pickle_N.pkl`."""

import contextlib
import math
import pickle
from collections.abc import Callable, Collection
from pathlib import Path

from replay.disk import storage
from replay.disk.storage import Tree
from replay.dopamine import safe_pickle
from replay.dopamine.interchange import CHECKPOINT_DURATION
from replay.errors import DamagedFileError, first_that_opens

MAX_ITERATIONS = 1_000_000
_LOG_FILE, _METRICS_FILE = "log_{}", "pickle_{}.pkl"


def write(folder: Path, rows: list[Tree]) -> None:
    """Writes the log that ends with the last of these metrics, and keeps the last four logs."""
    if rows:
        pairs = zip([None, *rows], rows, strict=False)
        log = {f"iteration_{row['iteration']}": _statistics(row, before) for before, row in pairs}
        with storage.atomic_write(folder / _LOG_FILE.format(len(rows) - 1)) as file:
            pickle.dump(log, file, protocol=4)
    for number, path in storage.numbered_files(folder, _LOG_FILE).items():
        if not len(rows) - CHECKPOINT_DURATION <= number < len(rows):
            storage.remove(path)


def _statistics(row: Tree, before: Tree | None) -> Tree:
    """A row that lists only its last episodes also gets the totals that the lists cannot give."""
    statistics: Tree = {}
    if "train_episodes" in row:
        statistics["train_steps"] = [row["agent_steps"] - (before["agent_steps"] if before else 0)]
    for phase in ("train", "eval"):
        if phase == "train" or row["eval_steps_per_second"] is not None:
            average = row[f"{phase}_average_return"]
            if f"{phase}_episodes" in row:
                statistics[f"{phase.title()}/NumEpisodes"] = [row[f"{phase}_episodes"]]
            statistics |= {
                f"{phase}_episode_lengths": row[f"{phase}_episode_lengths"],
                f"{phase}_episode_returns": row[f"{phase}_episode_returns"],
                f"{phase}_average_return": [math.nan if average is None else average],
            }
    return statistics | {"train_average_steps_per_second": [row["train_steps_per_second"] or 0.0]}


def find(run: Path) -> list[Path]:
    """A run's logs, the newest first. The first format is preferred, since it counts steps."""
    places = [(run, _LOG_FILE), (run / "logs", _LOG_FILE), (run / "metrics/pickle", _METRICS_FILE)]
    found = next(filter(None, (storage.numbered_files(*place) for place in places)), {})
    return list(reversed(found.values()))


def read(run: Path, warn: Callable[[str], None]) -> list[Tree]:
    """Rows like those of metrics.jsonl, one for each iteration from 0, with "train_steps" too."""
    paths = find(run)
    rows = first_that_opens(_read, paths, warn) if paths else {}
    # A log_N holds all iterations so far. The other format starts again on a resume.
    for path in (path for path in paths if path.suffix == ".pkl"):
        with contextlib.suppress(DamagedFileError):
            rows = _read(path) | rows
    return [{"iteration": number, **rows.get(number, {})} for number in up_to_last(rows)]


def _read(path: Path) -> dict[int, Tree]:
    with path.open("rb") as file:
        log = safe_pickle.load(file, path)
    try:
        rows = {int(name.removeprefix("iteration_")): _row(log[name]) for name in log}
        up_to_last(rows)  # Raises for impossible iterations.
    except (AttributeError, ValueError, TypeError, LookupError, OverflowError):
        raise DamagedFileError(f"{path} is not a Dopamine log.") from None
    return rows


def _row(statistics: Tree) -> Tree:
    def first(*names: str) -> float | None:
        return next((float(statistics[name][0]) for name in names if name in statistics), None)

    row: Tree = {
        "train_steps": first("train_steps")
        or float(sum(statistics.get("train_episode_lengths", [math.nan]))),
        "train_steps_per_second": first("train_average_steps_per_second"),
    }
    for phase in ("train", "eval"):
        average = first(f"{phase}_average_return", f"{phase.title()}/AverageReturns")
        episodes = first(f"{phase.title()}/NumEpisodes") or len(
            statistics.get(f"{phase}_episode_returns", ())
        )
        row[f"{phase}_episodes"] = episodes or None
        # Where no episode ended, Dopamine logs a return of 0.
        row[f"{phase}_average_return"] = average if average or episodes else None
    return row


def up_to_last(iterations: Collection[int]) -> range:
    if not all(0 <= number < MAX_ITERATIONS for number in iterations):
        raise ValueError(f"has an iteration below 0 or past {MAX_ITERATIONS:,}")
    return range(max(iterations, default=-1) + 1)
