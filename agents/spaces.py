"""The observations and actions of an environment, as pytrees of shapes and types."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt


@dataclasses.dataclass(frozen=True)
class Array:
    """The shape and type of one array. It is a leaf of a pytree."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def device_dtype(self) -> np.dtype[Any]:
        """The type on the device, which has no 64-bit types."""
        return np.dtype(jax.dtypes.canonicalize_dtype(self.dtype))

    @property
    def is_grayscale(self) -> bool:
        return len(self.shape) == 3 and self.shape[-1] == 1


@dataclasses.dataclass(frozen=True)
class Discrete:
    """An action is a whole number from 0 to n - 1."""

    n: int

    @property
    def array(self) -> Array:
        return Array((), np.dtype(np.int32))


@dataclasses.dataclass(frozen=True, eq=False)
class Box:
    """An action is an array of floats between `low` and `high`, which have its shape."""

    low: np.ndarray
    high: np.ndarray

    @property
    def array(self) -> Array:
        return Array(self.low.shape, np.dtype(np.float32))


class Spaces(NamedTuple):
    """What an environment states of one observation and one action."""

    observation: Any  # An `Array`, or dictionaries and tuples of them.
    action: Discrete | Box

    @classmethod
    def discrete(cls, num_actions: int, shape: Sequence[int], dtype: npt.DTypeLike) -> "Spaces":
        return cls(Array(tuple(shape), np.dtype(dtype)), Discrete(num_actions))

    @property
    def frame(self) -> Any:
        """The observation as it is stored and stacked. A grayscale image loses its channel axis."""
        return jax.tree.map(
            lambda part: Array(part.shape[:-1], part.dtype) if part.is_grayscale else part,
            self.observation,
        )

    def frames(self, observations: Any) -> Any:
        """Copies N observations into frames [N, ...], of the device's types.

        `observations` is a sequence with one for each environment, or a pytree of arrays [N, ...].
        The copy matters because an environment may write its next observation over this one.
        """
        structure: Any
        parts, structure = jax.tree.flatten(self.frame)
        if isinstance(self.observation, Array):
            columns: Any = [observations]
        elif structure == jax.tree.structure(observations):
            columns = jax.tree.leaves(observations)
        else:
            columns = zip(*map(structure.flatten_up_to, observations), strict=True)
        return structure.unflatten(
            np.array(column, part.device_dtype, order="C").reshape(len(column), *part.shape)
            for column, part in zip(columns, parts, strict=True)
        )


def zeros(tree: Any, *leading: int) -> Any:
    """NumPy zeros [*leading, ...] for a pytree of anything with a shape and a dtype."""
    return jax.tree.map(
        lambda part: np.zeros((*leading, *part.shape), jax.dtypes.canonicalize_dtype(part.dtype)),
        tree,
    )


def batch_size(tree: Any) -> int:
    """The length of the leading axis of a pytree of arrays, or 0 if it has no arrays."""
    return next(map(len, jax.tree.leaves(tree)), 0)


def where(chosen: Any, new: Any, old: Any) -> Any:
    """Picks from two pytrees by a mask over their leading axes."""

    def pick(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(chosen.reshape(chosen.shape + (1,) * (old.ndim - chosen.ndim)), new, old)

    return jax.tree.map(pick, new, old)


def by_name(tree: Any) -> Any:
    """A pytree as a file holds it: one leaf as it is, or several in a dictionary by path."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    return named.get("", named)


def from_names(named: Any, like: Any) -> Any:
    """The inverse of `by_name`, for a pytree with the structure of `like`."""
    names = by_name(like)
    leaves = [named[name] for name in names] if isinstance(names, dict) else [named]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
