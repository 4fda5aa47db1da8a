"""A user's module: small parts that gin files in the tests import."""

import os
import signal

import gin
import gymnasium
import jax
import numpy as np
from flax import linen as nn

from agents import NetworkOutput


@gin.configurable
class SmallNetwork(nn.Module):
    """Sees every fourth pixel, so that tests on real Atari take seconds."""

    output_shape: tuple

    @nn.compact
    def __call__(self, states):
        pixels = states[:, ::4, ::4].reshape(len(states), -1) / 255
        features = nn.relu(nn.Dense(16, name="hidden")(pixels))
        outputs = nn.Dense(int(np.prod(self.output_shape)), name="head")(features)
        return NetworkOutput(
            outputs.reshape(-1, *self.output_shape), features, {"hidden": features}
        )


class Signaller(gymnasium.Wrapper):
    """Sends this process a signal when all such environments have taken `countdown` steps."""

    countdown = None
    number = signal.SIGTERM

    def step(self, action):
        if Signaller.countdown is not None:
            Signaller.countdown -= 1
            if Signaller.countdown == 0:
                Signaller.countdown = None
                os.kill(os.getpid(), Signaller.number)
        return super().step(action)


@gin.configurable
def signalling_cartpole(noisy=False):
    env = Signaller(gymnasium.make("CartPole-v1"))
    if not noisy:
        return env
    unseeded = np.random.default_rng()
    return gymnasium.wrappers.TransformObservation(
        env, lambda x: x + unseeded.random(4, np.float32), env.observation_space
    )


@gin.configurable
def normalised_cartpole():
    return gymnasium.wrappers.NormalizeReward(gymnasium.make("CartPole-v1"))


@gin.configurable
def scaled(x, scale=1.0):
    return x * scale


@gin.configurable
class ScaledNetwork(nn.Module):
    output_shape: tuple

    @nn.compact
    def __call__(self, states):
        features = states.reshape(len(states), -1)
        return NetworkOutput(scaled(nn.Dense(*self.output_shape)(features)), features, {})


@gin.configurable
def broken_environment():
    raise ZeroDivisionError("a fault in the user's own code")


@gin.configurable
def doubled_cartpole():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: 2 * r)


@gin.configurable
class Spoiler:
    """An intervention that makes the weights NaN."""

    def __init__(self, period):
        self.period = period

    def __call__(self, state, occasion):
        return state._replace(params=jax.tree.map(lambda w: w * np.nan, state.params))
