"""From the function that makes one environment to all that a run needs of them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from replay.errors import SettingError
from runner.envs.atari_lib import AtariEnv
from runner.envs.emulators import Emulators
from runner.envs.resumable import ResumableEnv
from runner.envs.vector import SerialVectorEnv

# Seeding reloads the ROM, which takes as long as 300 steps; but a resume replays every step since.
_ATARI_RESEED_STEPS = 5_000
_OTHER_RESEED_STEPS = 500  # Enough history to notice state that a seeded reset does not erase.


class _CheckedEnvs(SerialVectorEnv):
    """Environments whose first observations fit their space, into which an agent forces them."""

    def reset(self, mask: Any = None, *, seeds: Sequence[int | None] | None = None) -> list[Any]:
        observations = super().reset(mask, seeds=seeds)
        first, space = np.asarray(observations[0]), self.envs[0].observation_space
        problem = ""
        if first.squeeze().shape != tuple(size for size in space.shape if size != 1):
            problem = f"has the shape {first.shape}, and its observation_space {space.shape}"
        elif space.dtype.kind != "f" and (first.astype(space.dtype) != first).any():
            problem = f"has values that its observation_space's {space.dtype} cannot hold"
        if problem:
            raise SettingError(f"{self.envs[0]}: an observation {problem}. Correct the space.")
        return observations


class EnvFactory:
    def __init__(self, create: Callable[[], gymnasium.Env[Any, Any]]) -> None:
        self._create = create
        with contextlib.closing(self._one()) as env:
            self.observation_space, self.action_space = env.observation_space, env.action_space
            core = env.unwrapped
        self.num_actions = spaces.flatdim(self.action_space)
        self._bare_atari = env.protocol if type(env) is AtariEnv else None
        self._atari = core.protocol if isinstance(core, AtariEnv) else None
        self.is_atari = self._atari is not None
        self._id = core.spec.id if core.spec else None
        self.name = self._atari.game if self._atari else self._id or type(core).__name__
        self.frames_per_step = self._atari.frame_skip if self._atari else 1
        self.steps_per_second = (
            60 / self.frames_per_step if self._atari else core.metadata.get("render_fps", 30)
        )

    def describe(self) -> dict[str, Any]:
        return self._atari.describe() if self._atari else {"game": self.name}

    def vector(self, num_envs: int) -> ResumableEnv:
        reseed_after = _ATARI_RESEED_STEPS if self._atari else _OTHER_RESEED_STEPS
        if self._bare_atari:
            return ResumableEnv(Emulators(self._bare_atari, num_envs), reseed_after)
        return ResumableEnv(_CheckedEnvs([self._one() for _ in range(num_envs)]), reseed_after)

    def screens(self, seed: int, actions: Iterable[int]) -> Iterator[np.ndarray]:
        """Plays an episode again, and yields what a person would see: uint8 [height, width, 3]."""
        if self._bare_atari:
            with contextlib.closing(Emulators(self._bare_atari, 1, colour=True)) as emulators:
                yield emulators.reset(seeds=[seed])[0]
                yield from (emulators.step([action])[0][0] for action in actions)
            return
        with contextlib.closing(self._one()) as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise SettingError(f"{self.name} cannot draw itself, so there can be no video.")
            env.unwrapped.render_mode = "rgb_array"
            env.reset(seed=seed)
            yield np.asarray(env.unwrapped.render())
            for action in actions:
                env.step(action)
                yield np.asarray(env.unwrapped.render())

    def _one(self) -> gymnasium.Env[Any, Any]:
        """An environment whose observations are arrays and whose actions count from 0."""
        env = self._create()
        if not isinstance(env, gymnasium.Env):
            raise SettingError(
                f"Runner.create_environment_fn must return a gymnasium.Env, not {env!r}."
            )
        actions = env.action_space
        if not isinstance(actions, spaces.Discrete):
            raise SettingError(
                f"The agents need discrete actions, and {env.unwrapped} has {actions}."
            )
        if actions.start:
            env = wrappers.TransformAction(
                env, lambda a: a + actions.start, spaces.Discrete(actions.n)
            )
        if not env.observation_space.is_np_flattenable:
            raise SettingError(
                f"The agents need observations of a fixed size, and {env.unwrapped} has "
                f"{env.observation_space}. Pad them into a Box with a wrapper."
            )
        if not isinstance(env.observation_space, spaces.Box):
            env = wrappers.FlattenObservation(env)
        return env
