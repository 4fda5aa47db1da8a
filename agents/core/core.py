"""The pure core of an agent: functions from one `State` to the next."""

import dataclasses
import functools
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from agents import spaces
from agents.backend import loops
from agents.core.acting import FIXED_KEY, Policy, TimeStep
from agents.core.schedule import Schedule
from agents.core.state import MOST_STEPS, Clock, Counters, State, Sums
from agents.core.update import Sample, Update, steps_ahead
from agents.networks import bound
from agents.protocols import LearnerState, NetworkOutput, Transitions
from agents.stores.protocol import DeviceStore, Draw, Store, Successor
from agents.stores.window import Step, Window
from replay.core.transitions import Rows

_S = TypeVar("_S", bound=Store, covariant=True)
# Far from the numbers that splitting the same keys folds in.
_STORE_KEY, _AUXILIARY_WEIGHTS = 2**31 - 1, 2**31 - 3


@dataclasses.dataclass(frozen=True, eq=False)
class Core(Generic[_S]):
    """An agent as pure functions of its `State`: they store steps, and make the updates due.

    With a `Staged` store the host draws the batches and keeps the schedule, and calls only `train`.
    """

    policy: Policy  # For training.
    update: Update
    store: _S
    schedule: Schedule

    def initial_learner(self, key: jax.Array) -> LearnerState:
        update, algorithm = self.update, self.update.algorithm
        key, init_key = jax.random.split(key)
        inputs = algorithm.network_inputs(spaces.zeros(algorithm.state_spec, 2), FIXED_KEY)
        params = bound.initial_weights(update.networks, init_key, inputs)
        if steps_ahead(algorithm.losses()[1]):
            sample = self.example_sample(self.policy.example_step(params))
            own_key = jax.random.fold_in(init_key, _AUXILIARY_WEIGHTS)
            if own := update.auxiliary_weights(params, sample, own_key):
                params[bound.AUXILIARY] = own
        target_params = jax.tree.map(jnp.copy, params) if update.target else {}
        return LearnerState(params, target_params, update.optimizer.init(params), key)

    def example_sample(self, step: Step) -> Sample:
        """A sample of zeros to trace the loss with, from `Policy.example_step`."""
        window = jax.tree.map(jnp.asarray, self.store.example(step))
        return self._sample(window, jnp.ones(len(window.valid)), 0, 0)

    def forward(self, params: Any, states: Any) -> NetworkOutput:
        """The analysed network, without noise, and with the same other inputs for every state."""
        first = jax.tree.map(lambda batch: batch[:1], states)
        networks, inputs = (
            self.update.networks,
            self.update.algorithm.network_inputs(first, FIXED_KEY),
        )
        _, *others = bound.analysed(networks, inputs)
        others = jax.tree.map(lambda row: row.repeat(spaces.batch_size(states), axis=0), others)
        return bound.analysed(networks, bound.bind(networks, params))(states, *others)

    def transitions(self, rows: Rows) -> Transitions:
        """The transitions of windows that the host has read, for diagnostics and interventions."""
        return self.update.algorithm.transitions(self._for_learning(Window.of(rows)))

    def observe(
        self: "Core[DeviceStore]", state: State, seen: TimeStep, active: Any = True
    ) -> State:
        """Stores the step that the actor's last actions made. See `loops` for `active`."""
        actor = state.actor
        step = Step(actor.stacks, actor.action, *seen[1:], actor.extras)
        store = self.store.add(state.store, step, self._successor(state, seen), active)
        clock = state.clock.after(len(seen.reward) * active)
        return state._replace(
            store=store, clock=clock._replace(steps=jnp.minimum(clock.steps, MOST_STEPS))
        )

    def truncate(self: "Core[DeviceStore]", state: State, seen: TimeStep) -> State:
        """Cuts the episodes that `seen.truncated` marks at the step that was stored last."""
        store = self.store.truncate(state.store, seen.truncated, self._successor(state, seen))
        return state._replace(store=store)

    def learn(self: "Core[DeviceStore]", state: State, allowed: Any = True) -> State:
        """Makes the updates and target copies that are due, in the order of their steps."""
        updates = loops.repeated(None, self.update_is_due, self.make_update)
        return jax.lax.while_loop(
            lambda state: allowed & self.is_due(state),
            lambda state: self.copy_if_due(updates(state)),
            state,
        )

    def is_due(self: "Core[DeviceStore]", state: State) -> jax.Array:
        """Whether an update or a copy to the target network is due, and can be made."""
        return self.update_is_due(state) | self._copy_is_due(state)

    def update_is_due(self: "Core[DeviceStore]", state: State) -> jax.Array:
        _, until_update, until_copy = state.clock
        is_next = (until_update <= jnp.minimum(until_copy, 0)) & (state.counters.diverged_at == 0)
        return is_next & self.store.can_draw(state.store)

    def make_update(self: "Core[DeviceStore]", state: State, active: Any = True) -> State:
        """Trains on all the draws that fall due at one step. See `loops` for `active`."""
        key = jax.random.fold_in(state.learner.key, _STORE_KEY)
        store, plan = self.store.prepare(state.store, key, active)
        train, new = functools.partial(self._train_on, plan, active), state._replace(store=store)
        draws = self.schedule.draws
        new = jax.lax.fori_loop(0, draws, train, new) if draws > 1 else train(jnp.int32(0), new)
        steps, until_update, until_copy = state.clock
        until_update += min(self.schedule.period, MOST_STEPS)
        clock = Clock(
            steps, until_update, until_copy if self.schedule.copy_period else until_update
        )
        learner, clock, counters, metrics = loops.select(
            active,
            (new.learner, clock, new.counters, new.metrics),
            (state.learner, state.clock, state.counters, state.metrics),
        )
        return State(learner, state.actor, new.store, clock, counters, metrics)

    def copy_if_due(self, state: State, *, by_select: bool = False) -> State:
        """Copies the weights to the target network. `by_select` needs no test, but reads both."""
        if not (period := self.schedule.copy_period):
            return state
        is_due, (params, target, *_), clock = self._copy_is_due(state), state.learner, state.clock
        if by_select:
            target = loops.select(is_due, params, target)
        else:
            target = loops.when(is_due, lambda _: params, target)
        clock = clock._replace(until_copy=clock.until_copy + is_due * min(period, MOST_STEPS))
        return state._replace(learner=state.learner._replace(target_params=target), clock=clock)

    def _copy_is_due(self, state: State) -> Any:
        _, until_update, until_copy = state.clock
        is_next = (until_copy < jnp.minimum(until_update, 1)) & (state.counters.diverged_at == 0)
        return is_next & bool(self.schedule.copy_period)

    def train(
        self, learner: LearnerState, counters: Counters, metrics: Sums, draw: Draw
    ) -> tuple[LearnerState, Counters, Sums, jax.Array]:
        """Takes a gradient step on each batch of a draw. Also returns their losses [U, B]."""
        count = len(draw.weights)
        samples = jax.vmap(self._sample, (0, 0, 0, None))(
            *(draw.windows, draw.weights, counters.updates + jnp.arange(count)),
            counters.updates - counters.annealed_from,
        )
        step = self.update.gradient_step
        learner, losses = jax.lax.scan(step, learner, samples, unroll=count == 1)
        counters = counters.after(losses.metrics["loss"])
        return learner, counters, metrics.after(losses.metrics), losses.per_sample

    def _train_on(
        self: "Core[DeviceStore]", plan: Any, active: Any, index: jax.Array, state: State
    ) -> State:
        draw = self.store.draw(
            state.store, plan, index, state.clock.steps + state.clock.until_update
        )
        learner, counters, metrics, losses = self.train(
            state.learner, state.counters, state.metrics, draw
        )
        store = self.store.prioritize(state.store, draw.indices, losses, active)
        return State(learner, state.actor, store, state.clock, counters, metrics)

    def _sample(self, window: Window, weights: Any, updates: Any, annealed_for: Any) -> Sample:
        algorithm, window = self.update.algorithm, self._for_learning(window)
        looks_ahead = steps_ahead(algorithm.losses()[1])
        batch = algorithm.batch(window, annealed_for)
        return Sample(batch, weights, window if looks_ahead else None, updates)

    def _for_learning(self, window: Window) -> Window:
        reward = self.update.algorithm.learning_rewards(window.steps.reward)
        return window._replace(steps=window.steps._replace(reward=reward))

    def _successor(self, state: State, seen: TimeStep) -> Successor:
        params = state.learner.params
        value = functools.partial(self.policy.value, params, state.actor, seen.observation)
        return Successor(seen.observation, value)
