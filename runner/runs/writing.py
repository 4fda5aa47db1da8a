"""Writing to a folder: one process at a time, and with failures explained."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

from replay.disk import storage
from replay.errors import UserError

_LOCK_FILE = ".lock"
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
        else:
            raise
        raise UserError(f"Cannot write to {path}: {error.strerror}. {advice}") from None


def _is_within(name: str | None, path: Path) -> bool:
    """Tells our own failures from those of a user's code, which keep their traceback."""
    failed, ours = Path(name or "").resolve(), path.resolve()
    is_partial = failed == storage.partial_path(ours)
    return bool(name) and (is_partial or failed.is_relative_to(ours) or ours.is_relative_to(failed))


@contextlib.contextmanager
def writing_to(folder: Path, lock_name: str = _LOCK_FILE) -> Iterator[None]:
    """Keeps other processes out of `folder`, and explains a failure to write there."""
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            # A sweep that looks whether the run is going holds the lock for an instant.
            lock = filelock.FileLock(folder / lock_name, timeout=1).acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another process is working in {folder}. Stop it, or choose another directory."
            ) from None
        with lock:
            yield


def is_in_use(folder: Path) -> bool:
    """Whether some process is `writing_to` it."""
    if not (folder / _LOCK_FILE).exists():
        return False
    try:
        with filelock.FileLock(folder / _LOCK_FILE, blocking=False):
            return False
    except filelock.Timeout:
        return True
    except PermissionError:  # Someone else's run.
        return False
