"""Verifies large files once, and remembers in the user's cache which ones were intact.

A gzip's checksum covers the whole file, so reading its first rows verifies nothing.
"""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import platformdirs

from replay.core.machine import usable_cores
from replay.disk import storage

# A file that changed this recently could change again within the same tick of its timestamps.
_SETTLING_SECONDS = 2.0

Verifier = Callable[[Path], object]  # Raises DamagedFileError unless the file is intact.

_cores = threading.Semaphore(usable_cores())
_started: dict[str, Future[None]] = {}  # By the identity of the file.


def verify_once(path: Path, verifier: Verifier) -> None:
    """Calls `verifier`, unless it has passed this file before and the file has not changed."""
    if not (identity := _identity(path)):
        verifier(path)
        return
    mark = platformdirs.user_cache_path("levodopa") / "verified" / identity
    with contextlib.suppress(OSError):  # Without a cache, the file is verified each time.
        if mark.exists():
            return
    verifier(path)
    with contextlib.suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def verify_in_background(path: Path, verifier: Verifier) -> Future[None]:
    """Starts `verify_once` on a thread that does not keep the process from exiting."""
    future: Future[None] = Future()
    if (identity := _identity(path)) and _started.setdefault(identity, future) is not future:
        return _started[identity]

    def verify() -> None:
        try:
            with _cores:
                verify_once(path, verifier)
        except Exception as error:
            _started.pop(identity or "", None)  # A read error may pass, so the next call retries.
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=verify, daemon=True).start()
    return future


def _identity(path: Path) -> str | None:
    """A name that changes whenever the file does, or None for a file that has just changed."""
    with storage.explaining_read_errors(path):
        stat = path.stat()
    if time.time() - max(stat.st_mtime, stat.st_ctime) < _SETTLING_SECONDS:
        return None
    facts = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return hashlib.sha256(repr(facts).encode()).hexdigest()
