"""The `Runner.*` settings, resolved once into a frozen value."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import gin

from agents.changes import Changes, without_mark
from agents.settings import Count, NonNegative, Number, PositiveCount, check
from runner.envs.atari_lib import create_atari_environment

RunSchedule = Literal["continuous_train_and_eval", "continuous_train"]

_T = TypeVar("_T")
Never = Annotated[_T, Changes.NEVER]
OnFork = Annotated[_T, Changes.ON_FORK]
OnResume = Annotated[_T, Changes.ON_RESUME]


@gin.configurable("Runner", module="runner.run_experiment", denylist=["schedule"])
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """A run's settings. Steps are agent steps, counted over all environments."""

    # Gin binds it as create_runner.schedule. Evaluation never affects training.
    schedule: OnFork[RunSchedule] = "continuous_train_and_eval"
    # Returns a Gymnasium environment, or one with gymnax's interface.
    create_environment_fn: Never[Callable[[], Any]] = create_atari_environment
    # Makes the environment for evaluation, where that differs from training's.
    create_eval_environment_fn: OnFork[Callable[[], Any] | None] = None
    seed: OnFork[Count] = 0  # Decides all that is random.
    num_iterations: OnResume[Count] = 200
    training_steps: Never[Count] = 250_000  # In each iteration.
    evaluation_steps: OnFork[Count] = 125_000  # In each iteration.
    # Evaluate for so many episodes, in place of evaluation_steps.
    evaluation_episodes: OnFork[PositiveCount | None] = None
    evaluate_every: OnFork[PositiveCount] = 1  # With k: iterations k-1, 2k-1, … and the last.
    # With one environment, an iteration's training goes on to the end of its last episode.
    finish_episodes: OnFork[bool] = True
    # The run stops once every task has scored this. A dict gives each task its own.
    successful_score: OnResume[Number | Mapping[str, Number] | None] = None
    # Then an episode is truncated. By default the environment's own limit, or else 27,000.
    max_steps_per_episode: OnFork[PositiveCount | None] = None
    num_envs: Never[PositiveCount] = 1  # It changes neither the number of updates nor schedules.
    num_eval_envs: OnFork[PositiveCount | None] = None  # By default, num_envs.
    # Where batches are drawn. 'auto' is an accelerator on which the raw frames fit, or the host.
    # For an environment in JAX it is the CPU's device too.
    replay_location: OnResume[Literal["auto", "device", "host"]] = "auto"
    # The most vector steps in one dispatch. With 0, the host takes each step.
    chunk_steps: OnResume[Count] = 4096
    # Train a pack's seeds in a JAX environment as one vmap. By default, on an accelerator.
    batch_seeds: OnResume[bool | None] = None
    # The time between saves within an iteration. Each iteration's end saves too.
    save_every_seconds: OnResume[NonNegative] = 600
    keep_replay: OnResume[bool] = False  # Keep every step on disk, as a dataset.
    # With k, the weights of iterations k-1, 2k-1, … and of the newest are kept.
    keep_weights_every: OnResume[PositiveCount] = 1
    # With k, iterations k-1, 2k-1, … can be forked from.
    keep_state_every: OnResume[PositiveCount | None] = None
    skip_damaged_replay: OnResume[bool] = False  # Resume even if no save has all its replay.

    # Games to cycle through, such as ['Boxing', 'Freeway:mode=3,difficulty=1'].
    tasks: OnFork[Sequence[str]] = ()
    iterations_per_task: OnFork[PositiveCount] = 1
    # Empty the replay when the task changes. Learning then waits for min_replay_history new steps.
    switch_clears_replay: OnFork[bool] = False
    # Begin epsilon's schedule again when the task changes.
    switch_restarts_exploration: OnFork[bool] = False
    # Tasks that are evaluated in every iteration, beside the current one.
    evaluated_tasks: OnFork[Sequence[str]] = ()

    wandb_project: OnResume[str | None] = None  # Also log to this Weights & Biases project.

    interventions: OnFork[Sequence[Callable[..., Any]]] = ()  # Each an `Intervention`.
    diagnostics: OnResume[Sequence[Callable[..., Any]]] = ()  # Each a `Diagnostic`.
    # States drawn after each iteration. None is 16 a feature for feature_diagnostics, else 1,024.
    diagnostic_states: OnResume[PositiveCount | None] = None

    init_from: Never[str | None] = None  # A run whose weights this one starts from.
    init_iteration: Never[int | str] = "latest"  # Or "best", "init" or a number, of init_from.
    fresh_head: Never[bool] = False  # Start with new output layers, even if that run's would fit.
    freeze_torso: OnFork[bool] = False  # Only the output layers learn.
    # Train offline on this dataset, and play only to evaluate. It may move, but not change.
    replay_dir: OnResume[str | None] = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (given := getattr(self, field.name)) is not field.default:
                valid = check(setting_name(field.name), given, without_mark(field.type))
                object.__setattr__(self, field.name, valid)
        target = self.successful_score
        for score in target.values() if isinstance(target, Mapping) else [target]:
            check("Runner.successful_score", score, Number | None)

    def settings(self) -> dict[str, Any]:
        """Every value, by the name that gin binds it by."""
        return {setting_name(f.name): getattr(self, f.name) for f in dataclasses.fields(self)}

    @property
    def evaluation_budget(self) -> int:
        """An evaluation's length: in episodes if `evaluation_episodes` is set, else in steps."""
        if self.schedule == "continuous_train":
            return 0
        return self.evaluation_episodes or self.evaluation_steps

    def evaluates(self, iteration: int) -> bool:
        return not (iteration + 1) % self.evaluate_every or iteration + 1 == self.num_iterations


def setting_name(field: str) -> str:
    return f"{'create_runner' if field == 'schedule' else 'Runner'}.{field}"
