"""The `Runner.*` settings."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import gymnasium

from agents.settings import Count, NonNegative, PositiveCount
from runner.envs.atari_lib import MAX_EPISODE_STEPS, create_atari_environment

Schedule = Literal["continuous_train_and_eval", "continuous_train"]


@dataclasses.dataclass(eq=False, kw_only=True)
class Plan:
    """Steps are agent steps, counted over all environments."""

    schedule: Schedule = "continuous_train_and_eval"
    create_environment_fn: Callable[[], gymnasium.Env[Any, Any]] = create_atari_environment
    seed: Count = 0
    num_iterations: Count = 200
    training_steps: Count = 250_000
    evaluation_steps: Count = 125_000
    max_steps_per_episode: PositiveCount = MAX_EPISODE_STEPS
    num_envs: PositiveCount = 1
    num_eval_envs: PositiveCount | None = None  # As num_envs.
    save_every_seconds: NonNegative = 600
    keep_replay: bool = False
    keep_weights_every: PositiveCount = 1  # With k: iterations k-1, 2k-1, … and the newest.
    skip_damaged_replay: bool = False  # Resume even if no save has all its replay.

    @property
    def evaluation_budget(self) -> int:
        return self.evaluation_steps if self.schedule == "continuous_train_and_eval" else 0
