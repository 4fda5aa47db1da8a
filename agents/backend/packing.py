"""A pytree of arrays as one array of bytes, so that it crosses to or from the device at once."""

import dataclasses
import math
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

_T = TypeVar("_T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed(Generic[_T]):
    data: Any  # uint8 [bytes]
    structure: Any = dataclasses.field(metadata={"static": True})
    leaves: tuple[tuple[Any, Any], ...] = dataclasses.field(metadata={"static": True})

    def unpack(self) -> _T:
        """Returns the pytree, in NumPy arrays if `data` is one and otherwise in traced arrays."""
        arrays, start = [], 0
        for shape, dtype in self.leaves:
            stop = start + math.prod(shape) * dtype.itemsize
            arrays.append(self.data[start:stop].view(dtype).reshape(shape))
            start = stop
        return self.structure.unflatten(arrays)


def pack(tree: _T, xp: Any = jnp) -> Packed[_T]:
    """Copies a pytree's arrays, of at most 32 bits an entry, into one.

    On the host `xp` is NumPy.
    """
    arrays, structure = jax.tree.flatten(tree)
    data = xp.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])
    return Packed(data, structure, tuple((array.shape, array.dtype) for array in arrays))


def send(tree: _T) -> Packed[_T]:
    """Sends a pytree to the device in one transfer."""
    packed = pack(tree, np)
    return Packed(jax.device_put(packed.data), packed.structure, packed.leaves)


def fetch(packed: Packed[_T]) -> _T:
    """Waits for a packed pytree and fetches it in one transfer, as read-only arrays."""
    return Packed(np.asarray(packed.data), packed.structure, packed.leaves).unpack()
