"""Writes a run's scalar metrics as a TensorBoard event file."""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from replay.disk import storage
from replay.disk.storage import Tree
from runner.runs.metrics import episode_count

_FILE = "events.out.tfevents.{}.levodopa"

# Dopamine's tags, so that its runs and ours share a chart.
_TAGS = {
    "train_average_return": "Train/AverageReturns",
    "train_steps_per_second": "Train/AverageStepsPerSecond",
    "eval_average_return": "Eval/AverageReturns",
    "eval_steps_per_second": "Eval/AverageStepsPerSecond",
}


class EventFile:
    """A new event file that starts with `rows`, and replaces those of earlier starts of the run."""

    def __init__(self, folder: Path, rows: list[Tree]) -> None:
        self._start_time = time.time() - (rows[-1]["elapsed_seconds"] if rows else 0)
        earlier = storage.numbered_files(folder, _FILE)
        # A running TensorBoard follows a new file only if its name sorts after the last.
        self._path = folder / _FILE.format(max(int(time.time()), max(earlier, default=0) + 1))
        for path in earlier.values():
            storage.remove(path)
        version = Event(wall_time=self._start_time, file_version="brain.Event:2")
        self._write([version, *map(self._event, rows)])

    def append(self, row: Tree) -> None:
        self._write([self._event(row)])

    def _event(self, row: Tree) -> Event:
        scalars = {_TAGS.get(name, f"Run/{name}"): value for name, value in row.items()}
        for phase in ("train", "eval"):
            if row[f"{phase}_steps_per_second"] is not None:
                scalars[f"{phase.title()}/NumEpisodes"] = episode_count(row, phase)
        values = [
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in scalars.items()
            if isinstance(value, int | float) and tag != "Run/iteration"
        ]
        wall_time = self._start_time + row["elapsed_seconds"]
        return Event(wall_time=wall_time, step=row["iteration"], summary=Summary(value=values))

    def _write(self, events: list[Event]) -> None:
        with storage.appending(self._path) as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
