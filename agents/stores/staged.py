"""Batches that the host draws, from the agent's replay or from a dataset, and sends."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from agents import spaces
from agents.stores.host_replay import HostReplay
from agents.stores.protocol import Draw, Store
from agents.stores.window import Step, Window
from replay.circular_replay_buffer import ReplayBuffer
from replay.core.transitions import Rows
from replay.disk.storage import Tree
from replay.fixed_replay_buffer import FixedReplayBuffer
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer


class InFlight(NamedTuple):
    """The newest draw. Its losses become priorities one draw later, when they are ready."""

    indices: np.ndarray  # [U, B]
    losses: Any  # float32 [U, B], on the device.


@dataclasses.dataclass(frozen=True)
class Staged(Store):
    """The store whose batches the host draws from a replay or a dataset, and sends to the device.

    Its state is an `InFlight`, or () when no losses are awaited.
    """

    window_length: int
    draw_shape: tuple[int, int]  # The updates of a draw, and their batch size.

    def example(self, step: Step) -> Window:
        return example_window(step, self.draw_shape[1], self.window_length)

    def stage(
        self, buffer: ReplayBuffer | FixedReplayBuffer, agent_steps: int
    ) -> tuple[Rows, np.ndarray, np.ndarray]:
        """Draws rows [U, B, ...], with their importance weights and their indices, both [U, B]."""
        indices = np.array([buffer.draw() for _ in range(self.draw_shape[0])])
        weights = np.ones(indices.shape, np.float32)
        if isinstance(buffer, PrioritizedReplayBuffer):
            weights = buffer.importance_weights(indices, agent_steps)
        rows = buffer.read_windows(indices.ravel(), self.window_length)
        return (
            jax.tree.map(lambda c: c.reshape(*indices.shape, *c.shape[1:]), rows),
            weights,
            indices,
        )

    def draw(self, rows: Rows, weights: jax.Array) -> Draw:
        """On the device: the windows of what `stage` drew."""
        return Draw(jax.vmap(Window.of)(rows), weights)

    def restore(self, replay: HostReplay, saved: Tree) -> InFlight | tuple[()]:
        return InFlight(saved["indices"], saved["losses"]) if saved else ()

    def save(self, state: InFlight | tuple[()], replay: HostReplay) -> Tree:
        # The losses are saved as they are. Writing them to the replay now would change the run.
        return {"indices": state.indices, "losses": np.array(state.losses)} if state else {}


def example_window(step: Step, batch_size: int, length: int) -> Window:
    """Windows [batch_size, length] of zeros. `step` is one step of one environment."""
    steps = spaces.zeros(step._replace(observation=()), batch_size, length)
    frames = jax.tree.map(
        lambda stack: np.zeros((batch_size, len(stack) + length, *stack.shape[1:]), stack.dtype),
        step.observation,
    )
    return Window(steps._replace(observation=frames), np.ones((batch_size, length), bool))
