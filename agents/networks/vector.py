"""Networks for observations that are vectors."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from agents.networks.base import SET_BY_AGENT, Activations, Network
from agents.protocols import NetworkOutput
from agents.settings import PositiveCount, configurable
from replay.errors import SettingError

_MOST_FOURIER_TERMS = 1_000_000


@configurable(fixed=SET_BY_AGENT)
class MLPNetwork(Network):
    """A network of dense layers.

    With `input_bounds`, a pair (lows, highs), its inputs are rescaled to [-1, 1].
    """

    num_layers: PositiveCount = 2
    hidden_units: PositiveCount = 512
    input_bounds: Sequence[Sequence[float]] | None = None

    def torso(self, states: jax.Array, activations: Activations) -> jax.Array:
        x = _as_vectors(self, states).astype(self.compute_dtype)
        for _ in range(self.num_layers - 1):
            x = self.hidden(x, activations)
        return x

    @nn.nowrap
    def hidden_layer(self) -> str:
        return f"dense_{self.num_layers - 1}"


@configurable(fixed=("output_shape", "parent", "name"))
class FourierNetwork(nn.Module):
    """A linear function of the Fourier basis (Konidaris et al. 2011) of inputs in [0, 1]."""

    output_shape: tuple[int, ...]
    order: PositiveCount = 3  # The highest frequency of each input.
    input_bounds: Sequence[Sequence[float]] | None = None

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        x = _as_vectors(self, states)
        x = x if self.input_bounds is None else (x + 1) / 2
        if x.shape[1] * math.log(self.order + 1) > math.log(_MOST_FOURIER_TERMS):
            raise SettingError(
                f"FourierNetwork.order is {self.order}, and with {x.shape[1]:,} inputs that makes "
                f"more than {_MOST_FOURIER_TERMS:,} features."
            )
        frequencies = np.indices([self.order + 1] * x.shape[1]).reshape(x.shape[1], -1)[:, 1:]
        features = jnp.cos(jnp.pi * x @ frequencies)
        initializer = nn.initializers.xavier_uniform()
        head = nn.Dense(math.prod(self.output_shape), False, kernel_init=initializer, name="head")
        outputs = head(features).reshape(-1, *self.output_shape)
        return NetworkOutput(outputs, features, {"basis": features})


def _as_vectors(network: MLPNetwork | FourierNetwork, states: jax.Array) -> jax.Array:
    """Inputs [B, n], rescaled to [-1, 1] if the network has `input_bounds`."""
    states, bounds = states.astype(jnp.float32), network.input_bounds
    if bounds is None:
        return states.reshape(len(states), -1)
    size = math.prod(states.shape[1:-1])
    is_pair = [np.shape(side) for side in bounds] == [(size,)] * 2 if np.iterable(bounds) else False
    if not is_pair or not np.less(bounds[0], bounds[1]).all():
        raise SettingError(
            f"{type(network).__name__}.input_bounds must be None, or a pair (lows, highs) "
            f"of {size} numbers each."
        )
    low, high = jnp.asarray(bounds, jnp.float32).reshape(2, *states.shape[1:-1], 1)
    return (2 * (states - low) / (high - low) - 1).reshape(len(states), -1)
