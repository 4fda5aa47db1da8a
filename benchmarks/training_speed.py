"""Training steps/s on Pong, and beside Dopamine's if given its interpreter.

  python -m benchmarks.training_speed [path/to/dopamine/python]

Both sides use the presets' network, batch and update period, one environment and the final
epsilon. The first iteration warms up and compiles, and the second is timed.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import spread

DOPAMINE_SIDE = Path(__file__).resolve().parents[1] / "tests/peer/dopamine_side.py"
PAIRS = 3


def settings(owner: str) -> list[str]:
    return [
        "Runner.num_iterations = 2",
        "Runner.training_steps = 600",
        "Runner.evaluation_steps = 0",
        "Runner.max_steps_per_episode = 600",
        f"{owner}.min_replay_history = 560",
        f"{owner}.epsilon_decay_period = 1",
    ]


def ours(agent: str, owner: str, folder: str) -> list[str]:
    flags = [f"--gin_files={agent}.gin", f"--base_dir={folder}"]
    return [
        sys.executable,
        "-m",
        "runner.train",
        *flags,
        *(f"--gin_bindings={b}" for b in settings(owner)),
    ]


def dopamines(agent: str, owner: str, folder: str) -> list[str]:
    return [sys.argv[1], str(DOPAMINE_SIDE), "short_run", folder, agent, *settings(f"Jax{owner}")]


def steps_per_second(command, agent: str, owner: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(command(agent, owner, folder), check=True, capture_output=True)
        log = pickle.loads(Path(folder, "logs/log_1").read_bytes())
    return log["iteration_1"]["train_average_steps_per_second"][0]


def main() -> None:
    sides = [ours, dopamines] if sys.argv[1:] else [ours]
    for agent, owner in [("dqn", "DQNAgent"), ("rainbow", "RainbowAgent")]:
        pairs = [[steps_per_second(side, agent, owner) for side in sides] for _ in range(PAIRS)]
        line = f"{agent}: {spread([pair[0] for pair in pairs], 1)} steps/s"
        if len(sides) == 2:
            line += f"; Dopamine {spread([theirs for _, theirs in pairs], 1)}"
            line += f"; ratio {spread([mine / theirs for mine, theirs in pairs])}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
