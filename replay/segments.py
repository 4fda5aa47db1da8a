"""Segments: immutable files of replay rows, with the frames as they are compressed in memory."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replay import frames, storage
from replay.errors import SettingError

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


class Layout(NamedTuple):
    observation_shape: tuple[int, ...]
    observation_dtype: np.dtype
    game: str | None = None

    def require(self, expected: "Layout", source: Path) -> None:
        """Axes of length 1 do not count: Dopamine keeps a vector as a column."""
        shape, dtype, _ = expected
        if _squeezed(shape) != _squeezed(self.observation_shape) or dtype != self.observation_dtype:
            raise SettingError(
                f"{source} holds observations of shape {self.observation_shape} and type "
                f"{self.observation_dtype}, not {shape} and {dtype}. Is it another environment's?"
            )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


class Segment(NamedTuple):
    stretches: list[Stretch]  # One per stream.
    layout: Layout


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
        "observation_shape": list(segment.layout.observation_shape),
        "observation_dtype": segment.layout.observation_dtype.name,
        "game": segment.layout.game,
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
    return Segment(stretches, Layout(shape, dtype, tree["game"]))
