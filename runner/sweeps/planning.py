"""Lays out a sweep's runs, and builds each game and setting once to find mistakes early."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from replay.errors import SettingError, UserError
from runner import cli
from runner.config import flag_bindings, gin_statements
from runner.output import console
from runner.run_experiment import create_runner, load_gin_configs
from runner.runs.run_directory import RunDirectory
from runner.sweeps import grid
from runner.sweeps.manifest import PlannedRun


def plan(
    root: Path,
    gin_files: Sequence[Path],
    gin_bindings: Sequence[str],
    games: Sequence[str | None],
    seeds: Sequence[int] | None,
    axes: list[list[grid.Choice]],
) -> list[PlannedRun]:
    """The runs, ordered by seed so that a sweep that is cut short has every game and setting."""
    if seeds is None:
        load_gin_configs(gin_files, gin_bindings)
        seeds = [flag_bindings.runner_setting("seed")]
    grid.require_size(len(games), len(seeds), *map(len, axes))
    files = [gin_statements.find(name).resolve() for name in gin_files]
    pairs = list(itertools.product(itertools.product(*axes), games))
    runs: dict[int, list[PlannedRun]] = {seed: [] for seed in seeds}

    read: set[str] = set()

    def status() -> tuple[float, str]:
        done = len(runs[seeds[0]])
        return done / len(pairs), f"Checked {done:,} of {len(pairs):,} configs"

    with console.progress(status) as tick, console.once_each():
        for choices, game in pairs:
            bindings = [*gin_bindings, *(choice.binding for choice in choices)]
            flags = [f"--gin_files={file}" for file in files]
            flags += [f"--gin_bindings={binding}" for binding in bindings]
            flags += [f"--game={game}"] if game else []
            try:
                load_gin_configs(files, bindings)
                if game:
                    flag_bindings.bind_game(game)
                place = Path(
                    *(c.folder for c in choices), cli.file_name(flag_bindings.bound_game())
                )
                folders = {seed: place / f"seed_{seed}" for seed in seeds}
                begun = (s for s in seeds if RunDirectory(root / folders[s]).run_json.exists())
                seed = next(begun, seeds[0])  # One that has begun also checks the resume.
                flag_bindings.bind_seed(seed)
                runner = create_runner(root / folders[seed])
                unread = set(map(_last_parts, runner.without_effect()))
                read |= {c.name for c in choices if _last_parts(c.name) not in unread}
            except UserError as error:
                case = ", ".join([*(c.binding for c in choices), *([game] if game else [])])
                raise SettingError(f"With {case}: " * bool(case) + error.message) from None
            for seed, folder in folders.items():
                limits = runner.num_iterations, runner.successful_score
                runs[seed].append(PlannedRun(str(folder), [*flags, f"--seed={seed}"], *limits))
            tick()
    if idle := [first.name for first, *_ in axes if first.name not in read]:
        raise SettingError(f"No run reads {idle[0]}, so its --grid would only repeat them.")
    # Two names of one game, such as Pong and ALE/Pong-v5, make one run.
    return list({run.folder: run for run in itertools.chain(*runs.values())}.values())


def _last_parts(name: str) -> str:
    """A binding's name without the modules that may come before it."""
    return ".".join(name.split(".")[-2:])
