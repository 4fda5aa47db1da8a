"""How many seeds fit in a job, and how many jobs fit on a GPU."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax

from runner.sweeps.packs import MOST_SEEDS
from runner.training.resources import Needs, memory_limit
from runner.training.start.replay_location import WORKING_BYTES

GPU_SHARE = 0.75  # The share of a GPU's memory that JAX takes by default.
_SMALL_GPU = 16e9  # Assumed on Slurm, where the job's GPU cannot be seen from here.


class MemoryLimits(NamedTuple):
    """The bytes that one job may use. On a machine with no GPU, `gpu` is 0."""

    host: float
    gpu: float

    def seeds(self, needs: Needs) -> int:
        """The number of seeds that a job with this memory should train, and at least one."""
        device = self.gpu - WORKING_BYTES if self.gpu else math.inf
        return min(max(needs.seeds_within(self.host, device), 1), MOST_SEEDS)


class Machine(NamedTuple):
    memory: float
    gpus: list[str]  # As CUDA_VISIBLE_DEVICES names them.
    gpu_bytes: float  # What JAX may take of the smallest GPU.

    def memory_per_job(self, jobs: int) -> MemoryLimits:
        """The memory that each job has when `jobs` of them run at once."""
        per_gpu = math.ceil(jobs / max(len(self.gpus), 1))
        return MemoryLimits(self.memory / jobs, self.gpu_bytes / per_gpu)

    def slots(self, jobs: int, job_bytes: float) -> Sequence[str | None]:
        """A GPU, or None, for each job that can run at once. `job_bytes` is the largest job's."""
        if not self.gpus:
            return [None] * jobs
        per_gpu = max(int(self.gpu_bytes // (job_bytes + WORKING_BYTES)), 1)
        return [*self.gpus * per_gpu][:jobs]


def this_machine() -> Machine:
    if jax.default_backend() != "gpu":
        return Machine(memory_limit(), [], 0)
    devices = jax.devices()
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    gpus = named[: len(devices)] if all(named) else [str(n) for n in range(len(devices))]
    sizes = ((device.memory_stats() or {}).get("bytes_limit", 0) for device in devices)
    return Machine(memory_limit(), gpus, min(sizes))


def on_slurm(memory: str, has_gpu: bool) -> MemoryLimits:
    """The memory of a Slurm job. `memory` is as sbatch takes it, such as 32G."""
    num_bytes = int(memory[:-1]) * 1024 ** ("KMGT".index(memory[-1]) + 1)
    return MemoryLimits(num_bytes, GPU_SHARE * _SMALL_GPU * has_gpu)
