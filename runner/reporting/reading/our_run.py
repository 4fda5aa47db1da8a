"""Reads a run of ours: its settings, protocol, returns and how it ended."""

import hashlib
from pathlib import Path

import numpy as np

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, UserError
from runner.config.plan import Plan
from runner.config.resolved_config import whole_number
from runner.envs.game_names import ROM_IDS
from runner.envs.tasks import VARIANT, of_protocol
from runner.reporting import atari100k
from runner.reporting.reading import diagnostics
from runner.reporting.reading.common import returns, scalars_of, shared_part
from runner.reporting.runs import (
    EVALUATION,
    PATHS,
    RETURNS,
    STANDARD_PROTOCOL,
    UNSET,
    Fork,
    Run,
    State,
)
from runner.runs import divergence, metrics
from runner.runs.metrics import column, columns
from runner.runs.run_directory import CHANGEABLE, RunDirectory
from runner.sweeps.job import ERROR_FILE
from runner.training import batch_record

_IRRELEVANT = (*(n for n in CHANGEABLE if not n.startswith("create_optimizer.")), "Runner.seed")
_GAME_SETTINGS = (
    "Runner.tasks",
    ".game_name",
    ".environment_name",
    "environment.version",
    *(f"create_atari_environment.{name}" for name in VARIANT),
)
# With the value of each in a run that does not record it.
_BUDGET = {
    "num_iterations": "0",
    "training_steps": "0",
    "evaluate_every": "1",
    "evaluation_episodes": "0",
}


def failure(folder: Path) -> str | None:
    """The note for a run of a sweep that left an error."""
    try:
        error = (folder / ERROR_FILE).read_text("utf-8", "replace")
    except OSError:
        return None
    return f"Failed: {folder}: {error.strip()}"


def read(folder: Path, notes: list[str]) -> Run:
    directory = RunDirectory(folder)
    description = _description(directory)
    try:
        bound, game = description["settings"], _game(description["protocol"])
        settings = _settings(bound, description["protocol"]["game"])
        rows, state = _rows_and_state(directory, bound, notes)
        inputs = {name: bound[name] for name in PATHS if bound.get(name, "None") != "None"}
        if steps := description.get("init_steps"):
            inputs["the steps of Runner.init_from"] = f"{steps:,}"
        logged_on = whole_number(bound.get("Runner.diagnostic_states", str(Plan.diagnostic_states)))
        measured = diagnostics.read(folder, rows, notes, inputs, logged_on)

        has_tasks = len(set(description["protocol"].get("tasks") or ())) > 1
        tasks = (
            tuple(str(row.get("task", description["protocol"]["game"])) for row in rows)
            if has_tasks
            else ()
        )
        scalars = scalars_of(rows, tasks)
        other = _other_game(description)
        if other and scalars.pop(RETURNS[EVALUATION], None) is not None:
            notes.append(f"Left out: {folder} trains on {game}, and its evaluation is on {other}.")
        if fork := _fork(description):
            # At the branch point, the returns are then those of the parent's game.
            is_new_game = not tasks and any(n.endswith(_GAME_SETTINGS) for n in fork.changes)
            _drop_before(fork.iteration + is_new_game, scalars, len(rows))
            for values in measured.values():
                _drop_before(fork.iteration, values, len(rows))
        if batch_record.lacks_settings(description):
            notes.append(f"{folder} does not record all its settings. --label keeps runs apart.")

        protocol = _protocol(description)
        is_100k = game in ROM_IDS and atari100k.is_protocol(protocol) and _has_100k_budget(bound)
        return Run(
            source=str(folder),
            agent=settings.pop("create_agent.agent_name").strip("'@"),
            game=game,
            frames=np.array([float(row["frames"]) for row in rows]),
            steps=column(rows, "agent_steps"),
            hours=column(rows, "elapsed_seconds") / 3600,
            series=returns(scalars) | diagnostics.series(measured),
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
            diagnostics=measured,
            preset=str(description.get("preset") or "") or None,
            fork=fork,
            tasks=tasks,
            is_atari_100k=is_100k and "Runner.replay_dir" not in inputs,
            evaluation_episodes=tuple(len(row.get("eval_episode_returns", ())) for row in rows),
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


def _has_100k_budget(bound: dict[str, str]) -> bool:
    """It is planned for 100,000 steps, or is scored then and goes on."""
    iterations, steps, period, episodes = (
        whole_number(bound.get(f"Runner.{name}", absent).replace("None", "0"))
        for name, absent in _BUDGET.items()
    )
    is_scored_then = (
        episodes == atari100k.EVALUATION_EPISODES
        and atari100k.STEPS < iterations * steps <= atari100k.MOST_EXTENDED_STEPS
        and not atari100k.STEPS % (steps * period)
    )
    return iterations * steps == atari100k.STEPS or is_scored_then


def _settings(bound: dict[str, str], game: str) -> dict[str, str]:
    """Those that make a group."""
    left_out = (*_IRRELEVANT, *_GAME_SETTINGS)
    settings = {name: text for name, text in bound.items() if not name.endswith(left_out)}
    for name in PATHS:
        settings[name] = str(shared_part(Path(bound.get(name, "None").strip("'")), game))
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
    planned, target = (
        whole_number(bound["Runner.num_iterations"]),
        bound.get("Runner.successful_score"),
    )
    progress = f"{len(rows)} of {planned} iterations"
    if rows and not columns(rows, list(RETURNS.values())):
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
