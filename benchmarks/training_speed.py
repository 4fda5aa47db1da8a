"""Training and evaluation on Pong, beside Dopamine if DOPAMINE_PYTHON names its interpreter.

Both sides use the presets' network, batch and update period, one training environment and the
final epsilon. The first iteration warms up and compiles, and the second is timed. They alternate.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import Row, in_new_process, show, spread
from runner.runs import metrics

DOPAMINE_SIDE = Path(__file__).resolve().parents[1] / "tests/peer/dopamine_side.py"
PEERS = {  # Their environment variables.
    "Dopamine": {},
    "Dopamine with our XLA option": {"XLA_FLAGS": "--xla_cpu_experimental_ynn_fusion_type="},
}
TURNS = 3


class Speeds(NamedTuple):
    training: float
    evaluation: float
    peak_megabytes: float


def settings(owner: str) -> list[str]:
    return [
        "Runner.num_iterations = 2",
        "Runner.training_steps = 400",
        "Runner.max_steps_per_episode = 400",
        f"{owner}.min_replay_history = 380",
        f"{owner}.epsilon_decay_period = 1",
    ]


def ours(agent: str, owner: str) -> Speeds:
    # A phase begins by seeding 16 emulators, which would weigh on a shorter one.
    bindings = [*settings(owner), "Runner.num_eval_envs = 16", "Runner.evaluation_steps = 19_200"]
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--gin_files={agent}.gin", f"--base_dir={folder}"]
        flags += [f"--gin_bindings={binding}" for binding in bindings]
        child = in_new_process("-m", "runner.train", *flags)
        row = metrics.read(Path(folder, "metrics.jsonl"))[1]
    return Speeds(
        row["train_steps_per_second"], row["eval_steps_per_second"], child.peak_bytes / 1e6
    )


def dopamines(agent: str, owner: str, env: dict[str, str]) -> Speeds:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [DOPAMINE_SIDE, "speeds", folder, agent, *settings(f"Jax{owner}")]
        child = in_new_process(*arguments, python=os.environ["DOPAMINE_PYTHON"], env=env)
    return Speeds(*map(float, child.output.split()[-2:]), child.peak_bytes / 1e6)


def rows() -> Iterator[Row]:
    peers = PEERS if os.environ.get("DOPAMINE_PYTHON") else {}
    for agent, owner in [("dqn", "DQNAgent"), ("rainbow", "RainbowAgent")]:
        turns = [
            [ours(agent, owner), *(dopamines(agent, owner, env) for env in peers.values())]
            for _ in range(TURNS)
        ]
        measures = ("training, steps/s", "evaluation (ours in 16 environments), steps/s", "peak MB")
        for measure, (own, *others) in zip(measures, np.transpose(turns), strict=True):
            yield f"{owner} {measure}", spread(own, 1)
            for peer, theirs in zip(peers, others, strict=True):
                yield f"… {peer}", f"{spread(theirs, 1)}; ratio {spread(own / theirs)}"


if __name__ == "__main__":
    show(rows())
