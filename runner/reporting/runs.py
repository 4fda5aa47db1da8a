"""What a report needs of a run, whether it is ours, Dopamine's or a published one."""

import csv
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from replay import storage
from replay.errors import DamagedFileError, MissingFileError, UserError
from replay.storage import Tree
from runner import metrics
from runner.compat import logs as dopamine_logs
from runner.envs.emulators import find_game
from runner.run_directory import CHANGEABLE, RunDirectory
from runner.sweeps import manifest

RETURNS = {"training return": "train_average_return", "evaluation return": "eval_average_return"}
_DIAGNOSTICS = ("coherence", "srank", "dormant_ratio_0.1")
_PROTOCOL_FRAMES = 1_000_000  # In an iteration.
_NOT_SETTINGS = (
    *CHANGEABLE,
    "Runner.seed",
    ".game_name",
    ".environment_name",
    "environment.version",
)
_PATH_SETTINGS = ("Runner.replay_dir", "Runner.init_from")
_STANDARD_PROTOCOL = {"sticky_actions": True, "terminal_on_life_loss": False, "frame_skip": 4} | {
    "max_start_noops": 0,
    "max_steps_per_episode": 27_000,
}


@dataclasses.dataclass(frozen=True)
class Run:
    source: str
    agent: str
    game: str
    frames: np.ndarray  # [iterations]: by the end of each.
    hours: np.ndarray  # As frames. NaN where it is not known.
    series: dict[str, np.ndarray]  # The returns and diagnostics that it has. As hours.
    seed: int | None = None
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    protocol: Tree = dataclasses.field(default_factory=dict)  # Empty if it is not known.
    is_published: bool = False


def find(paths: Sequence[Path], notes: list[str]) -> list[Run]:
    """Every run in these folders. What is missing, unfinished or unreadable goes in `notes`."""
    runs, seen = [], set()
    for path in paths:
        if not path.is_dir():
            raise MissingFileError(f"There is no directory {path}.")
        top = path.parent if path.name in ("logs", "checkpoints") else path
        count = 0
        for name, children, _ in os.walk(top, followlinks=True):
            children.sort()
            folder = Path(name)
            is_ours = RunDirectory(folder).run_json.exists()
            is_run = is_ours or dopamine_logs.find(folder)
            count += bool(
                is_run or folder.resolve() in seen or (folder / manifest.FILE_NAME).exists()
            )
            if is_run or folder.resolve() in seen:
                children.clear()
            if folder.resolve() in seen:
                continue
            seen.add(folder.resolve())
            try:
                if is_run:
                    runs.append(_ours(folder, notes) if is_ours else _dopamines(folder, top, notes))
                else:
                    notes += _not_started(folder)
            except UserError as error:
                notes.append(f"Left out: {error.message}")
        if not count:
            raise MissingFileError(f"{path} holds no run: no run.json, and no logs of Dopamine's.")
    return runs


def _not_started(folder: Path) -> Iterator[str]:
    for planned in manifest.read(folder):
        if not RunDirectory(folder / planned).run_json.exists():
            yield f"Missing: {folder / planned} has not started."


def _ours(folder: Path, notes: list[str]) -> Run:
    directory = RunDirectory(folder)
    description, rows = directory.description(), metrics.read(directory.metrics)
    if not rows:
        raise MissingFileError(f"{folder} has finished no iteration.")
    try:
        protocol, bound = description["protocol"], description["settings"]
        game, stops_early = protocol["game"], bound.get("Runner.successful_score", "None") != "None"
        planned = int(bound["Runner.num_iterations"])
        settings = {name: text for name, text in bound.items() if not name.endswith(_NOT_SETTINGS)}
        for name in _PATH_SETTINGS:  # Each game and seed has its own.
            settings[name] = str(_shared_part(Path(bound.get(name, "None").strip("'")), game))
        series = _returns(rows) | _columns(rows, "in training")
        run = Run(
            str(folder),
            settings.pop("create_agent.agent_name").strip("'@"),
            game,
            _column(rows, "frames"),
            _column(rows, "elapsed_seconds") / 3600,
            series | _analysed(folder, len(rows), notes),
            int(description["seed"]),
            settings,
            {name: protocol[name] for name in _STANDARD_PROTOCOL if name in protocol},
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{folder} has a damaged run.json or metrics ({error}).") from None
    if len(rows) < planned:
        state = "Unfinished, or stopped at its successful_score" if stops_early else "Unfinished"
        notes.append(f"{state}: {folder} has {len(rows)} of {planned} iterations.")
    return run


def _analysed(folder: Path, iterations: int, notes: list[str]) -> dict[str, np.ndarray]:
    """What `runner.coherence` found. The measures depend on the number of states."""
    series: dict[str, np.ndarray] = {}
    for size, analysis in storage.numbered_files(folder / "coherence", "batch_size_{}").items():
        if not (path := analysis / "diagnostics.csv").exists():
            continue
        try:
            with path.open(encoding="utf-8") as file:
                by_iteration = {int(row["iteration"]): row for row in csv.DictReader(file)}
            rows = [by_iteration.get(iteration, {}) for iteration in range(iterations)]
            series |= _columns(rows, f"on {size:,} states")
        except (ValueError, KeyError, TypeError, csv.Error):
            notes.append(f"Left out: {path} is damaged.")
    return series


def _dopamines(folder: Path, top: Path, notes: list[str]) -> Run:
    """Its logs say neither the game nor the settings, so its path has to."""
    rows = dopamine_logs.read(folder, notes.append)
    if not rows:
        raise MissingFileError(f"{folder} has logged no iteration.")
    place = Path(top.resolve().name, folder.relative_to(top))
    named = (find_game(word) for part in reversed(folder.resolve().parts) for word in _words(part))
    game = next(filter(None, named), None)
    steps = _column(rows, "train_steps")
    frames = np.cumsum(steps * (4 if game else 1))
    if not np.isfinite(frames).all():
        frames = _PROTOCOL_FRAMES * np.arange(1.0, len(rows) + 1)
        notes.append(f"{folder} does not log its steps. An iteration is taken for 1M frames.")
    with np.errstate(all="ignore"):
        hours = np.cumsum(steps / _column(rows, "train_steps_per_second")) / 3600
    label = _shared_part(place, game)
    if game is None:
        notes.append(f"The path {folder} names no Atari game, so it is shown under its own name.")
    series = _returns(rows) | _analysed(folder, len(rows), notes)
    return Run(
        str(folder), f"Dopamine {label}".rstrip(" ."), game or str(label), frames, hours, series
    )


def _words(name: str) -> list[str]:
    """Up to three neighbouring words, the longest first: `dqn_ms_pacman_1` names a game."""
    words = re.split(r"[\W_]+", name)
    return ["_".join(words[i : i + n]) for n in (3, 2, 1) for i in range(len(words) - n + 1)]


def _shared_part(path: Path, game: str | None) -> Path:
    """`path` without the game's name and the run's number."""
    letters = r"[\W_]?".join(map(re.escape, game or ""))
    parts = [re.sub(rf"(?i)[_-]?{letters}", "", part) if game else part for part in path.parts]
    number = r"(?i)^\d+$|(^|[_-])(seed|run)[_=-]?\d+"
    parts = [part for part in (re.sub(number, "", part) for part in parts) if part]
    if parts and re.search(r"[_-]\d{1,3}$", path.name):
        parts[-1] = re.sub(r"[_-]\d{1,3}$", "", parts[-1])
    return Path(*(part.strip("_-") for part in parts))


def published(paths: Sequence[Path]) -> list[Run]:
    """Dopamine's <game>.json files, or folders of them. They hold training returns."""
    runs = []
    for path in paths:
        files = sorted(path.glob("*.json")) if path.is_dir() else [path]
        if not files or not files[0].is_file():
            raise MissingFileError(f"--baselines is {path}, where there is no JSON file.")
        for file in files:
            game = find_game(file.stem) or file.stem
            for agent, values in dopamine_logs.read_published(file):
                frames = _PROTOCOL_FRAMES * np.arange(1.0, len(values) + 1)
                runs.append(
                    Run(
                        str(file),
                        f"{agent}, published",
                        game,
                        frames,
                        frames * np.nan,
                        {"training return": values},
                        protocol=_STANDARD_PROTOCOL,
                        is_published=True,
                    )
                )
    return runs


def _column(rows: list[Tree], name: str) -> np.ndarray:
    return np.array([row.get(name) for row in rows], float)  # None becomes NaN.


def _returns(rows: list[Tree]) -> dict[str, np.ndarray]:
    columns = {title: _column(rows, name) for title, name in RETURNS.items()}
    return {title: values for title, values in columns.items() if np.isfinite(values).any()}


def _columns(rows: list[Tree], origin: str) -> dict[str, np.ndarray]:
    columns = {f"{name} {origin}": _column(rows, name) for name in _DIAGNOSTICS}
    return {title: values for title, values in columns.items() if np.isfinite(values).any()}
