"""3M steps of a small network with a replay of 1M, killed every few minutes. It takes an hour.

  python -m benchmarks.soak runs/soak

It prints a row for each process, from just before its kill. The same command goes on.
"""

import contextlib
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import Row, show
from runner.runs import metrics

BINDINGS = [
    "Runner.num_iterations = 120",
    "Runner.num_envs = 8",
    "Runner.save_every_seconds = 20",
    "ReplayBuffer.replay_capacity = 1_000_000",
    "ReplayBuffer.batch_size = 16",
    "RainbowAgent.update_period = 128",
    "MotionNetwork.hidden_units = 32",
    "create_optimizer.anneal_end = 23_500",  # The run has 23,400 updates.
]


def rows(run: Path) -> Iterator[Row]:
    command = [sys.executable, "-m", "runner.train", "--gin_files=quick.gin", f"--base_dir={run}"]
    command += ["--game=Boxing", *(f"--gin_bindings={binding}" for binding in BINDINGS)]
    while True:
        first = len(metrics.read(run / "metrics.jsonl"))
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            deadline = time.monotonic() + random.uniform(150, 270)
            while time.monotonic() < deadline and process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if resident := process.memory_info().rss:
                        memory, files = resident, process.num_fds()
                time.sleep(1)
            is_done = process.poll() is not None
            if not is_done:
                process.kill()
            errors = process.stderr.read()
        if "Warning" in errors or (is_done and process.returncode):
            raise RuntimeError(errors)
        if new := metrics.read(run / "metrics.jsonl")[first:]:
            disk = sum(path.stat().st_size for path in (run / "replay").iterdir())
            rate = np.median([row["train_steps_per_second"] for row in new])
            figures = f"{memory / 1e6:.0f} MB of memory, {disk / 1e6:.0f} MB of replay on disk"
            yield (
                f"{new[-1]['agent_steps']:,} steps",
                f"{figures}, {files} open files, {rate:.0f} steps/s",
            )
        if is_done:
            return


if __name__ == "__main__":
    show(rows(Path(sys.argv[1])))
