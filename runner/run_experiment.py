"""Running an experiment from Python: load gin files, create a runner, run it."""

import ast
import contextlib
import dataclasses
import os
from collections.abc import Iterable

import numpy as np

from agents import gin_state
from agents.base_agent import BaseAgent
from agents.settings import configurable
from replay.storage import PathLike, Tree
from runner import console, gin_files, resolved_config, resources
from runner.agent_factory import create_agent, load_agent, require_same_spaces
from runner.envs.emulators import find_game
from runner.envs.factory import EnvFactory
from runner.plan import Plan, Schedule
from runner.run_directory import RunDirectory, writing_to
from runner.session import Session
from runner.signals import StopSignals

__all__ = ["Runner", "create_agent", "create_runner", "load_agent", "load_gin_configs"]

_load = gin_files.load


def load_gin_configs(
    gin_files: Iterable[PathLike] | PathLike | None, gin_bindings: Iterable[str] | str | None = None
) -> None:
    """Replaces gin's configuration with that of the files, then the bindings."""
    _load(
        [gin_files] if isinstance(gin_files, str | os.PathLike) else gin_files or (),
        [gin_bindings] if isinstance(gin_bindings, str) else gin_bindings or (),
    )


@configurable(fixed=("base_dir", "schedule"))
@dataclasses.dataclass(eq=False)
class Runner(Plan):
    """Creating one builds the agent and checks every setting, but writes nothing."""

    base_dir: PathLike

    def __post_init__(self) -> None:
        resolved_config.forget_earlier_builds(except_for=("Runner", "create_runner"))
        self._bindings = gin_state.Snapshot()
        self._directory = RunDirectory(self.base_dir)
        self._envs = EnvFactory(self.create_environment_fn)
        self._eval_envs = self._envs
        if self.create_eval_environment_fn:
            self._eval_envs = EnvFactory(self.create_eval_environment_fn)
        self.agent = self._create_agent()
        require_same_spaces(self.agent, self._eval_envs)

        settings = {f"Runner.{f.name}": getattr(self, f.name) for f in dataclasses.fields(Plan)}
        settings["create_runner.schedule"] = settings.pop("Runner.schedule")
        self._config = resolved_config.resolve(settings)
        for name in self._config.values:  # Any spelling of the game is the same run.
            if name.endswith("create_atari_environment.game_name"):
                game = find_game(ast.literal_eval(self._config.values[name]) or "")
                self._config.values[name] = repr(game or self._envs.name)
        for name in self._config.without_effect:
            console.warn(f"{name} has no effect: nothing in this run reads it.")

        self._needs = resources.estimate(
            self.agent,
            self._envs,
            num_envs=self.num_envs + (self.num_eval_envs or self.num_envs),
            weight_files=self.num_iterations // self.keep_weights_every + 2,
            kept_steps=self.keep_replay * self.num_iterations * self.training_steps,
        )
        self._directory.require_same_run(self._config)

    def run_experiment(self) -> None:
        """Trains to the last iteration, from the last save if there is one.

        A signal to stop saves, then raises `SystemExit` or, for Ctrl-C, `KeyboardInterrupt`.
        """
        directory, description = self._directory, self._description()
        with StopSignals() as signals, writing_to(directory.root), self._bindings.in_force():
            directory.require_same_run(self._config)  # Another process may have got here first.
            if not directory.run_json.exists():
                directory.describe(description, self._config)
                if self.agent.training_steps:  # Its directory was deleted, to start again.
                    self.agent = self._create_agent()
            console.say(
                f"{type(self.agent).__name__} on {self._envs.name}, seed {self.seed}, "
                f"on {description['device']}, in {directory.root}"
            )
            session = Session(self, directory, self.agent, self._envs, self._eval_envs)
            with contextlib.closing(session):
                session.resume_or_start()
                directory.describe(directory.description(), self._config)
                session.run(signals)
        outcome = f"All {session.iterations_done} iterations are done"
        if session.has_succeeded:
            outcome = (
                f"It scored {self.successful_score:g} within {session.iterations_done} iteration(s)"
            )
        console.say(f"{outcome}. Results are in {directory.root}")

    def preview(self) -> str:
        """The resolved config, and the memory and disk that the run is expected to need."""
        memory, disk = console.size(self._needs.memory), console.size(self._needs.disk)
        return (
            f"{self._config.text()}\n# Directory: {self._directory.root}\n"
            f"# Expected memory: {memory}\n# Expected disk: {disk}"
        )

    def _create_agent(self) -> BaseAgent:
        return create_agent(self._envs, num_envs=self.num_envs, seed=self.seed)

    def _description(self) -> Tree:
        return {
            "seed": self.seed,
            "protocol": self._envs.describe()
            | {"max_steps_per_episode": self.max_steps_per_episode},
            "spaces": {
                "num_actions": self.agent.num_actions,
                "observation_shape": self.agent.observation_shape,
                "observation_dtype": np.dtype(self.agent.observation_dtype).name,
            },
            **resources.describe_machine(),
        }


@configurable(fixed=("base_dir",))
def create_runner(base_dir: PathLike, schedule: Schedule = "continuous_train_and_eval") -> Runner:
    """The runner that gin describes, for the run in `base_dir`."""
    return Runner(base_dir, schedule=schedule)
