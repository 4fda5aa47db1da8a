"""Which rows of a buffer start a transition, kept up to date as rows come and go."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replay.core import transitions
from replay.core.row_store import RowStore
from replay.core.transitions import ABSENT

_CHUNK_ROWS = 65_536  # Bounds the temporary arrays of work on the whole buffer.


class ValidityChange(NamedTuple):
    slots: np.ndarray  # [B]
    valid: np.ndarray  # bool [B]
    is_new: np.ndarray  # bool [B]: the transition could not be drawn until now.


class RowIndex:
    """Tracks which rows start a transition.

    Adding a row only sets its kind, and `refresh` then judges all the new rows in one pass.
    """

    def __init__(
        self, rows: RowStore, horizon: int, *, strict_cursor: bool, short_returns: bool
    ) -> None:
        self._rings, self._kinds = rows.rings, rows.kinds
        self._stack_size = rows.stack_size
        self._horizon = horizon
        self._strict_cursor, self._short_returns = strict_cursor, short_returns
        self._window = transitions.window_offsets(rows.stack_size, horizon)
        self._judged_counts = np.zeros(len(rows.rings), np.int64)
        self.valid = np.zeros(len(rows.kinds), bool)
        self.num_valid = 0

    def refresh(self) -> Iterator[ValidityChange]:
        """Brings `valid` up to date as it is iterated."""
        rings, judged = self._rings, self._judged_counts
        streams = np.flatnonzero(rings.counts != judged)
        if not len(streams):
            return
        # New rows complete the returns before them and break the stacks after them.
        starts = judged[streams] - self._horizon
        stops = np.minimum(rings.counts[streams] + self._stack_size, starts + rings.size)
        touched = np.concatenate(list(map(rings.slots, streams.tolist(), starts, stops)))
        for start in range(0, len(touched), _CHUNK_ROWS):
            slots = touched[start : start + _CHUNK_ROWS]
            was_valid, valid = self.valid[slots], self._judge(slots)
            just_written = rings.ages(slots) < (rings.counts - judged)[slots // rings.size]
            self.num_valid += int(valid.sum() - was_valid.sum())
            self.valid[slots] = valid
            yield ValidityChange(slots, valid, just_written | ~was_valid)
        judged[:] = rings.counts

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws valid slots [count], uniformly and with replacement. At least one must exist."""
        rings = self._rings
        filled = min(int(rings.counts.max()), rings.size)
        written = len(rings) * filled
        tries = min(math.ceil(1.25 * count * written / self.num_valid), _CHUNK_ROWS)
        drawn = np.empty(0, np.int64)
        while len(drawn) < count:
            streams, places = np.divmod(rng.integers(written, size=tries), filled)
            slots = streams * rings.size + places
            drawn = np.append(drawn, slots[self.valid[slots]])
        return drawn[:count]

    def _judge(self, slots: np.ndarray) -> np.ndarray:
        size, ages = self._rings.size, self._rings.ages(slots)
        window_ages = ages[:, None] - self._window
        kinds = self._kinds[self._rings.neighbours(slots, self._window)]
        kinds[(window_ages < 0) | (window_ages >= size)] = ABSENT
        valid = transitions.starts_transition(kinds, self._stack_size, self._short_returns)
        if self._strict_cursor:
            valid &= (ages >= self._horizon) & (ages < size - self._stack_size)
        return valid
