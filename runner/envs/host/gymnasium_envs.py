"""A run's Gymnasium environments, held to Gymnasium's contract."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from replay.errors import SettingError
from runner.envs.host.actions import for_agents, for_environments, random_actions
from runner.envs.host.observations import ObservationReader
from runner.envs.host.wrappers import Env, Normalizers, layers
from runner.envs.vector import (
    OWN_INFO,
    UNNORMALIZED_REWARD,
    SerialVectorEnv,
    StepResult,
    episode_ends,
)

_PROBE_EPISODES, _PROBE_STEPS = 8, 12


class GymnasiumEnvs:
    """A `VectorEnv` whose observations are checked arrays, and whose discrete actions count from 0.

    With `as_trees`, an observation that is a dictionary or a tuple is not flattened.
    """

    def __init__(self, envs: Sequence[Any], *, as_trees: bool = False) -> None:
        first = envs[0]
        if not isinstance(first, gymnasium.Env):
            raise SettingError(
                f"Runner.create_environment_fn must return a gymnasium.Env, or an environment with "
                f"gymnax's interface, not {first!r}."
            )
        self.action_space = for_agents(first.action_space, first.unwrapped)
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise SettingError(
                f"Runner.create_environment_fn returns the same {type(first.unwrapped).__name__} "
                "more than once, so its episodes would run into each other. "
                "Make a new environment in each call."
            )
        self.num_envs = len(envs)
        self.normalizers = [Normalizers(env) for env in envs]
        self._read = ObservationReader(first.observation_space, first.unwrapped, as_trees=as_trees)
        self.observation_space = self._read.space
        self._envs = SerialVectorEnv(envs)
        self._observations: list[Any] = [None] * self.num_envs

    def step(self, actions: Any) -> StepResult:
        actions = for_environments(actions, self._envs.action_space)
        observations, rewards, dones, own = self._envs.step(actions)
        self._observations = list(map(self._read, observations))
        infos = [{**info, OWN_INFO: info} for info in own]
        for info, normalizers in zip(infos, self.normalizers, strict=True):
            if (reward := normalizers.take_reward()) is not None:
                info[UNNORMALIZED_REWARD] = reward
        return list(self._observations), rewards, dones, infos

    def reset(self, mask: Any = None, *, seeds: Sequence[int | None] | None = None) -> list[Any]:
        for index, observation in enumerate(self._envs.reset(mask, seeds=seeds)):
            if mask is None or not mask[index]:
                self._observations[index] = self._read(observation)
                self.normalizers[index].take_reward()  # A wrapper may take steps in its reset.
        return list(self._observations)

    def close(self) -> None:
        self._envs.close()


def refuse_hidden_state(create: Callable[[], Env], *, in_rewards: bool) -> None:
    """Refuses an environment that a seeded reset does not bring back to how it was when new.

    Evaluation makes new environments, and would score the agent on other games than it learned.
    An environment that is merely random, whatever its seed, passes: its copies differ too.
    """

    def when_new_and_used(env: Env) -> list[np.ndarray]:
        with contextlib.closing(GymnasiumEnvs([env])) as envs:
            envs.normalizers[0].freeze()  # Their state is saved.
            return [_random_play(envs, in_rewards) for _ in range(2)]

    new, used = when_new_and_used(env := create())
    if _agree(new, used):
        return
    if all(all(map(_agree, (new, used), when_new_and_used(create()))) for _ in range(2)):
        suspects = [type(layer) for layer in (*layers(env), env.unwrapped)]
        names = [kind.__name__ for kind in suspects if not kind.__module__.startswith("gymnasium.")]
        raise SettingError(
            f"{' or '.join(names) or env} keeps state that reset(seed=...) does not clear, so "
            "evaluation and a resumed run would not play the environment that the agent learned. "
            "Clear it there, and draw random numbers from self.np_random. For running statistics, "
            "use gymnasium.wrappers.NormalizeObservation or NormalizeReward, which are saved."
        )


def _random_play(envs: GymnasiumEnvs, with_rewards: bool) -> np.ndarray:
    """The same actions from the same seed each time. Returns all that they led to, flattened."""
    rng, seen = np.random.default_rng(0), []
    for episode in range(_PROBE_EPISODES):
        seen += envs.reset(seeds=[None if episode else 0])
        for action in random_actions(envs.action_space, _PROBE_STEPS, rng):
            observations, rewards, dones, infos = envs.step([action])
            seen += [*observations, np.array(rewards if with_rewards else [], np.float32)]
            if np.any(episode_ends(dones, infos)):
                break
    return np.concatenate(seen, axis=None)


def _agree(play: np.ndarray, other: np.ndarray) -> bool:
    return play.shape == other.shape and np.allclose(play, other, equal_nan=True)
