"""What this process may use."""

import os


def usable_cores() -> int:
    """In a Slurm job or under taskset, that is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
