"""Full saves of a run. Each is one file, which names the replay segments that it needs.

Renaming that file into place commits the save. Only then is anything deleted.
"""

from collections.abc import Callable

from replay.disk import archive, storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, MissingFileError
from runner.output import console
from runner.runs.run_directory import RunDirectory

_STATE_FILE = "state.{}.safetensors"


class Checkpoints:
    """Keeps the last two saves, so that one is left if the other is damaged."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._number = -1  # Of the last good save,
        self._segments: set[str] = set()  # and what it needs.

    def commit(self, state: Tree, segments: archive.ReplayArchive) -> None:
        folder = self._directory.checkpoints
        storage.save_tree(folder / _STATE_FILE.format(self._number + 1), state)

        needed = archive.files_named(state["agent"]["replay"])
        for number, path in storage.numbered_files(folder, _STATE_FILE).items():
            if number not in (self._number, self._number + 1):
                storage.remove(path)
        segments.prune(needed | self._segments)
        storage.remove_partial_files(folder)
        self._number, self._segments = self._number + 1, needed

    def load_newest(self, adopt: Callable[[Tree], None]) -> Tree | None:
        """Returns the newest save that `adopt` finds whole, or None if the run has yet to start."""
        directory = self._directory
        saves = storage.numbered_files(directory.checkpoints, _STATE_FILE)
        problems: list[str] = []
        for number, path in reversed(saves.items()):
            try:
                state = storage.load_tree(path)
                adopt(state)
            except (DamagedFileError, MissingFileError) as error:
                problems.append(error.message)
                continue
            for problem in problems:
                console.warn(f"{problem} Using the save before it, {path.name}.")
            self._number, self._segments = number, archive.files_named(state["agent"]["replay"])
            return state

        has_metrics = directory.metrics.exists() and directory.metrics.stat().st_size
        if problems or has_metrics or directory.weights_by_iteration() or directory.replay.exists():
            causes = dict.fromkeys(
                problems or [f"{directory.checkpoints} has no {_STATE_FILE.format('N')}."]
            )
            raise DamagedFileError(
                "\n".join(
                    [f"The run in {directory.root} has no whole save to resume from.", *causes]
                )
                + "\nRestore the files from a copy, or start again in another --base_dir. "
                "If only the replay is hurt, Runner.skip_damaged_replay = True uses the rest of it."
            )
        return None


def read_newest(directory: RunDirectory) -> Tree | None:
    """The newest whole save, for a reader that will not train."""
    return Checkpoints(directory).load_newest(lambda _: None)


def has_save(directory: RunDirectory) -> bool:
    return bool(storage.numbered_files(directory.checkpoints, _STATE_FILE))
