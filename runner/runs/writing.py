"""Writing to a folder: one process at a time, and with failures explained."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

from replay.disk import folders, storage
from replay.errors import UserError

_LOCK_FILE = ".lock"
_WAIT_SECONDS = 1.0  # `is_in_use` holds the lock for an instant.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.ENOTDIR, errno.EISDIR)


@contextlib.contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            advice = "What was saved before is whole. Make room, and run the same command to go on."
        elif error.errno in _NOT_WRITABLE and _is_within(error.filename, path):
            advice = "Choose a place that you can write to."
            if (failed := Path(error.filename)).is_relative_to(
                path
            ) and error.errno == errno.EISDIR:
                path, advice = failed, "Move it out of the way, and run the same command."
        else:
            raise
        raise UserError(f"Cannot write to {path}: {error.strerror}. {advice}") from None


def _is_within(name: str | None, path: Path) -> bool:
    """Whether the file that failed is under `path`. An error elsewhere keeps its traceback."""
    failed, ours = Path(name or "").resolve(), path.resolve()
    is_partial = failed == storage.partial_path(ours)
    return bool(name) and (is_partial or failed.is_relative_to(ours) or ours.is_relative_to(failed))


@contextlib.contextmanager
def writing_to(folder: Path, lock_name: str = _LOCK_FILE) -> Iterator[folders.HeldFolder]:
    """Locks `folder`. Writes inside the block fail if another folder takes its place."""
    with explaining_write_errors(folder), folders.holding(folder) as hold:
        try:
            locked = filelock.FileLock(folder / lock_name).acquire(_WAIT_SECONDS)
        except filelock.Timeout:
            raise UserError(
                f"Another process is working in {folder}. Stop it, or choose another directory."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder}, as it cannot be locked: {error.strerror}. "
                "Choose another directory."
            ) from None
        # The open file identifies the lock, so that deleting it stops this process's writes.
        with locked, open(lock_name, "rb", opener=hold.folder.open) as file:
            hold.watch(lock_name, file.fileno())
            yield hold


def is_in_use(folder: Path) -> bool:
    """Whether some process is `writing_to` the folder."""
    try:
        if (folder / _LOCK_FILE).exists():
            with filelock.FileLock(folder / _LOCK_FILE, timeout=0):
                pass
    except filelock.Timeout:
        return True
    except OSError:  # Someone else's folder can be read, but not locked.
        return False
    return False
