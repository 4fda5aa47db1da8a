"""Runs a sweep on this machine."""

import concurrent.futures
from collections.abc import Sequence
from pathlib import Path

from replay.disk import folders
from runner.output import console
from runner.sweeps import status
from runner.sweeps.job import Job
from runner.sweeps.manifest import PlannedRun
from runner.training.signals import StopSignals


def run(root: Path, runs: Sequence[PlannedRun], at_once: int) -> None:
    """Trains the runs. On a signal to stop, each that is going saves before this returns."""
    jobs = [Job(root, run, min(at_once, len(runs))) for run in runs]
    with StopSignals(), concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        try:
            futures = {pool.submit(job.train): job.run for job in jobs}
            for count, future in enumerate(concurrent.futures.as_completed(futures), 1):
                folders.require_held(root)
                run, failure = futures[future], future.exception()
                outcome = failure or status.of(root, run).describe()
                console.say(f"[{count}/{len(jobs)}] {run.folder}: {outcome}")
        except (KeyboardInterrupt, SystemExit):
            console.say("Saving the runs that are going. Run the same command to go on.")
            raise
        finally:
            for job in jobs:
                job.ask_to_stop()
