"""Groups a sweep's runs into jobs, each of which trains several seeds of one setting."""

import itertools
import math
from collections.abc import Sequence
from pathlib import PurePath

from runner.sweeps.manifest import PlannedRun

MOST_SEEDS = 8  # The default's limit. With more threads than this, the GIL is the bottleneck.


def group(runs: Sequence[PlannedRun], sizes: dict[str, int]) -> list[list[PlannedRun]]:
    """Groups runs into jobs, in the runs' order. `sizes` has the most seeds, by a run's folder."""
    by_setting: dict[tuple[str, ...], list[PlannedRun]] = {}
    for run in runs:
        setting = (str(PurePath(run.folder).parent), *run.flags[:-1])
        by_setting.setdefault(setting, []).append(run)
    jobs = []
    for seeds in by_setting.values():
        count = math.ceil(len(seeds) / sizes[seeds[0].folder])
        edges = [len(seeds) * index // count for index in range(count + 1)]  # As even as can be.
        jobs += [seeds[start:stop] for start, stop in itertools.pairwise(edges)]
    places = {run.folder: place for place, run in enumerate(runs)}
    return sorted(jobs, key=lambda job: places[job[0].folder])


def flags(runs: Sequence[PlannedRun]) -> list[str]:
    """The flags of `runner.train`, all but --base_dir, that train these seeds as a pack."""
    seeds = ",".join(run.flags[-1].removeprefix("--seed=") for run in runs)
    return [*runs[0].flags[:-1], f"--seeds={seeds}"]
