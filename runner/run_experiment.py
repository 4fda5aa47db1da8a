"""Running an experiment from Python: load gin files, create a runner, run it."""

import ast
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np

from agents import intervener
from agents.base_agent import BaseAgent
from agents.config import gin_state
from agents.config.settings import configurable
from replay.disk.storage import PathLike, Tree
from replay.errors import SettingError
from runner.analysis import diagnostics
from runner.config import gin_files, resolved_config, stored_settings, user_code
from runner.config.agent_factory import create_agent, require_same_spaces
from runner.config.agent_names import AGENTS
from runner.config.plan import Plan, Schedule
from runner.envs.factory import EnvFactory
from runner.envs.game_names import find_game
from runner.output import console, wandb_sink
from runner.process import prepare_process
from runner.runs.checkpoints import has_save
from runner.runs.run_directory import RunDirectory
from runner.runs.saved_agent import load_agent
from runner.runs.writing import writing_to
from runner.training import offline, replay_location, resources, warm_start
from runner.training.experience import Experience, OnlinePlay
from runner.training.iterations import Parts
from runner.training.signals import StopSignals
from runner.training.trainer import Trainer

__all__ = [
    "Runner",
    "create_agent",
    "create_runner",
    "load_agent",
    "load_gin_configs",
    "prepare_process",
]

_load = gin_files.load


def load_gin_configs(
    gin_files: Iterable[PathLike] | PathLike | None, gin_bindings: Iterable[str] | str | None = None
) -> None:
    """Replaces gin's configuration with that of the files, then the bindings."""
    _load(
        [gin_files] if isinstance(gin_files, str | os.PathLike) else gin_files or (),
        [gin_bindings] if isinstance(gin_bindings, str) else gin_bindings or (),
    )


@gin_files.keeping_stored_settings
@configurable(fixed=("base_dir", "schedule"))
@dataclasses.dataclass(eq=False)
class Runner(Plan):
    """A run. Creating one builds the agent and checks every setting, but writes nothing."""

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
        if self._eval_envs.name != self._envs.name:
            console.warn(
                f"The run trains on {self._envs.name} and is evaluated on {self._eval_envs.name}, "
                "which Runner.create_eval_environment_fn makes."
            )
        is_stock = type(self.agent) in AGENTS.values()
        if self.agent.loss_fn or self.agent.auxiliary_losses or not is_stock:
            diagnostics.require_new_names(self.agent.check_loss(), "The loss")
        self._interventions = intervener.prepare(self.interventions)
        intervener.Intervener(self.agent, self._interventions).dry_run()
        diagnostics.dry_run(self.agent, self.diagnostics, self.diagnostic_states)
        self._experience = self._open_experience()
        if self.wandb_project:
            wandb_sink.library()

        settings = {f"Runner.{f.name}": getattr(self, f.name) for f in dataclasses.fields(Plan)}
        settings["create_runner.schedule"] = settings.pop("Runner.schedule")
        if self.agent.pixel_range:  # The run's agent is rebuilt without its environment.
            settings["create_agent.pixel_range"] = self.agent.pixel_range
        self._config = resolved_config.resolve(settings)
        for name in self._config.values:  # Any spelling of the game is the same run.
            if name.endswith("create_atari_environment.game_name"):
                game = find_game(ast.literal_eval(self._config.values[name]) or "")
                self._config.values[name] = repr(game or self._envs.name)
        for name in self._config.without_effect:
            console.warn(f"{name} has no effect: nothing in this run reads it.")
        if self._origin:
            self._origin.warn_of_other_network(self._config.values)
        if gin_state.ignored:
            console.say(f"These of Dopamine's have no effect here: {', '.join(gin_state.ignored)}.")

        self._needs = resources.estimate(
            self.agent,
            self._envs,
            offline_rows=self._experience.rows_in_memory,
            num_envs=self.num_envs + (self.num_eval_envs or self.num_envs),
            weight_files=self.num_iterations // self.keep_weights_every + 2,
            kept_steps=self.keep_replay * self.num_iterations * self.training_steps,
        )
        self._directory.require_same_run(self._config)
        spare = resources.memory_limit() - self._needs.memory
        self._place_replay(replay_location.room_for_ring(spare))
        self._has_run = False

    @console.surviving_closed_streams()
    def run_experiment(self) -> None:
        """Trains to the last iteration, from the last save if there is one.

        A signal to stop saves, then raises `SystemExit` or, for Ctrl-C, `KeyboardInterrupt`.
        """
        if not self._has_run and not replay_location.reserve(self._placement):
            self._place_replay(room=0)
        directory, description = self._directory, self._description()
        with (
            StopSignals() as signals,
            writing_to(directory.root) as hold,
            self._bindings.in_force(),
        ):
            directory.require_same_run(self._config)  # Another process may have got here first.
            self._prepare_agent()
            if not directory.run_json.exists():
                directory.describe(description, self._config)
            hold.watch(directory.run_json.name)  # `rm -r run/*` leaves the folder and its lock.
            # Saves hold the plural for any count, and a resume compares that text.
            device = description["device"].replace(" 1 cores", " 1 core")
            console.say(
                f"{type(self.agent).__name__} on {self._envs.name}, seed {self.seed}, "
                f"on {device}, {self._placement.wording}, in {directory.root}"
            )
            user_code.keep_copies(directory, self._config.imports)
            with contextlib.closing(Trainer(self, directory, self._parts())) as trainer:
                trainer.resume_or_start()
                placed = {"replay_location": self._placement.location}
                directory.describe(directory.description() | placed, self._config)
                trainer.run(signals)
        iterations = console.counted(len(trainer.history), "iteration")
        outcome = f"All {iterations} are done" if len(trainer.history) != 1 else "It is done"
        if trainer.history.has_reached(self.successful_score):
            outcome = f"It scored {self.successful_score:g} within {iterations}"
        console.say(f"{outcome}. Results are in {directory.root}")

    def without_effect(self) -> list[str]:
        """The bindings that nothing in this run reads."""
        return list(self._config.without_effect)

    def preview(self) -> str:
        """The resolved config, and the memory and disk that the run is expected to need."""
        in_host_memory = self._placement.device_bytes * (jax.default_backend() == "cpu")
        memory = console.size(self._needs.memory + in_host_memory)
        return (
            f"{self._config.text()}\n# Directory: {self._directory.root}\n"
            f"# Batches: {self._placement.wording}\n"
            f"# Expected memory: {memory}\n# Expected disk: {console.size(self._needs.disk)}"
        )

    def _place_replay(self, room: float) -> None:
        recorded = None
        if self._directory.run_json.exists():
            recorded = self._directory.description().get("replay_location", "host")
        self._placement = replay_location.choose(self, self.agent, recorded, room)

    def _prepare_agent(self) -> None:
        """A new run goes on from whatever the caller has loaded into the agent."""
        is_new = not has_save(self._directory)
        is_callers = self.agent.was_loaded or (self.agent.training_steps and not self._has_run)
        if is_callers and not is_new:
            raise SettingError(
                f"{self._directory.root} holds a run, whose save would replace the agent that was "
                "loaded or trained. Choose another base_dir to go on from that agent."
            )
        if is_new and self._has_run and not is_callers:  # The run was deleted, to start again.
            self.agent = self._create_agent()
            self._experience = self._open_experience()
        self.agent.replay_location = self._placement.location
        self.agent.was_loaded, self._has_run = False, True

    def _parts(self) -> Parts:
        measure = functools.partial(
            diagnostics.measure, self.agent, self.diagnostics, self.diagnostic_states
        )
        return Parts(
            self.agent, self._envs, self._eval_envs, self._experience, self._interventions, measure
        )

    def _create_agent(self) -> BaseAgent:
        agent = create_agent(self._envs, num_envs=self.num_envs, seed=self.seed)
        if self.init_from is None and self.init_iteration != "latest":
            raise SettingError("Runner.init_iteration needs --init_from, to say of which run.")
        # A run that has been saved no longer needs the one that it started from.
        self._origin = None
        if self.init_from is not None and not has_save(self._directory):
            self._origin = warm_start.load(
                agent,
                Path(self.init_from),
                self.init_iteration,
                self._envs.name,
                fresh_head=self.fresh_head,
            )
        if self.freeze_torso:
            warm_start.freeze_torso(agent)
        return agent

    def _open_experience(self) -> Experience:
        if self.replay_dir is None:
            offline.require_online()
            return OnlinePlay(self, self.agent, self._envs)
        if not self.evaluation_budget:
            console.warn(
                "With no evaluation, an offline run has no score. Bind create_runner.schedule = "
                "'continuous_train_and_eval', or use runner.evaluate afterwards."
            )
        return offline.OfflineData(self.agent, Path(self.replay_dir), self._envs.name)

    def _description(self) -> Tree:
        return {
            "seed": self.seed,
            "replay_location": self._placement.location,
            "init_steps": self._origin and self._origin.agent_steps,
            "settings_revision": stored_settings.REVISION,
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
