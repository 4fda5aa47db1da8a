"""The one learner: it owns the weights, the target network and the optimizer."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.traverse_util import flatten_dict

from agents.backend import allocator, xla
from agents.config import gin_state
from agents.networks.layers import NOISE
from agents.protocols import BoundNetwork, LearnerState, Loss, NetworkOutput
from replay.disk.storage import Tree
from replay.errors import SettingError

# Far from the small numbers that splitting the same key in a loss folds in.
_ONLINE_NOISE, _TARGET_NOISE = 2**31 - 1, 2**31 - 2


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
        allocator.keep_freed_memory()
        self.network = network
        # Tracing comes later, when a notebook may have bound other things.
        self._bindings = gin_state.Snapshot()
        self._loss = loss
        self._optimizer = optimizer
        self._has_target = has_target
        self._example_inputs = example_inputs
        self._frozen: Collection[str] = ()
        self._initialise = xla.jit_for_one_call(self._initial_state)
        self._update = xla.jit(self._updated, donate_argnums=0)
        self._update_in_turn = xla.jit(self._updated_in_turn, donate_argnums=0)
        self.state: LearnerState = self._initialise(seed.generate_state(2), example_inputs)

    def bind(self, params: Any, noise_key: jax.Array | None = None) -> BoundNetwork:
        """The network with these weights. Given a key, each new input draws noise of its own.

        The same arrays again get the same output, so several losses share one pass.
        """
        calls: dict[tuple[int, ...], tuple[Any, NetworkOutput]] = {}

        def network(*inputs: jax.Array) -> NetworkOutput:
            if (identity := tuple(map(id, inputs))) not in calls:
                rngs = (
                    {} if noise_key is None else {NOISE: jax.random.fold_in(noise_key, len(calls))}
                )
                with self._bindings.in_force():
                    output: Any = self.network.apply({"params": params}, *inputs, rngs=rngs)
                calls[identity] = inputs, output  # The inputs are kept so that no id is reused.
            return calls[identity][1]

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

    def freeze(self, layers: Collection[str]) -> None:
        """Nothing changes these layers any more. Call it before the first update."""
        self._frozen = layers

    def fresh_params(self, rng: np.random.Generator) -> Tree:
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        return jax.tree.map(np.array, self._initialise(key, self._example_inputs).params)

    def host_state(self) -> LearnerState:
        return jax.tree.map(np.array, self.state)

    def adopt(self, state: LearnerState, source: str) -> None:
        """Takes a changed `host_state`."""
        shapes, expected = (jax.tree.map(np.shape, each) for each in (state, self.state))
        if not isinstance(state, LearnerState) or shapes != expected:
            raise SettingError(f"{source} must return a LearnerState of the shapes it was given.")
        state = jax.tree.map(lambda new, old: jnp.array(new, old.dtype), state, self.state)
        self.state = state._replace(params=self._keeping_frozen(state.params, self.state.params))

    def _keeping_frozen(self, params: Any, frozen: Any) -> Any:
        return {name: frozen[name] if name in self._frozen else params[name] for name in params}

    def objective(
        self,
        params: Any,
        target_params: Any,
        batch: Any,
        weights: jax.Array,
        key: jax.Array,
    ) -> tuple[jax.Array, UpdateResult]:
        params = self._keeping_frozen(params, jax.lax.stop_gradient(params))
        online = self.bind(params, jax.random.fold_in(key, _ONLINE_NOISE))
        target = self.bind(
            target_params if self._has_target else jax.lax.stop_gradient(params),
            jax.random.fold_in(key, _TARGET_NOISE),
        )
        with self._bindings.in_force():
            output = self._loss(online, target, batch, key)
        total = jnp.mean(weights * output.per_sample) + output.batch_term
        return total, UpdateResult(output.per_sample, {**output.metrics, "loss": total})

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
        params = self._keeping_frozen(optax.apply_updates(state.params, steps), state.params)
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
        return jax.tree.flatten(self.state.optimizer_state, is_leaf=_is_arrays_by_name)


def _is_arrays_by_name(node: Any) -> bool:
    """Some optimizers keep states of their own in a dictionary."""
    return isinstance(node, dict) and all(
        isinstance(name, str) and (hasattr(child, "shape") or _is_arrays_by_name(child))
        for name, child in node.items()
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
    return {name: np.shape(leaf) for name, leaf in flatten_dict(tree, sep="/").items()}
