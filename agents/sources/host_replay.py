"""A replay in the host's memory, the agent's own or a fixed one, as a source of batches."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents.sources.protocol import BatchSource, Draw
from agents.sources.window import Window
from replay.circular_replay_buffer import ReplayBuffer
from replay.fixed_replay_buffer import FixedReplayBuffer
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer


class Staged(NamedTuple):
    """The source's state: the draw that the host made for one dispatch."""

    windows: Window  # Each field [U, B, ...].
    weights: Any  # [U, B]


@dataclasses.dataclass(frozen=True)
class HostReplay(BatchSource):
    buffer: Callable[[], ReplayBuffer | FixedReplayBuffer]  # Offline, it changes.
    horizon: int
    gamma: float
    draw_shape: tuple[int, int]  # Updates, and their batch size.

    @property
    def has_priorities(self) -> bool:
        return isinstance(self.buffer(), PrioritizedReplayBuffer)

    def stage(self, agent_steps: int) -> tuple[Staged, np.ndarray]:
        """On the host: a draw, and its indices [U, B]. Each frame is sent once, as it is stored."""
        buffer = self.buffer()
        indices = np.array([buffer.draw() for _ in range(self.draw_shape[0])])
        weights = np.ones(indices.shape, np.float32)
        if isinstance(buffer, PrioritizedReplayBuffer):
            weights = buffer.importance_weights(indices, agent_steps)
        columns = buffer.read_windows(indices.ravel())
        windows = Window(*(c.reshape(*indices.shape, *c.shape[1:]) for c in columns))
        return Staged(windows, weights), indices

    def set_priorities(self, indices: np.ndarray, losses: np.ndarray) -> None:
        """On the host: takes the losses of a draw."""
        if isinstance(buffer := self.buffer(), PrioritizedReplayBuffer):
            buffer.update_priorities(indices.ravel(), losses.ravel())

    def draw(self, state: Staged, plan: Any, index: Any, agent_steps: Any) -> Draw:
        # Dopamine's finished transitions have windows of another length than their horizon.
        length = state.windows.actions.shape[-1]
        batches = jax.vmap(lambda window: window.transitions(self.gamma, length))(state.windows)
        if length != self.horizon:
            discounts = jnp.where(
                batches.discounts > 0, self.gamma**self.horizon, batches.discounts
            )
            batches = batches._replace(discounts=discounts)
        return Draw(batches, state.weights)

    def prioritize(self, state: Staged, indices: Any, losses: jax.Array) -> jax.Array:
        """The draw is spent, and its losses take its place for `set_priorities`."""
        return losses
