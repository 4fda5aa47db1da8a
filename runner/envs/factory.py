"""From the function that makes one environment to all that a run needs of them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from replay.errors import SettingError
from runner.envs import gymnax_lib, minatar_lib, tasks
from runner.envs.atari_lib import AtariEnv
from runner.envs.emulators import AtariProtocol, Emulators
from runner.envs.game_names import same_game
from runner.envs.jax_envs import JaxEnv, JaxEnvs
from runner.envs.resumable import ResumableEnv
from runner.envs.tasks import Task
from runner.envs.vector import RunEnv, SerialVectorEnv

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
    """`create` returns a Gymnasium environment, or one in JAX. A `task` replaces its game."""

    def __init__(self, create: Callable[[], Any], task: Task | None = None) -> None:
        self._create, self._task = create, task
        self.frames_per_step, self.steps_per_second = 1, 30.0
        self._jax: JaxEnv | None = None
        self._atari: AtariProtocol | None = None
        self._bare_atari: AtariProtocol | None = None
        env = self._made()
        if isinstance(env, JaxEnv):
            self._jax, self.name = env, env.name
        else:
            with contextlib.closing(env := _for_agents(env)):
                self._learn_from(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.num_actions = spaces.flatdim(self.action_space)
        self.is_atari, self.is_jax = self._atari is not None, self._jax is not None
        variant = (self._atari.mode, self._atari.difficulty) if self._atari else (None, None)
        self.task = Task(self.name, *variant).label  # As `Runner.tasks` spells it.
        if task:
            self._require_made(task)

    def _learn_from(self, env: gymnasium.Env[Any, Any]) -> None:
        core = env.unwrapped
        self.name = core.spec.id if core.spec else type(core).__name__
        self.steps_per_second = core.metadata.get("render_fps", 30)
        if isinstance(core, AtariEnv):
            self._atari, self.name = core.protocol, core.protocol.game
            self._bare_atari = core.protocol if type(env) is AtariEnv else None
            self.frames_per_step = core.protocol.frame_skip
            self.steps_per_second = 60 / self.frames_per_step

    def is_of(self, game: str) -> bool:
        return same_game(game, self.name) or minatar_lib.name_of(game) == self.name

    def _require_made(self, task: Task) -> None:
        if not self.is_of(task.game):
            raise SettingError(
                f"The task is {task.game}, and Runner.create_environment_fn makes {self.name}."
            )
        if not self.is_atari and (task.mode, task.difficulty) != (None, None):
            raise SettingError(f"{self.name} has no mode or difficulty. Only Atari games do.")

    def describe(self) -> dict[str, Any]:
        source = self._atari or self._jax
        return source.describe() if source else {"game": self.name}

    def vector(self, num_envs: int) -> RunEnv:
        if self._jax:
            return JaxEnvs(self._jax, num_envs)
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
        if self._jax:
            raise SettingError(f"{self.name} cannot draw itself, so there can be no video.")
        with contextlib.closing(self._one()) as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise SettingError(f"{self.name} cannot draw itself, so there can be no video.")
            env.unwrapped.render_mode = "rgb_array"
            env.reset(seed=seed)
            yield np.asarray(env.unwrapped.render())
            for action in actions:
                env.step(action)
                yield np.asarray(env.unwrapped.render())

    def _made(self) -> Any:
        with tasks.in_force(self._task):
            return gymnax_lib.adapted(self._create())

    def _one(self) -> gymnasium.Env[Any, Any]:
        return _for_agents(self._made())


def _for_agents(env: Any) -> gymnasium.Env[Any, Any]:
    """An environment whose observations are arrays and whose actions count from 0."""
    if not isinstance(env, gymnasium.Env):
        raise SettingError(
            f"Runner.create_environment_fn must return a gymnasium.Env, or an environment with "
            f"gymnax's interface, not {env!r}."
        )
    actions = env.action_space
    if not isinstance(actions, spaces.Discrete):
        raise SettingError(f"The agents need discrete actions, and {env.unwrapped} has {actions}.")
    if actions.start:
        env = wrappers.TransformAction(env, lambda a: a + actions.start, spaces.Discrete(actions.n))
    if not env.observation_space.is_np_flattenable:
        raise SettingError(
            f"The agents need observations of a fixed size, and {env.unwrapped} has "
            f"{env.observation_space}. Pad them into a Box with a wrapper."
        )
    if not isinstance(env.observation_space, spaces.Box):
        env = wrappers.FlattenObservation(env)
    return env
