"""A run or a pack of a sweep, in a process of its own, so that its failure touches no other."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from replay.disk import folders, storage
from runner.runs.run_directory import seed_of
from runner.runs.writing import explaining_write_errors, is_in_use
from runner.sweeps import packs
from runner.sweeps.hardware import GPU_SHARE
from runner.sweeps.manifest import PlannedRun

LOG_FILE, ERROR_FILE = "train.log", "error.txt"

_STOPS = [getattr(signal, f"SIG{name}", 0) for name in ("TERM", "INT", "USR1", "USR2", "HUP")]
_LOG_TAIL = 4_000  # Characters.
# JAX refuses to have both.
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


class Job:
    """`others` are more seeds of the same setting. They write to the first one's log."""

    others: Sequence[PlannedRun] = ()  # A job that an earlier release queued has none.

    def __init__(self, root: Path, run: PlannedRun, *others: PlannedRun) -> None:
        self.root, self.run, self.others = root, run, others
        self._process: psutil.Popen | None = None
        self._is_stopping = False

    @property
    def runs(self) -> list[PlannedRun]:
        return [self.run, *self.others]

    def train(self, gpu: str | None = None, jobs_per_gpu: int = 1) -> bool:
        """Returns False if it was stopped. A run's failure is left in its error.txt.

        It sees only that GPU, if one is named, and takes a share of it among so many jobs.
        """
        places = [self.root / run.folder for run in self.runs]
        while any(map(is_in_use, places)) and not self._is_stopping:
            time.sleep(1)  # A run can outlive the sweep that started it.
        if self._is_stopping:
            return False
        with contextlib.ExitStack() as stack:
            for folder in places:
                stack.enter_context(explaining_write_errors(folder))
                stack.enter_context(folders.holding(folder))
                storage.remove(folder / ERROR_FILE)
            return self._train_in(places, environment_for(gpu, jobs_per_gpu))

    def _train_in(self, places: list[Path], environment: dict[str, str]) -> bool:
        first, *others = places
        flags = [*self.run.flags, f"--base_dir={first.resolve()}"]
        if others:
            flags = [*packs.flags(self.runs), f"--base_dir={first.parent.resolve()}"]
        for folder in others:
            with storage.appending(folder / LOG_FILE) as log:
                log.write(
                    f"It trains in a pack, whose log is ../{first.name}/{LOG_FILE}\n".encode()
                )
        command = [sys.executable, "-m", "runner.train", *flags]
        with storage.appending(first / LOG_FILE) as log:
            start = log.tell()
            # Its `wait`, unlike subprocess's, can be called again from a signal handler.
            self._process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )
        if self._is_stopping:
            self.ask_to_stop()
        status = self._process.wait() or 0
        if status and (status - 128 if status > 0 else -status) in _STOPS:
            return False
        if status:
            log_text = (first / LOG_FILE).read_bytes()[start:].decode(errors="replace")
            for folder in places:
                if cause := _cause(log_text, status, seed_of(folder)):
                    storage.write_text(folder / ERROR_FILE, cause + "\n")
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


def environment_for(gpu: str | None, jobs_per_gpu: int) -> dict[str, str]:
    environment = dict(os.environ) | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
    if jobs_per_gpu > 1 and not any(name in os.environ for name in _SHARE_VARIABLES):
        # JAX's usual share, divided. It grows by doubling, and would starve the other jobs.
        environment[_SHARE_VARIABLES[0]] = f"{GPU_SHARE / jobs_per_gpu:.4f}"
    return environment


def _cause(log: str, status: int, seed: int | None) -> str | None:
    """Why that seed failed, or None if it was one of a pack and did not."""
    ending = rf"^Seed {seed}: (?:It has stopped: (.*)|.*Results are in )"
    if own := re.search(ending, log, re.MULTILINE):
        return own[1]
    if status < 0:
        hint = " It may have run out of memory." if status == -9 else ""
        return f"Killed by {signal.Signals(-status).name}.{hint}"
    lines = log[-_LOG_TAIL:].strip().splitlines()
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    return (errors or lines or [f"Exit status {status}."])[-1]
