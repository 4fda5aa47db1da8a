"""Where the rows of several streams lie in one flat array."""

from typing import Any

import numpy as np


class Rings:
    """The slots of each stream's ring.

    Stream s owns `size` adjacent slots, and its row number p lies in the (p mod size)th.
    """

    def __init__(self, num_streams: int, size: int) -> None:
        self.size = size
        self.first_slots = size * np.arange(num_streams)
        self.counts = np.zeros(num_streams, np.int64)  # Rows ever added to each stream.
        # How many of each stream's first rows are never drawn again.
        self.forgotten = np.zeros(num_streams, np.int64)

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def oldest(self) -> np.ndarray:
        """The number of each stream's oldest row that has not been overwritten or forgotten."""
        return np.maximum(self.counts - self.size, self.forgotten)

    def state(self) -> dict[str, np.ndarray]:
        return {"counts": self.counts.copy(), "forgotten": self.forgotten.copy()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.counts[:], self.forgotten[:] = state["counts"], state["forgotten"]

    def slot(self, stream: Any, row: Any) -> Any:
        """The slot of a stream's row. Both may be arrays."""
        return stream * self.size + row % self.size

    def slots(self, stream: int, start: int, stop: int) -> np.ndarray:
        return stream * self.size + np.arange(start, stop) % self.size

    def newest_slots(self, stops: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The slots of each stream's `lengths` [N] rows before row `stops` [N], in turn."""
        rows = np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)
        return np.repeat(self.first_slots, lengths) + rows % self.size

    def held(self) -> list[np.ndarray]:
        """For each stream, the slots of the rows that it still has, oldest first."""
        return [self.slots(s, start, self.counts[s]) for s, start in enumerate(self.oldest)]

    def neighbours(self, slots: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The slots [B, W] at `offsets` [W] from `slots` [B], each within its own ring."""
        places = slots[:, None] % self.size
        return slots[:, None] - places + (places + offsets) % self.size

    def ages(self, slots: np.ndarray) -> np.ndarray:
        """How many rows have been added since each of `slots` [B]: 0 for the newest."""
        return (self.counts[slots // self.size] - 1 - slots) % self.size
