"""An algorithm as pure functions: how to initialise it, score a batch, and take a gradient step."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from agents.backend.convolutions import in_fast_layout
from agents.networks.layers import NOISE
from agents.protocols import BoundNetwork, LearnerState, Loss, NetworkOutput

# Far from the small numbers that splitting the same key in a loss folds in.
_ONLINE_NOISE, _TARGET_NOISE = 2**31 - 1, 2**31 - 2


class UpdateResult(NamedTuple):
    losses: Any  # [B], before importance weights.
    metrics: dict[str, Any]  # Scalars, "loss" among them.


@dataclasses.dataclass(frozen=True)
class Algorithm:
    init: Callable[..., Any]  # A flax module's `init`,
    apply: Callable[..., Any]  # and its `apply`.
    loss: Loss
    optimizer: optax.GradientTransformation
    has_target: bool
    frozen: Collection[str] = ()  # The layers that nothing changes.

    def initial_state(self, key: jax.Array, inputs: tuple[jax.Array, ...]) -> LearnerState:
        key, init_key = jax.random.split(key)
        params = self.init(init_key, *inputs)["params"]
        target_params = jax.tree.map(jnp.copy, params) if self.has_target else {}
        return LearnerState(params, target_params, self.optimizer.init(params), key)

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
                output = self.apply({"params": params}, *inputs, rngs=rngs)
                calls[identity] = inputs, output  # The inputs are kept so that no id is reused.
            return calls[identity][1]

        return network

    def objective(
        self, params: Any, target_params: Any, batch: Any, weights: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, UpdateResult]:
        """The scalar that is minimised, under importance weights [B]."""
        params = self.keeping_frozen(params, jax.lax.stop_gradient(params))
        online = self.bind(params, jax.random.fold_in(key, _ONLINE_NOISE))
        target = self.bind(
            target_params if self.has_target else jax.lax.stop_gradient(params),
            jax.random.fold_in(key, _TARGET_NOISE),
        )
        output = self.loss(online, target, batch, key)
        total = jnp.mean(weights * output.per_sample) + output.batch_term
        return total, UpdateResult(output.per_sample, {**output.metrics, "loss": total})

    def gradient_step(
        self, state: LearnerState, batch: Any, weights: jax.Array
    ) -> tuple[LearnerState, UpdateResult]:
        key, loss_key = jax.random.split(state.key)
        arguments = (state.params, state.target_params, batch, weights, loss_key)
        gradients, result = in_fast_layout(jax.grad(self.objective, has_aux=True), *arguments)
        steps, optimizer_state = self.optimizer.update(
            gradients, state.optimizer_state, state.params
        )
        params = self.keeping_frozen(optax.apply_updates(state.params, steps), state.params)
        return LearnerState(params, state.target_params, optimizer_state, key), result

    def keeping_frozen(self, params: Any, frozen: Any) -> Any:
        return {name: frozen[name] if name in self.frozen else params[name] for name in params}
