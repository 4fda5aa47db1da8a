"""The rows of a replay, and how steps become rows. It knows nothing of sampling or of files."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from replay.core import frames
from replay.core.rings import Rings
from replay.core.transitions import ABSENT, FINAL, PADDING, STEP, TERMINAL, ReplayElement
from replay.errors import SettingError


class RowStore:
    """`columns` [slots, ...] by name and `kinds` [slots], laid out as `rings` says.

    The `elements` begin with observation, action, reward and terminal. Given `columns`, which
    were written by `num_streams` streams, may have any shape. Where they do not fit, `misfit` says
    why, and no row can be added.
    """

    def __init__(
        self,
        elements: Sequence[ReplayElement],
        rings: Rings,
        stack_size: int,
        *,
        compress: bool,
        columns: dict[str, Any] | None = None,
        num_streams: int | None = None,
    ) -> None:
        self.elements, self.rings = elements, rings
        self.stack_size, self.compress = stack_size, compress
        self.kinds = np.zeros(len(rings) * rings.size, np.uint8)
        self.columns = columns or {element.name: self._blank(element) for element in elements}
        self.misfit = self._misfit(num_streams or len(rings)) if columns else None

    def add(self, record: Sequence[Any], stream: int) -> None:
        """Writes a record that has passed `check`, after the padding that starts an episode."""
        is_terminal = bool(record[3])
        record = (*record[:3], is_terminal, *record[4:])
        # Convert first: a value that does not fit must fail before any row is overwritten.
        values = [np.asarray(v, e.type) for v, e in zip(record, self.elements, strict=True)]
        if self._newest_kind(stream) != STEP:
            self._pad(stream)
        self._write(stream, TERMINAL if is_terminal else STEP, values)

    def add_steps(self, records: Sequence[np.ndarray]) -> None:
        """Writes T steps of all N streams, from columns [T, N, ...] that fit the rings."""
        self.require_fit()
        rings, streams = self.rings, np.arange(len(self.rings))
        if {record.shape[1] for record in records} != {len(rings)}:
            raise ValueError(f"A step has one record for each of the {len(rings)} streams.")
        terminals = records[3] != 0
        records = (*records[:3], terminals, *records[4:])
        kinds = np.where(terminals, TERMINAL, STEP)

        # Padding follows a terminal step, so the steps are written in runs that end at one.
        is_padded = terminals[:-1].any(axis=1) & (self.stack_size > 1)
        stops = [*(np.flatnonzero(is_padded) + 1).tolist(), len(terminals)]
        for start, stop in itertools.pairwise([0, *stops]):
            newest = self.kinds[rings.slot(streams, rings.counts - 1)]
            for stream in np.flatnonzero((newest != STEP) & (self.stack_size > 1)).tolist():
                self._pad(stream)
            ahead = np.arange(stop - start)[:, None]
            self._write(streams, kinds[start:stop], [r[start:stop] for r in records], ahead)

    def add_rows(self, columns: Sequence[np.ndarray], kinds: np.ndarray, added: np.ndarray) -> None:
        """Appends `added` [N] finished rows to each stream, padding and last frames among them.

        `columns` and `kinds` have them stream after stream, less the oldest that would not fit.
        """
        self.require_fit()
        rings, lengths = self.rings, np.minimum(added, self.rings.size)
        slots = rings.newest_slots(rings.counts + added, lengths)
        for column, values in zip(self.columns.values(), columns, strict=True):
            if isinstance(column, frames.CompressedFrames):
                column.write_runs(slots, values, lengths)
            else:
                column[slots] = values
        self.kinds[slots] = kinds
        rings.counts += added

    def truncate(self, final_observation: npt.ArrayLike, stream: int) -> None:
        self.check_observation(final_observation)
        if self._newest_kind(stream) == STEP:
            self._write(stream, FINAL, [final_observation])

    def forget(self) -> None:
        self.rings.forgotten[:] = self.rings.counts
        self.kinds[:] = ABSENT

    def check(self, record: Sequence[Any]) -> None:
        """Raises unless the record has a value of the right shape for each element."""
        if len(record) != len(self.elements):
            names = ", ".join(element.name for element in self.elements)
            raise ValueError(
                f"Add expects {len(self.elements)} values ({names}), and got {len(record)}."
            )
        for element, value in zip(self.elements, record, strict=True):
            _check_shape(element, value)

    def check_observation(self, observation: npt.ArrayLike) -> None:
        _check_shape(self.elements[0], observation)

    def require_fit(self) -> None:
        if self.misfit:
            raise SettingError(self.misfit)

    def latest_steps(self, count: int) -> np.ndarray:
        """The slots [T, N] of each stream's newest `count` steps, or of fewer if one has fewer."""
        found = [slots[np.isin(self.kinds[slots], (STEP, TERMINAL))] for slots in self.rings.held()]
        count = min(count, *map(len, found))
        return np.stack([slots[len(slots) - count :] for slots in found], axis=1)

    def sealed_columns(self) -> dict[str, np.ndarray]:
        """Writable views of all that a row holds, with references in place of compressed frames."""
        observations = self.columns["observation"]
        for stream in range(len(self.rings)):
            observations.seal(stream)
        return self.columns | {"observation": observations.references, "kind": self.kinds}

    def _misfit(self, num_streams: int) -> str | None:
        if num_streams != (own := len(self.rings)):
            return f"The loaded replay has {num_streams} streams, and this buffer {own}."
        for name, shape, _ in self.elements:
            found, expected = np.shape(self.columns[name]), (len(self.kinds), *shape)
            if found != expected:
                return (
                    f"The loaded {name} array has shape {found}, and this buffer needs {expected}. "
                    "Load it into a buffer with the capacity and shapes that it was saved with."
                )
        return None

    def _blank(self, element: ReplayElement) -> Any:
        if self.compress and element.name == "observation":
            references = np.zeros(len(self.kinds), frames.FRAME_REFERENCE)
            shape = tuple(element.shape)
            return frames.CompressedFrames(references, shape, element.type, len(self.rings))
        return np.zeros((len(self.kinds), *element.shape), element.type)

    def _newest_kind(self, stream: int) -> int:
        self.require_fit()
        if not 0 <= stream < len(self.rings):
            raise ValueError(f"stream is {stream}, and the buffer has {len(self.rings)}.")
        return int(self.kinds[self.rings.slot(stream, int(self.rings.counts[stream]) - 1)])

    def _pad(self, stream: int) -> None:
        for _ in range(self.stack_size - 1):
            self._write(stream, PADDING, [])

    def _write(self, stream: Any, kind: Any, values: list[Any], ahead: Any = 0) -> None:
        """Writes a row to a stream, or to streams [N] the rows `ahead` [T, 1] of their cursors.

        Columns beyond `values` get zeros.
        """
        slots = self.rings.slot(stream, self.rings.counts[stream] + ahead)
        for index, column in enumerate(self.columns.values()):
            column[slots] = values[index] if index < len(values) else 0
        self.kinds[slots] = kind
        self.rings.counts[stream] += np.size(ahead)


def _check_shape(element: ReplayElement, value: Any) -> None:
    if np.shape(value) != tuple(element.shape):
        raise ValueError(f"{element.name} has shape {np.shape(value)}, not {tuple(element.shape)}.")
