"""The agents that learn from replay, against a target network."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import jax
import numpy as np

from agents.algorithms.losses import at_actions
from agents.base_agent import BaseAgent
from agents.config.settings import Count, NonNegative, PositiveCount
from agents.learning.replay_trainer import ReplayTrainer, UpdateSchedule
from agents.protocols import BoundNetwork, Transitions
from agents.sources import replay_source
from replay.circular_replay_buffer import ReplayBuffer, require_capacity
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer


@dataclasses.dataclass(eq=False, kw_only=True)
class ReplayAgent(BaseAgent):
    """Its loss is given `Transitions`. `UpdateSchedule` explains the periods."""

    update_horizon: PositiveCount = 1  # The n of n-step returns.
    min_replay_history: Count = 20_000  # Steps before the first update.
    update_period: PositiveCount = 4  # Steps between updates.
    updates_per_period: PositiveCount = 1  # Updates each time.
    target_update_period: PositiveCount = 8_000  # Steps between copies to the target network.
    replay_scheme: Literal["uniform", "prioritized"] = "uniform"  # How batches are drawn.
    updates_per_dispatch: PositiveCount = 1  # Updates wait until so many can go to the device.
    overlap: bool = False  # Learn while the emulators step, and act on weights one round old.
    double_dqn: bool = False  # The online network picks the next action.
    cql_alpha: NonNegative = 0.0  # The weight of CQL's penalty.

    has_target = True
    debug_settings = (
        ("min_replay_history", 150),
        ("target_update_period", 100),
        ("epsilon_decay_period", 100),
    )

    def __post_init__(self) -> None:
        is_prioritized = self.replay_scheme == "prioritized"
        self._priority_rule = replay_source.priority_rule() if is_prioritized else None
        super().__post_init__()

    def next_outputs(
        self, online: BoundNetwork, target: BoundNetwork, next_states: jax.Array
    ) -> jax.Array:
        """The target network's outputs [B, ...] for the best action in each of `next_states`."""
        outputs = target(next_states).outputs
        # Double Q-learning (van Hasselt et al. 2016) lets the online network choose.
        judged = online(next_states).outputs if self.double_dqn else outputs
        return at_actions(outputs, self.q_values(judged).argmax(axis=-1))

    def conservative_penalty(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, key: jax.Array
    ) -> dict[str, jax.Array]:
        """CQL (Kumar et al. 2020): it holds down the values of actions that the data lacks."""
        values = self.q_values(online(batch.states).outputs)
        gaps = jax.nn.logsumexp(values, axis=-1) - at_actions(values, batch.actions)
        return {"cql_penalty": self.cql_alpha * gaps.mean()}

    def _auxiliary_terms(self) -> Sequence[Callable[..., Mapping[str, jax.Array]]]:
        return [*self.auxiliary_losses, *([self.conservative_penalty] if self.cql_alpha else [])]

    def _example_batch(
        self, states: np.ndarray, actions: np.ndarray, numbers: np.ndarray
    ) -> Transitions:
        return Transitions(states, actions, numbers, numbers, states)

    def learn_offline(self, steps: int) -> None:
        """Makes the updates that so many agent steps would bring, from `dataset`."""
        assert self.dataset
        assert isinstance(self._trainer, ReplayTrainer)
        self.training_steps += steps
        self._trainer.catch_up(self.dataset, self.training_steps, warmup=0)

    def _create_trainer(self) -> ReplayTrainer:
        schedule = UpdateSchedule(
            self.min_replay_history,
            self.update_period,
            self.updates_per_period,
            self.target_update_period,
            self.updates_per_dispatch,
            self.overlap,
        )
        return ReplayTrainer(
            self.learner, self.stopwatch, schedule, self.gamma**self.update_horizon
        )

    def _new_replay(self, num_streams: int) -> ReplayBuffer:
        create: Callable[..., ReplayBuffer] = ReplayBuffer
        if self._priority_rule:
            create = functools.partial(PrioritizedReplayBuffer, priority_rule=self._priority_rule)
        return self._build_replay(create, num_streams, self.update_horizon)

    def _require_capacity(self, num_streams: int) -> None:
        capacity = self.replay_size.replay_capacity
        require_capacity(capacity, self._stack_size, self.update_horizon, num_streams)
