"""Finds the folder of shards that --replay_dir names, and checks that they suit an agent."""

import dataclasses
from pathlib import Path

from agents.agent import BaseAgent
from replay.dopamine import shards
from replay.errors import MissingFileError, SettingError
from runner.envs.game_names import find_game, same_game

_DATASET_FOLDER = "replay_logs"


@dataclasses.dataclass(frozen=True)
class ReplayChoice:
    folder: Path
    game: str | None  # From a path like <Game>/<run>/replay_logs, and else None.
    newest_only: bool = False  # A Dopamine run's shards are snapshots of one buffer.


def choose(path: Path, game: str | None, run_number: str) -> ReplayChoice:
    """Finds the shards. `path` is their folder, a run, or any level of `<root>/<Game>/<run>/…`."""
    if not path.is_dir():
        raise MissingFileError(f"There is no replay directory {path}.")
    for folder in (path, path / "replay", path / _DATASET_FOLDER, path / "checkpoints"):
        if shards.list_shards(folder):
            return ReplayChoice(folder, _game_of(folder), newest_only=folder.name == "checkpoints")

    runs = sorted([*path.glob(f"*/{_DATASET_FOLDER}"), *path.glob(f"*/*/{_DATASET_FOLDER}")])
    if not runs:
        raise MissingFileError(
            f"{path} holds no replay: no segments of a run, and no $store$_observation_ckpt.N.gz. "
            "A run has some after its first save. Else pass --replay_dir, --states or --debug_mode."
        )
    games = sorted({folder.resolve().parents[1].name for folder in runs})
    if game is None and len(games) > 1:
        raise SettingError(f"{path} has several games. Pass --game, one of {', '.join(games)}.")
    if game is not None:
        runs = [f for f in runs if game in (_game_of(f), f.resolve().parents[1].name)]
    if not runs:
        raise MissingFileError(f"{path} has no replay of {game}. It has {', '.join(games)}.")
    for folder in runs:
        if folder.parent.name == run_number:
            return ReplayChoice(folder, _game_of(folder))
    raise MissingFileError(
        f"{runs[0].parents[1]} has no run {run_number}. "
        f"Pass --run_number, one of {', '.join(folder.parent.name for folder in runs)}."
    )


def _game_of(folder: Path) -> str | None:
    parts = folder.resolve().parts
    return find_game(parts[-3]) if parts[-1] == _DATASET_FOLDER and len(parts) > 2 else None


def require_game(found: str | None, expected: str | None, source: Path) -> None:
    if found and expected and not same_game(found, expected):
        raise SettingError(f"{source} holds {found}, and the agent played {expected}.")


def require_action(action: int, agent: BaseAgent, source: Path) -> None:
    if action >= agent.num_actions:
        raise SettingError(
            f"{source} holds action {action}, and the agent has only "
            f"{agent.num_actions} actions. Is it another game's?"
        )
