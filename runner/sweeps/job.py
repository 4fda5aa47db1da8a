"""One run of a sweep, in a process of its own, so that its failure touches no other."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from replay.disk import folders, storage
from runner.runs.writing import explaining_write_errors, is_in_use
from runner.sweeps.manifest import PlannedRun

LOG_FILE, ERROR_FILE = "train.log", "error.txt"

_STOPS = [getattr(signal, f"SIG{name}", 0) for name in ("TERM", "INT", "USR1", "USR2", "HUP")]
_LOG_TAIL_BYTES = 4_000
_GPU_SHARE = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")  # JAX refuses both.


class Job:
    def __init__(self, root: Path, run: PlannedRun, runs_per_device: int = 1) -> None:
        self.root, self.run = root, run
        self._environment = dict(os.environ)
        if runs_per_device > 1 and not any(name in os.environ for name in _GPU_SHARE):
            # JAX's usual share, divided. It grows by doubling, and would starve the other runs.
            self._environment[_GPU_SHARE[0]] = f"{0.75 / runs_per_device:.4f}"
        self._process: psutil.Popen | None = None
        self._is_stopping = False

    def train(self) -> bool:
        """Trains the run, and returns False if it was stopped. A failure is left in error.txt."""
        folder = self.root / self.run.folder
        while is_in_use(folder) and not self._is_stopping:
            time.sleep(1)  # A run can outlive the sweep that started it.
        if self._is_stopping:
            return False
        with explaining_write_errors(folder), folders.holding(folder):
            return self._train_in(folder)

    def _train_in(self, folder: Path) -> bool:
        storage.remove(folder / ERROR_FILE)
        flags = [*self.run.flags, f"--base_dir={folder.resolve()}"]
        command = [sys.executable, "-m", "runner.train", *flags]
        with storage.appending(folder / LOG_FILE) as log:
            # Its `wait`, unlike subprocess's, can be called again from a signal handler.
            self._process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._environment
            )
        if self._is_stopping:
            self.ask_to_stop()
        status = self._process.wait() or 0
        if status and (status - 128 if status > 0 else -status) in _STOPS:
            return False
        if status:
            storage.write_text(folder / ERROR_FILE, _cause(folder / LOG_FILE, status) + "\n")
        return True

    def ask_to_stop(self) -> None:
        self._is_stopping = True
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.terminate()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(psutil.TimeoutExpired):
            if self._process:
                self._process.wait(seconds)


def _cause(log: Path, status: int) -> str:
    if status < 0:
        hint = " It may have run out of memory." if status == -9 else ""
        return f"Killed by {signal.Signals(-status).name}.{hint}"
    tail = log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace").strip()
    errors = [line for line in tail.splitlines() if re.match(r"[\w.]*(Error|Exception)\b", line)]
    return (errors or tail.splitlines() or [f"Exit status {status}."])[-1]
