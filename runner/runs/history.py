"""The metrics of a run's finished iterations."""

import json
import math

import numpy as np

from replay.disk.storage import Tree
from runner.output import metrics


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

    def state(self) -> Tree:
        # As a tensor, since a safetensors header may not pass 100 MB.
        return {"rows": np.frombuffer(json.dumps(self.rows).encode(), np.uint8)}

    def restore(self, state: Tree) -> None:
        for row in json.loads(state["rows"].tobytes()):
            self.append(row)
