"""Full saves of a run. Each is a state file, which names the journal and segments that it needs.

Renaming that file into place commits the save. Only then is anything deleted.
"""

from collections.abc import Callable
from pathlib import Path

from replay.disk import archive, storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, MissingFileError
from runner.output import console
from runner.runs import migrate
from runner.runs.journal import Journal
from runner.runs.run_directory import RunDirectory

_STATE_FILE = "state.{}.safetensors"


class Checkpoints:
    """Writes and loads a run's saves. It keeps the last two, in case one is damaged."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._number = -1  # The number of the last good save.
        self._segments: set[str] = set()  # The segments that this save needs.
        self._journal = Journal(directory.checkpoints)
        self._has_tidied = False  # The folder grows with the run, so it is listed only once.

    def commit(self, state: Tree, segments: archive.ReplayArchive) -> None:
        folder, number = self._directory.checkpoints, self._number + 1
        needed = archive.files_named(state["agent"]["replay"])
        write(folder / _STATE_FILE.format(number), state, self._journal, number)

        if self._has_tidied:
            storage.remove(folder / _STATE_FILE.format(number - 2))
        else:
            for other, path in storage.numbered_files(folder, _STATE_FILE).items():
                if other not in (number - 1, number):
                    storage.remove(path)
            storage.remove_partial_files(folder)
        segments.prune(needed | self._segments)
        self._number, self._segments, self._has_tidied = number, needed, True

    def share_with(self, other: RunDirectory) -> None:
        """Links the loaded save into another run. Its journal is copied, as that is appended to."""
        self._journal.copy_to(other.checkpoints, self._number)
        name = _STATE_FILE.format(self._number)
        storage.link(self._directory.checkpoints / name, other.checkpoints / name)

    def load_newest(self, adopt: Callable[[Tree], None]) -> Tree | None:
        """Returns the newest save that `adopt` finds whole, or None if the run has yet to start."""
        directory = self._directory
        saves = storage.numbered_files(directory.checkpoints, _STATE_FILE)
        problems: list[str] = []
        for number, path in reversed(saves.items()):
            try:
                state, journal = read(directory, path, directory.checkpoints, number)
                adopt(state)
            except (DamagedFileError, MissingFileError) as error:
                problems.append(error.message)
                continue
            for problem in problems:
                console.warn(f"{problem} Using the save before it, {path.name}.")
            self._number, self._segments = number, archive.files_named(state["agent"]["replay"])
            self._journal = journal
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


def write(path: Path, state: Tree, journal: Journal, *copies: int) -> None:
    """Writes a state file. The lists that grow with the run go to those copies of `journal`."""
    rest, replay = dict(state), dict(state["agent"]["replay"])
    lists = {"rows": rest.pop("rows", []), **{n: replay.pop(n) for n in ("live", "kept")}}
    rest["agent"] = state["agent"] | {"replay": replay}
    for copy in copies:
        rest["journal"] = journal.write(copy, lists)
    storage.save_tree(path, rest | {"format": migrate.FORMAT}, migrate.FORMAT)


def read(run: RunDirectory, path: Path, journal_folder: Path, *copies: int) -> tuple[Tree, Journal]:
    """A state file in today's format, with its lists from the first whole copy of its journal."""
    state, journal = storage.load_tree(path), Journal(journal_folder)
    if mark := state.pop("journal", None):
        journal = Journal.read(journal_folder, mark, *copies)
        lists = {name: list(items) for name, items in journal.lists.items()}
        state["rows"] = lists.pop("rows")
        state["agent"]["replay"] |= lists
    return migrate.upgraded_save(state, run.description), journal


def first_save(directory: RunDirectory) -> Path:
    return directory.checkpoints / _STATE_FILE.format(0)


def share_newest(source: RunDirectory, target: RunDirectory, iteration: int) -> None:
    """Makes the newest save of `source`, which ends that iteration, the first of `target`."""
    checkpoints = Checkpoints(source)
    state = checkpoints.load_newest(lambda _: None)
    if iteration_ended(state) != iteration:
        raise MissingFileError(f"{source.root} has gone on, and no longer has that state.")
    checkpoints.share_with(target)


def iteration_ended(state: Tree | None) -> int | None:
    """The iteration at whose end the state was saved, or None if it was saved elsewhere."""
    if not state or not state["rows"] or state["training"]["rule"]:
        return None
    return len(state["rows"]) - 1


def read_newest(directory: RunDirectory) -> Tree | None:
    """The newest whole save, for a command that will not train."""
    return Checkpoints(directory).load_newest(lambda _: None)


def has_save(directory: RunDirectory) -> bool:
    return bool(storage.numbered_files(directory.checkpoints, _STATE_FILE))
