"""Steps, the windows of consecutive steps that a store returns, and their n-step transitions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.protocols import Transitions
from replay.core import transitions
from replay.core.transitions import FINAL, STEP, TERMINAL, Rows


class Step(NamedTuple):
    """One step of N environments. Each field is a pytree of arrays [N, ...]."""

    observation: Any  # The frames that were acted on, stacked: [N, S, ...], oldest first.
    action: Any
    reward: Any  # float32, as the environment gave it.
    terminal: Any  # bool: the episode ended here, and nothing follows.
    truncated: Any  # bool: the episode was cut here, and would have gone on.
    extras: Any = ()  # What acting keeps: outputs, a log-probability, a recurrent state.


class Window(NamedTuple):
    """K consecutive steps from each of B places in a store. S is the stack size.

    The fields of `steps` are [B, K, ...], except `observation`, which is [B, S + K, ...]: the
    frames of the first state, then the frame that each step led to.
    """

    steps: Step
    valid: Any  # bool [B, K]: the step is stored, and in the same episode as the first.
    returns: Any = None  # float32 [B, K]: a rollout's lambda-returns.
    advantages: Any = None  # float32 [B, K]: those returns, less the values of their states.

    @classmethod
    def of(cls, rows: Rows) -> "Window":
        """The window that the rows of a replay make."""
        stack_size = rows.kinds.shape[1] - rows.reward.shape[1]
        kinds, following = rows.kinds[:, stack_size - 1 : -1], rows.kinds[:, stack_size:]
        terminal, truncated = kinds == TERMINAL, (kinds == STEP) & (following == FINAL)
        steps = Step(rows.observation, rows.action, rows.reward, terminal, truncated, rows.extras)
        return cls(steps, transitions.steps_present(rows.kinds, stack_size) & up_to_first(terminal))

    @property
    def continues(self) -> jax.Array:
        """Bool [B, K]: the state that the step led to is in the first step's episode too."""
        continues = self.valid & ~self.steps.terminal
        # A rollout keeps the value of a truncated episode's last state, but not its frame.
        return continues if self.returns is None else continues & ~self.steps.truncated

    @property
    def _stack_size(self) -> int:
        return jax.tree.leaves(self.steps.observation)[0].shape[1] - self.valid.shape[1]

    def states(self, steps: Any) -> Any:
        """The states [B, ..., S] after so many `steps`: 0 to K, or an array [B] of such counts."""
        places: Any = np.s_[:, steps : steps + self._stack_size]
        if not isinstance(steps, int):
            places = jnp.arange(len(steps))[:, None], steps[:, None] + jnp.arange(self._stack_size)
        return as_states(jax.tree.map(lambda frames: frames[places], self.steps.observation))

    def sequence(self) -> Any:
        """The states [B, K, ..., S] that the K steps acted on.

        A rollout's window runs on into the next episode, whose stacks start with blank frames.
        """
        size, length = self._stack_size, self.valid.shape[1]
        ends = self.steps.terminal | self.steps.truncated
        places = np.arange(length)[:, None] + np.arange(size)
        episodes = jnp.pad(jnp.cumsum(ends, axis=1), [(0, 0), (size, 0)])[:, places]
        stacks = jax.tree.map(lambda frames: frames[:, places], self.steps.observation)
        blank = jax.tree.map(jnp.zeros_like, stacks)
        stacks = spaces.where(episodes == episodes[..., -1:], stacks, blank)
        return jax.tree.map(lambda frames: jnp.moveaxis(frames, 2, -1), stacks)

    def transitions(self, gamma: Any, horizon: Any) -> Transitions:
        """The transitions from the first steps, with returns over `horizon` steps, at most K.

        A return that reaches a truncation is shorter. Either argument may be traced.
        """
        steps, length = self.steps, self.valid.shape[1]
        offsets = jnp.arange(length)
        counted = self.valid & (offsets < horizon)
        counts = counted.sum(axis=1)
        returns = jnp.sum(jnp.where(counted, steps.reward, 0) * gamma**offsets, axis=1)
        powers = jnp.asarray(gamma ** np.arange(length + 1), jnp.float32)
        discounts = jnp.where((steps.terminal & counted).any(axis=1), 0.0, powers[counts])
        next_states = self.states(counts if length > 1 else 1)
        actions = jax.tree.map(lambda column: column[:, 0], steps.action)
        return Transitions(self.states(0), actions, returns, discounts, next_states)


def as_states(stacks: Any) -> Any:
    """Turns stacks [N, S, ...] into the states [N, ..., S] that a network takes."""
    return jax.tree.map(lambda frames: jnp.moveaxis(frames, 1, -1), stacks)


def up_to_first(flags: Any) -> Any:
    """Bool [B, K]: no earlier entry in the same row of `flags` [B, K] is true."""
    return flags.cumsum(axis=1) - flags == 0
