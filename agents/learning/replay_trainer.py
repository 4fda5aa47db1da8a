"""When the learner updates from replay, and what becomes of the results."""

from typing import NamedTuple

import jax
import numpy as np

from agents.backend.stopwatch import Stopwatch
from agents.learning.learner import Learner, UpdateResult
from agents.learning.trainer import Trainer
from agents.sources import replay_source
from agents.sources.replay_source import Source
from replay.circular_replay_buffer import ReplayBuffer
from replay.disk.storage import Tree
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer


class UpdateSchedule(NamedTuple):
    warmup_steps: int
    update_period: int
    updates_per_period: int
    target_update_period: int
    # Updates wait until so many are due. Their batches are drawn first, from the same priorities.
    updates_per_dispatch: int
    # The device trains while the emulators step and the next batch is drawn. In exchange, actions
    # come from weights that are one round old, and priorities are one dispatch old.
    overlap: bool


class ReplayTrainer(Trainer):
    """Goes through the agent steps one by one, however many environments took them."""

    def __init__(
        self, learner: Learner, stopwatch: Stopwatch, schedule: UpdateSchedule, discount: float
    ) -> None:
        super().__init__(learner, stopwatch)
        self.warmup_steps = schedule.warmup_steps
        self._schedule = schedule
        self._discount = discount
        self._step = 0
        # The newest dispatch's indices and result. It is read one later, when it is ready.
        self._in_flight: tuple[np.ndarray, UpdateResult] | None = None

    def after_round(
        self, replay: ReplayBuffer, agent_steps: int, slots: np.ndarray, frames: np.ndarray
    ) -> None:
        if not self._schedule.overlap:
            self.catch_up(replay, agent_steps, self.warmup_steps)
            with self._stopwatch("learning"):  # Acting would wait, and be charged for it.
                self._learner.wait()

    def while_acting(self, replay: ReplayBuffer, agent_steps: int) -> None:
        if self._schedule.overlap:
            self.catch_up(replay, agent_steps, self.warmup_steps)

    def take_metrics(self, replay: ReplayBuffer) -> dict[str, float]:
        self._settle(replay)
        return super().take_metrics(replay)

    def catch_up(self, replay: Source, agent_steps: int, warmup: int) -> None:
        """Makes the updates due by `agent_steps`. With nothing to sample yet, they stay owed."""
        _, period, repeats, target_period, count, _ = self._schedule
        for step in range(max(self._step, warmup) + 1, agent_steps + 1):
            if step % period == 0 and (step // period - warmup // period) % count == 0:
                with self._stopwatch("replay"):
                    if not replay.count_transitions():
                        return
                    for _ in range(repeats):
                        self._update(replay, step)
            if step % target_period == 0:
                with self._stopwatch("learning"):
                    self._learner.sync_target()
            self._step = step

    def _update(self, replay: Source, step: int) -> None:
        if isinstance(replay, PrioritizedReplayBuffer) and not self._schedule.overlap:
            self._settle(replay)  # This draw depends on the last update's losses.
        count = self._schedule.updates_per_dispatch
        sample = replay_source.sample(replay, self._discount, step, count)
        with self._stopwatch("learning"):
            result = self._learner.update(sample.transitions, sample.weights)
        self._settle(replay)
        self._in_flight = (sample.indices.ravel(), result)
        self.updates += count

    def _settle(self, replay: Source) -> None:
        if self._in_flight is None:
            return
        (indices, result), self._in_flight = self._in_flight, None
        with self._stopwatch("learning"):
            self._add_metrics(result)
        # Offline, the agent's own replay is empty.
        if isinstance(replay, PrioritizedReplayBuffer) and not replay.is_empty():
            replay.update_priorities(indices, result.losses)

    def state(self) -> Tree:
        # The result in flight is saved, not settled: a save must not change the run.
        in_flight = None
        if self._in_flight is not None:
            indices, result = jax.device_get(self._in_flight)
            metrics = {name: float(value) for name, value in result.metrics.items()}
            in_flight = {"indices": indices, "losses": result.losses, "metrics": metrics}
        return super().state() | {"step": self._step, "in_flight": in_flight}

    def load_state(self, state: Tree, *, with_replay: bool) -> None:
        super().load_state(state, with_replay=with_replay)
        self._step, self._in_flight = state["step"], None
        if saved := state["in_flight"]:
            self._in_flight = (saved["indices"], UpdateResult(saved["losses"], saved["metrics"]))
