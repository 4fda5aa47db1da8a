"""One run, ours or Dopamine's, with what a report needs of it."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from replay.disk.storage import Tree
from runner.envs.game_names import ROM_IDS
from runner.reporting import atari100k

TRAINING, EVALUATION = "training return", "evaluation return"
RETURNS = {TRAINING: "train_average_return", EVALUATION: "eval_average_return"}
ATARI, OTHER = "Atari", "other environments"  # With Atari 100k, the benchmarks.
AXES = ("frames", "steps", "iterations", "hours")
NOT_STARTED = "has not started."
UNSET = "unset"
PATHS = ("Runner.replay_dir", "Runner.init_from")  # Each game and seed may have its own.
PROTOCOL_FRAMES = 1_000_000  # In an iteration.
STANDARD_PROTOCOL = {
    "sticky_actions": True,
    "terminal_on_life_loss": False,
    "frame_skip": 4,
    "max_start_noops": 0,
    "max_steps_per_episode": 27_000,
    "full_action_space": False,
}

# By origin, such as "on 2,048 states", then by measure. Each is [iterations + 1], and its last
# entry is from before training, so that iteration -1 indexes it.
Diagnostics = dict[str, dict[str, np.ndarray]]

IN_TRAINING = "in training"
PLASTICITY_PROBE = "the plasticity probe"

# A run that "succeeded" stopped early, at its successful_score.
State = Literal["finished", "succeeded", "unfinished", "diverged", "unknown"]


class Fork(NamedTuple):
    iteration: int  # The last that it shares with its parent.
    parent_seed: int
    changes: dict[str, tuple[str, str]]  # The parent's value and its own, of each setting.


@dataclasses.dataclass(frozen=True)
class Run:
    source: str
    agent: str
    game: str  # A bare name of an Atari game only for that game, alone and in its usual mode.
    frames: np.ndarray  # [iterations]: by the end of each.
    steps: np.ndarray  # As frames. NaN where it is not known.
    hours: np.ndarray  # As steps.
    series: dict[str, np.ndarray]  # Its returns and diagnostics, as hours. Empty if it has none.
    seed: int | None = None
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    protocol: Tree = dataclasses.field(default_factory=dict)  # Empty if it is not known.
    is_published: bool = False
    state: State = "unknown"
    modules: dict[str, str] = dataclasses.field(default_factory=dict)  # Checksums of users' code.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)  # Where its data came from.
    scalars: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # Logged, as hours.
    diagnostics: Diagnostics = dataclasses.field(default_factory=dict)
    preset: str | None = None
    name: str | None = None  # The user's own, for its group.
    fork: Fork | None = None
    tasks: tuple[str, ...] = ()  # Of each iteration, if the run is to play several.
    is_atari_100k: bool = False
    evaluation_episodes: tuple[int, ...] = ()  # How many each iteration played.

    @property
    def benchmark(self) -> str:
        """Runs of different benchmarks are never pooled or compared."""
        if self.game not in ROM_IDS:
            return OTHER
        return atari100k.NAME if self.is_atari_100k else ATARI

    @property
    def first_iteration(self) -> int:
        """A fork is shown from its branch point on."""
        return self.fork.iteration if self.fork else 0

    def position(self, axis: str) -> np.ndarray:
        """Where each iteration ends on one of AXES, [iterations]."""
        return np.arange(float(len(self.frames))) if axis == "iterations" else getattr(self, axis)
