"""The metrics of a run's finished iterations."""

import math

from replay.disk.storage import Tree
from runner.runs import metrics


class History:
    def __init__(self) -> None:
        self.rows: list[Tree] = []  # One for each iteration, as in metrics.jsonl.
        self.best_score = -math.inf
        self.best_iteration: int | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def append(self, row: Tree) -> None:
        if (score := metrics.score(row)) is not None and score > self.best_score:
            self.best_score, self.best_iteration = score, len(self)
        self.rows.append(row)

    def has_reached(self, score: float | None) -> bool:
        return score is not None and self.best_score >= score
