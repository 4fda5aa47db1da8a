"""The one learner: it owns the weights, the target network and the optimizer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from agents import gin_state, xla
from agents.protocols import Loss, NetworkOutput, Transitions
from replay.errors import SettingError
from replay.storage import Tree


class LearnerState(NamedTuple):
    params: Any
    target_params: Any
    optimizer_state: Any
    key: jax.Array  # uint32 [2]


class UpdateResult(NamedTuple):
    losses: Any  # [B], before importance weights.
    metrics: dict[str, Any]  # Scalars, "loss" among them.


class Learner:
    def __init__(
        self,
        network: nn.Module,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        example_states: np.ndarray,
        seed: np.random.SeedSequence,
    ) -> None:
        self.network = network
        # Tracing comes later, when a notebook may have bound other things.
        self._bindings = gin_state.Snapshot()
        self._loss = loss
        self._optimizer = optimizer
        self._update = xla.jit(self._updated, donate_argnums=0)
        self.state: LearnerState = xla.jit_for_one_call(self._initial_state)(
            seed.generate_state(2), example_states
        )

    def apply(self, params: Any, states: jax.Array) -> NetworkOutput:
        with self._bindings.in_force():
            output: Any = self.network.apply({"params": params}, states)
        return output

    def update(self, batch: Transitions, weights: np.ndarray) -> UpdateResult:
        """Starts one gradient step, and returns without waiting for the device."""
        self.state, result = self._update(self.state, batch, weights)
        return result

    def sync_target(self) -> None:
        # A copy, because the next update writes over the weights where they lie.
        self.state = self.state._replace(target_params=jax.tree.map(jnp.copy, self.state.params))

    def objective(
        self,
        params: Any,
        target_params: Any,
        batch: Transitions,
        weights: jax.Array,
        key: jax.Array,
    ) -> tuple[jax.Array, UpdateResult]:
        online, target = (functools.partial(self.apply, p) for p in (params, target_params))
        with self._bindings.in_force():
            output = self._loss(online, target, batch, key)
        total = jnp.mean(weights * output.per_sample) + output.batch_term
        return total, UpdateResult(output.per_sample, {"loss": total, **output.metrics})

    def _initial_state(self, key: jax.Array, states: jax.Array) -> LearnerState:
        key, init_key = jax.random.split(key)
        params = self.network.init(init_key, states)["params"]
        return LearnerState(
            params, jax.tree.map(jnp.copy, params), self._optimizer.init(params), key
        )

    def _updated(
        self, state: LearnerState, batch: Transitions, weights: jax.Array
    ) -> tuple[LearnerState, UpdateResult]:
        key, loss_key = jax.random.split(state.key)
        gradients, result = jax.grad(self.objective, has_aux=True)(
            state.params, state.target_params, batch, weights, loss_key
        )
        steps, optimizer_state = self._optimizer.update(
            gradients, state.optimizer_state, state.params
        )
        params = optax.apply_updates(state.params, steps)
        return LearnerState(params, state.target_params, optimizer_state, key), result

    # Saving. The names in a file are ours, so that no upgrade of optax can change them.

    def weights(self) -> Tree:
        """A copy of the online weights, as NumPy arrays by layer."""
        return jax.tree.map(np.array, self.state.params)

    def load_weights(self, weights: Tree) -> None:
        self.state = self.state._replace(params=_like(self.state.params, weights))

    def saved_state(self) -> Tree:
        return jax.tree.map(np.asarray, self._named_state())

    def load_state(self, saved: Tree) -> None:
        named = _like(self._named_state(), saved)
        slots, layout = self._optimizer_slots()
        optimizer_state = layout.unflatten(named["optimizer"][str(i)] for i in range(len(slots)))
        self.state = LearnerState(named["online"], named["target"], optimizer_state, named["key"])

    def _named_state(self) -> Tree:
        slots, _ = self._optimizer_slots()
        return {
            "online": self.state.params,
            "target": self.state.target_params,
            "optimizer": {str(index): slot for index, slot in enumerate(slots)},
            "key": self.state.key,
        }

    def _optimizer_slots(self) -> tuple[list[Any], Any]:
        """Its counters and weight-shaped moments in order. Adam's: count, mean, mean square."""
        return jax.tree.flatten(
            self.state.optimizer_state, is_leaf=lambda node: isinstance(node, dict)
        )


def _like(template: Tree, saved: Tree) -> Tree:
    """Puts `saved` on the device, if it has the names and shapes of `template`."""
    needed, found = _shapes(template), _shapes(saved)
    for name in sorted(needed.keys() | found.keys()):
        if needed.get(name) != found.get(name):
            raise SettingError(
                f"The saved weights do not fit this agent: {name} is "
                f"{found.get(name, 'absent')} there and {needed.get(name, 'absent')} here."
            )
    return jax.tree.map(jnp.array, saved)


def _shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {"/".join(str(part.key) for part in path): np.shape(leaf) for path, leaf in leaves}
