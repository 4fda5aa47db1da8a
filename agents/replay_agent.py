"""The agents that learn from replay, against a target network."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from agents.base_agent import BaseAgent
from agents.config.settings import Count, Decay, NonNegative, PositiveCount, Share
from agents.learning.algorithm import Target
from agents.learning.core import Core
from agents.learning.device_driver import DeviceDriver
from agents.learning.driver import Driver, Parts
from agents.learning.host_driver import HostDriver
from agents.learning.losses import at_actions
from agents.learning.schedule import Schedule
from agents.protocols import BoundNetwork, Transitions
from agents.sources import replay_source
from agents.sources.device_ring import DeviceRing
from agents.sources.host_replay import HostReplay
from agents.sources.window import Annealing, Reading
from replay.circular_replay_buffer import ReplayBuffer, require_capacity
from replay.errors import SettingError
from replay.fixed_replay_buffer import FixedReplayBuffer
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer


@dataclasses.dataclass(eq=False, kw_only=True)
class ReplayAgent(BaseAgent):
    """Its loss is given `Transitions`."""

    update_horizon: PositiveCount = 1  # The n of n-step returns.
    min_replay_history: Count = 20_000  # Steps before the first update.
    update_period: PositiveCount = 4  # Steps between updates.
    updates_per_period: PositiveCount = 1  # Updates each time.
    target_update_period: PositiveCount = 8_000  # Steps between copies to the target network.
    # In place of copies, the target moves this share of the way to the weights after each update.
    target_tau: Share | None = None
    act_with_target: bool = False  # The target network chooses the actions, in evaluation too.
    # Over so many updates from the start or a reset, n and gamma move to their values from these.
    anneal_updates: PositiveCount | None = None
    initial_update_horizon: PositiveCount | None = None
    initial_gamma: Decay | None = None
    replay_scheme: Literal["uniform", "prioritized"] = "uniform"  # How batches are drawn.
    updates_per_dispatch: PositiveCount = 1  # Updates wait until so many can be drawn at once.
    overlap: bool = False  # Learn while the emulators step, and act on weights one step old.
    double_dqn: bool = False  # The online network picks the next action.
    cql_alpha: NonNegative = 0.0  # The weight of CQL's penalty.

    has_target = True
    fixed_settings = (
        *BaseAgent.fixed_settings,
        *("update_horizon", "initial_update_horizon", "replay_scheme"),
        *("target_tau", "act_with_target"),
    )
    debug_settings = (
        ("min_replay_history", 150),
        ("target_update_period", 100),
        ("epsilon_decay_period", 100),
    )

    def __post_init__(self) -> None:
        is_prioritized = self.replay_scheme == "prioritized"
        self._priority_rule = replay_source.priority_rule() if is_prioritized else None
        super().__post_init__()
        # Values are all that marks a debug run once it is stored, and its user may change one.
        as_debug = [name for name, value in self.debug_settings if getattr(self, name) == value]
        is_debug = "target_update_period" in as_debug and len(as_debug) > 1
        is_asked = self.target_update_period != ReplayAgent.target_update_period and not is_debug
        if self.target_tau and is_asked:
            warnings.warn(
                f"{type(self).__name__}.target_update_period has no effect, as target_tau is "
                f"{self.target_tau}. Bind that to None for periodic copies.",
                stacklevel=2,
            )

    def _target(self) -> Target | None:
        if self.target_tau == 1:  # It would always equal the online network, which saves a pass.
            return None
        return Target(self.target_tau, "target" if self.act_with_target else "online")

    @property
    def reading(self) -> Reading:
        reading = dataclasses.replace(super().reading, horizon=self.update_horizon)
        horizon, gamma = self.initial_update_horizon, self.initial_gamma
        if (horizon is None and gamma is None) != (self.anneal_updates is None):
            raise SettingError(
                f"{type(self).__name__}.anneal_updates goes with initial_update_horizon, "
                "initial_gamma or both. Neither has an effect without the other."
            )
        if self.anneal_updates is None:
            return reading
        start = (horizon or self.update_horizon, self.gamma if gamma is None else gamma)
        return dataclasses.replace(reading, annealing=Annealing(self.anneal_updates, *start))

    def next_outputs(
        self, online: BoundNetwork, target: BoundNetwork, next_states: jax.Array
    ) -> jax.Array:
        """The target network's outputs [B, ...] for the best action in each of `next_states`."""
        outputs = target(next_states).outputs
        # Double Q-learning (van Hasselt et al. 2016) lets the online network choose.
        choosing = online(next_states).outputs if self.double_dqn else outputs
        return at_actions(outputs, self.q_values(choosing).argmax(axis=-1))

    def conservative_penalty(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, key: jax.Array
    ) -> dict[str, jax.Array]:
        """CQL (Kumar et al. 2020): it holds down the values of actions that the data lacks."""
        values = self.q_values(online(batch.states).outputs)
        gaps = jax.nn.logsumexp(values, axis=-1) - at_actions(values, batch.actions)
        return {"cql_penalty": self.cql_alpha * gaps.mean()}

    def _auxiliary_terms(self) -> Sequence[Callable[..., Mapping[str, jax.Array]]]:
        return [*self.auxiliary_losses, *([self.conservative_penalty] if self.cql_alpha else [])]

    def _example_batch(self, states: Any, actions: np.ndarray, numbers: np.ndarray) -> Transitions:
        return Transitions(states, actions, numbers, numbers, states)

    def learn_offline(self, steps: int) -> None:
        """Makes the updates that so many agent steps would bring, from `dataset`."""
        driver = self._driver_for(self.num_envs, offline=True)
        assert isinstance(driver, HostDriver)
        driver.steps += steps
        driver.learn()

    @property
    def first_update_step(self) -> int:
        return self.update_schedule(offline=self._is_offline).next_update(0)

    def update_schedule(self, *, offline: bool = False) -> Schedule:
        warmup = 0 if offline else self._replay_start + self.min_replay_history
        return Schedule(
            warmup,
            origin=warmup - warmup % self.update_period,
            period=self.update_period * self.updates_per_dispatch,
            draws=self.updates_per_period,
            batches_per_draw=self.updates_per_dispatch,
            copy_period=None if self.target_tau else self.target_update_period,
        )

    @property
    def plays_chunks(self) -> bool:
        """With `overlap` the host steps the emulators: inside a program, they would wait."""
        return super().plays_chunks and (self.eval_mode or not self.overlap)

    @property
    def _kept_shape(self) -> tuple[int, ...]:
        return (0,)

    def _create_driver(self, parts: Parts) -> Driver[Any]:
        def core(source: Any) -> Core[Any]:
            algorithm, policy = self.learner.algorithm, parts.actor.policy
            schedule = self.update_schedule(offline=self._is_offline)
            return Core(algorithm, policy, source, schedule, self.clip_rewards)

        shape = (self.updates_per_dispatch, self.replay_size.batch_size)
        progress = (self._steps, self._saved_training)
        if self.replay_location == "device" and not self._is_offline:
            ring = DeviceRing(self._stack_size, self.reading, shape, self._priority_rule)
            return DeviceDriver(core(ring), parts, *progress)
        source = HostReplay(self._host_buffer, self.reading, shape)
        return HostDriver(core(source), parts, *progress)

    def _host_buffer(self) -> ReplayBuffer | FixedReplayBuffer:
        if not self._is_offline:
            return self.replay
        assert self.dataset
        return self.dataset

    def _new_replay(self, num_streams: int) -> ReplayBuffer:
        create: Callable[..., ReplayBuffer] = ReplayBuffer
        if self._priority_rule:
            create = functools.partial(PrioritizedReplayBuffer, priority_rule=self._priority_rule)
        return self._build_replay(create, num_streams)

    def _require_capacity(self, num_streams: int) -> None:
        capacity = self.replay_size.replay_capacity
        require_capacity(capacity, self._stack_size, self.reading.longest_horizon, num_streams)
