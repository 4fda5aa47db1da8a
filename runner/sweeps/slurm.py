"""Runs a sweep as Slurm job arrays, through submitit."""

import dataclasses
import math
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from replay.errors import SettingError, UserError, extra
from runner import cli
from runner.sweeps.job import ERROR_FILE, Job
from runner.sweeps.manifest import PlannedRun

_FOLDER = "slurm"
_ARRAY_SIZE = 1_000  # Slurm's MaxArraySize is 1,001 unless a site raises it.
_WARNING_SECONDS = 120  # A save takes seconds, or a minute on a busy shared disk.
_MOST_TIMEOUTS = 1_000
_SECONDS_FOR_SLURM_TO_ACT = 900


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resources:
    minutes: int
    cpus: int
    memory: str
    gpus: str | None
    at_once: int | None
    partition: str | None
    options: Sequence[str] = ()  # Each "name=value" or "name", as sbatch takes them.

    def parameters(self, root: Path) -> dict[str, Any]:
        """submitit's parameters. It quotes values, but a line break would end a directive."""
        if self.minutes * 60 < 2 * _WARNING_SECONDS:
            raise SettingError(
                f"--slurm_time is too short: a job is warned {_WARNING_SECONDS} s before its end."
            )
        for text in (str(root.resolve()), self.partition or "", *self.options):
            if not text.isprintable():
                raise SettingError(f"{text!r} cannot go in a batch script.")
        if re.search(r"[%\\]", str(root.resolve())):
            raise SettingError(f"Slurm reads % and \\ in {root} as a pattern. Choose another name.")
        more: dict[str, Any] = {"requeue": True}
        for option in self.options:
            if not (parts := re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.*))?", option)):
                raise SettingError(f"--slurm_option is {option!r}, and must be like account=lab.")
            more[parts[1].replace("-", "_")] = True if parts[2] is None else parts[2]
        return {
            "job_name": cli.file_name(root.resolve().name),
            "partition": self.partition,
            "time": self.minutes,
            "cpus_per_task": self.cpus,
            "mem": None if more.keys() & {"mem_per_cpu", "mem_per_gpu"} else self.memory,
            "gpus_per_node": self.gpus,
            "ntasks_per_node": 1,
            "array_parallelism": self.at_once or _ARRAY_SIZE,
            "signal_delay_s": _WARNING_SECONDS,
            "stderr_to_stdout": True,
            # Since Slurm 22.05, srun may not take the job's own value.
            "srun_args": [f"--cpus-per-task={self.cpus}"],
            "additional_parameters": more,
        }


def minutes(text: str) -> int:
    """The minutes in any of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text, re.ASCII)):
        raise SettingError(f"--slurm_time is {text!r}, and must be like 90, 12:00:00 or 2-00.")
    numbers = list(map(int, parts[2].split(":")))
    units = (3600, 60, 1) if parts[1] or len(numbers) == 3 else (60, 1)
    seconds = sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return int(parts[1] or 0) * 24 * 60 + -(-seconds // 60)


def memory(text: str) -> str:
    """A size as sbatch takes it, from such as 32, 32G, 32gb or 1.5T."""
    parts = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(?:I?B)?)?", text.strip().upper(), re.A)
    if not parts or not (size := float(parts[1])):
        raise SettingError(f"--slurm_mem is {text!r}, and must be like 32, 32G or 500M.")
    unit = parts[2] or "G"
    if not size.is_integer():  # sbatch takes no fraction.
        size, unit = size * 1024 ** ("KMGT".index(unit) - 1), "M"
    return f"{math.ceil(size)}{unit}"


def gpus(text: str) -> str | None:
    """A count, or a type and a count, as sbatch takes them. None for no GPU."""
    if not (parts := re.fullmatch(r"(?:[\w.-]+:)?(\d{1,9})", text.strip(), re.ASCII)):
        raise SettingError(f"--slurm_gpus is {text!r}, and must be like 1 or a100:1.")
    return parts[0] if int(parts[1]) else None


class Requeueing:
    """The callable that submitit runs. Slurm's warning, SIGUSR2, makes it call `checkpoint`.

    The signal can arrive in the middle of an update, so training is in another process, which
    `checkpoint` asks to save and stop.
    """

    def __init__(self, root: Path, *runs: PlannedRun) -> None:
        self._job = Job(root.resolve(), *runs)

    def __call__(self) -> None:
        job = self._job
        if not job.train():
            # Slurm signals every process of a job. Exiting now would tell Slurm that the job is
            # done.
            time.sleep(_SECONDS_FOR_SLURM_TO_ACT)
            raise UserError("The run was stopped, and the job was neither requeued nor cancelled.")
        for run in job.runs:
            if (error := job.root / run.folder / ERROR_FILE).exists():
                raise UserError(error.read_text("utf-8"))

    def checkpoint(self) -> Any:
        self._job.ask_to_stop()
        self._job.wait(0.8 * _WARNING_SECONDS)  # Better requeued from an older save than not.
        return _submitit().helpers.DelayedSubmission(Requeueing(self._job.root, *self._job.runs))


def batch_script(root: Path, count: int, resources: Resources) -> str:
    """The batch script of the first array, for --dry_run. submitit's executor would need Slurm."""
    folder = root.resolve() / _FOLDER
    command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(folder)])
    size = min(count, _ARRAY_SIZE) if count > 1 else None
    parameters = resources.parameters(root)
    return _submitit().slurm.slurm._make_sbatch_string(
        command, folder, map_count=size, **parameters
    )


def executor(root: Path, resources: Resources) -> Any:
    if not all(map(shutil.which, ("srun", "sbatch"))):
        raise SettingError("--slurm needs srun and sbatch, and they are not on this machine.")
    made = _submitit().SlurmExecutor(root.resolve() / _FOLDER, max_num_timeout=_MOST_TIMEOUTS)
    made.update_parameters(**resources.parameters(root))
    return made


def submit(
    executor: Any, root: Path, packs: Sequence[Sequence[PlannedRun]]
) -> Iterator[list[PlannedRun]]:
    """Submits the packs as job arrays. Yields each array's runs, with their job ids."""
    failures = _submitit().core.utils
    for start in range(0, len(packs), _ARRAY_SIZE):
        array = packs[start : start + _ARRAY_SIZE]
        try:
            jobs = executor.submit_array([Requeueing(root, *pack) for pack in array])
        except (failures.FailedJobError, failures.FailedSubmissionError) as error:
            raise UserError(f"Submitting the jobs failed: {error}") from None
        pairs = zip(array, jobs, strict=True)
        yield [
            dataclasses.replace(run, slurm_job=job.job_id) for pack, job in pairs for run in pack
        ]


def job_states(root: Path, runs: Iterable[PlannedRun]) -> dict[str, str]:
    """The state of each job that Slurm knows: "queued", or how its accounting says it ended."""
    ids = [run.slurm_job for run in runs if run.slurm_job]
    if not ids or not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--all", "--array", "--format=%i"]
    listing = subprocess.run(command, capture_output=True, text=True)
    if listing.returncode:
        raise UserError(f"squeue failed, so the jobs' states are unknown: {listing.stderr.strip()}")
    states = dict.fromkeys(set(ids) & set(listing.stdout.split()), "queued")
    if (ended := [job for job in ids if job not in states]) and shutil.which("sacct"):
        jobs = [_submitit().SlurmJob(root / _FOLDER, job) for job in ended]
        jobs[0].watcher.update()
        states |= {job.job_id: job.state for job in jobs if job.state != "UNKNOWN"}
    return states


def _submitit() -> Any:
    return extra("submitit", "slurm")
