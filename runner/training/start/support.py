"""Refuses a distribution of returns whose support cannot hold the environment's."""

import contextlib

import numpy as np

from agents import RainbowAgent
from replay.errors import SettingError
from runner.envs.factory import EnvFactory
from runner.envs.vector import episode_ends

_PROBE_STEPS = 256


def require_fit(agent: object, envs: EnvFactory) -> None:
    """Checks a support that lies on one side of 0 against the rewards of some random play."""
    if not isinstance(agent, RainbowAgent):
        return
    low, high = agent.support[[0, -1]]
    if low < 0 < high:
        return
    total = _random_play_reward(envs)
    if total < 0 <= low or high <= 0 < total:
        sign, end = ("negative", "vmin") if total < 0 else ("positive", "vmax")
        raise SettingError(
            f"{envs.name} gives {sign} returns, which the agent's support of [{low:g}, {high:g}] "
            f"cannot hold. Bind a {sign} {type(agent).__name__}.{end}."
        )


def _random_play_reward(envs: EnvFactory) -> float:
    total = 0.0
    with contextlib.closing(envs.vector(1)) as env:
        env.seed(np.random.SeedSequence(0))
        env.reset()
        for action in np.random.default_rng(0).integers(envs.num_actions, size=_PROBE_STEPS):
            _, (reward,), dones, infos = env.step([action])
            total += float(reward)
            if np.any(episode_ends(dones, infos)):
                env.reset([False])
    return total
