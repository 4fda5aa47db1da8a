"""Lays out a sweep's runs, and builds each game and setting once to find mistakes early."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from replay.errors import MissingFileError, SettingError, UserError
from runner import cli
from runner.config import flag_bindings, gin_statements
from runner.output import console
from runner.run_experiment import Runner, create_fork, create_runner, load_gin_configs
from runner.runs.run_directory import RunDirectory, seed_folder, seed_of
from runner.sweeps import grid, manifest
from runner.sweeps.manifest import PlannedRun
from runner.training.resources import Needs


class RunWithNeeds(NamedTuple):
    run: PlannedRun
    needs: Needs  # With the replay on the device, if there is one.


class _Case(NamedTuple):
    """What each setting of the grid is tried on: one game, or one folder of parents to fork."""

    name: str | None
    flags: list[str]
    seeds: Sequence[int]
    # Loads the bindings into gin, and returns the subfolder for the case's runs.
    place: Callable[[list[str]], Path]
    build: Callable[[list[str], Path, int], Runner]  # Takes the bindings, a folder and a seed.


def of_games(
    root: Path,
    gin_files: Sequence[Path],
    gin_bindings: Sequence[str],
    games: Sequence[str | None],
    seeds: Sequence[int] | None,
    axes: list[list[grid.Choice]],
    *,
    trust_code: bool = False,
) -> list[RunWithNeeds]:
    """Plans games x settings x seeds. The runs are in order of seed, which is how they start."""
    if seeds is None:
        load_gin_configs(gin_files, gin_bindings, trust_code=trust_code)
        seeds = [flag_bindings.runner_setting("seed")]

    def case(game: str | None) -> _Case:
        def place(bindings: list[str]) -> Path:
            load_gin_configs(gin_files, bindings, trust_code=trust_code)
            if game:
                flag_bindings.bind_game(game)
            return Path(cli.file_name(flag_bindings.bound_game()))

        def build(_: list[str], folder: Path, seed: int) -> Runner:
            flag_bindings.bind_seed(seed)
            return create_runner(folder)

        return _Case(game, [f"--game={game}"] if game else [], seeds, place, build)

    return _plan(root, gin_files, gin_bindings, list(map(case, games)), axes, trust_code)


def of_forks(
    root: Path,
    gin_files: Sequence[Path],
    gin_bindings: Sequence[str],
    parents: Path,
    iteration: int,
    axes: list[list[grid.Choice]],
    *,
    trust_code: bool = False,
) -> list[RunWithNeeds]:
    """Plans a fork of each run `seed_<n>` in `parents` for each setting, with its parent's seed."""
    parents = parents.resolve()
    if root.resolve().is_relative_to(parents):
        raise SettingError(f"Forks never write to {parents}. Choose a --base_dir outside it.")

    def case(folder: Path, seeds: list[int]) -> _Case:
        def build(bindings: list[str], own: Path, seed: int) -> Runner:
            parent = folder / seed_folder(seed)
            return create_fork(
                parent,
                iteration,
                own,
                bindings,
                gin_files=gin_files,
                seed=seed,
                trust_code=trust_code,
            )

        flags = [f"{manifest.FORK_FLAG}{folder}", f"--fork_iteration={iteration}"]
        return _Case(str(folder), flags, seeds, lambda _: folder.relative_to(parents), build)

    cases = list(itertools.starmap(case, _seeds_by_folder(parents, root)))
    if not cases:
        raise MissingFileError(f"{parents} holds no runs called seed_<n> to fork.")
    return _plan(root, gin_files, gin_bindings, cases, axes, trust_code)


def _seeds_by_folder(parents: Path, root: Path) -> Iterator[tuple[Path, list[int]]]:
    """Each folder of parents with its seeds, including deleted ones that this sweep has forked."""
    found = {path.parent for path in parents.rglob("*/run.json")}
    found |= {parent for run in manifest.read(root).values() if (parent := run.parent(root))}
    seeds = sorted(
        (run.parent, seed)
        for run in found
        if run.is_relative_to(parents) and (seed := seed_of(run)) is not None
    )
    for folder, pairs in itertools.groupby(seeds, lambda pair: pair[0]):
        yield folder, [seed for _, seed in pairs]


def _plan(
    root: Path,
    gin_files: Sequence[Path],
    gin_bindings: Sequence[str],
    cases: list[_Case],
    axes: list[list[grid.Choice]],
    trust_code: bool,
) -> list[RunWithNeeds]:
    grid.require_size(sum(len(case.seeds) for case in cases), *map(len, axes))
    files = [gin_statements.find(name).resolve() for name in gin_files]
    pairs = list(itertools.product(itertools.product(*axes), cases))
    runs: dict[int, list[RunWithNeeds]] = {seed: [] for case in cases for seed in case.seeds}
    read, done = set[str](), 0

    def status() -> tuple[float, str]:
        return done / len(pairs), f"Checked {done:,} of {len(pairs):,} configs"

    with console.progress(status) as tick, console.once_each():
        for choices, case in pairs:
            bindings = [*gin_bindings, *(choice.binding for choice in choices)]
            flags = [f"--gin_files={file}" for file in files] + ["--trust_code"] * trust_code
            flags += [f"--gin_bindings={binding}" for binding in bindings] + case.flags
            try:
                place = Path(*(c.folder for c in choices), case.place(bindings))
                folders = {seed: place / seed_folder(seed) for seed in case.seeds}
                begun = (s for s in case.seeds if RunDirectory(root / folders[s]).run_json.exists())
                seed = next(begun, case.seeds[0])  # Building a begun run also checks its resume.
                runner = case.build(bindings, root / folders[seed], seed)
                unread = set(map(_last_parts, runner.without_effect()))
                read |= {c.name for c in choices if _last_parts(c.name) not in unread}
            except UserError as error:
                named = ", ".join([*(c.binding for c in choices), *filter(None, [case.name])])
                raise SettingError(f"With {named}: " * bool(named) + error.message) from None
            needs = runner.needs_in_pack
            needs = dataclasses.replace(needs, device=max(needs.device, runner.ring_bytes))
            for seed, folder in folders.items():
                limits = runner.num_iterations, runner.successful_score
                run = PlannedRun(
                    str(folder), [*flags, f"--seed={seed}"], *limits, tasks=runner.task_names
                )
                runs[seed].append(RunWithNeeds(run, needs))
            done += 1
            tick()
    if idle := [first.name for first, *_ in axes if first.name not in read]:
        raise SettingError(f"No run reads {idle[0]}, so its --grid would only repeat them.")
    # Two names of one game, such as Pong and ALE/Pong-v5, make one run.
    return list({each.run.folder: each for each in itertools.chain(*runs.values())}.values())


def _last_parts(name: str) -> str:
    """A binding's name without the modules that may come before it."""
    return ".".join(name.split(".")[-2:])
