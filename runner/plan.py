"""The `Runner.*` settings."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import gymnasium

from agents.settings import Count, NonNegative, Number, PositiveCount
from runner.envs.atari_lib import MAX_EPISODE_STEPS, create_atari_environment

Schedule = Literal["continuous_train_and_eval", "continuous_train"]


@dataclasses.dataclass(eq=False, kw_only=True)
class Plan:
    """Steps are agent steps, counted over all environments."""

    schedule: Schedule = "continuous_train_and_eval"
    create_environment_fn: Callable[[], gymnasium.Env[Any, Any]] = create_atari_environment
    create_eval_environment_fn: Callable[[], gymnasium.Env[Any, Any]] | None = None  # The same.
    seed: Count = 0
    num_iterations: Count = 200
    training_steps: Count = 250_000
    evaluation_steps: Count = 125_000
    evaluation_episodes: PositiveCount | None = None  # So many, in place of evaluation_steps.
    finish_episodes: bool = True  # With one environment, training overruns to an episode's end.
    successful_score: Number | None = None  # The run stops once an iteration has scored this.
    max_steps_per_episode: PositiveCount = MAX_EPISODE_STEPS
    num_envs: PositiveCount = 1
    num_eval_envs: PositiveCount | None = None  # As num_envs.
    save_every_seconds: NonNegative = 600
    keep_replay: bool = False
    keep_weights_every: PositiveCount = 1  # With k: iterations k-1, 2k-1, … and the newest.
    skip_damaged_replay: bool = False  # Resume even if no save has all its replay.

    @property
    def evaluation_budget(self) -> int:
        """In episodes if `evaluation_episodes` is set, and else in steps."""
        if self.schedule == "continuous_train":
            return 0
        return self.evaluation_episodes or self.evaluation_steps
