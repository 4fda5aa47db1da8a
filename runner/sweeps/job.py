"""Trains some of a sweep's runs in a process of their own, so that a crash stops no other job."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from replay.disk import folders, storage
from replay.errors import UserError
from runner.runs import failures, metrics
from runner.runs.run_directory import RunDirectory, seed_of
from runner.runs.writing import explaining_write_errors, is_in_use
from runner.sweeps import packs
from runner.sweeps.hardware import GPU_SHARE
from runner.sweeps.manifest import PlannedRun
from runner.training.start.batching import stored_batch

LOG_FILE, ERROR_FILE = "train.log", "error.txt"

_STOPS = [getattr(signal, f"SIG{name}", 0) for name in ("TERM", "INT", "USR1", "USR2", "HUP")]
# Either sets JAX's share of a GPU, and JAX refuses to have both.
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


class Job:
    """One `runner.train` process for one or more seeds of a setting. They share the first's log."""

    def __init__(self, root: Path, *runs: PlannedRun) -> None:
        self.root, self.runs = root, runs
        self._process: psutil.Popen | None = None
        self._is_stopping = False

    def train(self, gpu: str | None = None, jobs_per_gpu: int = 1) -> bool:
        """Trains the runs, and returns False if a signal stopped them.

        A run that fails gets an error.txt. If `gpu` is named, the job sees only that GPU, and takes
        one of `jobs_per_gpu` equal shares of its memory.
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
            errors_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "errors.json")
            status = self._run_process(places, errors_file, environment_for(gpu, jobs_per_gpu))
            if status and (status - 128 if status > 0 else -status) in _STOPS:
                return False
            if status:
                self._write_errors(failures.read(errors_file), status)
        return True

    def _run_process(
        self, places: list[Path], errors_file: Path, environment: dict[str, str]
    ) -> int:
        """Runs `runner.train` to its end, and returns its exit status."""
        first, *others = places
        flags = [*self.runs[0].flags, f"--base_dir={first}"]
        if others or stored_batch(RunDirectory(first)):
            flags = [*packs.flags(self.runs), f"--base_dir={first.parent}"]
        for folder in others:
            with storage.appending(folder / LOG_FILE) as log:
                log.write(
                    f"It trains in a pack, whose log is ../{first.name}/{LOG_FILE}\n".encode()
                )
        command = [sys.executable, "-m", "runner.train", *flags, f"--errors_file={errors_file}"]
        with storage.appending(first / LOG_FILE) as log:
            # psutil's `wait`, unlike subprocess's, can be called again from a signal handler.
            self._process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )
        if self._is_stopping:
            self.ask_to_stop()
        return self._process.wait() or 0

    def _write_errors(self, reported: failures.Failures, status: int) -> None:
        """Gives an error.txt to each run that failed, or that the process left unfinished."""
        for run in self.runs:
            folder = self.root / run.folder
            with contextlib.suppress(UserError):
                if run.is_done(metrics.read(RunDirectory(folder).metrics)):
                    continue
            cause = reported.get(seed_of(folder)) or reported.get(None) or _describe_exit(status)
            # The file is shared with the sweep's results, so its paths start at the sweep.
            cause = cause.replace(f"{self.root.resolve()}{os.sep}", "")
            storage.write_text(folder / ERROR_FILE, cause + "\n")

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
    """The environment variables of a job that shares a GPU, or the CPU, with other jobs."""
    environment = dict(os.environ) | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
    if jobs_per_gpu > 1 and not any(name in os.environ for name in _SHARE_VARIABLES):
        # JAX's allocator grows by doubling, so without a limit one job would starve the others.
        environment[_SHARE_VARIABLES[0]] = f"{GPU_SHARE / jobs_per_gpu:.4f}"
    return environment


def _describe_exit(status: int) -> str:
    """The cause of a failure that the process did not live to report."""
    if status > 0:
        return f"Exit status {status}. See {LOG_FILE}."
    hint = " It may have run out of memory." if status == -9 else ""
    return f"Killed by {signal.Signals(-status).name}.{hint}"
