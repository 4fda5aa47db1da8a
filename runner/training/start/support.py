"""Refuses a distribution of returns whose support cannot hold the environment's.

Where rewards are clipped, and on Atari, the support is part of a published protocol that lets
returns pass its ends. There only its sign is checked.
"""

import contextlib
import math

import numpy as np

from agents import RainbowAgent
from replay.core.transitions import TERMINAL
from replay.errors import SettingError
from runner.envs import gym_lib
from runner.envs.factory import EnvFactory
from runner.envs.host.actions import random_actions
from runner.envs.vector import UNNORMALIZED_REWARD, episode_ends

_PROBE_STEPS, _SIGN_PROBE_STEPS = 1_000, 256
_RECENT_STEPS = 20_000  # Of each environment.
_MOST_CUT_OFF = 0.1  # The share of the returns' total size that training may lose to the ends.


def require_fit(agent: object, envs: EnvFactory, cap: int) -> None:
    """Checks the support against a known task's returns, or else against those of random play.

    `cap` is the most steps in an episode.
    """
    if not isinstance(agent, RainbowAgent):
        return
    if agent.clip_rewards or envs.clips_rewards:
        _require_sign(agent, envs)
        return
    known = _known_returns(envs, float(np.sum(agent.gamma ** np.arange(min(cap, 10**6)))))
    returns = np.array(known or _discounted(*_random_play(envs, _PROBE_STEPS, cap), agent.gamma))
    low, high = agent.support[[0, -1]]
    if _cut_off(returns, agent).max() > (high - low) / (agent.num_atoms - 1) / 2:  # Half an atom.
        raise SettingError(f"{_misfit(agent, envs, returns)}.")


def require_recent_fit(agent: object, envs: EnvFactory, steps: int) -> None:
    """Stops a run if its last so many `steps` show that the support is far too narrow.

    A rare return past an end changes the values little, and is no reason to lose a run.
    """
    if not isinstance(agent, RainbowAgent) or agent.clip_rewards or envs.clips_rewards:
        return
    if agent.dataset or _known_returns(envs, 1):
        return
    rows = agent.replay.row_store
    slots = agent.replay.latest_steps(min(steps // agent.num_envs, _RECENT_STEPS))
    # Between two steps of one episode there is no row, unless the ring wraps around.
    gaps = (np.diff(slots, axis=0, append=slots[-1:]) - 1) % (len(rows.kinds) // slots.shape[1])
    ends = (rows.kinds[slots] == TERMINAL) | (gaps != 0)
    returns = _discounted(rows.columns["reward"][slots], ends, agent.gamma)
    if _cut_off(returns, agent).sum() > _MOST_CUT_OFF * np.abs(returns).sum():
        raise SettingError(
            f"The run has stopped, since its values would be wrong. {_misfit(agent, envs, returns)}"
            ", and train in another base_dir. This run keeps its last save."
        )


def _known_returns(envs: EnvFactory, horizon: float) -> tuple[float, float] | None:
    has_usual_rewards = envs.reward_range is not None
    return gym_lib.return_range(envs.name.split("-")[0], horizon) if has_usual_rewards else None


def _cut_off(returns: np.ndarray, agent: RainbowAgent) -> np.ndarray:
    """How far each return lies outside the support."""
    return np.abs(returns - returns.clip(*agent.support[[0, -1]]))


def _misfit(agent: RainbowAgent, envs: EnvFactory, returns: np.ndarray) -> str:
    (low, high), owner = agent.support[[0, -1]], type(agent).__name__
    least, most = returns.min(), returns.max()
    advice = [f"{owner}.vmin to {math.floor(least)} or less"] * bool(least < low)
    advice += [f"{owner}.vmax to {math.ceil(most)} or more"] * bool(most > high)
    return (
        f"{envs.name} gives discounted returns from {least:.4g} to {most:.4g}, which the agent's "
        f"support of [{low:g}, {high:g}] cannot hold. Bind {' and '.join(advice)}"
    )


def _require_sign(agent: RainbowAgent, envs: EnvFactory) -> None:
    low, high = agent.support[[0, -1]]
    if low < 0 < high:
        return
    total = _random_play(envs, _SIGN_PROBE_STEPS, math.inf)[0].sum()
    if total < 0 <= low or high <= 0 < total:
        sign, end = ("negative", "vmin") if total < 0 else ("positive", "vmax")
        raise SettingError(
            f"{envs.name} gives {sign} returns, which the agent's support of [{low:g}, {high:g}] "
            f"cannot hold. Bind a {sign} {type(agent).__name__}.{end}."
        )


def _discounted(rewards: np.ndarray, ends: np.ndarray, gamma: float) -> np.ndarray:
    """Each step's return up to its episode's end, or up to the last step. All are [T, ...]."""
    returns = np.zeros((len(rewards) + 1, *rewards.shape[1:]))
    for t in reversed(range(len(rewards))):
        returns[t] = rewards[t] + gamma * ~ends[t] * returns[t + 1]
    return returns[:-1]


def _random_play(envs: EnvFactory, steps: int, cap: float) -> tuple[np.ndarray, np.ndarray]:
    """The rewards [T] that an agent would learn from, and where episodes ended."""
    rewards, ends, length = np.zeros(steps), np.zeros(steps, bool), 0
    with contextlib.closing(envs.vector(1)) as env:
        env.seed(np.random.SeedSequence(0))
        env.reset()
        for t, action in enumerate(
            random_actions(envs.action_space, steps, np.random.default_rng(0))
        ):
            _, (rewards[t],), dones, infos = env.step([action])
            length += 1
            if np.any(episode_ends(dones, infos)) or length >= cap:
                env.reset([False])
                ends[t], length = True, 0
    # NormalizeReward's first rewards are huge, until it has learned their scale.
    start = steps // 2 if UNNORMALIZED_REWARD in infos[0] else 0
    return rewards[start:], ends[start:]
