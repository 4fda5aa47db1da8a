"""Synthetic runs with the entries that only some runs have."""

import json
from pathlib import Path

from benchmarks.synthetic_runs import write_run
from tests.helpers import metrics


def write(folder, game, seed, returns, settings=None, *, evaluations=(), rows=None, **described):
    """`described` replaces entries of run.json, and `rows(iteration)` those of a row."""
    folder = Path(folder)
    write_run(folder, game, seed, returns, settings, evaluations=evaluations)
    description = json.loads((folder / "run.json").read_text())
    description["protocol"] |= described.pop("atari", {})
    (folder / "run.json").write_text(json.dumps(description | described))
    lines = (
        row | {"agent_steps": row["frames"] // 4} | (rows(row["iteration"]) if rows else {})
        for row in metrics(folder)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lines))
    return folder


def write_minatar(folder, game, seed, returns, **more):
    protocol = {"game": f"{game}-MinAtar", "sticky_action_probability": 0.1}
    protocol |= {"full_action_space": False}
    return write(folder, protocol["game"], seed, returns, protocol=protocol, **more)


def write_100k(
    folder, game, seed, score, *, iterations=20, games=100, overrun=0, noops=116, **bound
):
    """Training returns are 1,000 throughout, and only each twentieth iteration is evaluated."""

    def row(k):
        position = {
            "agent_steps": 5000 * (k + 1) + overrun,
            "frames": 20000 * (k + 1) + 4 * overrun,
        }
        if (k + 1) % 20:
            return position | {"evaluation_skipped": True, "eval_episode_returns": []}
        evaluation = {
            "eval_average_return": score + k - 19,
            "eval_episode_returns": [score] * games,
        }
        return position | evaluation | {"eval_steps_per_second": 1}

    settings = {"Runner.num_iterations": "20", "Runner.training_steps": "5000"}
    settings |= {"Runner.evaluate_every": "20", "Runner.evaluation_episodes": "100"}
    settings |= {f"Runner.{name}": str(value) for name, value in bound.items()}
    atari = {"sticky_actions": False, "terminal_on_life_loss": True, "max_start_noops": noops}
    returns = [1000] * iterations
    return write(folder, game, seed, returns, settings, rows=row, atari=atari, preset="der")


def notes(report):
    return "\n".join(report.notes)
