"""The Atari protocol of Machado et al. (2018), on ale-py's threaded emulators."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv

from replay.core.machine import usable_cores
from runner.envs import compiled_atari
from runner.envs.compiled_atari import AtariState, AtariStep
from runner.envs.game_names import ROM_IDS
from runner.envs.variants import SerialEmulators
from runner.envs.vector import StepResult

FRAME_SIZE = 84


@dataclasses.dataclass(frozen=True)
class AtariProtocol:
    game: str
    sticky_actions: bool = True
    terminal_on_life_loss: bool = False
    max_start_noops: int = 0
    frame_skip: int = 4
    frame_size: int = FRAME_SIZE
    mode: int | None = None
    difficulty: int | None = None
    full_action_space: bool = False

    @property
    def repeat_action_probability(self) -> float:
        return 0.25 if self.sticky_actions else 0.0

    def describe(self) -> dict[str, Any]:
        rom = Path(str(roms.get_rom_path(ROM_IDS[self.game]))).read_bytes()
        return dataclasses.asdict(self) | {"rom_md5": hashlib.md5(rom).hexdigest()}


class Emulators:
    """A `VectorEnv` of uint8 frames [N, size, size, 1], or in `colour` [N, 210, 160, 3]."""

    def __init__(self, protocol: AtariProtocol, num_envs: int, *, colour: bool = False) -> None:
        shape = (210, 160, 3) if colour else (protocol.frame_size, protocol.frame_size, 1)
        self._ale: Any
        if (protocol.mode, protocol.difficulty) == (None, None):
            self._ale = _threaded(protocol, num_envs, shape)
            actions = self._ale.ale.get_action_set()
        else:
            self._ale = SerialEmulators(protocol, num_envs, shape)
            actions = self._ale.actions
        self.num_envs = num_envs
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.action_space: gymnasium.Space[Any] = gymnasium.spaces.Discrete(len(actions))
        self.action_names = [action.name for action in actions]
        self._batch_shape = (num_envs, *shape)
        self._terminal_on_life_loss = protocol.terminal_on_life_loss
        self._lives = np.zeros(num_envs, np.int32)
        self._handle: Any = None

    def step(self, actions: Any) -> StepResult:
        frames, rewards, game_over, _, info = self._ale.step(np.asarray(actions, np.int32))
        lives_before = np.asarray(self._lives)
        # ale-py's `episodic_life` would restart the game, and its score.
        lost_life = self._terminal_on_life_loss & (info["lives"] < lives_before) & ~game_over
        self._lives = info["lives"]
        infos = [
            {"lives": lives, "game_continues": continues}
            for lives, continues in zip(self._lives.tolist(), lost_life.tolist(), strict=True)
        ]
        observations: Any = frames.reshape(self._batch_shape)
        return observations, rewards.tolist(), (game_over | lost_life).tolist(), infos

    def compiled(self) -> tuple[AtariStep, AtariState] | None:
        if not (isinstance(self._ale, AtariVectorEnv) and compiled_atari.is_available()):
            return None
        if self._handle is None:
            self._handle = np.frombuffer(self._ale.ale.handle(), np.uint8)
        step = AtariStep(self._batch_shape[1:], self._terminal_on_life_loss)
        return step, AtariState(self._handle, self._lives)

    def take_over(self, state: AtariState) -> None:
        self._handle, self._lives = state  # They stay on the device until the host needs them.

    def reset(self, mask: Any = None, *, seeds: Sequence[int | None] | None = None) -> Any:
        restart = np.ones(self.num_envs, bool) if mask is None else ~np.asarray(mask, bool)
        ale_seeds = np.array(
            [-1 if seed is None else seed for seed in seeds or [None] * self.num_envs]
        )
        frames: Any
        frames, info = self._ale.reset(seed=ale_seeds[restart], options={"reset_mask": restart})
        self._lives = info["lives"]
        return frames.reshape(self._batch_shape)

    def close(self) -> None:
        vars(self).pop("_ale", None)  # ale-py ends its threads only when it is freed.


def _threaded(protocol: AtariProtocol, num_envs: int, shape: tuple[int, ...]) -> AtariVectorEnv:
    return AtariVectorEnv(
        ROM_IDS[protocol.game],
        num_envs,
        num_threads=min(num_envs, usable_cores()),  # The default is all the machine's cores.
        repeat_action_probability=protocol.repeat_action_probability,
        full_action_space=protocol.full_action_space,
        frameskip=protocol.frame_skip,
        noop_max=protocol.max_start_noops + 1,  # ale-py's bound is exclusive.
        use_fire_reset=False,
        reward_clipping=False,
        stack_num=1,
        img_height=shape[0],
        img_width=shape[1],
        grayscale=shape[-1] == 1,
        # At its own cap ale-py returns a stale frame, so the loop truncates instead.
        max_num_frames_per_episode=2**31 - 2,
    )
