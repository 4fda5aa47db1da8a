"""Priorities on the device, drawn from in three wide steps where a sum tree takes twenty."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BLOCK = 64


class BlockSums(NamedTuple):
    """A sum is a function of its block alone, so no error builds up and a load can repeat it."""

    leaves: Any  # float32 [blocks, _BLOCK]
    sums: Any  # float32 [blocks]

    @classmethod
    def of(cls, priorities: np.ndarray) -> "BlockSums":
        padded = np.pad(priorities.astype(np.float32), (0, -len(priorities) % _BLOCK**2))
        leaves = padded.reshape(-1, _BLOCK)
        return cls(leaves, _sums(leaves))

    def get(self, slots: jax.Array) -> jax.Array:
        return self.leaves[slots // _BLOCK, slots % _BLOCK]

    def set(self, slots: jax.Array, priorities: jax.Array) -> "BlockSums":
        """A slot that comes twice must have the same priority both times."""
        blocks = slots // _BLOCK
        # With equal values the order of writes cannot matter, and a GPU need not keep one.
        leaves = self.leaves.at[blocks, slots % _BLOCK].set(priorities, unique_indices=True)
        sums = self.sums.at[blocks].set(_sums(leaves[blocks]), unique_indices=True)
        return BlockSums(leaves, sums)

    def draw(self, key: jax.Array, shape: tuple[int, int], *, stratified: bool) -> tuple[Any, Any]:
        """Slots [U, B] in proportion to their priorities, and those. One must be above 0.

        If `stratified`, each row has one slot from each of B equal parts of the total.
        """
        groups = self.sums.reshape(-1, _BLOCK)
        top = groups.sum(axis=1)
        strata = shape[1] if stratified else 1
        width = top.sum() / strata
        # A point is start + offset. Added, float32 could not tell a million slots apart evenly.
        starts = jnp.broadcast_to(jnp.arange(shape[1]) % strata * width, shape)
        offsets = jax.random.uniform(key, shape) * width
        if not stratified:  # The priorities are 0 or 1, so whole numbers are exact.
            offsets = jax.random.randint(key, shape, 0, width.astype(jnp.int32)).astype(jnp.float32)
        group, starts = _locate(top, starts, offsets)
        block, starts = _locate(groups[group], starts, offsets)
        block += group * _BLOCK
        leaves = self.leaves[block]  # Read once: a second read makes XLA copy them for `set`.
        place, _ = _locate(leaves, starts, offsets)
        return block * _BLOCK + place, jnp.take_along_axis(leaves, place[..., None], -1)[..., 0]


def _locate(weights: jax.Array, starts: jax.Array, offsets: jax.Array) -> tuple[Any, Any]:
    """The entry of weights [..., W] that holds each point, and the starts as seen from that entry.

    Whatever the rounding, the entry's weight is above 0.
    """
    places = jnp.arange(weights.shape[-1])
    earlier = (places[:, None] < places).astype(weights.dtype)
    before = jnp.matmul(weights, earlier, precision="highest") - starts[..., None]
    entry = jnp.where((weights > 0) & (before <= offsets[..., None]), places, 0).max(axis=-1)
    return entry, -jnp.take_along_axis(before, entry[..., None], axis=-1)[..., 0]


def _sums(blocks: Any) -> Any:
    """Adds along the last axis in an order that is the same for NumPy and for any shape."""
    while (half := blocks.shape[-1] // 2) > 0:
        blocks = blocks[..., :half] + blocks[..., half:]
    return blocks[..., 0]
