"""When the learner updates, and what becomes of the results."""

import jax
import numpy as np

from agents import replay_source
from agents.learner import Learner, UpdateResult
from replay.circular_replay_buffer import ReplayBuffer
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer
from replay.storage import Tree


class Trainer:
    """Goes through the agent steps one by one, however many environments took them."""

    def __init__(
        self,
        learner: Learner,
        *,
        discount: float,
        warmup_steps: int,
        update_period: int,
        target_update_period: int,
    ) -> None:
        self._learner = learner
        self._discount = discount
        self._warmup_steps = warmup_steps
        self._update_period = update_period
        self._target_update_period = target_update_period
        self.updates = 0
        self._step = 0
        # The newest update's indices and result. It is read an update later, when it is ready.
        self._in_flight: tuple[np.ndarray, UpdateResult] | None = None
        self._metric_sums: dict[str, float] = {}
        self._metric_count = 0

    def catch_up(self, replay: ReplayBuffer, agent_steps: int) -> None:
        """Makes the updates due by `agent_steps`. With nothing to sample yet, they stay owed."""
        for step in range(max(self._step, self._warmup_steps) + 1, agent_steps + 1):
            if step % self._update_period == 0:
                if not replay.count_transitions():
                    return
                self._update(replay, step)
            if step % self._target_update_period == 0:
                self._learner.sync_target()
            self._step = step

    def take_metrics(self, replay: ReplayBuffer) -> dict[str, float]:
        """The means of the loss's scalars since the last call."""
        self._settle(replay)
        means = {name: total / self._metric_count for name, total in self._metric_sums.items()}
        self._metric_sums, self._metric_count = {}, 0
        return means

    def _update(self, replay: ReplayBuffer, step: int) -> None:
        if isinstance(replay, PrioritizedReplayBuffer):
            self._settle(replay)  # This draw depends on the last update's losses.
        sample = replay_source.sample(replay, self._discount, step)
        result = self._learner.update(sample.transitions, sample.weights)
        self._settle(replay)
        self._in_flight = (sample.indices, result)
        self.updates += 1

    def _settle(self, replay: ReplayBuffer) -> None:
        if self._in_flight is None:
            return
        (indices, result), self._in_flight = self._in_flight, None
        if isinstance(replay, PrioritizedReplayBuffer):
            replay.update_priorities(indices, result.losses)
        for name, value in result.metrics.items():
            self._metric_sums[name] = self._metric_sums.get(name, 0.0) + float(value)
        self._metric_count += 1

    def state(self) -> Tree:
        # The result in flight is saved, not settled: a save must not change the run.
        in_flight = None
        if self._in_flight is not None:
            indices, result = jax.device_get(self._in_flight)
            metrics = {name: float(value) for name, value in result.metrics.items()}
            in_flight = {"indices": indices, "losses": result.losses, "metrics": metrics}
        return {
            "step": self._step,
            "updates": self.updates,
            "in_flight": in_flight,
            "metric_sums": dict(self._metric_sums),
            "metric_count": self._metric_count,
        }

    def load_state(self, state: Tree, *, with_replay: bool) -> None:
        self._step, self.updates = state["step"], state["updates"]
        self._metric_sums, self._metric_count = dict(state["metric_sums"]), state["metric_count"]
        self._in_flight = None
        if with_replay and (saved := state["in_flight"]):
            self._in_flight = (saved["indices"], UpdateResult(saved["losses"], saved["metrics"]))
