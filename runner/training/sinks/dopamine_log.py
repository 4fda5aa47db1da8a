"""Writes a run's metrics as Dopamine's `logs/log_N`, which Dopamine's notebooks read."""

from pathlib import Path

from replay.disk.storage import Tree
from runner.compat import logs

# Each log repeats all earlier rows, so a long run writes one ever more rarely.
_LOGGED_ROWS_PER_ITERATION = 250


class DopamineLog:
    def __init__(self, folder: Path, rows: list[Tree]) -> None:
        self._folder, self._rows = folder, list(rows)
        self._write()

    def append(self, row: Tree) -> None:
        self._rows.append(row)
        if (len(self._rows) - self._logged) * _LOGGED_ROWS_PER_ITERATION >= len(self._rows):
            self._write()

    def flush(self) -> None:
        """Writes a log if the last one lacks any row."""
        if self._logged < len(self._rows):
            self._write()

    def _write(self) -> None:
        logs.write(self._folder, self._rows)
        self._logged = len(self._rows)
