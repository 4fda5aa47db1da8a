"""The actor: a stack of frames for each environment, and epsilon-greedy choices."""

from collections.abc import Callable

import numpy as np
from jax.typing import ArrayLike

from replay.disk.storage import Tree


class Actor:
    def __init__(
        self,
        num_actions: int,
        stack_size: int,
        policy: Callable[[np.ndarray, np.ndarray], ArrayLike],
        seed: np.random.SeedSequence,
    ) -> None:
        """`policy` takes states [N, *frame_shape, stack_size] and a random key, to actions [N]."""
        self._num_actions = num_actions
        self._stack_size = stack_size
        self._policy = policy
        self._key = seed.generate_state(2)
        self._rng = np.random.default_rng(seed)
        self._stacks = np.zeros(0)  # [N, stack_size, *frame_shape], oldest frame first.
        self.latest_frames = np.zeros(0)  # [N, *frame_shape]: what the last actions led to.

    def interrupted(self, frames: np.ndarray) -> np.ndarray:
        """The environments that have been restarted behind our back since `observe`."""
        if frames.shape != self.latest_frames.shape:
            return np.arange(len(self.latest_frames))
        was, now = (f.reshape(len(f), -1).view(np.uint8) for f in (self.latest_frames, frames))
        return np.flatnonzero((was != now).any(axis=1))

    def act(
        self, frames: np.ndarray, epsilon: float, meanwhile: Callable[[], None] = lambda: None
    ) -> np.ndarray:
        """Pushes frames [N, *frame_shape] onto the stacks, and returns actions [N].

        It calls `meanwhile` once the device has been asked for the actions.
        """
        # A new array each time: the device may still be reading the last one.
        stacks = np.zeros((len(frames), self._stack_size, *frames.shape[1:]), frames.dtype)
        if self._stacks.shape == stacks.shape and self.latest_frames.shape == frames.shape:
            stacks[:, :-1] = self._stacks[:, 1:]
            stacks[self.interrupted(frames)] = 0
        stacks[:, -1] = frames
        self._stacks = stacks

        explores = self._rng.random(len(frames)) < epsilon
        actions = self._rng.integers(self._num_actions, size=len(frames))
        self._key = self._key + np.array([0, 1], np.uint32)  # Any two keys are independent.
        chosen = actions if explores.all() else self._policy(np.moveaxis(stacks, 1, -1), self._key)
        meanwhile()
        return np.where(explores, actions, chosen)

    def observe(self, frames: np.ndarray, ended: np.ndarray) -> None:
        self.latest_frames = frames
        self._stacks[ended] = 0

    def state(self) -> Tree:
        rng = self._rng.bit_generator.state
        return {
            "rng": rng,
            "key": self._key,
            "stacks": self._stacks,
            "latest_frames": self.latest_frames,
        }

    def load_state(self, state: Tree) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._key = state.get("key", self._key)
        self._stacks, self.latest_frames = state["stacks"], state["latest_frames"]
