"""Incremental checkpoints of a compressed buffer: each save writes only the rows that are new."""

import warnings
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from replay.circular_replay_buffer import ReplayBuffer
from replay.disk import segments, storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, MissingFileError


class ReplayArchive:
    """A folder of segments. The manifest that its owner commits says which are in use.

    With `keep`, segments stay after the buffer has overwritten their rows, and make a dataset.
    `game` and `task` return the names of what the new rows were played on. Rewards are
    stored raw, and `clips_rewards` records whether the agent learns from them clipped.
    """

    def __init__(
        self,
        directory: Path,
        *,
        keep: bool = False,
        game: Callable[[], str | None] = lambda: None,
        task: Callable[[], str | None] = lambda: None,
        clips_rewards: bool = False,
    ) -> None:
        self._directory = directory
        self._keep = keep
        self._game, self._task, self._clips_rewards = game, task, clips_rewards
        self._live: list[Tree] = []  # The segments with rows that the buffer still holds.
        self._kept: list[str] = []
        self._written: np.ndarray | int = 0  # Rows of each environment that are on disk.
        self._listed: set[str] | None = None
        self._last_number = -1

    def keep_up_with(self, buffer: ReplayBuffer) -> None:
        """Writes a dataset's rows before the buffer overwrites them. Call it between steps."""
        rings = buffer.row_store.rings
        if self._keep and (rings.counts - self._written).max() > rings.size // 2:
            self.write_new_rows(buffer)

    def save(self, buffer: ReplayBuffer) -> Tree:
        """Writes the new rows, and returns what a manifest must hold for `restore`."""
        self.write_new_rows(buffer)
        rings = buffer.row_store.rings
        while self._live and (self._live[0]["stops"] <= rings.oldest).all():
            del self._live[0]
        state = rings.state() | buffer.sampling_state()
        return {"live": list(self._live), "kept": list(self._kept), "buffer": state}

    def restore(self, buffer: ReplayBuffer, saved: Tree, *, skip_damage: bool = False) -> None:
        """Fills a new buffer. With `skip_damage`, it goes on without an unreadable segment."""
        rings, columns = buffer.row_store.rings, buffer.row_store.sealed_columns()
        rings.load_state(saved["buffer"])
        live, oldest = [], rings.oldest
        for entry in saved["live"]:
            try:
                segment = segments.read(self._directory / entry["name"], entry["checksum"])
            except (DamagedFileError, MissingFileError) as error:
                if not skip_damage:
                    raise
                warnings.warn(f"{error.message} The replay goes on without its rows.", stacklevel=2)
                continue
            live.append(entry)
            for env, whole in enumerate(segment.trajectories):
                trajectory = whole.since(oldest[env])
                slots = rings.slots(env, trajectory.start, trajectory.stop)
                for name, column in columns.items():
                    column[slots] = trajectory.columns[name]
        buffer.restore_sampling_state(saved["buffer"])
        self._live, self._written = live, rings.counts.copy()
        self._kept = sorted(files_named(saved)) if self._keep else list(saved["kept"])

    def prune(self, named: Collection[str]) -> None:
        """Deletes every segment but those `named`. Call it only after a commit."""
        for name in self._files().difference(named):
            storage.remove(self._directory / name)
            self._files().remove(name)

    def _files(self) -> set[str]:
        """The segments on disk. The folder can grow with the run, so it is listed only once."""
        if self._listed is None:
            found = storage.numbered_files(self._directory, segments.FILE_NAME)
            storage.remove_partial_files(self._directory)
            self._listed = {path.name for path in found.values()}
            self._last_number = max(found, default=-1)
        return self._listed

    def write_new_rows(self, buffer: ReplayBuffer) -> None:
        rings, columns = buffer.row_store.rings, buffer.row_store.sealed_columns()
        if (rings.counts == self._written).all():
            return
        trajectories = []
        for env, start in enumerate(np.maximum(self._written, rings.oldest).tolist()):
            slots = rings.slots(env, start, rings.counts[env])
            trajectories.append(
                segments.Trajectory(start, {n: c[slots] for n, c in columns.items()})
            )
        observations = buffer.row_store.columns["observation"]
        layout = segments.Layout(
            observations.shape[1:],
            observations.dtype,
            self._game(),
            self._task(),
            self._clips_rewards,
        )

        # A new name every time: any file here may belong to a save that is still needed.
        files = self._files()
        self._last_number += 1
        files.add(name := segments.FILE_NAME.format(self._last_number))
        checksum = segments.write(self._directory / name, segments.Segment(trajectories, layout))
        self._live.append({"name": name, "checksum": checksum, "stops": rings.counts.tolist()})
        self._written = rings.counts.copy()
        if self._keep:
            self._kept.append(name)


def files_named(saved: Tree) -> set[str]:
    """The segments that a result of `ReplayArchive.save` depends on or keeps."""
    return {entry["name"] for entry in saved["live"]} | set(saved["kept"])
