"""The lock that keeps a second process out of a folder.

It is an flock, which ends with its process. Where the file system has none it is a soft lock: a
file that names its owner, who touches it every few seconds.
"""

import contextlib
import errno
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from replay.disk.folders import Folder, Hold
from replay.errors import UserError

if sys.platform != "win32":
    import fcntl

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_SOFT_SUFFIX = ".owner"
_WAIT_SECONDS = 1.0  # `is_taken` holds an flock for an instant.
_TOUCH_SECONDS = 10.0
_STALE_SECONDS = 120.0


@contextlib.contextmanager
def locked(hold: Hold, name: str) -> Iterator[None]:
    """Deleting the lock's file, or taking over a soft lock, makes its owner lose the `hold`."""
    folder, deadline = hold.folder, time.monotonic() + _WAIT_SECONDS
    with os.fdopen(folder.open(name, os.O_RDWR | os.O_CREAT), "rb") as file:
        while (is_ours := _flock(file.fileno())) is False and time.monotonic() < deadline:
            time.sleep(0.05)
        if is_ours is False:
            raise _refusal(folder)
        hold.watch(name, file.fileno())
        with contextlib.nullcontext() if is_ours else _soft_lock(hold, name + _SOFT_SUFFIX):
            yield


def is_taken(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            is_free = _flock(file.fileno(), shared=True)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    if is_free is None:
        return _soft_owner(path.with_name(path.name + _SOFT_SUFFIX)) is not None
    return not is_free


def _flock(descriptor: int, *, shared: bool = False) -> bool | None:
    """Whether the lock was got, or None if the file system has no flock."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno in _NO_FLOCK:
            return None
        raise
    return True


@contextlib.contextmanager
def _soft_lock(hold: Hold, name: str) -> Iterator[None]:
    folder = hold.folder
    if owner := _soft_owner(folder.path / name):
        raise _refusal(
            folder,
            f" It is {owner}. If that has ended, its lock lapses within {_STALE_SECONDS:.0f} s, "
            f"or delete {folder.path / name}.",
        )
    hold.require()  # Or that was another folder's file.
    folder.remove(name)
    try:
        descriptor = folder.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        raise _refusal(folder) from None
    ours, released = os.fstat(descriptor), threading.Event()
    record = {"host": socket.gethostname(), "pid": os.getpid(), "started": _started(os.getpid())}

    def touch() -> None:
        os.lseek(descriptor, 0, os.SEEK_SET)
        os.write(descriptor, json.dumps(record).encode())
        os.fsync(descriptor)

    def keep_touching() -> None:
        while not released.wait(_TOUCH_SECONDS):
            with contextlib.suppress(OSError):  # The process's next write reports it.
                touch()

    toucher = threading.Thread(target=keep_touching, daemon=True)
    toucher.start()
    try:
        touch()
        hold.watch(name, descriptor)
        yield
    finally:
        released.set()
        toucher.join()
        is_ours = False
        with contextlib.suppress(OSError):
            is_ours = os.path.samestat(folder.stat(name), ours)
        os.close(descriptor)
        if is_ours:
            folder.remove(name)


def _soft_owner(path: Path) -> str | None:
    """The process that has a soft lock, in words. None if the lock is free or stale."""
    try:
        is_fresh, text = time.time() - path.stat().st_mtime < _STALE_SECONDS, path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        record = json.loads(text)
        owner = f"process {record['pid']} on {record['host']}"
        if record["host"] == socket.gethostname():
            started = _started(record["pid"])  # It tells a reused pid. The clock may be adjusted.
            is_fresh = started is not None and (is_fresh or abs(started - record["started"]) < 2)
    except (ValueError, KeyError, TypeError):  # It is being written, or its writer was killed.
        owner = "an unknown process"
    return owner if is_fresh else None


def _started(pid: int) -> float | None:
    """When a living process of this machine was started."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return float(process.create_time())
    return None


def _refusal(folder: Folder, details: str = "") -> UserError:
    return UserError(
        f"Another process is working in {folder.path}. Stop it, or choose another directory."
        + details
    )
