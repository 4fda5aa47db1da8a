"""What every source of batches shares: the count of updates, and the means of their metrics."""

import abc

import numpy as np

from agents.backend.stopwatch import Stopwatch
from agents.learning.learner import Learner, UpdateResult
from replay.circular_replay_buffer import ReplayBuffer
from replay.disk.storage import Tree


class Trainer(abc.ABC):
    """Decides when the learner updates, and on what."""

    warmup_steps = 0

    def __init__(self, learner: Learner, stopwatch: Stopwatch) -> None:
        self.updates = 0
        self._learner = learner
        self._stopwatch = stopwatch
        self._metric_sums: dict[str, float] = {}
        self._metric_count = 0

    @abc.abstractmethod
    def after_round(
        self, replay: ReplayBuffer, agent_steps: int, slots: np.ndarray, frames: np.ndarray
    ) -> None:
        """A round is stored in `slots` [N]. It led to `frames` [N, ...], which are not yet."""

    def while_acting(self, replay: ReplayBuffer, agent_steps: int) -> None:  # noqa: B027
        """Called when the device has been asked for a round's actions."""

    def take_metrics(self, replay: ReplayBuffer) -> dict[str, float]:
        """The means of the loss's scalars since the last call."""
        means = {name: total / self._metric_count for name, total in self._metric_sums.items()}
        self._metric_sums, self._metric_count = {}, 0
        return means

    def _add_metrics(self, result: UpdateResult) -> None:
        for name, value in result.metrics.items():
            self._metric_sums[name] = self._metric_sums.get(name, 0.0) + float(value)
        self._metric_count += 1

    def state(self) -> Tree:
        return {
            "updates": self.updates,
            "metric_sums": dict(self._metric_sums),
            "metric_count": self._metric_count,
        }

    def load_state(self, state: Tree, *, with_replay: bool) -> None:
        self.updates = state["updates"]
        self._metric_sums, self._metric_count = dict(state["metric_sums"]), state["metric_count"]
