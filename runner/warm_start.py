"""Starts a new run from the weights of another, ours or Dopamine's."""

import contextlib
from pathlib import Path

import jax
import numpy as np

from agents.base_agent import BaseAgent
from agents.networks import is_head
from replay.errors import MissingFileError, SettingError
from replay.storage import Tree
from runner import agent_factory, console
from runner.compat import checkpoints as dopamine_checkpoints
from runner.envs.emulators import AtariProtocol, Emulators, find_game, same_game
from runner.run_directory import RunDirectory


def load(agent: BaseAgent, source: Path, iteration: int | str, game: str) -> None:
    """Gives the online and target networks those weights. The optimizer starts afresh."""
    saved, their_game = _read(source, iteration)
    own = agent.learner.weights()
    heads = [name for name in own if is_head(name)]
    fits = all(_shapes(saved.get(name)) == _shapes(own[name]) for name in heads)
    if not fits or set(heads) != set(filter(is_head, saved)) or _actions_differ(game, their_game):
        console.say(f"The outputs are not those of {source}, so the head starts afresh.")
        saved = {n: w for n, w in saved.items() if not is_head(n)} | {n: own[n] for n in heads}
    try:
        agent.learner.load_weights(saved)
    except SettingError as error:
        raise SettingError(f"--init_from={source}: {error.message}") from None
    if agent.has_target:
        agent.learner.sync_target()


def freeze_torso(agent: BaseAgent) -> None:
    layers = list(agent.learner.state.params)
    if not any(map(is_head, layers)):
        raise SettingError('--freeze_torso needs a network whose output layer is named "head".')
    agent.learner.freeze([name for name in layers if not is_head(name)])


def _read(source: Path, iteration: int | str) -> tuple[Tree, str | None]:
    """The weights, and the game if it is known. No setting or code of that run is used."""
    if folder := dopamine_checkpoints.folder_of(source):
        files = {str(number): path for number, path in dopamine_checkpoints.find(folder).items()}
        path = [*files.values()][-1] if iteration == "latest" else files.get(str(iteration))
        if path is None:
            raise MissingFileError(f"{folder} has no ckpt.{iteration}. It has {', '.join(files)}.")
        return dopamine_checkpoints.read_weights(path), None
    run = RunDirectory.existing(source)
    params = agent_factory.read_weights(run, iteration)["params"]
    return params, run.description()["protocol"]["game"]


def _shapes(layer: Tree | None) -> Tree | None:
    return jax.tree.map(np.shape, layer)


def _actions_differ(game: str, other: str | None) -> bool:
    """Two games can have the same number of actions, with other meanings."""
    if other is None or same_game(game, other):
        return False
    games = [found for name in (game, other) if (found := find_game(name))]
    return len(games) < 2 or _action_names(games[0]) != _action_names(games[1])


def _action_names(game: str) -> list[str]:
    with contextlib.closing(Emulators(AtariProtocol(game, True, False, 0, 4), 1)) as emulators:
        return emulators.action_names
