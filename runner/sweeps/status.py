"""Reads the progress of each run of a sweep from its files."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import rich.box
import rich.console
import rich.table
import rich.text

from replay.disk import storage
from replay.errors import UserError
from runner.runs import divergence, metrics
from runner.runs.run_directory import RunDirectory
from runner.runs.writing import is_in_use
from runner.sweeps.job import ERROR_FILE
from runner.sweeps.manifest import PlannedRun

State = Literal["done", "running", "queued", "diverged", "failed", "stopped", "not started"]


class Status(NamedTuple):
    state: State
    progress: str
    score: float | None  # The latest return: from evaluation, if the run evaluates.
    error: str

    def describe(self) -> str:
        return f"{self.state}, {self.progress} iterations. {self.error}".rstrip()


def of(root: Path, run: PlannedRun, job_state: str | None = None) -> Status:
    """A run's status. `job_state` is what Slurm says of its job, if it has one."""
    directory = RunDirectory(root / run.folder)
    error_file, error, rows, has_begun, diverged = directory.root / ERROR_FILE, "", [], False, None
    try:
        with storage.explaining_read_errors(error_file):
            has_begun = directory.run_json.exists()
            error = error_file.read_text("utf-8", "replace").strip() if error_file.exists() else ""
        diverged = divergence.describe(directory)
        rows = metrics.read(directory.metrics)
    except UserError as damage:  # A resume writes the metrics again.
        error = error or damage.message
    scores = [score for row in rows if (score := metrics.score(row)) is not None]

    state: State = "stopped" if has_begun else "not started"
    if diverged:
        state, error, scores = "diverged", diverged, []
    elif run.is_done(rows):
        state = "done"
    elif is_in_use(directory.root):
        state = "running"
    elif job_state == "queued":
        state = "queued"
    elif error or job_state:
        state = "failed"
        error = error or f"Job {run.slurm_job} ended as {job_state}. Its log is in {root}/slurm."
    return Status(state, f"{len(rows)}/{run.num_iterations}", scores[-1] if scores else None, error)


def show(statuses: Mapping[str, Status]) -> None:
    titles = ("run", "state", "iterations", "return", "last error")
    table = rich.table.Table(
        *(rich.table.Column(title, overflow="fold") for title in titles),
        box=rich.box.SIMPLE_HEAD,
        show_edge=False,
    )
    for folder, (state, progress, score, error) in sorted(statuses.items()):
        cells = (folder, state, progress, "" if score is None else f"{score:.1f}", error)
        table.add_row(*map(rich.text.Text, cells))
    console = rich.console.Console()
    if not console.is_terminal:  # One line for each run, for grep.
        console.width = 10_000
    console.print(table)
    counts = collections.Counter(status.state for status in statuses.values())
    print(", ".join(f"{count} {state}" for state, count in counts.items()))
