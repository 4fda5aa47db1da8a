"""Running an experiment from Python: load gin files, create a runner, run it."""

import ast
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from agents import ReplayAgent, intervener
from agents.backend import sharing
from agents.base_agent import BaseAgent
from agents.config import gin_state
from agents.config.settings import configurable
from replay.disk.storage import PathLike, Tree
from replay.errors import SettingError
from runner.analysis import diagnostics
from runner.config import flag_bindings, gin_files, resolved_config, stored_settings, user_code
from runner.config.agent_factory import create_agent, require_same_spaces
from runner.config.agent_names import AGENTS
from runner.config.plan import Plan, Schedule
from runner.envs import minatar_lib
from runner.envs.game_names import find_game
from runner.loading.saved_agent import load_agent
from runner.output import console
from runner.process import prepare_process
from runner.runs.checkpoints import has_save
from runner.runs.run_directory import RunDirectory
from runner.runs.writing import writing_to
from runner.training import offline, resources
from runner.training.curriculum import Curriculum
from runner.training.experience import Experience, OnlinePlay
from runner.training.iterations import Parts
from runner.training.signals import StopSignals
from runner.training.sinks import wandb_sink
from runner.training.start import replay_location, warm_start
from runner.training.start.fork import Fork, require_forked_from
from runner.training.trainer import Trainer

__all__ = [
    "Runner",
    "create_agent",
    "create_fork",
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
@configurable(fixed=("base_dir", "schedule", "fork"))
@dataclasses.dataclass(eq=False)
class Runner(Plan):
    """A run. Creating one builds the agent and checks every setting, but writes nothing."""

    base_dir: PathLike
    fork: Fork | None = dataclasses.field(default=None, kw_only=True)  # See `create_fork`.

    def __post_init__(self) -> None:
        resolved_config.forget_earlier_builds(except_for=("Runner", "create_runner"))
        self.bindings, self._preset = gin_state.Snapshot(), gin_state.origin.get("preset")
        self._directory = RunDirectory(self.base_dir)
        self._curriculum = sharing.once(sharing.current(), "curriculum", lambda: Curriculum(self))
        self._envs = self._curriculum.first
        self.is_atari = self._envs.is_atari
        self.agent = self._create_agent()
        self._require_fit_to_environments()
        is_stock = type(self.agent) in AGENTS.values()
        if self.agent.loss_fn or self.agent.auxiliary_losses or not is_stock:
            diagnostics.require_new_names(self.agent.check_loss(), "The loss")
        self._interventions = intervener.prepare(self.interventions)
        intervener.Intervener(self.agent, self._interventions).dry_run()
        diagnostics.dry_run(self.agent, self.diagnostics, self.diagnostic_states)
        self._experience = self._open_experience()
        if self.wandb_project:
            wandb_sink.library()

        self.config = self._resolve_config()
        for name in self.config.without_effect:
            console.warn(f"{name} has no effect: nothing in this run reads it.")
        if self._origin:
            self._origin.warn_of_other_network(self.config.values)
        if gin_state.ignored:
            console.say(f"These of Dopamine's have no effect here: {', '.join(gin_state.ignored)}.")

        self._needs = resources.estimate(
            self.agent,
            self._envs,
            offline_rows=self._experience.rows_in_memory,
            num_envs=self.num_envs + (self.num_eval_envs or self.num_envs),
            weight_files=self.num_iterations // self.keep_weights_every + 2,
            total_steps=self.num_iterations * self.training_steps,
            keeps_replay=self.keep_replay,
            kept_states=self.num_iterations // (self.keep_state_every or self.num_iterations + 1),
        )
        self._forked = self.fork and self.fork.describe(
            self._directory.root, self.config, self.agent
        )
        self._warn_of_idle_interventions()
        self._directory.require_same_run(self.config)
        spare = resources.memory_limit() - self._needs.memory
        self._place_replay(replay_location.room_for_ring(spare))
        self._has_run = False

    @console.surviving_closed_streams()
    def run_experiment(self) -> None:
        """Trains to the last iteration, from the last save if there is one.

        A signal to stop saves, then raises `SystemExit` or, for Ctrl-C, `KeyboardInterrupt`.
        """
        if not self._has_run and not replay_location.reserve(self._placement.device_bytes):
            self._place_replay(room=0)
        with StopSignals() as signals, self.bindings.in_force():
            self.train(signals)

    def train(self, signals: StopSignals) -> None:
        """`run_experiment` for a caller that handles signals, and has the bindings in force."""
        directory, description = self._directory, self._description()
        with writing_to(directory.root) as hold:
            directory.require_same_run(self.config)  # Another process may have got here first.
            self._prepare_agent()
            if not directory.run_json.exists():
                directory.describe(description, self.config)
            hold.watch(directory.run_json.name)  # `rm -r run/*` leaves the folder and its lock.
            device = resources.device_name(description)
            games = ", ".join(stage.training.task for stage in self._curriculum.stages)
            console.say(
                f"{type(self.agent).__name__} on {games}, seed {self.seed}, "
                f"on {device}, {self._placement.wording}, in {directory.root}"
            )
            user_code.keep_copies(directory, self.config.imports)
            with contextlib.closing(Trainer(self, directory, self._parts())) as trainer:
                trainer.resume_or_start()
                placed = {"replay_location": self._placement.location}
                directory.describe(directory.description() | placed, self.config)
                trainer.run(signals)
        iterations = console.counted(len(trainer.history), "iteration")
        outcome = f"All {iterations} are done" if len(trainer.history) != 1 else "It is done"
        if trainer.history.has_reached(self.successful_score):
            outcome = f"It scored {self.successful_score:g} within {iterations}"
        console.say(f"{outcome}. Results are in {directory.root}")

    def without_effect(self) -> list[str]:
        """The bindings that nothing in this run reads."""
        return list(self.config.without_effect)

    @property
    def needs(self) -> resources.Needs:
        return replay_location.with_placement(self._needs, self._placement, self.agent)

    @property
    def ring_bytes(self) -> int:
        """What its replay would take of an accelerator, whether or not this machine has one."""
        return replay_location.wanted_bytes(self, self.agent)

    def settings_text(self) -> str:
        return f"{self.config.text()}\n# Batches: {self._placement.wording}"

    def preview(self) -> str:
        """The resolved config, and the memory and disk that the run is expected to need."""
        return f"{self.settings_text()}\n# Directory: {self._directory.root}\n{self.needs.text()}"

    def _require_fit_to_environments(self) -> None:
        for envs in self._curriculum.environments:
            require_same_spaces(self.agent, envs)
        if (evaluated := self._curriculum.at(0).evaluation).task != self._envs.task:
            console.warn(
                f"The run trains on {self._envs.task} and is evaluated on {evaluated.task}, "
                "which Runner.create_eval_environment_fn makes."
            )
        if self.switch_clears_replay and not isinstance(self.agent, ReplayAgent):
            raise SettingError(
                f"{type(self.agent).__name__} learns from its latest steps, so "
                "Runner.switch_clears_replay would change nothing."
            )

    def _warn_of_idle_interventions(self) -> None:
        is_new = self._forked and "Runner.interventions" in self._forked["changes"]
        start = self._forked["agent_steps"] if self._forked and is_new else 0
        stop = self.num_iterations * self.training_steps
        for name in intervener.never_due(self._interventions, start, stop):
            console.warn(f"{name} is not due between steps {start:,} and {stop:,}. See its period.")

    def _resolve_config(self) -> resolved_config.ResolvedConfig:
        settings = {f"Runner.{f.name}": getattr(self, f.name) for f in dataclasses.fields(Plan)}
        settings["create_runner.schedule"] = settings.pop("Runner.schedule")
        if self.agent.pixel_range:  # The run's agent is rebuilt without its environment.
            settings["create_agent.pixel_range"] = self.agent.pixel_range
        # Only a pack's first seed makes the environments and traces the loss, and so calls all.
        gin_state.used.update(sharing.once(sharing.current(), "called", gin_state.used.copy))
        config = resolved_config.resolve(settings)
        for name, text in config.values.items():  # Any spelling of the game is the same run.
            if name.endswith("create_atari_environment.game_name"):
                config.values[name] = repr(
                    find_game(ast.literal_eval(text) or "") or self._envs.name
                )
            elif name.endswith("create_minatar_environment.game_name"):
                config.values[name] = repr(minatar_lib.find_game(text))
        return config

    def _place_replay(self, room: float) -> None:
        stored = self.fork and self.fork.description
        if self._directory.run_json.exists():
            stored = self._directory.description()
        recorded = stored.get("replay_location", "host") if stored else None
        self._placement = replay_location.choose(
            self, self.agent, recorded, room, is_jax=self._envs.is_jax
        )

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
        return Parts(self.agent, self._curriculum, self._experience, self._interventions, measure)

    def _create_agent(self) -> BaseAgent:
        agent = create_agent(self._envs, num_envs=self.num_envs, seed=self.seed)
        if self.init_from is None and self.init_iteration != "latest":
            raise SettingError("Runner.init_iteration needs --init_from, to say of which run.")
        # A run that has been saved no longer needs the one that it started from.
        self._origin = None
        if self.init_from is not None and not (self.fork or has_save(self._directory)):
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
        init_steps = self._origin and self._origin.agent_steps
        if self.fork:
            init_steps = self.fork.description.get("init_steps")
        return {
            "seed": self.seed,
            "replay_location": self._placement.location,
            "init_steps": init_steps,
            "preset": self.fork.description.get("preset") if self.fork else self._preset,
            "fork": self._forked,
            "settings_revision": stored_settings.REVISION,
            "protocol": self._curriculum.describe()
            | {"max_steps_per_episode": self.max_steps_per_episode},
            "spaces": {
                "num_actions": self.agent.num_actions,
                "observation_shape": self.agent.observation_shape,
                "observation_dtype": np.dtype(self.agent.observation_dtype).name,
            },
            **resources.describe_machine(),
        }


@configurable(fixed=("base_dir", "fork"))
def create_runner(
    base_dir: PathLike,
    schedule: Schedule = "continuous_train_and_eval",
    *,
    fork: Fork | None = None,
) -> Runner:
    """The runner that gin describes, for the run in `base_dir`."""
    return Runner(base_dir, schedule=schedule, fork=fork)


def create_fork(
    parent: PathLike,
    iteration: int | None,
    base_dir: PathLike,
    gin_bindings: Iterable[str] | str = (),
    *,
    gin_files: Iterable[PathLike] = (),
    seed: int | None = None,
) -> Runner:
    """A run that goes on from all of `parent`'s state after that iteration, or the latest it has.

    It takes the parent's settings, then the files and bindings. Another `seed` gives it another
    future. Once the fork has a save it no longer needs the parent, and the same call resumes it.
    """
    run, fork = RunDirectory(base_dir), None
    if run.run_json.exists():
        require_forked_from(run, parent, iteration)
        iteration = run.description()["fork"]["iteration"]
    if not has_save(run):
        fork = Fork(parent, iteration)
    with gin_state.Snapshot().in_force():
        load_gin_configs([(fork.parent if fork else run).config, *gin_files], gin_bindings)
        if seed is not None:
            flag_bindings.bind_seed(seed)
        return create_runner(base_dir, fork=fork)
