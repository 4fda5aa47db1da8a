"""Atari games as Gymnasium environments."""

from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from agents.settings import Count, PositiveCount, Range, configurable
from replay.errors import UserError
from runner.envs import tasks
from runner.envs.emulators import FRAME_SIZE, AtariProtocol, Emulators
from runner.envs.game_names import game_named, require_protocol

MAX_EPISODE_STEPS = 27_000  # 108,000 frames: half an hour of play.
_FrameSize = Annotated[int, Range("a whole number from 8 to 160, the screen's width", 8, 160)]


class NoGameError(UserError, AssertionError):
    """No game was named."""


class AtariEnv(gymnasium.Env[np.ndarray, int]):
    """One game. Where a lost life is terminal, `info["game_continues"]` says not to reset yet."""

    def __init__(self, protocol: AtariProtocol) -> None:
        self.protocol = protocol
        self.emulators = Emulators(protocol, 1)
        self.observation_space = self.emulators.observation_space
        self.action_space = self.emulators.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        is_first = self._np_random is None
        super().reset(seed=seed)
        if seed is None and is_first:  # The emulator would seed itself by the second.
            seed = int(self.np_random.integers(2**31))
        return self.emulators.reset(seeds=[None if seed is None else seed % 2**31])[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self.action_space.n:  # type: ignore[attr-defined]
            raise ValueError(f"{action} is not in {self.protocol.game}'s {self.action_space}.")
        (frame,), (reward,), (done,), (info,) = self.emulators.step([action])
        return frame, float(reward), done, False, dict(info)

    def close(self) -> None:
        self.emulators.close()


@configurable()
def create_atari_environment(
    game_name: str | None = None,
    sticky_actions: bool = True,
    *,
    terminal_on_life_loss: bool = False,
    max_start_noops: Count = 0,
    frame_skip: PositiveCount = 4,
    frame_size: _FrameSize = FRAME_SIZE,
    mode: Count | None = None,  # One of the game's own, as the console's switch selects them.
    difficulty: Count | None = None,
    full_action_space: bool = False,  # All 18 actions, and not just those that the game heeds.
) -> AtariEnv:
    """A game that gives uint8 (frame_size, frame_size, 1) frames and raw rewards.

    A lost life that is terminal does not restart the game, and the score covers all lives.
    A game begins with 0 to `max_start_noops` frames of doing nothing.
    """
    if task := tasks.current():
        game_name, full_action_space = task.game, full_action_space or task.among_other_games
        mode = mode if task.mode is None else task.mode
        difficulty = difficulty if task.difficulty is None else task.difficulty
    if game_name is None:
        raise NoGameError(
            "No game is named. Pass --game=Pong, or bind create_atari_environment.game_name."
        )
    settings = (sticky_actions, terminal_on_life_loss, max_start_noops, frame_skip, frame_size)
    return _named_environment(game_name, *settings, mode, difficulty, full_action_space)


def _named_environment(name: str, *settings: Any) -> AtariEnv:
    protocol = AtariProtocol(game_named(name), *settings)
    require_protocol(name, vars(protocol))
    return AtariEnv(protocol)


def stacked_atari_environment(game: str) -> gymnasium.Env[np.ndarray, int]:
    """Sticky-action Atari for other people's agents: (84, 84, 4) stacks and float32 rewards."""
    env: gymnasium.Env[Any, int] = _named_environment(game)
    env = wrappers.TimeLimit(env, MAX_EPISODE_STEPS)
    env = wrappers.FrameStackObservation(env, 4, padding_type="zero")
    space = gymnasium.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE, 4), np.uint8)
    env = wrappers.TransformObservation(env, lambda stack: np.concatenate(stack, axis=-1), space)
    return wrappers.TransformReward(env, np.float32)
