"""A binary heap of sums, to draw leaves in proportion to their values."""

import numpy as np
import numpy.typing as npt


class SumTree:
    """`tree` holds capacity-1 sums, then the leaves.

    Parents are recomputed from their children, never adjusted, so the sums cannot drift and
    are a function of the leaves alone. Unless the capacity is a power of two, leaves lie at
    two depths.
    """

    def __init__(self, capacity: int) -> None:
        self.num_sum_nodes = capacity - 1
        self.tree = np.zeros(2 * capacity - 1, np.float64)
        self._depth = self.num_sum_nodes.bit_length()

    @property
    def leaves(self) -> np.ndarray:
        return self.tree[self.num_sum_nodes :]

    @property
    def total(self) -> float:
        return float(self.tree[0])

    def set(self, indices: np.ndarray, values: npt.ArrayLike) -> None:
        """Sets the leaves `indices` [B]. Of a repeated index, the last value stays."""
        self.leaves[indices] = values
        nodes = indices + self.num_sum_nodes
        for _ in range(self._depth):
            # Paths from shallow leaves wait at the root for those from deep ones.
            nodes = np.maximum(nodes - 1, 0) >> 1
            left = 2 * nodes + 1
            self.tree[nodes] = self.tree[left] + self.tree[left + 1]

    def find(self, values: np.ndarray) -> np.ndarray:
        """The leaves [B] in which the running sum passes each of `values` [B]."""
        values = values.astype(np.float64)
        nodes = np.zeros(len(values), np.int64)
        for _ in range(self._depth):
            is_sum = nodes < self.num_sum_nodes
            left = 2 * nodes * is_sum + 1
            left_sums = self.tree[left]
            # Rounding can leave a value at the very end of its subtree: never enter an empty one.
            go_right = (values >= left_sums) & (self.tree[left + 1] > 0)
            values -= left_sums * go_right
            nodes = np.where(is_sum, left + go_right, nodes)
        return nodes - self.num_sum_nodes

    def stratify(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """One uniform draw from each of `count` equal parts of [0, total), ascending."""
        return (np.arange(count) + rng.random(count)) * (self.total / count)
