"""The published runs that --baselines names."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from replay.errors import DamagedFileError, MissingFileError
from runner.compat import published
from runner.envs.game_names import ROM_IDS, find_game
from runner.reporting.normalisation import game_key
from runner.reporting.notes import Notes, Topic
from runner.reporting.runs import STANDARD_PROTOCOL, TRAINING, Run

_FRAMES_PER_ITERATION = 1_000_000  # The format's unit, as in Dopamine's Atari protocol.


def find(paths: Iterable[Path], played: Collection[str], notes: Notes) -> list[Run]:
    """The runs in these files and folders: those of the games `played`, if there are any."""
    files: list[list[Run]] = []
    named = []
    for path in paths:
        if path.is_dir():
            files += _read_folder(path, played, notes)
        elif path.exists():
            files.append(_read(path, played))
            named.append(files[-1])
        else:
            raise MissingFileError(f"--baselines is {path}, and there is no such file or folder.")

    runs: list[Run] = []
    seen: set[tuple[str, str, bytes]] = set()
    spellings: dict[str, str] = {}
    for file in files:  # One may be named twice, or be there in both formats.
        keys = [(r.agent.casefold(), r.game, r.returns[TRAINING].round(3).tobytes()) for r in file]
        runs += [
            dataclasses.replace(run, agent=spellings.setdefault(key[0], run.agent))
            for run, key in zip(file, keys, strict=True)
            if key not in seen
        ]
        seen.update(keys)
    if any(run.game in played for run in runs):
        runs = [run for run in runs if run.game in played]
        for first, *_ in (file for file in named if not any(run.game in played for run in file)):
            notes.add(
                Topic.LEFT_OUT,
                f"{first.source} is of no game that the runs played. "
                "A column Game, or else the file's name, tells the game.",
            )
    if tables := ", ".join(sorted({run.source for run in runs if not run.protocol})):
        notes.add(Topic.INPUTS, f"Read as training returns, at 1M frames an iteration: {tables}.")
    return runs


def _read_folder(folder: Path, played: Collection[str], notes: Notes) -> list[list[Run]]:
    """Reads a folder of published files, and returns the runs of each."""
    files = [
        path
        for path in sorted(folder.glob("[!.]*"))
        if path.suffix.lower() in published.SUFFIXES and not published.is_chart(path)
    ]
    if not files:
        raise MissingFileError(f"--baselines is {folder}, where there is no JSON file and no CSV.")
    games = {path: _game_and_variant(path)[0] for path in files}
    if any(game in played for game in games.values()):  # Dopamine's folder is 70 MB.
        files = [path for path in files if games[path] in played or not find_game(games[path])]
    runs, failures = [], []
    for path in files:
        try:
            runs.append(_read(path, played))
        except DamagedFileError as error:
            failures.append(error)
    if not runs:
        raise failures[0]
    for failure in failures:
        notes.add(Topic.LEFT_OUT, failure.message)
    return runs


def _read(path: Path, played: Collection[str]) -> list[Run]:
    named_game, variant = _game_and_variant(path)
    is_dopamines = path.suffix.lower() == ".json"
    spelt = {game_key(game): game for game in played}
    runs = []
    for agent, own_game, returns in published.read(path):
        game = own_game or named_game
        game = find_game(game) or spelt.get(game_key(game), game)
        frames = _FRAMES_PER_ITERATION * np.arange(1.0, len(returns) + 1)
        if np.isfinite(returns).any():
            runs.append(
                Run(
                    source=str(path),
                    agent=f"{agent} ({variant}), published" if variant else f"{agent}, published",
                    game=game,
                    frames=frames,
                    steps=frames / (4 if game in ROM_IDS else 1),
                    hours=frames * np.nan,
                    returns={TRAINING: returns},
                    protocol=STANDARD_PROTOCOL if is_dopamines and game in ROM_IDS else {},
                    is_published=True,
                )
            )
    if not runs:
        raise DamagedFileError(f"{path} holds no finite Value.")
    return runs


def _game_and_variant(path: Path) -> tuple[str, str]:
    """The game and the variant in a file's name: Pong and Impala for pong_Impala.json."""
    words = re.split(r"[\W_]+", path.stem)
    others = [word for word in words if word.lower() != "minatar"]
    if len(others) < len(words):  # MinAtar's games have Atari's names.
        namesake, variant = _game_and_variant(Path("_".join(others)))
        return f"{namesake}-MinAtar", variant
    for count in range(len(words), 0, -1):
        if game := find_game("".join(words[:count])):
            return game, " ".join(words[count:]).strip()
    return path.stem, ""
