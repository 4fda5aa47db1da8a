"""Named arrays, nested to any depth, that are indexed together."""

import numbers
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping
from typing import Any

import numpy as np


class Batch:
    """Arrays by name. A string index picks one, and any other index picks rows from all."""

    _fields: dict[str, Any]

    def __init__(self, mapping: "Mapping[str, Any] | Batch | None" = None, **fields: Any) -> None:
        vars(self)["_fields"] = {}
        for key, value in [*({} if mapping is None else mapping).items(), *fields.items()]:
            if not isinstance(key, str):
                raise TypeError(f"A batch's keys are strings, and got {key!r}.")
            self[key] = value

    @staticmethod
    def stack(batches: Iterable["Mapping[str, Any] | Batch"]) -> "Batch":
        """Stacks batches on a new first axis. An absent key gives 0, or None for objects."""
        rows = [Batch(batch) for batch in batches]
        stacked = Batch()
        for key in dict.fromkeys(key for row in rows for key in row.keys()):  # noqa: SIM118
            given = {i: row[key] for i, row in enumerate(rows) if key in row}
            given = {i: value for i, value in given.items() if not is_empty(value)}
            if all(isinstance(value, Batch) for value in given.values()):
                stacked[key] = Batch.stack(given.get(i, {}) for i in range(len(rows)))
                continue
            if any(isinstance(value, Batch) for value in given.values()):
                raise ValueError(f"{key} is nested in some batches and not in others.")
            values = np.stack([as_array(value) for value in given.values()])
            stacked[key] = blank((len(rows), *values.shape[1:]), values.dtype)
            stacked[key][list(given)] = values
        return stacked

    def keys(self) -> KeysView[str]:
        return self._fields.keys()

    def items(self) -> ItemsView[str, Any]:
        return self._fields.items()

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __getattr__(self, key: str) -> Any:
        try:
            return vars(self)["_fields"][key]
        except KeyError:
            raise AttributeError(f"The batch has no {key!r}.") from None

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self._fields[index]
        rows = Batch()
        rows._fields.update({key: v if _is_whole(v) else v[index] for key, v in self.items()})
        return rows

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str):
            self._fields[index] = _converted(value)
            return
        rows = Batch(value)
        if unknown := rows.keys() - self.keys():
            raise KeyError(f"Assigning rows cannot add the keys {sorted(unknown)}.")
        for key, column in self.items():
            if isinstance(column, Batch):
                column[index] = rows._fields.get(key, {})
            else:
                column[index] = rows[key] if key in rows else blank((), column.dtype)[()]

    def __len__(self) -> int:
        """The shortest leading dimension."""
        lengths = [len(v) for v in self._fields.values() if not _is_whole(v) and not is_empty(v)]
        return min(lengths, default=0)

    def __bool__(self) -> bool:
        return bool(self._fields)

    def __iter__(self) -> Iterator["Batch"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Batch({', '.join(f'{key}={value!r}' for key, value in self.items())})"


def is_empty(value: Any) -> bool:
    """Whether `value` is a batch with no array at any depth."""
    return isinstance(value, Batch) and all(is_empty(inner) for _, inner in value.items())


def as_array(value: Any) -> np.ndarray:
    """Converts a value to an array.

    Text gets the dtype object, since NumPy would cut later strings to the first one's length.
    """
    array = np.asarray(value)
    return np.asarray(value, object) if array.dtype.kind in "US" else array


def blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, None, object) if dtype == np.dtype(object) else np.zeros(shape, dtype)


def _is_whole(value: Any) -> bool:
    """Whether `value` belongs to every row, as a lone string or None does."""
    return value is None or isinstance(value, str)


def _converted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Batch(value)
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, Mapping | Batch) for item in value):
            return Batch.stack(value)
        try:
            return as_array(value)
        except ValueError:  # Rows of different shapes.
            return np.fromiter(value, object)
    return as_array(value) if isinstance(value, numbers.Number | np.generic | np.ndarray) else value
