"""What a report needs of a run, whether it is ours, Dopamine's or a published one."""

import csv
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, MissingFileError, UserError
from runner.compat import logs as dopamine_logs
from runner.envs.game_names import find_game
from runner.output import metrics
from runner.runs.run_directory import CHANGEABLE, RunDirectory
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
    tops = [path.parent if _is_part_of_run(path) else path for path in paths]
    folders = {f.resolve(): f for top in reversed(tops) for f in _runs_and_sweeps(top)}
    # Dopamine's runs are named by their paths, from the last folder that all the given ones share.
    origin = Path(os.path.commonpath([top.resolve() for top in tops or [Path()]])).parent
    runs = []
    for folder in sorted(folders.values()):
        try:
            if RunDirectory(folder).run_json.exists():
                runs.append(_ours(folder, notes))
            elif dopamine_logs.find(folder):
                runs.append(_dopamines(folder, origin, notes))
            else:
                notes += _not_started(folder)
        except UserError as error:
            notes.append(f"Left out: {error.message}")
    return runs


def _is_part_of_run(path: Path) -> bool:
    is_logs = path.name == "logs" and any(log.parent == path for log in dopamine_logs.find(path))
    return is_logs or RunDirectory.around(path).root != path


def _runs_and_sweeps(top: Path) -> list[Path]:
    if not top.is_dir():
        raise MissingFileError(f"There is no directory {top}.")
    found, seen = [], set()
    for name, children, files in os.walk(top, followlinks=True):
        folder = Path(name)
        is_run = "run.json" in files or dopamine_logs.find(folder)
        if is_run or manifest.FILE_NAME in files:
            found.append(folder)
        if is_run or folder.resolve() in seen:
            children.clear()
        seen.add(folder.resolve())
    if not found:
        raise MissingFileError(f"{top} holds no run: no run.json, and no logs of Dopamine's.")
    return found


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
            _protocol(protocol, bound),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{folder} has a damaged run.json or metrics ({error}).") from None
    if len(rows) < planned:
        state = "Unfinished, or stopped at its successful_score" if stops_early else "Unfinished"
        notes.append(f"{state}: {folder} has {len(rows)} of {planned} iterations.")
    return run


def _protocol(described: Tree, bound: dict[str, str]) -> Tree:
    protocol = {name: described[name] for name in _STANDARD_PROTOCOL if name in described}
    for name, value in list(protocol.items()):  # A scope gives evaluation settings of its own.
        scoped = (
            text for n, text in bound.items() if n.endswith(f"/create_atari_environment.{name}")
        )
        if (other := next(scoped, str(value))) != str(value):
            protocol[f"{name} in evaluation"] = other
    return protocol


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


def _dopamines(folder: Path, origin: Path, notes: list[str]) -> Run:
    """Its logs say neither the game nor the settings, so its path has to."""
    rows = dopamine_logs.read(folder, notes.append)
    if not rows:
        raise MissingFileError(f"{folder} has logged no iteration.")
    place = Path(os.path.relpath(folder.resolve(), origin))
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
    if game and not any(find_game(word) for part in place.parts for word in _words(part)):
        notes.append(f"{folder} is taken for {game}, after a folder above it.")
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
    """`path` without the game's name and the run's number. Any other number may be a setting."""
    name, text = r"[\W_]?".join(map(re.escape, game or "")) or "(?!)", path.as_posix()
    numbers = (r"()(?<![a-z])(?:seed|run)[_=-]?\d+", r"(^|/)\d+$", rf"({name})[/_-]\d+(?=/|$)")
    if number := next((n for n in numbers if re.search(n, text, re.IGNORECASE)), None):
        text = re.sub(number, r"\1", text, flags=re.IGNORECASE)
    parts = re.sub(rf"[_-]?{name}", "", text, flags=re.IGNORECASE).split("/")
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
