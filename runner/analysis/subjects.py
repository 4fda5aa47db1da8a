"""The run under analysis, ours or Dopamine's, seen in one way."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from agents.replay_agent import ReplayAgent
from replay import storage
from replay.errors import DamagedFileError, MissingFileError, SettingError, UserError
from replay.storage import Tree
from runner import agent_factory, console, gin_files, gin_state, metrics, resolved_config
from runner.compat import checkpoints as dopamine_checkpoints
from runner.compat import logs as dopamine_logs
from runner.envs import atari_lib, emulators, gym_lib
from runner.envs.factory import EnvFactory
from runner.run_directory import RunDirectory

BEFORE_TRAINING = -1


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the user said of the run."""

    agent_name: str | None
    game: str | None
    gin_files: Sequence[Path]
    gin_bindings: Sequence[str]
    seed: int


@dataclasses.dataclass(frozen=True)
class Subject:
    root: Path
    agent: ReplayAgent
    game: str | None
    checkpoints: dict[int, Path | None]  # None is a fresh initialisation, which has no file.
    read_weights: Callable[[Path], Tree]
    returns: list[Tree]  # Rows like those of metrics.jsonl.


def find_runs(path: Path) -> list[Path]:
    """`path` if it is a run or its checkpoints folder, and else every run inside it."""
    if not path.is_dir():
        raise MissingFileError(f"There is no directory {path}.")
    runs = []
    for name, children, _ in os.walk(path):
        children.sort()
        folder = Path(name)
        if _our_run(folder) or _dopamine_folder(folder):
            runs.append(folder)
            children.clear()
    if not runs:
        raise MissingFileError(f"{path} holds no run: no run.json, and no ckpt.N of Dopamine's.")
    return runs


def open_run(path: Path, hints: Hints) -> Subject:
    if run := _our_run(path):
        return _open_ours(run, hints)
    folder = _dopamine_folder(path)
    assert folder, "`path` comes from find_runs."
    return _open_dopamines(folder, hints)


def _our_run(path: Path) -> RunDirectory | None:
    root = path.resolve().parent if path.resolve().name == "checkpoints" else path
    return RunDirectory(root) if RunDirectory(root).run_json.exists() else None


def _dopamine_folder(path: Path) -> Path | None:
    return next((f for f in (path / "checkpoints", path) if dopamine_checkpoints.find(f)), None)


def _open_ours(run: RunDirectory, hints: Hints) -> Subject:
    game = run.description()["protocol"]["game"]
    if hints.game and (emulators.find_game(hints.game) or hints.game) != game:
        raise SettingError(f"--game is {hints.game}, and the run in {run.root} played {game}.")
    with agent_factory.configured_as(run, hints.gin_files, hints.gin_bindings):
        agent = agent_factory.build_agent(run)
        _report_unused(hints, beyond=run.description()["settings"])
    if hints.agent_name and dopamine_checkpoints.AGENT_NAMES.get(hints.agent_name) is not type(
        agent
    ):
        raise SettingError(
            f"--agent_name is {hints.agent_name}, and {run.root} has a {type(agent).__name__}."
        )

    checkpoints: dict[int, Path | None] = dict(run.weights_by_iteration())
    if run.weights("init").exists():
        checkpoints[BEFORE_TRAINING] = run.weights("init")
    returns = _returns(lambda: metrics.read(run.metrics))
    return Subject(
        run.root, agent, game, checkpoints, lambda p: storage.load_tree(p)["params"], returns
    )


def _open_dopamines(folder: Path, hints: Hints) -> Subject:
    files = dopamine_checkpoints.find(folder)
    weights = _first_readable(list(files.values()))
    game, num_actions = dopamine_checkpoints.guess_game(weights), None
    if game and not hints.game:
        console.say(f"By its input size this is {game}. If it is not, pass --game.")
    with gin_state.preserved():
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
        _report_unused(hints, beyond=())

    root = folder.resolve().parent if folder.resolve().name == "checkpoints" else folder
    returns = _returns(lambda: dopamine_logs.read_returns(root / "logs"))
    return Subject(
        root,
        agent,
        game,
        {BEFORE_TRAINING: None, **files},
        dopamine_checkpoints.read_weights,
        returns,
    )


def _first_readable(paths: list[Path]) -> Tree:
    for path in paths[:-1]:
        try:
            return dopamine_checkpoints.read_weights(path)
        except DamagedFileError:
            continue  # It is named when its turn comes.
    return dopamine_checkpoints.read_weights(paths[-1])


def _returns(read: Callable[[], list[Tree]]) -> list[Tree]:
    try:
        return read()
    except UserError as error:
        console.warn(f"{error.message} The returns are left out.")
        return []


def _report_unused(hints: Hints, beyond: Sequence[str]) -> None:
    if hints.gin_files or hints.gin_bindings:
        for name in resolved_config.resolve({}).without_effect:
            if name not in beyond:
                console.warn(f"{name} has no effect: the analysis does not read it.")
