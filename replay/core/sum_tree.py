"""A binary heap of sums, to draw leaves in proportion to their values."""

import numpy as np
import numpy.typing as npt


class SumTree:
    """A sum tree, whose array `tree` holds capacity-1 sums and then the leaves.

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
        # Counting from 1, node n has the children 2n and 2n+1.
        nodes = indices + len(self.leaves)
        pairs = self.tree[1:].reshape(-1, 2)
        lefts, rights = pairs[:, 0], pairs[:, 1]
        # Paths from shallow leaves wait at the root for those from deep ones.
        for level in np.maximum(nodes >> np.arange(1, self._depth + 1)[:, None], 1) - 1:
            self.tree[level] = lefts[level] + rights[level]

    def find(self, values: np.ndarray) -> np.ndarray:
        """The leaves [B] in which the running sum passes each of `values` [B]."""
        values = values.astype(np.float64)
        nodes = np.zeros(len(values), np.int64)
        pairs = self.tree[1:].reshape(-1, 2)  # Row n holds the children of node n.
        for remaining in reversed(range(self._depth)):
            # Only the last step can start from a leaf.
            left, right = pairs.take(nodes, axis=0, mode="clip").T
            # Rounding can leave a value at the very end of its subtree: never enter an empty one.
            go_right = (values >= left) & (right > 0)
            values -= left * go_right
            children = 2 * nodes + 1 + go_right
            nodes = children if remaining else np.where(nodes < len(pairs), children, nodes)
        return nodes - self.num_sum_nodes

    def stratify(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """One uniform draw from each of `count` equal parts of [0, total), ascending."""
        return (np.arange(count) + rng.random(count)) * (self.total / count)
