"""The run under analysis, ours or Dopamine's, seen in one way."""

import dataclasses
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
from runner.envs import atari_lib, game_names, gym_lib
from runner.envs.factory import EnvFactory
from runner.output import console, metrics
from runner.runs import divergence, saved_agent
from runner.runs.run_directory import RunDirectory

BEFORE_TRAINING = -1

# Beside a network's own settings, only these change what the analysis finds.
_SHAPING = ("network", "stack_size", "num_atoms", "vmin", "vmax", "input_bounds")
_SIZES = ("output_shape", "num_layers", "hidden_units", "input_bounds")


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the user said of the run."""

    agent_name: str | None
    game: str | None
    gin_files: Sequence[Path]
    gin_bindings: Sequence[str]
    seed: int
    trust_code: bool = False


@dataclasses.dataclass(frozen=True)
class Subject:
    root: Path
    agent: BaseAgent
    game: str | None
    checkpoints: dict[int, Path | None]  # None is a fresh initialisation, which has no file.
    read_weights: Callable[[Path], Tree]
    returns: list[Tree]  # Rows like those of metrics.jsonl.
    dataset: Path | None = None  # What an offline run was trained on.

    def describe_network(self) -> Tree:
        """Its settings can change the features of the same weights, as input bounds do."""
        network = self.agent.learner.network
        names = [name for name in network.__dataclass_fields__ if name not in ("parent", "name")]
        if isinstance(network, Network):  # A new option at its default must outdate no results.
            default = type(network)
            names = [n for n in names if n in _SIZES or getattr(network, n) != getattr(default, n)]
        fields = {name: resolved_config.as_text(getattr(network, name)) for name in names}
        return {"class": type(network).__name__, **fields}


def find_runs(path: Path) -> list[Path]:
    """`path` if it is a run or its checkpoints folder, and else every run inside it."""
    if not path.is_dir():
        hint = " Name the run's directory, not one of its files." if path.exists() else ""
        raise MissingFileError(f"There is no directory {path}.{hint}")
    runs, seen = [], set()
    for name, children, _ in os.walk(path, followlinks=True):
        children.sort()
        folder = Path(name)
        if folder.resolve() in seen:
            children.clear()
        elif _our_run(folder) or dopamine_checkpoints.folder_of(folder):
            runs.append(folder)
            children.clear()
        seen.add(folder.resolve())
    if not runs:
        raise MissingFileError(f"{path} holds no run: no run.json, and no ckpt.N of Dopamine's.")
    return runs


def open_run(path: Path, hints: Hints) -> Subject:
    if run := _our_run(path):
        return _open_ours(run, hints)
    folder = dopamine_checkpoints.folder_of(path)
    assert folder, "`path` comes from find_runs."
    return _open_dopamines(folder, hints)


def _our_run(path: Path) -> RunDirectory | None:
    run = RunDirectory.around(path)
    return run if run.run_json.exists() else None


def _open_ours(run: RunDirectory, hints: Hints) -> Subject:
    description = run.description()
    game, own = description["protocol"]["game"], description["settings"]
    if hints.game and not game_names.same_game(hints.game, game):
        raise SettingError(f"--game is {hints.game}, and the run in {run.root} played {game}.")
    game_names.require_protocol(hints.game or "", description["protocol"])
    with saved_agent.configured_as(
        run, hints.gin_files, hints.gin_bindings, trust_code=hints.trust_code
    ):
        agent = saved_agent.build_agent(run)
        dataset = gin.get_bindings("Runner").get("replay_dir")
        if hints.gin_files or hints.gin_bindings:
            config = resolved_config.resolve({})
            changed = config.changes_from(own) | config.without_effect
            network = f"{type(agent.learner.network).__name__}."
            _report_unused(
                n
                for n in changed
                if not n.startswith(network) and (n not in own or n in config.values)
            )
    if hints.agent_name and dopamine_checkpoints.AGENT_NAMES.get(hints.agent_name) is not type(
        agent
    ):
        raise SettingError(
            f"--agent_name is {hints.agent_name}, and {run.root} has a {type(agent).__name__}."
        )

    checkpoints: dict[int, Path | None] = dict(run.weights_by_iteration())
    if run.weights("init").exists():
        checkpoints[BEFORE_TRAINING] = run.weights("init")
    if paths := [path for path in checkpoints.values() if path]:
        # Bindings that do not fit the weights must fail before anything is written.
        agent.learner.load_weights(first_that_opens(_our_weights, paths))
    divergence.warn(run)
    returns = _returns(lambda: metrics.read(run.metrics))
    return Subject(
        run.root, agent, game, checkpoints, _our_weights, returns, dataset and Path(dataset)
    )


def _our_weights(path: Path) -> Tree:
    return storage.load_tree(path)["params"]


def _open_dopamines(folder: Path, hints: Hints) -> Subject:
    files = dopamine_checkpoints.find(folder)
    weights = first_that_opens(dopamine_checkpoints.read_weights, list(files.values()))
    game, num_actions = dopamine_checkpoints.guess_game(weights), None
    with gin_state.Snapshot().in_force():
        gin_files.load(hints.gin_files, hints.gin_bindings)
        if name := hints.game:
            create = (
                atari_lib.create_atari_environment
                if "conv_0" in weights
                else gym_lib.create_gym_environment
            )
            envs = EnvFactory(lambda: create(name))
            game, num_actions = envs.name, envs.num_actions
        agent = dopamine_checkpoints.build_agent(
            weights, hints.agent_name, game, num_actions, hints.seed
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
    return Subject(
        root,
        agent,
        game,
        {BEFORE_TRAINING: None, **files},
        dopamine_checkpoints.read_weights,
        returns,
    )


def _returns(read: Callable[[], list[Tree]]) -> list[Tree]:
    try:
        return read()
    except UserError as error:
        console.warn(f"{error.message} The returns are left out.")
        return []


def _report_unused(bindings: Iterable[str]) -> None:
    if unused := [name for name in bindings if name.rsplit(".", 1)[-1] not in _SHAPING]:
        console.warn(f"These have no effect on the analysis: {', '.join(unused)}.")
