"""The networks. A subclass gives the torso, and `Network` adds the dense layer and the head."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from agents import layers
from agents.cpu_gradients import Padding
from agents.protocols import NetworkOutput
from agents.settings import Positive, PositiveCount, configurable
from replay.errors import SettingError

SET_BY_AGENT = ("output_shape", "parent", "name")
_MOST_FOURIER_TERMS = 1_000_000
Activations = dict[str, jax.Array]


class Network(nn.Module):
    """Given `levels` [B, L] in [0, 1], it is an implicit quantile network (Dabney et al. 2018).

    Its outputs are then [B, *output_shape, L], and its features the mean over the levels.
    """

    output_shape: tuple[int, ...]
    _: dataclasses.KW_ONLY
    layer_norm: bool = False  # Before each ReLU.
    dueling: bool = False  # A value and advantages, from one shared layer.
    noisy: bool = False  # Dense layers add noise, except in evaluation.
    noise_sigma: Positive = 0.1  # Its first size, times the root of the fan-in.
    num_cosines: PositiveCount = 64  # In IQN's embedding.
    compute_dtype: Literal["float32", "bfloat16"] = "float32"  # Weights stay float32.
    if TYPE_CHECKING:  # Each subclass has its own default, and place among its arguments.
        hidden_units: int = dataclasses.field(init=False)

    def initializer(self) -> layers.Initializer:
        return nn.initializers.xavier_uniform()

    def torso(self, states: jax.Array, activations: Activations) -> jax.Array:
        """From states to [B, ...] in `compute_dtype`. It records each hidden layer."""
        raise NotImplementedError

    @nn.compact
    def __call__(self, states: jax.Array, levels: jax.Array | None = None) -> NetworkOutput:
        activations: Activations = {}
        x = self.torso(states, activations).reshape(len(states), -1)
        if levels is not None:
            x = (x[:, None] * self._embed(levels, x.shape[-1])).reshape(levels.size, -1)
        x = self.hidden(x, activations)
        outputs, features = self.head(x).astype(jnp.float32), x.astype(jnp.float32)
        if levels is not None:
            outputs = jnp.moveaxis(outputs.reshape(*levels.shape, *self.output_shape), 1, -1)
            features = features.reshape(*levels.shape, -1).mean(axis=1)
        for name, values in activations.items():
            if len(values) != len(states):  # One row for each level.
                values = values.reshape(len(states), -1, values.shape[-1])
            activations[name] = values.astype(jnp.float32)
        return NetworkOutput(outputs, features, activations)

    def hidden(self, x: jax.Array, activations: Activations) -> jax.Array:
        """The layer whose activations are the features."""
        name = f"dense_{sum(name.startswith('dense_') for name in activations)}"
        return self.activate(name, self.dense(name, self.hidden_units)(x), activations)

    def head(self, features: jax.Array) -> jax.Array:
        outputs = self.dense("head", math.prod(self.output_shape))(features)
        outputs = outputs.reshape(-1, *self.output_shape)
        if not self.dueling:
            return outputs
        values = self.dense("value_head", math.prod(self.output_shape[1:]))(features)
        return with_values(outputs, values)

    def dense(self, name: str, units: int) -> nn.Module:
        if self.noisy:
            return layers.NoisyDense(units, self.noise_sigma, name=name)
        return layers.Dense(units, self.initializer(), name=name)

    def activate(self, name: str, x: jax.Array, activations: Activations) -> jax.Array:
        if self.normalises(name):
            x = nn.LayerNorm(dtype=x.dtype, name=f"{name}_norm")(x)
        activations[name] = nn.relu(x)
        return activations[name]

    def normalises(self, layer: str) -> bool:
        return self.layer_norm

    @nn.nowrap
    def readers(self, layer: str) -> list[str]:
        """The layers that a hidden layer feeds, if not just the next one or the heads."""
        return []

    def _embed(self, levels: jax.Array, units: int) -> jax.Array:
        cosines = jnp.cos(jnp.arange(1, self.num_cosines + 1) * jnp.pi * levels[..., None])
        layer = layers.Dense(units, self.initializer(), name="embedding")
        return nn.relu(layer(cosines.astype(self.compute_dtype)))


def is_head(layer: str) -> bool:
    """Whether a layer of this name reads the features and gives outputs."""
    return layer.endswith("head")


def with_values(advantages: jax.Array, values: jax.Array) -> jax.Array:
    """The dueling sum (Wang et al. 2016) of advantages [B, A, ...] and flat values [B, n]."""
    centred = advantages - advantages.mean(axis=1, keepdims=True)
    return values.reshape(centred[:, :1].shape) + centred


def as_images(network: Network, states: jax.Array) -> jax.Array:
    """From states [B, H, W, ...] to [B, H, W, C] in [0, 1]."""
    if states.ndim < 4:
        raise SettingError(
            f"{type(network).__name__} needs images, not observations of {states.shape[1:-1]}. "
            "Bind the agent's network to @MLPNetwork, as dqn_cartpole.gin does."
        )
    return states.reshape(*states.shape[:3], -1).astype(network.compute_dtype) / 255


@configurable(fixed=SET_BY_AGENT)
class NatureNetwork(Network):
    """Mnih et al.'s three convolutions, with Dopamine's SAME padding.

    Each of `convolutions` is (channels, size, stride), and `width` multiplies the channels.
    """

    hidden_units: PositiveCount = 512
    _: dataclasses.KW_ONLY
    convolutions: Sequence[Sequence[int]] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    width: PositiveCount = 1
    padding: Padding = "SAME"

    def inputs(self, states: jax.Array) -> jax.Array:
        return as_images(self, states)

    def torso(self, states: jax.Array, activations: Activations) -> jax.Array:
        x, name = self.inputs(states), type(self).__name__
        for index, (channels, size, stride) in enumerate(_triples(name, self.convolutions)):
            if self.padding == "VALID" and size > min(x.shape[1:3]):
                raise SettingError(
                    f"{name}.convolutions leave nothing of frames of {states.shape[1:3]}."
                )
            shape = (channels * self.width, size, stride, self.padding)
            layer = layers.Conv(*shape, self.initializer(), name=f"conv_{index}")
            x = self.activate(f"conv_{index}", layer(x), activations)
        return x


@configurable(fixed=SET_BY_AGENT)
class RainbowNetwork(NatureNetwork):
    """The same layers, from the smaller initial weights of Dopamine's distributional agents."""

    def initializer(self) -> layers.Initializer:
        return nn.initializers.variance_scaling(1 / math.sqrt(3), "fan_in", "uniform")


@configurable(fixed=SET_BY_AGENT)
class MotionNetwork(NatureNetwork):
    """A small network that is shown what moves, and so need not learn to ignore the scenery."""

    hidden_units: PositiveCount = 128
    _: dataclasses.KW_ONLY
    convolutions: Sequence[Sequence[int]] = ((16, 4, 2), (32, 4, 2))
    padding: Padding = "VALID"
    gain: Positive = 8.0  # Multiplies the inputs.

    def inputs(self, states: jax.Array) -> jax.Array:
        """The changes between frames, and the latest frame less each of its rows' mean."""
        frames = as_images(self, states)
        # An Atari draws a line at a time, so the background is mostly one shade along a row.
        background = frames[..., -1:].mean(axis=2, keepdims=True)
        later = jnp.where(
            jnp.arange(frames.shape[-1]) == frames.shape[-1] - 1,
            background,
            jnp.roll(frames, -1, axis=-1),
        )
        return self.gain * (frames - later)

    def normalises(self, layer: str) -> bool:
        return self.layer_norm and layer.startswith("dense")  # It would amplify empty patches.


@configurable(fixed=SET_BY_AGENT)
class MLPNetwork(Network):
    """Dense layers. With `input_bounds`, a pair (lows, highs), inputs are rescaled to [-1, 1]."""

    num_layers: PositiveCount = 2
    hidden_units: PositiveCount = 512
    input_bounds: Sequence[Sequence[float]] | None = None

    def torso(self, states: jax.Array, activations: Activations) -> jax.Array:
        x = states.astype(jnp.float32)
        if self.input_bounds is not None:
            x = _rescale(self, x, self.input_bounds)
        x = x.reshape(len(x), -1).astype(self.compute_dtype)
        for _ in range(self.num_layers - 1):
            x = self.hidden(x, activations)
        return x


@configurable(fixed=SET_BY_AGENT)
class FourierNetwork(nn.Module):
    """Linear in the Fourier basis (Konidaris et al. 2011), of inputs rescaled to [0, 1]."""

    output_shape: tuple[int, ...]
    order: PositiveCount = 3  # The highest frequency of each input.
    input_bounds: Sequence[Sequence[float]] | None = None

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        x = states.astype(jnp.float32)
        if self.input_bounds is not None:
            x = (_rescale(self, x, self.input_bounds) + 1) / 2
        x = x.reshape(len(x), -1)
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


def _triples(owner: str, convolutions: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    table = np.array(convolutions, object)
    if table.shape[1:] != (3,) or not all(type(n) is int and n > 0 for n in table.flat):
        raise SettingError(
            f"{owner}.convolutions is {convolutions!r}, and must list (channels, size, stride) "
            "for each layer, as in ((32, 8, 4), (64, 4, 2))."
        )
    return convolutions


def _rescale(network: nn.Module, states: jax.Array, bounds: Sequence[Sequence[float]]) -> jax.Array:
    size = math.prod(states.shape[1:-1])
    is_pair = [np.shape(side) for side in bounds] == [(size,)] * 2 if np.iterable(bounds) else False
    if not is_pair or not np.less(bounds[0], bounds[1]).all():
        raise SettingError(
            f"{type(network).__name__}.input_bounds must be None, or a pair (lows, highs) "
            f"of {size} numbers each."
        )
    low, high = jnp.asarray(bounds, jnp.float32).reshape(2, *states.shape[1:-1], 1)
    return 2 * (states - low) / (high - low) - 1
