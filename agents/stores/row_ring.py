"""The rows of a replay on the device: those of the host's, slot for slot, with raw frames."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents.stores.host_replay import HostReplay, as_trees, tree_of
from agents.stores.protocol import Successor
from agents.stores.window import Step
from replay.core.rings import Rings
from replay.core.transitions import EXTRAS, FINAL, PADDING, STEP, TERMINAL, Rows
from replay.disk.storage import Tree

_ROW_BYTES = 9  # Reward, kind and priority.
_PIECE_BYTES = 2**24  # Rows cross to and from the device in pieces of this size.


class RingState(NamedTuple):
    # Each array is [slots, ...]. Never flatten the frames, which can pass 2**31 entries.
    rows: Rows
    cursors: Any  # int32 [N]: where in its ring each environment's next row goes.
    counts: Any  # uint32 [N]: the rows that each has ever had, modulo 2**32.
    priorities: Any = ()  # In a `Ring`, `BlockSums` that are 0 where no transition starts.
    max_priority: Any = ()  # In a `Ring`, float32.

    @property
    def size(self) -> int:
        """The number of rows in each environment's ring."""
        return len(self.rows.kinds) // len(self.cursors)

    def slots(self, offsets: jax.Array) -> jax.Array:
        """The slots [N, W] at `offsets`, [W] or [N, W], from each environment's cursor."""
        firsts = self.size * np.arange(len(self.cursors))[:, None]
        return firsts + (self.cursors[:, None] + offsets) % self.size


def ring_bytes(capacity: int, step: Step) -> int:
    """The memory of a ring of so many rows. `step` is one step of one environment."""
    row = (jax.tree.map(lambda stack: stack[0], step.observation), step.action, step.extras)
    return capacity * (sum(array.nbytes for array in jax.tree.leaves(row)) + _ROW_BYTES)


@dataclasses.dataclass(frozen=True)
class RowRing:
    """Writes steps as rows. It knows nothing of drawing them."""

    stack_size: int

    def add(
        self, state: RingState, step: Step, successor: Successor, active: Any = True
    ) -> RingState:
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
        present = rows(jnp.ones_like(is_cut), ~_is_under_way(state), is_cut)
        return self._append(state, present & active, new)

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
        slots = jnp.where(present, state.slots(jnp.cumsum(present, axis=1) - 1), nowhere)

        def write(column: jax.Array, values: jax.Array) -> jax.Array:
            at = slots[:, -values.shape[1] :]
            return column.at[at].set(values, mode="drop", unique_indices=True)

        return state._replace(
            rows=jax.tree.map(write, state.rows, new),
            cursors=(state.cursors + written) % state.size,
            counts=state.counts + written.astype(jnp.uint32),
        )

    def restore(self, replay: HostReplay, saved: Tree) -> RingState:
        buffer = replay.buffer
        columns, kinds = buffer.row_store.columns, buffer.row_store.kinds
        observations, like = columns["observation"], replay.example.observation
        frames = jax.tree.map(lambda s: jnp.zeros((len(kinds), *s.shape[1:]), s.dtype), like)
        piece = min(max(_PIECE_BYTES // observations[0].nbytes, 1), len(kinds))
        for start in np.minimum(np.arange(0, len(kinds), piece), len(kinds) - piece).tolist():
            if kinds[start : start + piece].any():
                frames = _upload(frames, tree_of(observations[start : start + piece], like), start)
                jax.block_until_ready(frames)  # Or the pieces would pile up in memory.
        others = (columns["action"], columns["reward"], columns.get(EXTRAS), kinds)
        rows = as_trees(Rows(observations[:0], *others), replay.example)._replace(observation=())
        cursors = buffer.row_counts % (len(kinds) // len(buffer.row_counts))
        state = RingState(rows, cursors.astype(np.int32), buffer.row_counts.astype(np.uint32))
        state = jax.tree.map(jnp.array, state)
        return state._replace(rows=state.rows._replace(observation=frames))

    def fetch_rows(self, state: RingState, replay: HostReplay, counts: np.ndarray) -> None:
        """Appends to `replay` the rows that the ring still has, from `counts` [N] on."""
        cursors, newest = jax.device_get((state.cursors, state.counts))
        added = (newest - counts.astype(np.uint32)).astype(np.int64)
        slots = Rings(len(cursors), state.size).newest_slots(cursors, np.minimum(added, state.size))
        if not len(slots):
            return
        row_bytes = sum(column.nbytes for column in jax.tree.leaves(state.rows)) / state.size
        piece = min(max(int(_PIECE_BYTES * len(cursors) / row_bytes), 1), len(state.rows.kinds))
        padded = np.pad(slots.astype(np.int32), (0, -len(slots) % piece)).reshape(-1, piece)
        pieces = [jax.device_get(_rows_at(state.rows, each)) for each in padded]
        replay.add_rows(jax.tree.map(lambda *p: np.concatenate(p)[: len(slots)], *pieces), added)


def _is_under_way(state: RingState) -> jax.Array:
    """Bool [N]: the environment's newest row is a step that did not end its episode."""
    return state.rows.kinds[state.slots(jnp.array([-1]))[:, 0]] == STEP


@jax.jit
def _rows_at(rows: Rows, slots: jax.Array) -> Rows:
    return jax.tree.map(lambda column: column[slots], rows)


@functools.partial(jax.jit, donate_argnums=0)
def _upload(frames: Any, piece: Any, start: jax.Array) -> Any:
    return jax.tree.map(
        lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
        frames,
        piece,
    )
