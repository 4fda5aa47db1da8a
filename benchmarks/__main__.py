"""`make bench`: speed and memory, in one table. It takes about 15 minutes on two idle cores."""

import itertools

import jax

from benchmarks import accelerator, collection, host_share, replay_storage, training_speed
from benchmarks.common import show
from runner.run_experiment import prepare_process

prepare_process()
benchmarks = [host_share, training_speed, collection, replay_storage]
if jax.default_backend() != "cpu":
    benchmarks.insert(0, accelerator)
show(itertools.chain.from_iterable(benchmark.rows() for benchmark in benchmarks))
