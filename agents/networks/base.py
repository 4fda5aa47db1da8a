"""The base class of the networks. A subclass gives the torso, and `Network` the later layers."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy.typing as npt
from flax import linen as nn

from agents.changes import Changes
from agents.networks import cpu_gradients, images, layers
from agents.protocols import NetworkOutput
from agents.settings import Count, Decay, Positive, PositiveCount, check_fields
from replay.errors import SettingError

SET_BY_AGENT = ("output_shape", "image_format", "parent", "name")
Activations = dict[str, jax.Array]


class Network(nn.Module):
    """A torso, a hidden layer and a head, from states [B, *frame_shape, stack_size].

    Given quantile `fractions` [B, L] in [0, 1], it is an implicit quantile network (Dabney et al.
    2018). Its outputs are then [B, *output_shape, L], and its features the mean over L.
    """

    output_shape: tuple[int, ...]
    _: dataclasses.KW_ONLY
    layer_norm: bool = False  # Apply LayerNorm before each ReLU.
    # Apply BatchNorm before each ReLU. Acting and the target use running statistics.
    batch_norm: bool = False
    dropout: Annotated[Decay, Changes.ON_FORK] = 0.0  # The share of features that an update drops.
    renormalize: bool = False  # The torso's output is rescaled to [0, 1], state by state.
    dueling: bool = False  # The head adds a state's value to its actions' advantages.
    noisy: bool = False  # Dense layers add noise, except in evaluation.
    noise_sigma: Positive = 0.1  # The noise's initial scale is this over the root of the fan-in.
    num_cosines: PositiveCount = 64  # The number of cosines in IQN's embedding.
    first_cosine: Count = 1  # The lowest multiple of pi among those cosines' frequencies.
    # The type of the activations. Weights stay float32.
    compute_dtype: Annotated[Literal["float32", "bfloat16"], Changes.ON_FORK] = "float32"
    image_format: images.ImageFormat = images.BYTES
    if TYPE_CHECKING:  # Each subclass has its own default, and place among its arguments.
        hidden_units: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.layer_norm and self.batch_norm:
            raise SettingError(f"{type(self).__name__} takes layer_norm or batch_norm, not both.")
        super().__post_init__()

    def initializer(self) -> layers.Initializer:
        return nn.initializers.xavier_uniform()

    def torso(self, states: jax.Array, activations: Activations) -> jax.Array:
        """Returns the torso's output [B, ...] in `compute_dtype`, and fills in `activations`."""
        raise NotImplementedError

    @nn.compact
    def __call__(self, states: jax.Array, fractions: Any = None) -> NetworkOutput:
        activations: Activations = {}
        latent = self.rescale(self.torso(states, activations))
        self.sow("intermediates", "latent", latent)
        x = latent.reshape(len(states), -1)
        if fractions is not None:
            x = (x[:, None] * self._embed(fractions, x.shape[-1])).reshape(fractions.size, -1)
        x = self.hidden(x, activations)
        kept = nn.Dropout(self.dropout, deterministic=not self.has_rng(layers.DROPOUT))(x)
        outputs, features = self.head(kept).astype(jnp.float32), x.astype(jnp.float32)
        if fractions is not None:
            outputs = jnp.moveaxis(outputs.reshape(*fractions.shape, *self.output_shape), 1, -1)
            features = features.reshape(*fractions.shape, -1).mean(axis=1)
        for name, values in activations.items():
            if len(values) != len(states):  # One row for each fraction.
                values = values.reshape(len(states), -1, values.shape[-1])
            activations[name] = values.astype(jnp.float32)
        return NetworkOutput(outputs, features, activations)

    def inputs(self, states: jax.Array) -> jax.Array:
        """Images [B, H, W, C] in [0, 1], for a convolutional torso."""
        return self.image_format.as_images(states, self.compute_dtype, type(self).__name__)

    def rescale(self, latent: jax.Array) -> jax.Array:
        """The torso's output [B, ...] as the hidden layer takes it."""
        if not self.renormalize:
            return latent
        flat = latent.reshape(len(latent), -1)
        low, high = flat.min(axis=1, keepdims=True), flat.max(axis=1, keepdims=True)
        return ((flat - low) / (high - low + 1e-5)).reshape(latent.shape)

    def project(self, latent: jax.Array) -> jax.Array:
        """From a rescaled output of the torso to the hidden layer, before its ReLU and noise."""
        weights: Any = self.get_variable("params", self.hidden_layer())
        if not weights:
            raise SettingError(f"{type(self).__name__} has no hidden layer to project through.")
        kernel, bias = (weights[name].astype(latent.dtype) for name in ("kernel", "bias"))
        return cpu_gradients.matmul(latent.reshape(len(latent), -1), kernel) + bias

    @nn.nowrap
    def hidden_layer(self) -> str:
        """The name of the first layer after the torso."""
        return "dense_0"

    def hidden(self, x: jax.Array, activations: Activations) -> jax.Array:
        """Applies the hidden layer, whose activations are the features."""
        name = f"dense_{sum(name.startswith('dense_') for name in activations)}"
        return self.activate(name, self.dense(name, self.hidden_units)(x), activations)

    def head(self, features: jax.Array) -> jax.Array:
        return self.outputs(features, features)

    def outputs(self, features: jax.Array, value_features: jax.Array) -> jax.Array:
        """The outputs [B, *output_shape]; with `dueling`, the sum of Wang et al. (2016)."""
        outputs = self.dense("head", math.prod(self.output_shape))(features)
        outputs = outputs.reshape(-1, *self.output_shape)
        if not self.dueling:
            return outputs
        values = self.dense("value_head", math.prod(self.output_shape[1:]))(value_features)
        return values.reshape(outputs[:, :1].shape) + (outputs - outputs.mean(1, keepdims=True))

    def dense(self, name: str, units: int) -> nn.Module:
        if self.noisy:
            return layers.NoisyDense(units, self.noise_sigma, name=name)
        return layers.Dense(units, self.initializer(), name=name)

    def activate(self, name: str, x: jax.Array, activations: Activations) -> jax.Array:
        if self.normalises(name):
            x = nn.LayerNorm(dtype=x.dtype, name=f"{name}_norm")(x)
        elif self.batch_norm:
            is_learning = self.is_mutable_collection("batch_stats")
            x = nn.BatchNorm(not is_learning, dtype=x.dtype, name=f"{name}_norm")(x)
        activations[name] = nn.relu(x)
        return activations[name]

    def normalises(self, layer: str) -> bool:
        return self.layer_norm

    @nn.nowrap
    def next_layers(self, layer: str) -> list[str]:
        """The layers that a hidden layer feeds, if not just the next one or the heads."""
        return []

    def _embed(self, fractions: jax.Array, units: int) -> jax.Array:
        multiples = self.first_cosine + jnp.arange(self.num_cosines)
        cosines = jnp.cos(multiples * jnp.pi * fractions[..., None])
        layer = layers.Dense(units, self.initializer(), name="embedding")
        return nn.relu(layer(cosines.astype(self.compute_dtype)))


def is_head(layer: str) -> bool:
    """Whether a layer of this name reads the features and gives outputs."""
    return layer.endswith("head")


def for_observations(
    network: nn.Module,
    shape: Sequence[int],
    dtype: npt.DTypeLike,
    pixel_range: Sequence[float] | None,
    channels_first: bool | None,
) -> nn.Module:
    """Returns `network` with the format of its images set.

    A format that is not given follows from the shape and dtype.
    """
    if not isinstance(network, Network) or len(shape) < 2:
        return network
    image_format = images.ImageFormat(
        tuple(pixel_range) if pixel_range else images.range_of(dtype),
        images.has_channels_first(shape) if channels_first is None else channels_first,
    )
    if image_format == network.image_format:
        return network
    return network.clone(image_format=image_format)
