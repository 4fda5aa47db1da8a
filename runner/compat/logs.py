"""Dopamine's `logs/log_N`: a pickle of the statistics of iterations 0 … N."""

import math
import pickle
from pathlib import Path

from replay import safe_pickle, storage
from replay.errors import DamagedFileError
from replay.interchange import CHECKPOINT_DURATION
from replay.storage import Tree

_LOG_FILE = "log_{}"


def write(folder: Path, rows: list[Tree]) -> None:
    """Writes the log that ends with the last of these metrics, and keeps the last four logs."""
    if rows:
        log = {f"iteration_{row['iteration']}": _statistics(row) for row in rows}
        with storage.atomic_write(folder / _LOG_FILE.format(len(rows) - 1)) as file:
            pickle.dump(log, file, protocol=4)
    for number, path in storage.numbered_files(folder, _LOG_FILE).items():
        if not len(rows) - CHECKPOINT_DURATION <= number < len(rows):
            path.unlink()


def _statistics(row: Tree) -> Tree:
    statistics: Tree = {}
    for phase in ("train", "eval"):
        if phase == "train" or row["eval_steps_per_second"] is not None:
            average = row[f"{phase}_average_return"]
            statistics |= {
                f"{phase}_episode_lengths": row[f"{phase}_episode_lengths"],
                f"{phase}_episode_returns": row[f"{phase}_episode_returns"],
                f"{phase}_average_return": [math.nan if average is None else average],
            }
    return statistics | {"train_average_steps_per_second": [row["train_steps_per_second"] or 0.0]}


def read_returns(folder: Path) -> list[Tree]:
    """The newest log's average returns, as rows like those of metrics.jsonl."""
    logs = storage.numbered_files(folder, _LOG_FILE)
    if not logs:
        return []
    path = logs[max(logs)]
    with path.open("rb") as file:
        log = safe_pickle.load(file, path)
    try:
        rows = [
            {"iteration": int(name.removeprefix("iteration_"))}
            | {
                key: float(values[0])
                for key, values in statistics.items()
                if key.endswith("_average_return")
            }
            for name, statistics in log.items()
        ]
    except (AttributeError, ValueError, TypeError, IndexError):
        raise DamagedFileError(f"{path} is not a Dopamine log.") from None
    return sorted(rows, key=lambda row: row["iteration"])
