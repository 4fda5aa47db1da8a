"""Turns each finished rollout into targets, and goes over it in shuffled minibatches."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from agents.backend.stopwatch import Stopwatch
from agents.learning.learner import Learner
from agents.learning.trainer import Trainer
from agents.protocols import RolloutBatch
from replay.circular_replay_buffer import ReplayBuffer
from replay.disk.storage import Tree
from replay.returns import lambda_advantages


class RolloutSchedule(NamedTuple):
    length: int
    epochs: int
    gamma: float
    trace_lambda: float


class RolloutTrainer(Trainer):
    def __init__(
        self,
        learner: Learner,
        stopwatch: Stopwatch,
        schedule: RolloutSchedule,
        evaluate: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
        seed: np.random.SeedSequence,
    ) -> None:
        """`evaluate` takes states [N, ...] to the network's outputs and the states' values."""
        super().__init__(learner, stopwatch)
        self._schedule = schedule
        self._evaluate = evaluate
        self._rng = np.random.default_rng(seed)
        self._slots: list[np.ndarray] = []  # [N] for each round so far.

    def after_round(
        self, replay: ReplayBuffer, agent_steps: int, slots: np.ndarray, frames: np.ndarray
    ) -> None:
        self._slots.append(slots)
        if len(self._slots) < self._schedule.length:
            return
        with self._stopwatch("learning"):
            self._learn(self._rollout(replay, np.array(self._slots), frames), replay.batch_size)
        self._slots = []

    def _rollout(self, replay: ReplayBuffer, slots: np.ndarray, frames: np.ndarray) -> RolloutBatch:
        """The T * N steps in `slots` [T, N]. The weights are still those that acted."""
        # A row between two steps is padding or a last observation, so an episode ended there.
        ring_size = replay.replay_capacity // slots.shape[1]
        interrupted = np.ones(slots.shape, bool)
        interrupted[:-1] = (np.diff(slots, axis=0) - 1) % ring_size != 0

        rounds, last_values = [], np.zeros(slots.shape, np.float32)
        for t, row in enumerate(slots):
            with self._stopwatch("replay"):
                batch = replay.sample_transition_batch(len(row), row)
            if t == len(slots) - 1:
                batch.next_state[..., -1] = frames
            if (interrupted[t] & (batch.terminal == 0)).any():
                _, last_values[t] = self._evaluate(batch.next_state)
            steps = (batch.state, batch.action, batch.reward, batch.terminal != 0)
            rounds.append((*steps, *self._evaluate(batch.state)))
        states, actions, rewards, terminals, outputs, values = map(
            np.stack, zip(*rounds, strict=True)
        )

        next_values = np.where(interrupted, last_values, np.roll(values, -1, axis=0))
        next_values[terminals] = 0
        _, _, gamma, trace_lambda = self._schedule
        advantages = lambda_advantages(
            rewards, values, next_values, interrupted | terminals, gamma, trace_lambda
        ).astype(np.float32)
        rollout = RolloutBatch(states, actions, advantages + values, advantages, outputs)
        return jax.tree.map(lambda column: column.reshape(-1, *column.shape[2:]), rollout)

    def _learn(self, rollout: RolloutBatch, batch_size: int) -> None:
        total = len(rollout.actions)
        size = min(batch_size, total)
        weights, previous = np.ones(size, np.float32), None
        for _ in range(self._schedule.epochs):
            # The steps that fill no minibatch sit this epoch out.
            for rows in self._rng.permutation(total)[: total - total % size].reshape(-1, size):
                result = self._learner.update(RolloutBatch(*(c[rows] for c in rollout)), weights)
                self.updates += 1
                if previous:  # Read one late, so that the next is gathered while this one trains.
                    self._add_metrics(previous)
                previous = result
        self._add_metrics(result)

    def state(self) -> Tree:
        slots = np.array(self._slots, np.int64)
        return super().state() | {"rng": self._rng.bit_generator.state, "slots": slots}

    def load_state(self, state: Tree, *, with_replay: bool) -> None:
        super().load_state(state, with_replay=with_replay)
        self._rng.bit_generator.state = state["rng"]
        self._slots = list(state["slots"]) if with_replay else []
