"""Run directories that hold only what a report reads."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np


def write_run(
    folder: Path,
    game: str,
    seed: int,
    returns: Sequence[float | None],
    settings: dict[str, str] | None = None,
    *,
    evaluations: Sequence[float] = (),
    sticky: bool = True,
    episodes: int = 10,
) -> None:
    folder.mkdir(parents=True)
    bound = {"create_agent.agent_name": "'dqn'", "Runner.num_iterations": str(len(returns))}
    bound |= {"Runner.seed": str(seed), "create_atari_environment.game_name": repr(game)}
    protocol = {"game": game, "sticky_actions": sticky, "terminal_on_life_loss": False}
    protocol |= {"frame_skip": 4, "max_start_noops": 0, "max_steps_per_episode": 27_000}
    protocol |= {"full_action_space": False}
    description = {"format_version": 1, "seed": seed, "protocol": protocol}
    description["spaces"] = {
        "num_actions": 6,
        "observation_shape": [1],
        "observation_dtype": "uint8",
    }
    description |= {"imports": {}, "settings": bound | (settings or {})}
    (folder / "run.json").write_text(json.dumps(description))
    rows = (
        {
            "iteration": iteration,
            "frames": 1_000_000 * (iteration + 1),
            "elapsed_seconds": 1800 * (iteration + 1),
            "train_average_return": value,
            "train_episode_returns": [value] * episodes,
            "train_episode_lengths": [1000] * episodes,
            "eval_average_return": evaluations[iteration] if len(evaluations) else None,
            "eval_steps_per_second": 1 if len(evaluations) else None,
        }
        for iteration, value in enumerate(returns)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def learning_curve(low: float, high: float, iterations: int, rng: np.random.Generator) -> list:
    rise = 1 - np.exp(-np.arange(iterations) / rng.uniform(20, 80))
    noise = rng.normal(0, 0.03, iterations)
    return np.round(low + (high - low) * (rng.uniform(0.5, 1.5) * rise + noise), 1).tolist()
