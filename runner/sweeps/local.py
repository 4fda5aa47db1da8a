"""Runs a sweep on this machine."""

import concurrent.futures
import queue
from collections.abc import Sequence
from pathlib import Path

from replay.disk import folders
from runner.output import console
from runner.sweeps import status
from runner.sweeps.job import Job
from runner.sweeps.manifest import PlannedRun
from runner.training.signals import StopSignals


def run(root: Path, packs: Sequence[Sequence[PlannedRun]], slots: Sequence[str | None]) -> None:
    """Trains a pack in each slot, which names a GPU or is None, until all are done.

    On a signal to stop, each run that is going saves before this returns.
    """
    jobs, free = [Job(root, *pack) for pack in packs], queue.SimpleQueue[str | None]()
    for gpu in slots:
        free.put(gpu)

    def train(job: Job) -> None:
        gpu = free.get()
        try:
            job.train(gpu, jobs_per_gpu=slots.count(gpu))
        finally:
            free.put(gpu)

    total, count = sum(map(len, packs)), 0
    with StopSignals(), concurrent.futures.ThreadPoolExecutor(max(len(slots), 1)) as pool:
        try:
            futures = {pool.submit(train, job): job for job in jobs}
            for future in concurrent.futures.as_completed(futures):
                folders.require_held(root)
                for run in futures[future].runs:
                    count += 1
                    outcome = future.exception() or status.of(root, run).describe()
                    console.say(f"[{count}/{total}] {run.folder}: {outcome}")
        except (KeyboardInterrupt, SystemExit):
            console.say("Saving the runs that are going. Run the same command to go on.")
            raise
        finally:
            for job in jobs:
                job.ask_to_stop()
