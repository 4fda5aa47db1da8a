"""Several named arrays as one array of NumPy records, so that a column can hold a whole pytree.

The fields are in the order of their names, because NumPy assigns records by position.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np


def layout(parts: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and type of a row. `parts` has a shape and a dtype, or maps names to such."""
    if not isinstance(parts, Mapping):
        return tuple(parts.shape), np.dtype(parts.dtype)
    return (), np.dtype([(name, parts[name].dtype, parts[name].shape) for name in sorted(parts)])


def join(arrays: Any, leading_axes: int) -> np.ndarray:
    """Joins arrays by name, whose leading axes agree, into records. One array stays as it is."""
    if not isinstance(arrays, Mapping):
        return arrays
    dtype = [
        (name, arrays[name].dtype, arrays[name].shape[leading_axes:]) for name in sorted(arrays)
    ]
    joined = np.empty(next(iter(arrays.values())).shape[:leading_axes], dtype)
    for name, array in arrays.items():
        joined[name] = array
    return joined


def split(column: np.ndarray) -> Any:
    """The inverse of `join`."""
    names = column.dtype.names
    return {name: np.ascontiguousarray(column[name]) for name in names} if names else column


def describe(dtype: np.dtype[Any]) -> Any:
    """A type as JSON: its name, or a list with the name, type and shape of each field."""
    if not dtype.names:
        return dtype.name
    return [[name, dtype[name].base.name, list(dtype[name].shape)] for name in dtype.names]


def described(description: Any) -> np.dtype[Any]:
    """The inverse of `describe`."""
    if isinstance(description, str):
        return np.dtype(description)
    return np.dtype([(name, kind, tuple(shape)) for name, kind, shape in description])
