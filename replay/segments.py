"""Segments: immutable files of replay rows, with the frames as they are compressed in memory."""

import dataclasses
from pathlib import Path

import numpy as np

from replay import frames, storage

FILE_NAME = "segment.{}.safetensors"


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Consecutive rows of one stream, from its row number `start` on."""

    start: int
    columns: dict[str, np.ndarray]  # Also "kind". "observation" holds frame references.

    def __len__(self) -> int:
        return len(self.columns["kind"])

    @property
    def stop(self) -> int:
        return self.start + len(self)

    def since(self, row: int) -> "Stretch":
        skip = min(max(row - self.start, 0), len(self))
        return Stretch(self.start + skip, {name: c[skip:] for name, c in self.columns.items()})


@dataclasses.dataclass(frozen=True)
class Segment:
    stretches: list[Stretch]  # One per stream.
    observation_shape: tuple[int, ...]
    observation_dtype: np.dtype
    game: str | None


def join_columns(stretches: list[Stretch]) -> dict[str, np.ndarray]:
    names = stretches[0].columns
    return {
        name: np.concatenate([stretch.columns[name] for stretch in stretches]) for name in names
    }


def write(path: Path, segment: Segment) -> str:
    """Returns the file's checksum."""
    columns = join_columns(segment.stretches)
    tree = {
        "frames": frames.pack(columns.pop("observation")),
        "columns": columns,
        "starts": [stretch.start for stretch in segment.stretches],
        "lengths": [len(stretch) for stretch in segment.stretches],
        "observation_shape": list(segment.observation_shape),
        "observation_dtype": segment.observation_dtype.name,
        "game": segment.game,
    }
    return storage.save_tree(path, tree)


def read(path: Path, expected_checksum: str | None = None) -> Segment:
    tree = storage.load_tree(path, expected_checksum)
    columns = {"observation": frames.unpack(tree["frames"]), **tree["columns"]}
    ends = np.cumsum(tree["lengths"])
    stretches = [
        Stretch(start, {name: column[end - length : end] for name, column in columns.items()})
        for start, length, end in zip(tree["starts"], tree["lengths"], ends, strict=True)
    ]
    shape, dtype = tuple(tree["observation_shape"]), np.dtype(tree["observation_dtype"])
    return Segment(stretches, shape, dtype, tree["game"])
