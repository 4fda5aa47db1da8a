"""The number of cores that this process may use."""

import os


def usable_cores() -> int:
    """Counts this process's cores. In a Slurm job or under taskset, the machine has more."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
