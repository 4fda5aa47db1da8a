"""Groups a sweep's runs into jobs, each of which trains several seeds of one setting."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path, PurePath

from runner.runs.run_directory import RunDirectory
from runner.sweeps.manifest import PlannedRun
from runner.training.start.batching import stored_batch

MOST_SEEDS = 8  # The default's limit. With more threads than this, the GIL is the bottleneck.


def group(runs: Sequence[PlannedRun], sizes: dict[str, int], root: Path) -> list[list[PlannedRun]]:
    """Groups runs into jobs, in the runs' order. `sizes` has the most seeds, by a run's folder.

    The seeds that are left of a batch stay one job, which gives them their lanes again.
    """
    by_setting: dict[tuple[object, ...], list[PlannedRun]] = {}
    for run in runs:
        batch = stored_batch(RunDirectory(root / run.folder)) or None
        setting = (batch, str(PurePath(run.folder).parent), *run.flags[:-1])
        by_setting.setdefault(setting, []).append(run)
    jobs = []
    for (was_batched, *_), seeds in by_setting.items():
        count = 1 if was_batched else math.ceil(len(seeds) / sizes[seeds[0].folder])
        edges = [len(seeds) * index // count for index in range(count + 1)]  # As even as can be.
        jobs += [seeds[start:stop] for start, stop in itertools.pairwise(edges)]
    places = {run.folder: place for place, run in enumerate(runs)}
    return sorted(jobs, key=lambda job: places[job[0].folder])


def flags(runs: Sequence[PlannedRun]) -> list[str]:
    """The flags of `runner.train`, all but --base_dir, that train these seeds as a pack."""
    seeds = ",".join(run.flags[-1].removeprefix("--seed=") for run in runs)
    return [*runs[0].flags[:-1], f"--seeds={seeds}"]
