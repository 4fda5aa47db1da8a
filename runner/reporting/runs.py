"""The runs in some folders, ours and Dopamine's, with what a report needs of each."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from replay.disk.storage import Tree
from replay.errors import DamagedFileError, MissingFileError, UserError
from runner.compat import logs as dopamine_logs
from runner.config.plan import Plan
from runner.envs.game_names import find_game, game_in_path
from runner.output import metrics
from runner.reporting import analyses
from runner.reporting.analyses import column
from runner.runs import divergence
from runner.runs.run_directory import CHANGEABLE, RunDirectory
from runner.sweeps import manifest
from runner.sweeps.job import ERROR_FILE

RETURNS = {"training return": "train_average_return", "evaluation return": "eval_average_return"}
NOT_STARTED = "has not started."
PROTOCOL_FRAMES = 1_000_000  # In an iteration.
STANDARD_PROTOCOL = {
    "sticky_actions": True,
    "terminal_on_life_loss": False,
    "frame_skip": 4,
    "max_start_noops": 0,
    "max_steps_per_episode": 27_000,
}
_NOT_SETTINGS = (
    *(name for name in CHANGEABLE if not name.startswith("create_optimizer.")),
    "Runner.seed",
    ".game_name",
    ".environment_name",
    "environment.version",
)
_PATH_SETTINGS = ("Runner.replay_dir", "Runner.init_from")

# A run that "succeeded" stopped early, at its successful_score.
State = Literal["finished", "succeeded", "unfinished", "diverged", "unknown"]


@dataclasses.dataclass(frozen=True)
class Run:
    source: str
    agent: str
    game: str
    frames: np.ndarray  # [iterations]: by the end of each.
    hours: np.ndarray  # As frames. NaN where it is not known.
    series: dict[str, np.ndarray]  # Its returns and diagnostics, as hours. Empty if it has none.
    seed: int | None = None
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    protocol: Tree = dataclasses.field(default_factory=dict)  # Empty if it is not known.
    is_published: bool = False
    state: State = "unknown"
    modules: dict[str, str] = dataclasses.field(default_factory=dict)  # Checksums of users' code.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)  # Where its data came from.


def find(paths: Sequence[Path], notes: list[str]) -> list[Run]:
    """Every run in these folders. What is missing, unfinished or unreadable goes in `notes`."""
    tops = [path.parent if _is_part_of_run(path) else path for path in paths]
    folders = {os.path.realpath(f): f for top in reversed(tops) for f in _candidates(top)}
    # Dopamine's runs are named by their paths, from the last folder that all the given ones share.
    origin = Path(os.path.commonpath([top.resolve() for top in tops or [Path()]])).parent
    runs, lost = [], []
    for folder in sorted(folders.values()):
        try:
            os.scandir(folder).close()  # So that the error names the folder, and no file in it.
            if (folder / manifest.FILE_NAME).exists():
                for planned in (folder / name for name in manifest.read(folder)):
                    if os.path.realpath(planned) not in folders:
                        notes.append(_failure(planned) or f"Missing: {planned} {NOT_STARTED}")
                        lost.append(planned)
            elif not RunDirectory(folder).run_json.exists() and dopamine_logs.find(folder):
                runs.append(_dopamine_run(folder, origin, notes))
            else:
                runs.append(_levodopa_run(folder, notes))
        except UserError as error:
            notes.append(f"Left out: {error.message}")
            lost.append(folder)
        except OSError as error:
            notes.append(f"Left out: {error.filename or folder} cannot be read: {error.strerror}.")
            lost.append(folder)
    return runs + list(_placeholders(lost, runs))


def _placeholders(lost: list[Path], runs: list[Run]) -> Iterator[Run]:
    """An empty run for each lost `<setting>/<game>[/<seed>]`, like the others of that setting."""
    by_setting = {Path(run.source).parent.parent: run for run in runs}
    for folder in lost:
        for level in (folder, folder.parent):
            if (game := find_game(level.name)) and (sibling := by_setting.get(level.parent)):
                yield dataclasses.replace(sibling, source=str(folder), game=game, series={})


def _is_part_of_run(path: Path) -> bool:
    try:
        logs = dopamine_logs.find(path) if path.name == "logs" else []
        return any(log.parent == path for log in logs) or RunDirectory.around(path).root != path
    except OSError:
        return False


def _candidates(top: Path) -> list[Path]:
    """The runs and sweeps in `top`, and the folders that cannot be read to tell."""
    if not os.path.isdir(top):  # noqa: PTH112, as pathlib's raises if it has no permission.
        raise MissingFileError(f"There is no directory {top}.")
    found: list[Path] = []
    seen = set()
    walk = os.walk(top, onerror=lambda error: found.append(Path(error.filename)), followlinks=True)
    for name, children, files in walk:
        folder = Path(name)
        try:
            is_run = "run.json" in files or bool(dopamine_logs.find(folder))
        except OSError:
            is_run = True
        if is_run or manifest.FILE_NAME in files or "metrics.jsonl" in files:
            found.append(folder)
        if is_run or folder.resolve() in seen:
            children.clear()
        else:  # A link to a disk that is not mounted is listed as a file.
            found += [folder / file for file in files if not os.path.exists(folder / file)]  # noqa: PTH110
        seen.add(folder.resolve())
    if not found:
        raise MissingFileError(f"{top} holds no run: no run.json, and no logs of Dopamine's.")
    return found


def _failure(folder: Path) -> str | None:
    """The note for a run of a sweep that left an error."""
    try:
        error = (folder / ERROR_FILE).read_text("utf-8", "replace")
    except OSError:
        return None
    return f"Failed: {folder}: {error.strip()}"


def _levodopa_run(folder: Path, notes: list[str]) -> Run:
    directory = RunDirectory(folder)
    description = directory.description()
    try:
        protocol, bound = description["protocol"], description["settings"]
        game = protocol["game"]
        settings = {name: text for name, text in bound.items() if not name.endswith(_NOT_SETTINGS)}
        for name in _PATH_SETTINGS:  # Each game and seed has its own.
            settings[name] = str(_shared_part(Path(bound.get(name, "None").strip("'")), game))
        rows, state = _rows_and_state(directory, bound, notes)
        inputs = {name: bound[name] for name in _PATH_SETTINGS if bound.get(name, "None") != "None"}
        if steps := description.get("init_steps"):
            inputs["the steps of Runner.init_from"] = f"{steps:,}"
        logged_on = int(bound.get("Runner.diagnostic_states", Plan.diagnostic_states))
        series = _returns(rows) | analyses.series(folder, rows, notes, inputs, logged_on)
        if (other := _other_game(game, bound)) and series.pop(
            "evaluation return", None
        ) is not None:
            notes.append(f"Left out: {folder} trains on {game}, and its evaluation is on {other}.")
        return Run(
            source=str(folder),
            agent=settings.pop("create_agent.agent_name").strip("'@"),
            game=game,
            frames=np.array([float(row["frames"]) for row in rows]),
            hours=column(rows, "elapsed_seconds") / 3600,
            series=series,
            inputs=inputs,
            seed=int(description["seed"]),
            settings=settings,
            protocol=_protocol(protocol, bound),
            state=state,
            modules={
                str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
                for path in directory.modules.rglob("*.py")
            },
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{folder} has a damaged run.json or metrics ({error}).") from None


def _rows_and_state(
    run: RunDirectory, bound: dict[str, str], notes: list[str]
) -> tuple[list[Tree], State]:
    """The metrics from before any divergence, and how the run ended."""
    try:
        rows = metrics.read(run.metrics)
    except UserError as error:
        notes.append(f"Left out: {error.message}")
        return [], "unknown"
    if diverged := divergence.find(run, rows):
        notes.append(f"Diverged: {diverged.message} It is not scored.")
        return rows[: diverged.iteration], "diverged"
    planned, target = int(bound["Runner.num_iterations"]), bound.get("Runner.successful_score")
    progress = f"{len(rows)} of {planned} iterations"
    if rows and not _returns(rows):
        notes.append(f"Left out: no episode has ended in {run.root}.")
    if rows and len(rows) >= planned:
        return rows, "finished"
    last = metrics.score(rows[-1]) if rows else None
    if target and target != "None" and last is not None and last >= float(target):
        notes.append(
            f"{run.root} stopped at its successful_score, after {progress}. "
            "Its last return is its score, and later points of its group's curve lack it."
        )
        return rows, "succeeded"
    notes.append(f"Unfinished: {run.root} has {progress if rows else 'finished no iteration'}.")
    notes += filter(None, [_failure(run.root)])
    return rows, "unfinished"


def _other_game(game: str, bound: dict[str, str]) -> str | None:
    """A game that a scope gives to evaluation, and that the run does not train on."""
    names = ("/create_atari_environment.game_name", "/create_gym_environment.environment_name")
    games = (text.strip("'") for name, text in bound.items() if name.endswith(names))
    return next((g for g in games if g != game and not game.startswith(f"{g}-")), None)


def _protocol(described: Tree, bound: dict[str, str]) -> Tree:
    protocol = {name: described[name] for name in STANDARD_PROTOCOL if name in described}
    for name, value in list(protocol.items()):  # A scope gives evaluation settings of its own.
        scoped = (
            text for n, text in bound.items() if n.endswith(f"/create_atari_environment.{name}")
        )
        if (other := next(scoped, str(value))) != str(value):
            protocol[f"{name} in evaluation"] = other
    return protocol


def _dopamine_run(folder: Path, origin: Path, notes: list[str]) -> Run:
    """A run of Dopamine's. Its logs say neither the game nor the settings, so its path has to."""
    rows = dopamine_logs.read(folder, notes.append)
    if not rows:
        raise MissingFileError(f"{folder} has logged no iteration.")
    place = Path(os.path.relpath(folder.resolve(), origin))
    game = game_in_path(folder.resolve())
    steps = column(rows, "train_steps")
    frames = np.cumsum(steps * (4 if game else 1))
    if not np.isfinite(frames).all():
        frames = PROTOCOL_FRAMES * np.arange(1.0, len(rows) + 1)
        notes.append(f"{folder} does not log its steps. An iteration is taken for 1M frames.")
    with np.errstate(all="ignore"):
        hours = np.cumsum(steps / column(rows, "train_steps_per_second")) / 3600
    label = _shared_part(place, game)
    if game and not game_in_path(place):
        notes.append(f"{folder} is taken for {game}, after a folder above it.")
    if game is None:
        notes.append(f"The path {folder} names no Atari game, so it is shown under its own name.")
    inputs: dict[str, str] = {}
    series = _returns(rows) | analyses.series(folder, rows, notes, inputs, Plan.diagnostic_states)
    agent = f"Dopamine {label}".rstrip(" .")
    return Run(str(folder), agent, game or str(label), frames, hours, series, inputs=inputs)


def _shared_part(path: Path, game: str | None) -> Path:
    """The `path` without the game's name and the run's number. Other numbers may be settings."""
    name, text = r"[\W_]?".join(map(re.escape, game or "")) or "(?!)", path.as_posix()
    numbers = (r"()(?<![a-z])(?:seed|run)[_=-]?\d+", r"(^|/)\d+$", rf"({name})[/_-]\d+(?=/|$)")
    if number := next((n for n in numbers if re.search(n, text, re.IGNORECASE)), None):
        text = re.sub(number, r"\1", text, flags=re.IGNORECASE)
    parts = re.sub(rf"[_-]?{name}", "", text, flags=re.IGNORECASE).split("/")
    return Path(*(part.strip("_-") for part in parts))


def _returns(rows: list[Tree]) -> dict[str, np.ndarray]:
    columns = {title: column(rows, name) for title, name in RETURNS.items()}
    return {title: values for title, values in columns.items() if np.isfinite(values).any()}
