"""Consecutive steps as a replay gives them, and the n-step transitions that they make."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agents.acting.policy import as_states
from agents.protocols import Transitions


class Window(NamedTuple):
    """K steps from each of B places. S is the stack size."""

    frames: Any  # [B, S + K, *frame_shape]: the first state's, then the one that each step led to.
    actions: Any  # [B, K]
    rewards: Any  # [B, K]
    terminals: Any  # bool [B, K]

    @property
    def valid(self) -> jax.Array:
        """Bool [B, K]: the step is in the same episode as the first."""
        return jnp.cumsum(self.terminals, axis=1) - self.terminals == 0

    def states(self, steps: Any) -> jax.Array:
        """States [B, *frame_shape, S] after so many `steps`: 0 to K, or [B] of such counts."""
        size = self.frames.shape[1] - self.actions.shape[1]
        if isinstance(steps, int):
            return as_states(self.frames[:, steps : steps + size])
        rows = jnp.arange(len(steps))[:, None]
        return as_states(self.frames[rows, steps[:, None] + jnp.arange(size)])

    def transitions(self, gamma: Any, horizon: Any) -> Transitions:
        """With returns over `horizon` steps, at most K. Either argument may be traced."""
        offsets = jnp.arange(self.actions.shape[1])
        counted = self.valid & (offsets < horizon)
        returns = jnp.sum(jnp.where(counted, self.rewards, 0) * gamma**offsets, axis=1)
        discounts = jnp.where((self.terminals & counted).any(axis=1), 0.0, gamma**horizon)
        next_states = self.states(counted.sum(axis=1) if len(offsets) > 1 else 1)
        return Transitions(
            self.states(0), self.actions[:, 0], returns, discounts.astype(jnp.float32), next_states
        )
