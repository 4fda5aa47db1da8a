"""Groups of runs that differ only in game and seed."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from runner import run_experiment  # noqa: F401, as it defines our gin names.
from runner.config import registry
from runner.config.resolved_config import as_text, comparable
from runner.reporting.notes import Notes, Topic
from runner.reporting.runs import PATHS, UNSET, Run

_LEAST_VALUES_OF_A_COPY = 3  # Two runs may have fewer returns in common by chance.


@dataclasses.dataclass(frozen=True)
class Group:
    label: str
    settings: dict[str, str]  # The settings in which the runs of its agent differ.
    games: dict[str, list[Run]]  # On one game, all its runs have the same protocol.
    lost: list[Run]  # The runs that have no results.

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.games.values() for run in runs]

    def within(self, benchmark: str) -> "Group":
        games = {game: runs for game, runs in self.games.items() if runs[0].benchmark == benchmark}
        lost = [run for run in self.lost if run.benchmark == benchmark]
        return dataclasses.replace(self, games=games, lost=lost)


def group(runs: list[Run], notes: Notes) -> list[Group]:
    """Sorts the runs into groups, which have no labels yet."""
    by_agent = collections.defaultdict(list)
    for run in runs:
        by_agent[run.agent].append(run)
    return [
        Group(
            "",
            settings | entries,
            _by_game([run for run in members if run.has_results], notes),
            [run for run in members if not run.has_results],
        )
        for same_agent in by_agent.values()
        for settings, same_settings in _split_by_settings(same_agent)
        for entries, members in _split_by_protocol_and_code(same_settings)
        if any(run.has_results for run in members)
    ]


def initial_settings(run: Run) -> dict[str, str]:
    """The settings that the run's first ancestor began with, and whatever else sets it apart."""
    settings = dict(run.settings)
    for fork in reversed(run.forks):
        for name, (then, now) in fork.changes.items():
            if then == UNSET:
                settings.pop(name, None)
            elif name in settings or now == UNSET:  # The choice of a game is not among them.
                settings[name] = then
    if run.is_atari_100k:  # Runner.num_iterations decides that too, and is not a setting.
        settings["protocol.atari_100k"] = "True"
    return settings | run.provenance


def _fork_settings(run: Run) -> dict[str, str]:
    """Where each fork in the run's history branched off, and what it changed."""
    iterations = ", ".join(str(fork.iteration) for fork in run.forks)
    return ({"fork.iteration": iterations} if run.forks else {}) | {
        f"{name} after the fork at {fork.iteration}": now
        for fork in run.forks
        for name, (_, now) in fork.changes.items()
    }


def _split_by_settings(runs: list[Run]) -> Iterator[tuple[dict[str, str], list[Run]]]:
    """Splits one agent's runs. Each part comes with its values of the settings that vary."""
    initial = list(map(initial_settings, runs))
    values = collections.defaultdict(list)
    for settings in initial:
        for name, value in settings.items():
            values[name].append(comparable(value))
    names = [
        name
        for name, found in sorted(values.items(), key=lambda item: -len(item[1]))
        if len(set(found)) > 1 or (len(found) < len(runs) and found[0] != _our_default(name))
    ]
    parts: dict[object, tuple[dict[str, str], list[Run]]] = {}
    for run, settings in zip(runs, initial, strict=True):
        own = {name: settings.get(name, UNSET) for name in names} | _fork_settings(run)
        key = run.name, frozenset((name, comparable(value)) for name, value in own.items())
        parts.setdefault(key, (own, []))[1].append(run)
    return iter(parts.values())


def _split_by_protocol_and_code(runs: list[Run]) -> Iterator[tuple[dict[str, str], list[Run]]]:
    """Splits runs of equal settings whose protocol on one game, or whose user's code, differs."""
    by_game = collections.defaultdict(list)
    for run in runs:
        if run.has_results:
            by_game[run.game].append(run)
    # Entries such as the ROM's checksum differ between games, so only seeds are compared.
    entries = {name for seeds in by_game.values() for name in _varying(seeds, lambda r: r.protocol)}
    modules = _varying([run for run in runs if run.modules], lambda run: run.modules)
    parts: dict[object, tuple[dict[str, str], list[Run]]] = {}
    for run in runs:
        own = {f"protocol.{n}": str(run.protocol[n]) for n in sorted(entries & run.protocol.keys())}
        own |= {
            f"code.{name.removesuffix('.py')}": run.modules[name][:8]
            for name in sorted(modules & run.modules.keys())
        }
        parts.setdefault(tuple(own.items()), (own, []))[1].append(run)
    return iter(parts.values())


def _varying(runs: list[Run], entries: Callable[[Run], dict[str, str]]) -> set[str]:
    """The names that do not have one value in the `entries` of all these runs."""
    first = entries(runs[0]) if runs else {}
    return {
        name
        for own in map(entries, runs)
        for name in own.keys() | first.keys()
        if own.get(name) != first.get(name)
    }


def _our_default(name: str) -> str | None:
    """A setting's default, which is how a run from before that setting behaves."""
    owner, parameter = name.rsplit(".", 1)
    ours = [n for n in registry.matches(owner) if n.startswith(("agents.", "runner."))]
    defaults = registry.defaults(ours[0]) if ours else {}
    return comparable(as_text(defaults[parameter])) if parameter in defaults else None


def _by_game(runs: list[Run], notes: Notes) -> dict[str, list[Run]]:
    """Sorts a group's runs by game, and drops repeats, which would narrow the intervals."""
    games: dict[str, list[Run]] = {}
    first: dict[tuple[object, ...], Run] = {}
    for run in sorted(runs, key=lambda run: (run.game, run.state == "diverged", -len(run.frames))):
        if (key := _repeat_key(run)) is None or first.setdefault(key, run) is run:
            games.setdefault(run.game, []).append(run)
        else:
            notes.add(Topic.LEFT_OUT, f"{run.source} repeats {first[key].source}.")
    return games


def _repeat_key(run: Run) -> tuple[object, ...] | None:
    """A key that two runs of a group share only if one repeats the other. None if none can tell."""
    if run.seed is not None:
        paths = (Path(run.inputs.get(name, "").strip("'")) for name in PATHS)
        seeds = (fork.parent_seed for fork in run.forks)
        return run.game, run.seed, *seeds, *paths
    # Dopamine's logs record no seed, so only their returns can show a copy.
    returns = np.hstack([[], *run.returns.values()])
    if run.is_published or len(set(returns[np.isfinite(returns)])) < _LEAST_VALUES_OF_A_COPY:
        return None
    return run.game, returns.tobytes()
