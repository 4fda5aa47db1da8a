"""A network: a perceptron whose features are scaled to unit length."""

import math

import gin
import jax
import jax.numpy as jnp
from flax import linen as nn

from agents import NetworkOutput


@gin.configurable
class UnitFeatureNetwork(nn.Module):
    output_shape: tuple[int, ...]  # Set by the agent: (actions,) for DQN, (actions, atoms) for C51.
    width: int = 128

    @nn.compact
    def __call__(self, states: jax.Array) -> NetworkOutput:
        x = states.reshape(len(states), -1)
        activations = {}
        for name in ("first", "second"):
            x = activations[name] = nn.relu(nn.Dense(self.width, name=name)(x))
        features = x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-8)
        outputs = nn.Dense(math.prod(self.output_shape), name="head")(features)
        return NetworkOutput(outputs.reshape(-1, *self.output_shape), features, activations)
