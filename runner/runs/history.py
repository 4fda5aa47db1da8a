"""The metrics of a run's finished iterations, and which of them scored best on each task."""

import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from replay.disk import storage
from replay.disk.storage import Tree
from runner.runs import metrics
from runner.runs.run_directory import RunDirectory


class Best(NamedTuple):
    score: float
    iteration: int


class History:
    """The rows of a run's metrics, and each task's best. Returns are compared only within a task.

    `tasks` maps each task that the run trains on, as its settings spell it, to its name in the
    rows. Without it, the run has one task.
    """

    def __init__(self, tasks: Mapping[str, str] | None = None) -> None:
        self.rows: list[Tree] = []  # One for each iteration, as in metrics.jsonl.
        self.best: dict[str, Best] = {}  # By task. A run with one task calls it "".
        self._tasks = dict(tasks or {})

    def __len__(self) -> int:
        return len(self.rows)

    def append(self, row: Tree) -> None:
        task, score = self._task_of(row), metrics.score(row)
        if (
            not self._tasks
            and self.rows
            and self.rows[-1].get("task") not in (None, row.get("task"))
        ):
            self.best.clear()  # The rows so far are a parent's, on other tasks.
        if score is not None and (task not in self.best or score > self.best[task].score):
            self.best[task] = Best(score, len(self))
        self.rows.append(row)

    def has_reached(self, score: float | Mapping[str, float] | None) -> bool:
        """Whether every task has scored `Runner.successful_score`, or each its own in a mapping."""
        if score is None:
            return False
        targets = score if isinstance(score, Mapping) else dict.fromkeys(self._tasks or [""], score)
        bests = [self.best.get(self._tasks.get(task, "")) for task in targets]
        return all(
            best is not None and best.score >= target
            for best, target in zip(bests, targets.values(), strict=True)
        )

    def keep_best_weights(self, run: RunDirectory) -> None:
        """Keeps the latest weights if they are the best so far. Call it once they are written.

        Each task has a file for its best weights, and `weights.best` is that of the latest task.
        """
        latest, plain = self._task_of(self.rows[-1]), run.weights("best")
        for task, best in self.best.items():
            path = run.weights(best_weights_name(task))
            if best.iteration == len(self) - 1:
                _copy(run.weights(best.iteration), path)
            elif not path.exists():  # The iteration is a parent's that had one task.
                for source in (run.weights(best.iteration), plain):
                    if _iteration_of(source) == best.iteration:
                        _copy(source, path)
        if latest and (path := run.weights(best_weights_name(latest))).exists():
            _copy(path, plain)

    def _task_of(self, row: Tree) -> str:
        return row.get("task", "?") if self._tasks else ""


def best_weights_name(task: str) -> str:
    """What `RunDirectory.weights` calls the best weights of a task."""
    return f"best.{urllib.parse.quote(task, safe='')}" if task else "best"


def _iteration_of(weights: Path) -> int | None:
    return storage.read_header(weights)["values"]["iteration"] if weights.exists() else None


def _copy(source: Path, path: Path) -> None:
    """The copy is renamed into place, so that a kill leaves the old weights or the new."""
    with storage.atomic_write(path) as file:
        file.write(storage.read_bytes(source))
