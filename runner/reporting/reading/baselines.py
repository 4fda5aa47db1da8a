"""The published runs that --baselines names."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from replay.errors import DamagedFileError, MissingFileError
from runner.compat import published
from runner.envs.game_names import ROM_IDS, find_game
from runner.reporting.normalisation import game_key
from runner.reporting.runs import PROTOCOL_FRAMES, STANDARD_PROTOCOL, Run


def find(paths: Iterable[Path], played: Collection[str], notes: list[str]) -> list[Run]:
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
    for file in files:  # One may be named twice, or be there in both formats.
        keys = [(r.agent, r.game, r.series["training return"].round(3).tobytes()) for r in file]
        runs += [run for run, key in zip(file, keys, strict=True) if key not in seen]
        seen.update(keys)
    if any(run.game in played for run in runs):
        runs = [run for run in runs if run.game in played]
        notes += [
            f"Left out: {file[0].source} is of no game that the runs played. "
            "A column Game, or else the file's name, tells the game."
            for file in named
            if not any(run.game in played for run in file)
        ]
    if tables := sorted({run.source for run in runs if not run.protocol}):
        notes.append(f"Taken for training returns, 1M frames an iteration: {', '.join(tables)}.")
    late = {run.source for run in runs if np.isnan(run.series["training return"][0])}
    notes += [
        f"{source} has no iteration 0. If it counts from 1, its points are drawn 1M frames late."
        for source in sorted(late)
    ]
    return runs


def _read_folder(folder: Path, played: Collection[str], notes: list[str]) -> list[list[Run]]:
    """The runs of each file."""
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
    notes += [f"Left out: {error.message}" for error in failures]
    return runs


def _read(path: Path, played: Collection[str]) -> list[Run]:
    named_game, variant = _game_and_variant(path)
    spelt = {game_key(game): game for game in played}
    runs = []
    for agent, own_game, returns in published.read(path):
        game = own_game or named_game
        game = find_game(game) or spelt.get(game_key(game), game)
        frames = PROTOCOL_FRAMES * np.arange(1.0, len(returns) + 1)
        if np.isfinite(returns).any():
            runs.append(
                Run(
                    source=str(path),
                    agent=f"{agent} ({variant}), published" if variant else f"{agent}, published",
                    game=game,
                    frames=frames,
                    steps=frames / (4 if game in ROM_IDS else 1),
                    hours=frames * np.nan,
                    series={"training return": returns},
                    protocol=STANDARD_PROTOCOL if path.suffix.lower() == ".json" else {},
                    is_published=True,
                )
            )
    if not runs:
        raise DamagedFileError(f"{path} holds no finite Value.")
    return runs


def _game_and_variant(path: Path) -> tuple[str, str]:
    """Pong and Impala, for pong_Impala.json."""
    words = re.split(r"[\W_]+", path.stem)
    others = [word for word in words if word.lower() != "minatar"]
    if len(others) < len(words):  # Its games have Atari's names.
        namesake, variant = _game_and_variant(Path("_".join(others)))
        return f"{namesake}-MinAtar", variant
    for count in range(len(words), 0, -1):
        if game := find_game("".join(words[:count])):
            return game, " ".join(words[count:]).strip()
    return path.stem, ""
