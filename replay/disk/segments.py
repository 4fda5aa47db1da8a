"""Segments: immutable files of replay rows, with the frames as they are compressed in memory."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from replay.core import frames, records
from replay.disk import storage
from replay.errors import DamagedFileError, SettingError

FILE_NAME = "segment.{}.safetensors"


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """Consecutive rows of one environment, from its row number `start` on."""

    start: int
    columns: dict[str, np.ndarray]  # Also "kind". "observation" holds frame references.

    def __len__(self) -> int:
        return len(self.columns["kind"])

    @property
    def stop(self) -> int:
        return self.start + len(self)

    def first(self, count: int) -> "Trajectory":
        return Trajectory(self.start, {name: c[:count] for name, c in self.columns.items()})

    def since(self, row: int) -> "Trajectory":
        skip = min(max(row - self.start, 0), len(self))
        return Trajectory(self.start + skip, {name: c[skip:] for name, c in self.columns.items()})


class Layout(NamedTuple):
    observation_shape: tuple[int, ...]
    observation_dtype: np.dtype
    game: str | None = None
    task: str | None = None  # The game with its mode and difficulty, as `Runner.tasks` spells it.
    clips_rewards: bool = False  # Whether the agent learned from these rewards clipped to ±1.

    def dtype_for(self, wanted: npt.DTypeLike) -> np.dtype:
        """The type to read as. Dopamine keeps vectors in float64, and a network takes any float."""
        both_float = self.observation_dtype.kind == np.dtype(wanted).kind == "f"
        return self.observation_dtype if both_float else np.dtype(wanted)

    def require(self, expected: "Layout", source: Path) -> None:
        """Refuses another layout. Axes of length 1 do not count: Dopamine's vectors have one."""
        shape, dtype = expected.observation_shape, expected.observation_dtype
        if _squeezed(shape) != _squeezed(self.observation_shape) or dtype != self.observation_dtype:
            raise SettingError(
                f"{source} holds observations of shape {self.observation_shape} and type "
                f"{self.observation_dtype}, not {shape} and {dtype}. Is it another environment's?"
            )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


class Summary(NamedTuple):
    """The size and identity of a shard of any kind."""

    rows: int
    checksum: str


class Segment(NamedTuple):
    trajectories: list[Trajectory]  # One per environment.
    layout: Layout


def join_columns(trajectories: list[Trajectory]) -> dict[str, np.ndarray]:
    names = trajectories[0].columns
    return {
        name: np.concatenate([trajectory.columns[name] for trajectory in trajectories])
        for name in names
    }


def write(path: Path, segment: Segment) -> str:
    """Writes a segment, and returns the file's checksum."""
    columns = join_columns(segment.trajectories)
    tree = {
        "frames": frames.pack(columns.pop("observation")),
        "columns": {name: records.split(column) for name, column in columns.items()},
        "starts": [trajectory.start for trajectory in segment.trajectories],
        "lengths": [len(trajectory) for trajectory in segment.trajectories],
        "observation_shape": list(segment.layout.observation_shape),
        "observation_dtype": records.describe(segment.layout.observation_dtype),
        "game": segment.layout.game,
        "task": segment.layout.task,
        "clips_rewards": segment.layout.clips_rewards,
    }
    return storage.save_tree(path, tree)


def read(path: Path, expected_checksum: str | None = None) -> Segment:
    tree = storage.load_tree(path, expected_checksum)
    try:
        return _from_tree(tree)
    except (LookupError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{path} is not a segment of a replay ({error}).") from None


def _from_tree(tree: storage.Tree) -> Segment:
    columns = {"observation": frames.unpack(tree["frames"])}
    columns |= {name: records.join(column, 1) for name, column in tree["columns"].items()}
    ends = np.cumsum(tree["lengths"])
    trajectories = [
        Trajectory(start, {name: column[end - length : end] for name, column in columns.items()})
        for start, length, end in zip(tree["starts"], tree["lengths"], ends, strict=True)
    ]
    shape, dtype = tuple(tree["observation_shape"]), records.described(tree["observation_dtype"])
    return Segment(
        trajectories, Layout(shape, dtype, **{n: tree[n] for n in Layout._fields[2:] if n in tree})
    )
