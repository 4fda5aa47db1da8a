"""metrics.jsonl, TensorBoard and Dopamine's logs.

The checkpoint holds the finished iterations' rows, and these files are views of it. They are
written afresh on resuming, so no stop can leave an iteration out or put one in twice.
"""

import json
import math
import struct
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tensorboardX.proto import event_pb2, summary_pb2
from tensorboardX.record_writer import masked_crc32c

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError
from runner.compat import logs
from runner.runs.run_directory import RunDirectory

_EVENTS_FILE = "events.out.tfevents.{}.levodopa"
# Each of Dopamine's logs holds all rows before it, so a long run writes one ever more rarely.
_LOGGED_ROWS_PER_ITERATION = 250

# Dopamine's tags, so that its runs and ours share a chart.
_TAGS = {
    "train_average_return": "Train/AverageReturns",
    "train_steps_per_second": "Train/AverageStepsPerSecond",
    "eval_average_return": "Eval/AverageReturns",
    "eval_steps_per_second": "Eval/AverageStepsPerSecond",
}


class MetricsWriter:
    def __init__(self, directory: RunDirectory, rows: list[Tree]) -> None:
        self._directory = directory
        self._rows = list(rows)
        self._origin = time.time() - (rows[-1]["elapsed_seconds"] if rows else 0)
        write(directory.metrics, rows)
        self._write_log()

        # A running TensorBoard follows a new file only if its name sorts after the last.
        earlier = storage.numbered_files(directory.tensorboard, _EVENTS_FILE)
        name = _EVENTS_FILE.format(max(int(time.time()), max(earlier, default=0) + 1))
        for path in earlier.values():
            storage.remove(path)
        self._events = directory.tensorboard / name
        self._write_events([event_pb2.Event(wall_time=self._origin, file_version="brain.Event:2")])
        self._write_events([self._event(row) for row in rows])

    def append(self, row: Tree) -> None:
        self._rows.append(row)
        append(self._directory.metrics, row)
        if (len(self._rows) - self._logged) * _LOGGED_ROWS_PER_ITERATION >= len(self._rows):
            self._write_log()
        self._write_events([self._event(row)])

    def finish(self) -> None:
        if self._logged < len(self._rows):
            self._write_log()

    def _write_log(self) -> None:
        logs.write(self._directory.logs, self._rows)
        self._logged = len(self._rows)

    def _event(self, row: Tree) -> event_pb2.Event:
        scalars = {_TAGS.get(name, f"Run/{name}"): value for name, value in row.items()}
        for phase in ("train", "eval"):
            if row[f"{phase}_steps_per_second"] is not None:
                scalars[f"{phase.title()}/NumEpisodes"] = len(row[f"{phase}_episode_returns"])
        values = [
            summary_pb2.Summary.Value(tag=tag, simple_value=value)
            for tag, value in scalars.items()
            if isinstance(value, int | float) and tag != "Run/iteration"
        ]
        wall_time = self._origin + row["elapsed_seconds"]
        summary = summary_pb2.Summary(value=values)
        return event_pb2.Event(wall_time=wall_time, step=row["iteration"], summary=summary)

    def _write_events(self, events: list[event_pb2.Event]) -> None:
        """As TFRecords: the length and then the event, each followed by its checksum."""
        with storage.appending(self._events) as file:
            for event in events:
                data = event.SerializeToString()
                for part in (struct.pack("<Q", len(data)), data):
                    file.write(part + struct.pack("<I", masked_crc32c(part)))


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


def column(rows: list[Tree], name: str) -> np.ndarray:
    return np.array([row.get(name) for row in rows], float)  # None becomes NaN.


def columns(rows: list[Tree], names: Iterable[str]) -> dict[str, np.ndarray]:
    """The columns [len(rows)] of these names that have a finite value."""
    return {name: values for name in names if np.isfinite(values := column(rows, name)).any()}


def names_in(rows: list[Tree]) -> list[str]:
    return list(dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys))
