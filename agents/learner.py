"""The one learner: it owns the weights, the target network and the optimizer."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from agents import gin_state, xla
from agents.layers import NOISE
from agents.protocols import BoundNetwork, Loss, NetworkOutput
from replay.errors import SettingError
from replay.storage import Tree

# Far from the small numbers that splitting the same key in a loss folds in.
_ONLINE_NOISE, _TARGET_NOISE = 2**31 - 1, 2**31 - 2


class LearnerState(NamedTuple):
    params: Any
    target_params: Any  # Empty for an agent with no target network.
    optimizer_state: Any
    key: jax.Array  # uint32 [2]


class UpdateResult(NamedTuple):
    losses: Any  # [B], or [K * B] for K steps, before importance weights.
    metrics: dict[str, Any]  # Scalars, "loss" among them.


class Learner:
    def __init__(
        self,
        network: nn.Module,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        example_inputs: tuple[Any, ...],
        seed: np.random.SeedSequence,
        *,
        has_target: bool = True,
    ) -> None:
        self.network = network
        # Tracing comes later, when a notebook may have bound other things.
        self._bindings = gin_state.Snapshot()
        self._loss = loss
        self._optimizer = optimizer
        self._has_target = has_target
        self._update = xla.jit(self._updated, donate_argnums=0)
        self._update_in_turn = xla.jit(self._updated_in_turn, donate_argnums=0)
        self.state: LearnerState = xla.jit_for_one_call(self._initial_state)(
            seed.generate_state(2), example_inputs
        )

    def bind(self, params: Any, noise_key: jax.Array | None = None) -> BoundNetwork:
        """The network with these weights. Given a key, each call draws noise of its own."""
        calls = itertools.count()

        def network(*inputs: jax.Array) -> NetworkOutput:
            rngs = {} if noise_key is None else {NOISE: jax.random.fold_in(noise_key, next(calls))}
            with self._bindings.in_force():
                output: Any = self.network.apply({"params": params}, *inputs, rngs=rngs)
            return output

        return network

    def apply(self, params: Any, states: jax.Array) -> NetworkOutput:
        return self.bind(params)(states)

    def update(self, batch: Any, weights: np.ndarray) -> UpdateResult:
        """Starts a gradient step, and returns without waiting for the device.

        With `weights` [K, B] and a batch stacked likewise, it starts K steps in one dispatch.
        """
        update = self._update if weights.ndim == 1 else self._update_in_turn
        self.state, result = update(self.state, batch, weights)
        return result

    def wait(self) -> None:
        self.state.key.block_until_ready()

    def sync_target(self) -> None:
        # A copy, because the next update writes over the weights where they lie.
        self.state = self.state._replace(target_params=jax.tree.map(jnp.copy, self.state.params))

    def objective(
        self,
        params: Any,
        target_params: Any,
        batch: Any,
        weights: jax.Array,
        key: jax.Array,
    ) -> tuple[jax.Array, UpdateResult]:
        online = self.bind(params, jax.random.fold_in(key, _ONLINE_NOISE))
        target = self.bind(
            target_params if self._has_target else jax.lax.stop_gradient(params),
            jax.random.fold_in(key, _TARGET_NOISE),
        )
        with self._bindings.in_force():
            output = self._loss(online, target, batch, key)
        total = jnp.mean(weights * output.per_sample) + output.batch_term
        return total, UpdateResult(output.per_sample, {"loss": total, **output.metrics})

    def _initial_state(self, key: jax.Array, inputs: tuple[jax.Array, ...]) -> LearnerState:
        key, init_key = jax.random.split(key)
        params = self.network.init(init_key, *inputs)["params"]
        target_params = jax.tree.map(jnp.copy, params) if self._has_target else {}
        return LearnerState(params, target_params, self._optimizer.init(params), key)

    def _updated_in_turn(
        self, state: LearnerState, batches: Any, weights: jax.Array
    ) -> tuple[LearnerState, UpdateResult]:
        state, results = jax.lax.scan(lambda s, x: self._updated(s, *x), state, (batches, weights))
        return state, UpdateResult(results.losses.ravel(), jax.tree.map(jnp.mean, results.metrics))

    def _updated(
        self, state: LearnerState, batch: Any, weights: jax.Array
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
