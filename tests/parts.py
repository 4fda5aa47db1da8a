"""A user's module: small parts that gin files in the tests import."""

import os
import signal

import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from agents import NetworkOutput
from runner.envs.gym_lib import create_gym_environment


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
def wrapped_environment():
    return gymnasium.Wrapper(create_gym_environment())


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


class Corridor:
    """Has gymnax's interface. Action 1 moves on by one or two places, and place 5 is the end."""

    name, default_params = "Corridor", {"limit": 6}

    def action_space(self, params):
        return gymnasium.spaces.Discrete(2)

    def observation_space(self, params):
        return gymnasium.spaces.Box(0, 9, (2,))

    def reset(self, key, params):
        state = {"place": 0, "time": 0, "key": jax.random.key(0)}
        return jnp.zeros(2), state

    def step(self, key, state, action, params):
        place = state["place"] + action * jax.random.randint(key, (), 1, 3)
        time, ended = state["time"] + 1, place >= 5
        is_cut = time >= params["limit"]
        final = jnp.array([place, time], float)
        goes_on = ~(ended | is_cut)
        state = state | {"place": place * goes_on, "time": time * goes_on}
        info = {"final_observation": final, "time": time}
        return final * goes_on, state, 0.1 * action, ended, is_cut, info


@gin.configurable
def corridor(limit=6):
    return Corridor(), {"limit": limit}


@gin.configurable
class SeedSpoiler(Spoiler):
    """Spoils the runs whose first random number for it is below `chance`."""

    def __init__(self, period, chance):
        self.period, self.chance = period, chance

    def __call__(self, state, occasion):
        is_spoilt = occasion.step == self.period and occasion.rng.random() < self.chance
        return super().__call__(state, occasion) if is_spoilt else state
