"""A whole buffer in Dopamine's files: what `ReplayBuffer.save` writes and `load` reads."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replay.core import transitions
from replay.core.rings import Rings
from replay.core.transitions import ReplayElement
from replay.dopamine import interchange


class Contents(NamedTuple):
    attributes: dict[str, Any]  # The buffer's public ones, by name.
    columns: dict[str, Any]  # [slots, ...] by name.
    counts: np.ndarray  # [N]: the rows ever added to each stream.
    timeouts: np.ndarray  # The slots that hold the last frame of a truncated episode.
    priorities: tuple[np.ndarray, float] | None = None  # Each slot's, and the largest seen.

    def misfit(self, elements: Sequence[ReplayElement], rings: Rings) -> str | None:
        """Why a buffer of these elements and rings cannot use the columns, or None if it can."""
        if len(self.counts) != len(rings):
            return (
                f"The loaded replay has {len(self.counts)} streams, and this buffer {len(rings)}."
            )
        for name, shape, _ in elements:
            found, expected = np.shape(self.columns[name]), (len(rings) * rings.size, *shape)
            if found != expected:
                return (
                    f"The loaded {name} array has shape {found}, and this buffer needs {expected}. "
                    "Load it into a buffer with the capacity and shapes that it was saved with."
                )
        return None

    def kinds(self, slots: np.ndarray, stack_size: int, *, from_beginning: bool) -> np.ndarray:
        """Those of one stream's rows, oldest first. The files do not hold them."""
        return transitions.infer_kinds(
            self.columns["terminal"][slots],
            np.isin(slots, self.timeouts),
            stack_size,
            from_beginning=from_beginning,
        )


def write(directory: Path, iteration: int, contents: Contents) -> None:
    attributes, columns, counts, timeouts, priorities = contents
    files = attributes | {interchange.column_file(name): array for name, array in columns.items()}
    files |= {
        "add_count": np.array(attributes["add_count"]),
        interchange.EPISODE_ENDS: set(timeouts.tolist()) or None,
        interchange.STREAM_COUNTS: counts if len(counts) > 1 else None,
        interchange.PRIORITIES: np.append(*priorities) if priorities else None,
    }
    interchange.write(directory, iteration, files)


def read(
    shard: interchange.Shard,
    attributes: Collection[str],
    columns: Collection[str],
    with_priorities: bool,
) -> Contents:
    shard.require([*attributes, *map(interchange.column_file, columns)])
    return Contents(
        {name: shard.read(name) for name in attributes},
        {name: shard.read(interchange.column_file(name)) for name in columns},
        shard.stream_counts(),
        shard.episode_ends(),
        shard.priorities() if with_priorities else None,
    )
