"""Writes that reach the folder they were meant for, or fail.

A path can come to name another folder at any instant, so no check of it makes a later write safe.
Each write therefore goes through an open descriptor of its folder. Inside `holding`, that is
reached from the folder that was held, and never from whatever has taken its name since.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from replay.errors import UserError


class Folder:
    """An open directory.

    Windows has no descriptor for one, but will not move a directory that has an open file.
    """

    def __init__(self, path: Path, parent: "Folder | None" = None) -> None:
        self.path = path
        self._descriptor: int | None = None
        if os.name == "posix":
            flags = os.O_RDONLY | os.O_DIRECTORY
            self._descriptor = parent.open(path.name, flags) if parent else os.open(path, flags)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def open(self, name: str, flags: int) -> int:
        with self._naming(name) as entry:
            return os.open(entry, flags, 0o666, dir_fd=self._descriptor)

    def stat(self, name: str) -> os.stat_result:
        with self._naming(name) as entry:
            return os.stat(entry, dir_fd=self._descriptor)

    def make_folder(self, name: str) -> None:
        with contextlib.suppress(FileExistsError), self._naming(name) as entry:
            os.mkdir(entry, dir_fd=self._descriptor)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._naming(name) as entry:
            os.unlink(entry, dir_fd=self._descriptor)

    def remove_folder(self, name: str) -> None:
        with self._naming(name) as entry:
            os.rmdir(entry, dir_fd=self._descriptor)

    def rename(self, name: str, target: "Folder", new_name: str) -> None:
        with target._naming(new_name) as new, self._naming(name) as old:
            os.replace(old, new, src_dir_fd=self._descriptor, dst_dir_fd=target._descriptor)

    def link(self, source: Path, name: str) -> None:
        with self._naming(name) as entry:
            os.link(source, entry, dst_dir_fd=self._descriptor)

    def sync(self) -> None:
        """Syncs the folder, without which a rename in it may not outlive a power cut."""
        if self._descriptor is not None:
            os.fsync(self._descriptor)

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[str | Path]:
        """Yields the entry as the system calls take it, and gives their errors its whole path."""
        try:
            yield self.path / name if self._descriptor is None else name
        except OSError as error:
            error.filename = str(self.path / name)
            raise


class HeldFolder:
    """A folder that this process writes in, with the files that show it has not been replaced."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        # An open file's inode is not reused, so it identifies the file.
        self._identities: dict[str, os.stat_result | None] = {".": folder.stat(".")}

    def watch(self, name: str, descriptor: int | None = None) -> None:
        """Makes `require` fail once this file is gone, or is no longer the open `descriptor`."""
        self._identities[name] = None if descriptor is None else os.fstat(descriptor)

    def require(self) -> None:
        """Raises if the folder or a watched file has been deleted, moved or replaced."""
        path = self.folder.path
        for name, identity in self._identities.items():
            try:
                found = (path / name).stat()
                if identity is None or os.path.samestat(found, identity):
                    continue
                fate = "replaced by another"
            except OSError:
                fate = "deleted or moved"
            raise UserError(
                f"{path / name} was {fate} while this process was working in {path}, so it stops "
                "and writes nothing more. A run that was moved resumes from its new place."
            ) from None


_held: list[HeldFolder] = []


@contextlib.contextmanager
def holding(path: Path) -> Iterator[HeldFolder]:
    """Opens a folder. Inside, writes under `path` fail once that path names another folder."""
    with opened(path) as folder:
        _held.append(hold := HeldFolder(folder))
        try:
            yield hold
        except (OSError, UserError):
            hold.require()  # A lost folder explains any other failure.
            raise
        finally:
            _held.remove(hold)


def require_held(path: Path) -> None:
    for hold in _held_around(path):
        hold.require()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Folder]:
    """Opens the folder at `path`, and first makes it if it does not exist."""
    require_held(path)
    with contextlib.ExitStack() as stack:
        if holds := _held_around(path):
            folder = holds[-1].folder
            for name in path.relative_to(folder.path).parts:
                folder.make_folder(name)
                folder = stack.enter_context(contextlib.closing(Folder(folder.path / name, folder)))
            require_held(path)  # A folder that was emptied meanwhile has another run's subfolders.
        else:
            path.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(contextlib.closing(Folder(path)))
        yield folder


def _held_around(path: Path) -> list[HeldFolder]:
    return [hold for hold in list(_held) if path.is_relative_to(hold.folder.path)]
