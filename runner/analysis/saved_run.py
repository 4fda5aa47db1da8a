"""A saved run, ours or Dopamine's, opened for analysis: its agent, checkpoints and returns."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import gin

from agents.base_agent import BaseAgent
from agents.config import gin_state
from agents.networks.base import Network
from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import (
    MissingFileError,
    SettingError,
    UserError,
    first_that_opens,
)
from runner.compat import checkpoints as dopamine_checkpoints
from runner.compat import logs as dopamine_logs
from runner.config import gin_files, resolved_config
from runner.envs import atari_lib, game_names, gym_lib, tasks
from runner.envs.factory import EnvFactory
from runner.loading import saved_agent
from runner.output import console
from runner.runs import divergence, metrics
from runner.runs.run_directory import RunDirectory
from runner.training import batch_record

BEFORE_TRAINING = -1

# Beside a network's own settings, only these change what the analysis finds.
_AFFECT_FEATURES = ("network", "stack_size", "num_atoms", "vmin", "vmax", "input_bounds")
_FIRST_ITERATION = ("elapsed_seconds", "train_steps_per_second", "train_average_return")
_SIZES = ("output_shape", "num_layers", "hidden_units", "input_bounds")


@dataclasses.dataclass(frozen=True)
class RunFlags:
    """The flags that say how to rebuild a run's agent."""

    agent_name: str | None = None
    game: str | None = None
    gin_files: Sequence[Path] = ()
    gin_bindings: Sequence[str] = ()
    seed: int = 0
    trust_code: bool = False


@dataclasses.dataclass(frozen=True)
class SavedRun:
    root: Path
    agent: BaseAgent
    game: str | None  # None if it is not known, or there are several.
    checkpoints: dict[int, Path | None]  # None is a fresh initialisation, which has no file.
    read_weights: Callable[[Path], Tree]
    returns: list[Tree]  # Rows like those of metrics.jsonl.
    dataset: Path | None = None  # What an offline run was trained on,
    dataset_run: str | None = None  # and which of that dataset's runs.
    gamma: float | None = None  # Dopamine's checkpoints do not record it.
    title: str = ""  # Its preset, or else its agent's class, and what it played.
    fork: Tree | None = None  # As in run.json.

    @property
    def first_iteration(self) -> int:
        """A fork is analysed from its branch point on."""
        return int(self.fork["iteration"]) if self.fork else BEFORE_TRAINING

    def oldest_ancestor(self) -> Path:
        """The run itself, or of a fork the parent, or its parent, that is still there as it was.

        One on other games does not count.
        """
        run, fork = RunDirectory(self.root), self.fork
        seen = {run.root.resolve()}
        while fork and (parent := RunDirectory(fork["parent"])).root not in seen:
            try:
                description, rows = parent.description(), metrics.read(parent.metrics)
            except UserError:
                break
            protocols = (each["protocol"] for each in (description, run.description()))
            if training_id(rows) != training_id(self.returns) or not _is_same_play(*protocols):
                break
            run, fork = parent, description.get("fork")
            seen.add(run.root)
        return run.root

    def training_id(self) -> str:
        """Text that tells this run from another that had its folder, and outlasts a resume."""
        if not self.fork:
            return training_id(self.returns)
        own = [self.agent.seed, self.first_iteration, self.fork.get("changes")]
        return f"{training_id(self.returns)} {json.dumps(own)}"  # Its first row is its parent's.

    def warn_if_other_game(self, game: str | None, source: Path) -> None:
        """For a `game` that only a path suggests, or an agent whose own only a path suggests."""
        played = self.game or game_names.game_in_path(self.root.resolve())
        if game and played and not game_names.same_game(game, played):
            verb = "played" if self.game else "seems to have played"
            console.warn(f"{source} names {game}, and the agent {verb} {played}.")

    def describe_network(self) -> Tree:
        """The network's settings, which can change the features of the same weights."""
        network = self.agent.learner.network
        names = [name for name in network.__dataclass_fields__ if name not in ("parent", "name")]
        if isinstance(network, Network):  # A new option at its default must outdate no results.
            default = type(network)
            names = [n for n in names if n in _SIZES or getattr(network, n) != getattr(default, n)]
        fields = {name: resolved_config.as_text(getattr(network, name)) for name in names}
        return {"class": type(network).__name__, **fields}


def _is_same_play(protocol: Tree, other: Tree) -> bool:
    return (protocol["game"], protocol.get("tasks")) == (other["game"], other.get("tasks"))


def find_runs(path: Path) -> list[Path]:
    """The runs inside `path`, or itself if it is a run or its checkpoints folder."""
    if not path.is_dir():
        hint = " Name the run's directory, not one of its files." if path.exists() else ""
        raise MissingFileError(f"There is no directory {path}.{hint}")
    runs, seen = [], set()
    for name, children, _ in os.walk(path, onerror=_warn_unreadable, followlinks=True):
        children.sort()
        folder = Path(name)
        if folder.resolve() in seen:
            children.clear()
        else:
            try:
                if _levodopa_run(folder) or dopamine_checkpoints.folder_of(folder):
                    runs.append(folder)
                    children.clear()
            except OSError as error:
                _warn_unreadable(error)
        seen.add(folder.resolve())
    if not runs:
        raise MissingFileError(f"{path} holds no run: no run.json, and no ckpt.N of Dopamine's.")
    return runs


def _warn_unreadable(error: OSError) -> None:
    console.warn(f"{error.filename} cannot be read ({error.strerror}), and is left out.")


def open_run(path: Path, flags: RunFlags) -> SavedRun:
    if run := _levodopa_run(path):
        return _open_levodopa_run(run, flags)
    folder = dopamine_checkpoints.folder_of(path)
    assert folder, "`path` comes from find_runs."
    opened = _open_dopamine_run(folder, flags)
    opened.warn_if_other_game(game_names.game_in_path(opened.root.resolve()), opened.root)
    return opened


def _levodopa_run(path: Path) -> RunDirectory | None:
    run = RunDirectory.around(path)
    return run if run.run_json.exists() else None


def _open_levodopa_run(run: RunDirectory, flags: RunFlags) -> SavedRun:
    description = run.description()
    protocol, own = description["protocol"], description["settings"]
    cycle = list(dict.fromkeys(protocol.get("tasks") or ()))
    games = list(dict.fromkeys([protocol["game"], *map(tasks.game_of, cycle)]))
    named = [game for game in games if not flags.game or game_names.same_game(flags.game, game)]
    if not named:
        played = ", ".join(games)
        raise SettingError(f"--game is {flags.game}, and the run in {run.root} played {played}.")
    game = named[0] if len(named) == 1 or not cycle else None
    game_names.require_protocol(flags.game or "", protocol)
    with saved_agent.configured_as(
        run, flags.gin_files, flags.gin_bindings, trust_code=flags.trust_code
    ):
        agent = saved_agent.build_agent(run)
        dataset = gin.get_bindings("Runner").get("replay_dir")
        if flags.gin_files or flags.gin_bindings:
            config = resolved_config.resolve({})
            changed = config.changes_from(own) | config.without_effect
            network = f"{type(agent.learner.network).__name__}."
            _report_unused(
                n
                for n in changed
                if not n.startswith(network) and (n not in own or n in config.values)
            )
    if flags.agent_name and dopamine_checkpoints.AGENT_NAMES.get(flags.agent_name) is not type(
        agent
    ):
        raise SettingError(
            f"--agent_name is {flags.agent_name}, and {run.root} has a {type(agent).__name__}."
        )

    checkpoints: dict[int, Path | None] = dict(run.weights_by_iteration())
    if run.weights("init").exists():
        checkpoints[BEFORE_TRAINING] = run.weights("init")
    if paths := [path for path in checkpoints.values() if path]:
        # Bindings that do not fit the weights must fail before anything is written.
        agent.learner.load_weights(first_that_opens(_read_weights, paths))
    divergence.warn(run)
    returns = _returns(lambda: metrics.read(run.metrics))
    return SavedRun(
        run.root,
        agent,
        game,
        checkpoints,
        _read_weights,
        returns,
        dataset=Path(dataset) if dataset else batch_record.replay_of(run, description),
        dataset_run=own.get("OfflineData.run_number", "").strip("'"),
        gamma=agent.gamma,
        title=_title(agent, description, cycle),
        fork=description.get("fork"),
    )


def _title(agent: BaseAgent, description: Tree, cycle: list[str]) -> str:
    name = description.get("preset") or type(agent).__name__.removesuffix("Agent")
    fork = f", fork at {description['fork']['iteration']}," if description.get("fork") else ""
    played = ", ".join(cycle) or tasks.of_protocol(description["protocol"]).label
    return f"{name}{fork} on {played}"


def _read_weights(path: Path) -> Tree:
    return storage.load_tree(path)["params"]


def _open_dopamine_run(folder: Path, flags: RunFlags) -> SavedRun:
    files = dopamine_checkpoints.find(folder)
    weights = first_that_opens(dopamine_checkpoints.read_weights, list(files.values()))
    game, num_actions = dopamine_checkpoints.guess_game(weights), None
    with gin_state.Snapshot().in_force():
        gin_files.load(flags.gin_files, flags.gin_bindings)
        if name := flags.game:
            create = (
                atari_lib.create_atari_environment
                if "conv_0" in weights
                else gym_lib.create_gym_environment
            )
            envs = EnvFactory(lambda: create(name))
            game, num_actions = envs.name, envs.num_actions
        agent = dopamine_checkpoints.build_agent(
            weights, flags.agent_name, game, num_actions, flags.seed
        )
        _report_unused(
            f"{gin_state.short_name(name)}.{parameter}"
            for (_, name), parameters in gin_state.bound.items()
            for parameter in parameters
        )
        if getattr(agent.learner.network, "input_bounds", None):
            console.say(
                f"Inputs are rescaled as in Dopamine's files for {game}. If the run's were not, "
                "pass --gin_bindings=MLPNetwork.input_bounds=None."
            )

    root = RunDirectory.around(folder).root
    returns = _returns(lambda: dopamine_logs.read(root, console.warn))
    return SavedRun(
        root,
        agent,
        game,
        {BEFORE_TRAINING: None, **files},
        dopamine_checkpoints.read_weights,
        returns,
        title=type(agent).__name__.removesuffix("Agent") + (f" on {game}" if game else ""),
    )


def _returns(read: Callable[[], list[Tree]]) -> list[Tree]:
    try:
        return read()
    except UserError as error:
        console.warn(f"{error.message} The returns are left out.")
        return []


def training_id(rows: Sequence[Tree]) -> str:
    return " ".join(str(rows[0].get(name) if rows else None) for name in _FIRST_ITERATION)


def _report_unused(bindings: Iterable[str]) -> None:
    if unused := [name for name in bindings if name.rsplit(".", 1)[-1] not in _AFFECT_FEATURES]:
        console.warn(f"These have no effect on the analysis: {', '.join(unused)}.")
