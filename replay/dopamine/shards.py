"""The kinds of file that a fixed replay is read from: our segments and Dopamine's shards."""

import contextlib
import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from replay.core import frames, transitions
from replay.core.rings import Rings
from replay.disk import segments, storage
from replay.disk.segments import Layout, Summary, Trajectory
from replay.dopamine import interchange, stacked_shard
from replay.errors import DamagedFileError, MissingFileError, UserError

_COLUMN_FILES = {name: interchange.column_file(name) for name in transitions.BUILT_IN_COLUMNS}
_SHARD_FILES = (*_COLUMN_FILES.values(), "add_count")
_EPISODES_INSPECTED = 4


class Shard(Protocol):
    """One numbered part of a fixed replay."""

    path: Path
    is_segment: bool  # A segment goes on in the next one. Any other shard is a whole buffer.

    def layout(self) -> Layout: ...

    def summary(self) -> Summary: ...

    def read(
        self, expected: Layout, max_rows: int, stack_size: int, fraction: float
    ) -> list[Trajectory]: ...


class OwnShard:
    """A segment of a run. It is read whole, and its row numbers run on in the next."""

    is_segment = True

    def __init__(self, path: Path) -> None:
        self.path = path

    def layout(self) -> Layout:
        return segments.read(self.path).layout

    def read(
        self, expected: Layout, max_rows: int, stack_size: int, fraction: float
    ) -> list[Trajectory]:
        """One trajectory for each environment."""
        segment = segments.read(self.path)
        segment.layout.require(expected, self.path)
        return [
            trajectory.first(math.ceil(fraction * len(trajectory)))
            for trajectory in segment.trajectories
        ]

    def summary(self) -> Summary:
        header = storage.read_header(self.path)
        return Summary(sum(header["values"]["lengths"]), header["checksum"])


class DopamineShard:
    is_segment = False

    def __init__(self, directory: Path, suffix: int) -> None:
        self._files = interchange.Shard(directory, suffix)
        self.path = self._files.path(_COLUMN_FILES["observation"])

    def layout(self) -> Layout:
        self._files.require(_SHARD_FILES)
        shape, dtype = self._files.header(_COLUMN_FILES["observation"])
        return Layout(shape[1:], dtype)

    def read(
        self, expected: Layout, max_rows: int, stack_size: int, fraction: float
    ) -> list[Trajectory]:
        """The written rows among the first `max_rows`, as trajectories in write order."""
        layout, files = self.layout(), self._files
        layout.require(expected, self.path)
        lengths = {files.header(name).shape[:1] for name in _COLUMN_FILES.values()}
        if len(lengths) > 1 or lengths & {(), (0,)}:
            raise DamagedFileError(
                f"{self.path} and its other arrays differ in length, or have none."
            )
        counts = files.stream_counts()
        rings = Rings(len(counts), lengths.pop()[0] // len(counts))
        rings.counts[:] = counts
        written = int(np.minimum(counts, rings.size).sum())
        if fraction < 1:
            max_rows = min(max_rows, math.ceil(fraction * written))

        spans = [span for env in range(len(rings)) for span in _spans(rings, env, max_rows)]
        if not spans:
            raise MissingFileError(f"{self.path} has no rows yet.")
        num_rows = max(int(slots.max()) for _, slots in spans) + 1
        columns = {name: self._column(name, num_rows) for name in _COLUMN_FILES}
        timeouts = np.isin(np.arange(num_rows), files.episode_ends())

        frame_column = frames.CompressedFrames(
            columns["observation"], layout.observation_shape, layout.observation_dtype
        )
        ends = np.flatnonzero((columns["terminal"] != 0) | timeouts)
        first_rows = np.append(ends + 1, [slots[0] for start, slots in spans if start == 0])
        their_stack_size = 1 + self._count_padding(frame_column, first_rows.astype(int), stack_size)

        trajectories = []
        for start, slots in spans:
            rows = {name: column[slots] for name, column in columns.items()}
            rows["kind"] = transitions.infer_kinds(
                rows["terminal"], timeouts[slots], their_stack_size, from_beginning=start == 0
            )
            trajectories.append(Trajectory(start, rows))
        return trajectories

    def summary(self) -> Summary:
        """A gzip ends with a checksum of its contents, so the rest need not be read."""
        digest = hashlib.sha256()
        for name in (*_SHARD_FILES, interchange.EPISODE_ENDS):
            if (path := self._files.path(name)).exists():
                with path.open("rb") as file:
                    file.seek(max(path.stat().st_size - 8, 0))
                    digest.update(name.encode() + file.read())
        rows = 0
        with contextlib.suppress(UserError):  # `read` will name the fault.
            rows = self._files.header(_COLUMN_FILES["action"]).shape[0]
        return Summary(rows, digest.hexdigest())

    def _count_padding(
        self, column: frames.CompressedFrames, first_rows: np.ndarray, stack_size: int
    ) -> int:
        """The blank rows before each episode. There are more than K-1 if K was larger then."""
        count = stack_size - 1
        if self._files.path("invalid_range").exists():
            most = math.prod(self._files.header("invalid_range").shape) - 2  # It has K+n entries.
            first_rows = first_rows[first_rows + most < len(column)][:_EPISODES_INSPECTED]
            while count < most and len(first_rows) and not column[first_rows + count].any():
                count += 1
        return count

    def _column(self, name: str, num_rows: int) -> np.ndarray:
        chunks = self._files.chunks(_COLUMN_FILES[name], num_rows)
        return np.concatenate(
            list(map(frames.compress, chunks) if name == "observation" else chunks)
        )


def _spans(rings: Rings, env: int, max_rows: int) -> list[tuple[int, np.ndarray]]:
    """(first row number, slots) of each unbroken run of an environment's rows below `max_rows`."""
    oldest = int(rings.oldest[env])
    slots = rings.slots(env, oldest, rings.counts[env])
    kept = np.flatnonzero(slots < max_rows)
    runs = np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1)
    return [(oldest + int(run[0]), slots[run]) for run in runs if len(run)]


def list_shards(directory: Path) -> Mapping[int, Shard]:
    """By suffix, in order. A Dopamine shard is listed if any of its files is there."""
    if own := storage.numbered_files(directory, segments.FILE_NAME):
        return {suffix: OwnShard(path) for suffix, path in own.items()}
    if stacked := stacked_shard.list_shards(directory):
        return stacked
    templates = (interchange.Shard(directory, "{}").path(name).name for name in _SHARD_FILES)
    suffixes = {n for template in templates for n in storage.numbered_files(directory, template)}
    return {suffix: DopamineShard(directory, suffix) for suffix in sorted(suffixes)}


def find_shards(directory: Path) -> Mapping[int, Shard]:
    """As `list_shards`, but there must be some."""
    if not directory.is_dir():
        raise MissingFileError(f"There is no replay directory {directory}.")
    if not (shards := list_shards(directory)):
        raise MissingFileError(
            f"{directory} holds no replay: no {segments.FILE_NAME.format('N')}, "
            "no $store$_observation_ckpt.N.gz and no N/replay/checkpoint.msgpack."
        )
    return shards
