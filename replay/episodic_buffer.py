"""One stream of steps, kept whole and in order, in columns that appear as they are needed."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from replay.batch import Batch, as_array, blank, is_empty

_REQUIRED = ("obs", "act", "rew", "done")
_OPTIONAL = ("obs_next", "info", "policy")

_Path = tuple[str, ...]


class EpisodicBuffer:
    """A ring of `size` records. Its columns, such as `obs` and `info.lives`, are attributes."""

    def __init__(self, size: int, *, seed: int | None = None) -> None:
        if size < 1:
            raise ValueError(f"size is {size}, and must be 1 or more.")
        self.maxsize = size
        self._columns = Batch()
        self._rng = np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        """Forgets the records, and keeps the columns."""
        self._count = 0
        self._episode_start, self._episode_return = 0, 0.0

    def __len__(self) -> int:
        return min(self._count, self.maxsize)

    def __repr__(self) -> str:
        return type(self).__name__ + repr(self._columns).removeprefix("Batch")

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_columns", ()):
            raise AttributeError(f"The buffer has no column {name!r}.")
        return self._columns[name]

    def column(self, *path: str) -> Any:
        """The column or nested columns under these keys, or None."""
        found: Any = self._columns
        for key in path:
            found = found[key] if isinstance(found, Batch) and key in found else None
        return found

    # Adding.

    def add(
        self, batch: Batch | Mapping[str, Any], buffer_ids: npt.ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Adds one record. With `buffer_ids`, it has a leading axis of length 1.

        Returns its slot, the episode's return and length (0 until done) and first slot, all [1].
        """
        record = Batch({k: v for k, v in batch.items() if k in _REQUIRED + _OPTIONAL})
        if missing := [key for key in _REQUIRED if key not in record]:
            raise ValueError(f"A record needs {', '.join(_REQUIRED)}, and lacks {missing[0]}.")
        if buffer_ids is not None:
            if np.ravel(buffer_ids).tolist() != [0] or len(record) != 1:
                raise ValueError("With buffer_ids, which must be [0], the batch has one row.")
            record = record[0]
        if np.size(record.rew) != 1 or np.size(record.done) != 1:
            raise ValueError("A record has one reward and one done.")
        reward, done = float(np.ravel(record.rew)[0]), bool(np.ravel(record.done)[0])
        record.rew, record.done = reward, done

        slot, start = self._count % self.maxsize, self._episode_start
        self._write(slot, record)
        self._count += 1
        self._episode_return += reward
        total, length = 0.0, 0
        if done:
            total, length = self._episode_return, self._count - start
            self._episode_start, self._episode_return = self._count, 0.0
        return (
            np.array([slot]),
            np.array([total]),
            np.array([length]),
            np.array([start % self.maxsize]),
        )

    def update(self, other: "EpisodicBuffer") -> np.ndarray:
        """Appends the other's records, oldest first. Returns the slots written."""
        records = other[other.sample_indices(0)]
        return np.array([self.add(record)[0][0] for record in records], np.int64)

    def _write(self, slot: int, record: Batch) -> None:
        values = {path: as_array(value) for path, value in _leaves(record)}
        columns = dict(_leaves(self._columns))
        for path, value in values.items():  # All are checked before any is written.
            _require_fit(path, value, columns)
        for path, value in values.items():
            column = columns.get(path)
            if column is None:
                column = blank((self.maxsize, *value.shape), value.dtype)
            columns[path] = column.astype(_type_for_both(column.dtype, value), copy=False)
            self._place(path, columns[path])
        for path, column in columns.items():
            column[slot] = values.get(path, blank((), column.dtype))[()]

    def _place(self, path: _Path, column: np.ndarray) -> None:
        parent = self._columns
        for key in path[:-1]:
            if key not in parent:
                parent[key] = Batch()
            parent = parent[key]
        parent[path[-1]] = column

    # Reading.

    def __getitem__(self, index: Any) -> Batch:
        """The records in these slots. A slice counts from the oldest record."""
        slots = self.sample_indices(0)[index] if isinstance(index, slice) else np.asarray(index)
        if slots.dtype != bool and slots.size and np.abs(slots + 0.5).max() > self.maxsize:
            raise IndexError(f"Slot {index} is beyond a buffer of {self.maxsize}.")
        return self._columns[slots if slots.size else slice(0)]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self[:])

    def sample_indices(self, batch_size: int) -> np.ndarray:
        """Draws slots uniformly with replacement. A size of 0 gives all slots, oldest first."""
        if batch_size == 0:
            return np.arange(self._count - len(self), self._count) % self.maxsize
        if batch_size > 0 and not self._count:
            raise RuntimeError("The buffer holds no record to sample.")
        return self._rng.integers(len(self), size=max(batch_size, 0))

    def sample(self, batch_size: int) -> tuple[Batch, np.ndarray]:
        indices = self.sample_indices(batch_size)
        return self[indices], indices

    def next(self, index: npt.ArrayLike) -> np.ndarray:
        """The following slots, or the same ones at an episode's end and at the newest record."""
        slots = np.asarray(index)
        return (slots + ~self._ends(slots)) % len(self)

    def prev(self, index: npt.ArrayLike) -> np.ndarray:
        """The slots before, or the same ones at an episode's start and at the oldest record."""
        before = (np.asarray(index) - 1) % len(self)
        return (before + self._ends(before)) % len(self)

    def unfinished_index(self) -> np.ndarray:
        """The newest slot, unless its episode is done."""
        newest = (self._count - 1) % self.maxsize
        return np.array([newest] if self._count > self._episode_start else [], np.int64)

    def _ends(self, slots: np.ndarray) -> np.ndarray:
        return self.done[slots] | (slots == (self._count - 1) % self.maxsize)


def _leaves(batch: Batch, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    for key, value in batch.items():
        if not isinstance(value, Batch):
            yield (*path, key), value
        elif not is_empty(value):
            yield from _leaves(value, (*path, key))


def _require_fit(path: _Path, value: np.ndarray, columns: dict[_Path, np.ndarray]) -> None:
    name = ".".join(path)
    if path not in columns:
        if any(other[: len(path)] == path[: len(other)] for other in columns):
            raise ValueError(f"{name} is nested in some records and not in others.")
    elif value.shape != columns[path].shape[1:] and not value.size == columns[path][0].size == 1:
        raise ValueError(f"{name} has shape {value.shape}, not {columns[path].shape[1:]}.")


def _type_for_both(column: np.dtype, value: np.ndarray) -> np.dtype:
    """A dtype for both column and value.

    It is the column's, unless the value would lose more than a float's last digits in it.
    """
    if column.kind == "f" and value.dtype.kind in "biuf":
        return column
    if column.kind in "iu" and value.dtype.kind in "biu" and (value.astype(column) == value).all():
        return column
    return np.promote_types(column, value.dtype)
