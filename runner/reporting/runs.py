"""One run, ours or Dopamine's, with what a report needs of it."""

import dataclasses
import hashlib
import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, MissingFileError, UserError
from runner.analysis import batch_record
from runner.compat import logs as dopamine_logs
from runner.config.plan import Plan
from runner.envs.game_names import ROM_IDS, game_in_path
from runner.envs.tasks import VARIANT, of_protocol
from runner.output import metrics
from runner.reporting import analyses, atari100k
from runner.reporting.analyses import column
from runner.runs import divergence
from runner.runs.run_directory import CHANGEABLE, RunDirectory
from runner.sweeps.job import ERROR_FILE

TRAINING, EVALUATION = "training return", "evaluation return"
RETURNS = {TRAINING: "train_average_return", EVALUATION: "eval_average_return"}
ATARI, OTHER = "Atari", "other environments"  # With Atari 100k, the benchmarks.
AXES = ("frames", "steps", "iterations", "hours")
NOT_STARTED = "has not started."
UNSET = "unset"
PROTOCOL_FRAMES = 1_000_000  # In an iteration.
STANDARD_PROTOCOL = {
    "sticky_actions": True,
    "terminal_on_life_loss": False,
    "frame_skip": 4,
    "max_start_noops": 0,
    "max_steps_per_episode": 27_000,
    "full_action_space": False,
}
_IRRELEVANT = (*(n for n in CHANGEABLE if not n.startswith("create_optimizer.")), "Runner.seed")
_GAME_SETTINGS = (
    "Runner.tasks",
    ".game_name",
    ".environment_name",
    "environment.version",
    *(f"create_atari_environment.{name}" for name in VARIANT),
)
_PATH_SETTINGS = ("Runner.replay_dir", "Runner.init_from")
_POSITIONS = ("iteration", "frames", "agent_steps")

# A run that "succeeded" stopped early, at its successful_score.
State = Literal["finished", "succeeded", "unfinished", "diverged", "unknown"]


class Fork(NamedTuple):
    iteration: int  # The last that it shares with its parent.
    parent_seed: int
    changes: dict[str, tuple[str, str]]  # The parent's value and its own, of each setting.


@dataclasses.dataclass(frozen=True)
class Run:
    source: str
    agent: str
    game: str  # A bare name of an Atari game only for that game, alone and in its usual mode.
    frames: np.ndarray  # [iterations]: by the end of each.
    steps: np.ndarray  # As frames. NaN where it is not known.
    hours: np.ndarray  # As steps.
    series: dict[str, np.ndarray]  # Its returns and diagnostics, as hours. Empty if it has none.
    seed: int | None = None
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    protocol: Tree = dataclasses.field(default_factory=dict)  # Empty if it is not known.
    is_published: bool = False
    state: State = "unknown"
    modules: dict[str, str] = dataclasses.field(default_factory=dict)  # Checksums of users' code.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)  # Where its data came from.
    scalars: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # Logged, as hours.
    diagnostics: analyses.Diagnostics = dataclasses.field(default_factory=dict)
    preset: str | None = None
    name: str | None = None  # The user's own, for its group.
    fork: Fork | None = None
    tasks: tuple[str, ...] = ()  # Of each iteration, if the run is to play several.
    is_atari_100k: bool = False
    final_games: int | None = None  # How many its last iteration's evaluation played.

    @property
    def benchmark(self) -> str:
        """Runs of different benchmarks are never pooled or compared."""
        if self.game not in ROM_IDS:
            return OTHER
        return atari100k.NAME if self.is_atari_100k else ATARI

    @property
    def first_iteration(self) -> int:
        """A fork is shown from its branch point on."""
        return self.fork.iteration if self.fork else 0

    def position(self, axis: str) -> np.ndarray:
        """Where each iteration ends on one of AXES, [iterations]."""
        return np.arange(float(len(self.frames))) if axis == "iterations" else getattr(self, axis)


def failure(folder: Path) -> str | None:
    """The note for a run of a sweep that left an error."""
    try:
        error = (folder / ERROR_FILE).read_text("utf-8", "replace")
    except OSError:
        return None
    return f"Failed: {folder}: {error.strip()}"


def levodopa_run(folder: Path, notes: list[str]) -> Run:
    directory = RunDirectory(folder)
    description = _description(directory)
    try:
        bound, game = description["settings"], _game(description["protocol"])
        settings = _settings(bound, description["protocol"]["game"])
        rows, state = _rows_and_state(directory, bound, notes)
        inputs = {name: bound[name] for name in _PATH_SETTINGS if bound.get(name, "None") != "None"}
        if steps := description.get("init_steps"):
            inputs["the steps of Runner.init_from"] = f"{steps:,}"
        logged_on = int(bound.get("Runner.diagnostic_states", Plan.diagnostic_states))
        diagnostics = analyses.read(folder, rows, notes, inputs, logged_on)

        has_tasks = len(set(description["protocol"].get("tasks") or ())) > 1
        tasks = (
            tuple(str(row.get("task", description["protocol"]["game"])) for row in rows)
            if has_tasks
            else ()
        )
        scalars = _scalars(rows, tasks)
        other = _other_game(description)
        if other and scalars.pop(RETURNS[EVALUATION], None) is not None:
            notes.append(f"Left out: {folder} trains on {game}, and its evaluation is on {other}.")
        if fork := _fork(description):
            # At the branch point, the returns are then those of the parent's game.
            is_new_game = not tasks and any(n.endswith(_GAME_SETTINGS) for n in fork.changes)
            _drop_before(fork.iteration + is_new_game, scalars, len(rows))
            for values in diagnostics.values():
                _drop_before(fork.iteration, values, len(rows))
        if batch_record.lacks_settings(description):
            notes.append(f"{folder} does not record all its settings. --label keeps runs apart.")

        protocol = _protocol(description)
        planned = int(bound["Runner.num_iterations"]) * int(bound.get("Runner.training_steps", 0))
        is_100k = game in ROM_IDS and atari100k.is_protocol(protocol, planned)
        final_games = rows[-1].get("eval_episode_returns") if rows else None
        return Run(
            source=str(folder),
            agent=settings.pop("create_agent.agent_name").strip("'@"),
            game=game,
            frames=np.array([float(row["frames"]) for row in rows]),
            steps=column(rows, "agent_steps"),
            hours=column(rows, "elapsed_seconds") / 3600,
            series=_returns(scalars) | analyses.series(diagnostics),
            inputs=inputs,
            seed=None if description["seed"] is None else int(description["seed"]),
            settings=settings,
            protocol=protocol,
            state=state,
            modules={
                str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
                for path in directory.modules.rglob("*.py")
            },
            scalars=scalars,
            diagnostics=diagnostics,
            preset=str(description.get("preset") or "") or None,
            fork=fork,
            tasks=tasks,
            is_atari_100k=is_100k and "Runner.replay_dir" not in inputs,
            final_games=None if final_games is None else len(final_games),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{folder} has a damaged run.json or metrics ({error}).") from None


def _description(run: RunDirectory) -> Tree:
    if run.run_json.exists() or not (path := run.root / batch_record.OTHER_AGENTS_FILE).exists():
        return run.description()
    with storage.loaded_json(path) as description:
        return description


def _game(protocol: Tree) -> str:
    """What a run played, under a name that cannot be taken for an Atari game that it is not."""
    tasks = list(protocol.get("tasks") or ())
    if len(set(tasks)) > 1:
        return " \N{RIGHTWARDS ARROW} ".join(tasks)
    if tasks and ":" in tasks[0]:
        return str(tasks[0])
    game = of_protocol(protocol).label
    return f"{game} (not Atari)" if game in ROM_IDS and "sticky_actions" not in protocol else game


def _settings(bound: dict[str, str], game: str) -> dict[str, str]:
    """Those that make a group."""
    left_out = (*_IRRELEVANT, *_GAME_SETTINGS)
    settings = {name: text for name, text in bound.items() if not name.endswith(left_out)}
    for name in _PATH_SETTINGS:  # Each game and seed has its own.
        settings[name] = str(_shared_part(Path(bound.get(name, "None").strip("'")), game))
    return settings


def _fork(description: Tree) -> Fork | None:
    if not (fork := description.get("fork")):
        return None
    changes = {
        name: (UNSET if then is None else str(then), UNSET if now is None else str(now))
        for name, (then, now) in sorted(fork["changes"].items())
        if not name.endswith(_IRRELEVANT)
    }
    return Fork(int(fork["iteration"]), int(fork["seed"]), changes)


def _drop_before(iteration: int, columns: dict[str, np.ndarray], count: int) -> None:
    """Keeps of each column only what lies from `iteration` to the last of `count`."""
    for name, values in list(columns.items()):
        values[:iteration] = values[count:] = np.nan
        if not np.isfinite(values).any():
            del columns[name]


def _scalars(rows: list[Tree], tasks: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """The returns, losses and other numbers that were logged, each [iterations]."""
    names = [
        name
        for name in analyses.names_in(rows)
        if name not in (*RETURNS.values(), *_POSITIONS)
        and not analyses.is_diagnostic(name)
        and all(type(row.get(name)) in (int, float, type(None)) for row in rows)
    ]
    scalars = analyses.columns(rows, [*RETURNS.values(), *names])
    current = RETURNS[EVALUATION]
    for task in dict.fromkeys(tasks):  # While a task is played, its return has the plain name.
        name = f"{current}/{task}"
        if name in scalars and current in scalars:
            scalars[name] = np.where(np.array(tasks) == task, scalars[current], scalars[name])
    return scalars


def _returns(scalars: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    found = {kind: scalars[name] for kind, name in RETURNS.items() if name in scalars}
    prefix = f"{RETURNS[EVALUATION]}/"
    return found | {
        f"{EVALUATION} on {name.removeprefix(prefix)}": values
        for name, values in scalars.items()
        if name.startswith(prefix)
    }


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
    if rows and not analyses.columns(rows, list(RETURNS.values())):
        notes.append(f"Left out: no episode has ended in {run.root}.")
    if rows and len(rows) >= planned:
        return rows, "finished"
    last = rows[-1].get(RETURNS[EVALUATION]) if rows else None
    if rows and last is None:
        last = metrics.score(rows[-1])
    if target and target != "None" and last is not None and last >= float(target):
        notes.append(
            f"{run.root} stopped at its successful_score, after {progress}. "
            "Its last return is its score, and later points of its group's curve lack it."
        )
        return rows, "succeeded"
    notes.append(f"Unfinished: {run.root} has {progress if rows else 'finished no iteration'}.")
    notes += filter(None, [failure(run.root)])
    return rows, "unfinished"


def _other_game(description: Tree) -> str | None:
    """A game or a variant that evaluation is given, and that the run does not train on."""
    protocol, bound = description["protocol"], description["settings"]
    if protocol.get("tasks"):
        return None
    if described := description.get("eval_protocol"):
        return _game(described) if _game(described) != _game(protocol) else None
    game = protocol["game"]
    for name in VARIANT:
        if (other := _in_evaluation(description, name)) is not None:
            return f"{game}:{name}={other}"
    names = ("/create_atari_environment.game_name", "/create_gym_environment.environment_name")
    games = (text.strip("'") for name, text in bound.items() if name.endswith(names))
    return next((g for g in games if g != game and not game.startswith(f"{g}-")), None)


def _in_evaluation(description: Tree, name: str) -> str | None:
    """An entry of the protocol in evaluation, if that has another value than training."""
    own = str(description["protocol"].get(name, False if name == "full_action_space" else None))
    if described := description.get("eval_protocol"):
        other = str(described.get(name, own))
    else:  # A scope gives evaluation settings of its own.
        ending = f"/create_atari_environment.{name}"
        other = next((t for n, t in description["settings"].items() if n.endswith(ending)), own)
    return other if other != own else None


def _protocol(description: Tree) -> Tree:
    described = description["protocol"]
    if "sticky_actions" not in described:
        return {name: value for name, value in described.items() if name not in ("game", "tasks")}
    protocol = {"full_action_space": False}
    protocol |= {name: described[name] for name in STANDARD_PROTOCOL if name in described}
    # Tasks of different games get the full action set, whatever is bound.
    names = [n for n in protocol if n != "full_action_space" or not described.get("tasks")]
    others = {f"{name} in evaluation": _in_evaluation(description, name) for name in names}
    return protocol | {name: value for name, value in others.items() if value is not None}


def dopamine_run(folder: Path, origin: Path, notes: list[str]) -> Run:
    """A run of Dopamine's. Its logs say neither the game nor the settings, so its path has to."""
    rows = dopamine_logs.read(folder, notes.append)
    if not rows:
        raise MissingFileError(f"{folder} has logged no iteration.")
    place = Path(os.path.relpath(folder.resolve(), origin))
    game = game_in_path(folder.resolve())
    is_minatar = "minatar" in str(folder.resolve()).lower()  # Its games have Atari's names.
    steps = column(rows, "train_steps")
    frames = np.cumsum(steps * (4 if game and not is_minatar else 1))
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
    elif is_minatar:
        game = f"{game}-MinAtar"
        notes.append(f"{folder} is taken for {game}, as its path names MinAtar.")
    inputs: dict[str, str] = {}
    scalars = _scalars(rows)
    diagnostics = analyses.read(folder, rows, notes, inputs, Plan.diagnostic_states)
    return Run(
        source=str(folder),
        agent=f"Dopamine {label}".rstrip(" ."),
        game=game or str(label),
        frames=frames,
        steps=np.cumsum(steps),
        hours=hours,
        series=_returns(scalars) | analyses.series(diagnostics),
        inputs=inputs,
        scalars=scalars,
        diagnostics=diagnostics,
    )


def _shared_part(path: Path, game: str | None) -> Path:
    """The `path` without the game's name and the run's number. Other numbers may be settings."""
    name, text = r"[\W_]?".join(map(re.escape, game or "")) or "(?!)", path.as_posix()
    numbers = (r"()(?<![a-z])(?:seed|run)[_=-]?\d+", r"(^|/)\d+$", rf"({name})[/_-]\d+(?=/|$)")
    if number := next((n for n in numbers if re.search(n, text, re.IGNORECASE)), None):
        text = re.sub(number, r"\1", text, flags=re.IGNORECASE)
    parts = re.sub(rf"[_-]?{name}", "", text, flags=re.IGNORECASE).split("/")
    return Path(*(part.strip("_-") for part in parts))
