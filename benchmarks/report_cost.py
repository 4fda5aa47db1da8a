"""`runner.report` on 57 games x 5 seeds x 200 iterations, and on ten such settings."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common import Row, in_new_process, seconds, show
from benchmarks.synthetic_runs import learning_curve, write_run
from runner.envs.games import RANDOM_AND_HUMAN


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for setting in range(10):
            for (game, ends), seed in itertools.product(RANDOM_AND_HUMAN.items(), range(5)):
                write_run(
                    Path(folder, "runs", str(setting), game, str(seed)),
                    game,
                    seed,
                    learning_curve(*ends, 200, rng),
                    {"DQNAgent.update_horizon": str(setting + 1)},
                    evaluations=learning_curve(*ends, 200, rng),
                    episodes=100,
                )
        for count, runs in ((285, f"{folder}/runs/0"), (2850, f"{folder}/runs")):
            command = ["-m", "runner.report", runs, f"--out={folder}/report"]
            yield f"A report of {count:,} runs", f"{seconds(in_new_process, *command):.0f} s"


if __name__ == "__main__":
    show(rows())
