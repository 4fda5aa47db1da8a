"""The replay on the device: a mirror of the host's, slot for slot, with raw frames."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.stores.host_replay import HostReplay, as_trees, tree_of
from agents.stores.priorities import BlockSums
from agents.stores.protocol import DeviceStore, Draw, Successor
from agents.stores.staged import example_window
from agents.stores.window import Step, Window
from replay.core import transitions
from replay.core.priorities import PriorityRule
from replay.core.transitions import ABSENT, EXTRAS, FINAL, PADDING, STEP, TERMINAL, Rows
from replay.disk.storage import Tree
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer

_ROW_BYTES = 9  # Reward, kind and priority.
_UPLOAD_BYTES = 2**24


class RingState(NamedTuple):
    rows: (
        Rows  # Each array is [slots, ...]. Never flatten the frames, which can pass 2**31 entries.
    )
    cursors: Any  # int32 [N]: where in its ring each environment's next row goes.
    priorities: BlockSums  # 0 for a row that starts no transition.
    max_priority: Any  # float32


def ring_bytes(capacity: int, step: Step) -> int:
    """The memory of a ring of so many rows. `step` is one step of one environment."""
    row = (jax.tree.map(lambda stack: stack[0], step.observation), step.action, step.extras)
    return capacity * (sum(array.nbytes for array in jax.tree.leaves(row)) + _ROW_BYTES)


@dataclasses.dataclass(frozen=True)
class Ring(DeviceStore):
    stack_size: int
    horizon: int  # A row is drawn once its return over so many steps is known.
    short_returns: bool  # A return that reaches a truncation is shortened, and not left out.
    window_length: int
    draw_shape: tuple[int, int]  # The updates of a draw, and their batch size.
    rule: PriorityRule | None  # None is uniform replay, where every priority is 1.

    def example(self, step: Step) -> Window:
        return example_window(step, self.draw_shape[1], self.window_length)

    def add(self, state: RingState, step: Step, successor: Successor) -> RingState:
        """Writes up to S + 1 rows: padding before a new episode, the step, and a last frame."""
        is_cut = step.truncated & ~step.terminal

        def rows(taken: Any, blank: Any = 0, last: Any = 0) -> jax.Array:
            columns = [blank] * (self.stack_size - 1) + [taken, last]
            return jnp.stack([jnp.full_like(taken, column) for column in columns], axis=1)

        frames = jax.tree.map(
            lambda stacks, last: jnp.stack([stacks[:, -1], last], axis=1),
            *(step.observation, successor.frame),
        )
        kinds = rows(jnp.where(step.terminal, TERMINAL, STEP).astype(jnp.uint8), PADDING, FINAL)
        new = Rows._make(
            [frames, *jax.tree.map(rows, (step.action, step.reward, step.extras)), kinds]
        )
        return self._append(state, rows(jnp.ones_like(is_cut), ~_is_under_way(state), is_cut), new)

    def truncate(self, state: RingState, is_cut: jax.Array, successor: Successor) -> RingState:
        blank = jax.tree.map(
            lambda c: jnp.zeros((len(is_cut), 1, *c.shape[1:]), c.dtype), state.rows
        )
        frames = jax.tree.map(lambda last: last[:, None], successor.frame)
        new = blank._replace(observation=frames, kinds=blank.kinds + FINAL)
        return self._append(state, (is_cut & _is_under_way(state))[:, None], new)

    def _append(self, state: RingState, present: jax.Array, new: Rows) -> RingState:
        """Writes those of the rows [N, R] that are `present`. Only the last come with frames."""
        written = present.sum(axis=1)
        nowhere = len(state.rows.kinds) + jnp.arange(present.size).reshape(present.shape)
        slots = jnp.where(present, _slots(state, jnp.cumsum(present, axis=1) - 1), nowhere)

        def write(column: jax.Array, values: jax.Array) -> jax.Array:
            at = slots[:, -values.shape[1] :]
            return column.at[at].set(values, mode="drop", unique_indices=True)

        state = state._replace(
            rows=jax.tree.map(write, state.rows, new),
            cursors=(state.cursors + written) % _size(state),
        )
        return self._reindex(state, written, present.shape[1])

    def _reindex(self, state: RingState, written: jax.Array, most: int) -> RingState:
        """New rows complete the returns before them, and break the stacks of the oldest rows."""
        history, horizon = self.stack_size - 1, self.horizon
        newest = min(most + horizon, _size(state) - history)
        kinds = state.rows.kinds[_slots(state, jnp.arange(-newest - history, 0))]
        kinds = jnp.pad(kinds, [(0, 0), (0, horizon)], constant_values=ABSENT)
        span = self.stack_size + horizon
        windows = kinds[:, np.arange(newest)[:, None] + np.arange(span)].reshape(-1, span)
        valid = transitions.starts_transition(windows, self.stack_size, self.short_returns)

        offsets = jnp.arange(-newest, history)
        slots = _slots(state, offsets)
        before = state.priorities.get(slots)
        is_new = (before == 0) | (offsets >= -written[:, None])
        priorities = jnp.where(is_new, state.max_priority, before)
        priorities *= jnp.pad(valid.reshape(-1, newest), [(0, 0), (0, history)])
        return state._replace(priorities=state.priorities.set(slots, priorities))

    def can_draw(self, state: RingState) -> jax.Array:
        return state.priorities.sums.max() > 0

    def draw(self, state: RingState, plan: jax.Array, index: Any, agent_steps: Any) -> Draw:
        key = jax.random.fold_in(plan, index)
        slots, priorities = state.priorities.draw(key, self.draw_shape, stratified=bool(self.rule))
        weights = jnp.ones(self.draw_shape)
        if self.rule:
            weights = self.rule.weights(priorities, agent_steps)
        return Draw(jax.vmap(functools.partial(self._read, state))(slots), weights, slots)

    def _read(self, state: RingState, slots: jax.Array) -> Window:
        """The windows that start at `slots` [B]."""
        size, places = _size(state), slots[:, None] % _size(state)
        offsets = transitions.window_offsets(self.stack_size, self.window_length)
        rows = slots[:, None] - places + (places + offsets) % size
        kinds = state.rows.kinds[rows]
        if self.window_length > self.horizon:  # It can run past the newest row.
            kinds *= offsets <= (state.cursors[slots[:, None] // size] - 1 - places) % size
        frames = jax.tree.map(lambda column: column[rows], state.rows.observation)
        frames = spaces.where(kinds == PADDING, jax.tree.map(jnp.zeros_like, frames), frames)
        steps = rows[:, self.stack_size - 1 : -1]
        columns = jax.tree.map(lambda column: column[steps], state.rows[1:-1])
        return Window.of(Rows._make([frames, *columns, kinds]))

    def prioritize(self, state: RingState, indices: Any, losses: jax.Array) -> RingState:
        if self.rule is None:
            return state
        slots = indices.ravel()
        # A priority of 0 would mark the row as no transition.
        values = self.rule.unchecked_priorities(losses.ravel().astype(jnp.float32))
        values = jnp.maximum(values, jnp.finfo(jnp.float32).tiny)
        values = jnp.where(slots[:, None] == slots, values, 0).max(axis=1)  # Drawn twice.
        return state._replace(
            priorities=state.priorities.set(slots, values),
            max_priority=jnp.maximum(state.max_priority, values.max()),
        )

    def restore(self, replay: HostReplay, saved: Tree) -> RingState:
        buffer = replay.buffer
        columns, kinds = buffer.row_store.columns, buffer.row_store.kinds
        observations, like = columns["observation"], replay.example.observation
        frames = jax.tree.map(lambda s: jnp.zeros((len(kinds), *s.shape[1:]), s.dtype), like)
        piece = min(max(_UPLOAD_BYTES // observations[0].nbytes, 1), len(kinds))
        for start in np.minimum(np.arange(0, len(kinds), piece), len(kinds) - piece).tolist():
            if kinds[start : start + piece].any():
                frames = _upload(frames, tree_of(observations[start : start + piece], like), start)
                jax.block_until_ready(frames)  # Or the pieces would pile up in memory.
        others = (columns["action"], columns["reward"], columns.get(EXTRAS), kinds)
        rows = as_trees(Rows(observations[:0], *others), replay.example)._replace(observation=())
        priorities, max_priority = buffer.all_priorities()
        cursors = buffer.row_counts % (len(kinds) // len(buffer.row_counts))
        state = RingState(
            rows, cursors.astype(np.int32), BlockSums.of(priorities), np.float32(max_priority)
        )
        state = jax.tree.map(jnp.array, state)
        return state._replace(rows=state.rows._replace(observation=frames))

    def save(self, state: RingState, replay: HostReplay) -> Tree:
        if isinstance(buffer := replay.buffer, PrioritizedReplayBuffer):
            size, cursors = _size(state), np.array(state.cursors)[:, None]
            leaves = np.array(state.priorities.leaves).ravel()[: len(state.rows.kinds)]
            # Rows that a user has added to the host's replay are new, as are those they complete.
            ahead = (buffer.row_counts[:, None] - cursors) % size
            added = (np.arange(size) - cursors) % size < ahead
            leaves[added.ravel() | (leaves == 0)] = state.max_priority
            buffer.restore_priorities(leaves, float(state.max_priority))
        return {}


def _is_under_way(state: RingState) -> jax.Array:
    """Bool [N]: the environment's newest row is a step that did not end its episode."""
    return state.rows.kinds[_slots(state, jnp.array([-1]))[:, 0]] == STEP


def _size(state: RingState) -> int:
    """The number of rows in each environment's ring."""
    return len(state.rows.kinds) // len(state.cursors)


def _slots(state: RingState, offsets: jax.Array) -> jax.Array:
    """The slots [N, W] at `offsets`, [W] or [N, W], from each environment's cursor."""
    size = _size(state)
    return (
        size * jnp.arange(len(state.cursors))[:, None] + (state.cursors[:, None] + offsets) % size
    )


@functools.partial(jax.jit, donate_argnums=0)
def _upload(frames: Any, piece: Any, start: jax.Array) -> Any:
    return jax.tree.map(
        lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
        frames,
        piece,
    )
