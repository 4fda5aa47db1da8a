"""The networks: Mnih et al.'s convolutions for pixels, and a perceptron for vectors."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from agents.protocols import NetworkOutput
from agents.settings import PositiveCount, configurable
from replay.errors import SettingError

_SET_BY_AGENT = ("output_shape", "parent", "name")


@configurable(fixed=_SET_BY_AGENT)
class NatureNetwork(nn.Module):
    """Three convolutions and a dense layer. The padding is SAME, as in Dopamine."""

    output_shape: tuple[int, ...]
    hidden_units: PositiveCount = 512

    @nn.nowrap
    def initializer(self) -> nn.initializers.Initializer:
        return nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        if states.ndim < 4:
            raise SettingError(
                f"{type(self).__name__} needs images, not observations of {states.shape[1:-1]}. "
                "Bind the agent's network to @MLPNetwork, as dqn_cartpole.gin does."
            )
        init = self.initializer()
        activations = {}
        x = states.reshape(*states.shape[:3], -1).astype(jnp.float32) / 255
        for index, (channels, size, stride) in enumerate([(32, 8, 4), (64, 4, 2), (64, 3, 1)]):
            layer = nn.Conv(channels, (size, size), stride, kernel_init=init, name=f"conv_{index}")
            x = activations[f"conv_{index}"] = nn.relu(layer(x))
        layer_0 = nn.Dense(self.hidden_units, kernel_init=init, name="dense_0")
        x = activations["dense_0"] = nn.relu(layer_0(x.reshape(len(x), -1)))
        return NetworkOutput(_head(x, self.output_shape, init), x, activations)


@configurable(fixed=_SET_BY_AGENT)
class RainbowNetwork(NatureNetwork):
    """The same layers, from the smaller initial weights of Dopamine's distributional agents."""

    @nn.nowrap
    def initializer(self) -> nn.initializers.Initializer:
        return nn.initializers.variance_scaling(1 / math.sqrt(3), "fan_in", "uniform")


@configurable(fixed=_SET_BY_AGENT)
class MLPNetwork(nn.Module):
    """Dense layers. With `input_bounds`, a pair (lows, highs), inputs are rescaled to [-1, 1]."""

    output_shape: tuple[int, ...]
    num_layers: PositiveCount = 2
    hidden_units: PositiveCount = 512
    input_bounds: Sequence[Sequence[float]] | None = None

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        init = nn.initializers.xavier_uniform()
        activations = {}
        x = states.astype(jnp.float32)
        if self.input_bounds is not None:
            x = _rescale(x, self.input_bounds)
        x = x.reshape(len(x), -1)
        for index in range(self.num_layers):
            layer = nn.Dense(self.hidden_units, kernel_init=init, name=f"dense_{index}")
            x = activations[f"dense_{index}"] = nn.relu(layer(x))
        return NetworkOutput(_head(x, self.output_shape, init), x, activations)


def _head(
    features: jax.Array, shape: tuple[int, ...], init: nn.initializers.Initializer
) -> jax.Array:
    return nn.Dense(math.prod(shape), kernel_init=init, name="head")(features).reshape(-1, *shape)


def _rescale(states: jax.Array, bounds: Sequence[Sequence[float]]) -> jax.Array:
    size = math.prod(states.shape[1:-1])
    is_pair = [np.shape(side) for side in bounds] == [(size,)] * 2 if np.iterable(bounds) else False
    if not is_pair or not np.less(bounds[0], bounds[1]).all():
        raise SettingError(
            f"MLPNetwork.input_bounds must be None, or a pair (lows, highs) of {size} numbers each."
        )
    low, high = jnp.asarray(bounds, jnp.float32).reshape(2, *states.shape[1:-1], 1)
    return 2 * (states - low) / (high - low) - 1
