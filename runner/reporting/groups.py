"""Groups of runs that differ only in game and seed."""

import collections
import dataclasses
from pathlib import Path

from agents.config import gin_state
from runner import run_experiment  # noqa: F401, as it defines our gin names.
from runner.config.resolved_config import as_text, comparable
from runner.reporting import atari100k
from runner.reporting.runs import ATARI, PATHS, UNSET, Run

FORK = "fork.iteration"


@dataclasses.dataclass(frozen=True)
class Group:
    label: str
    settings: dict[str, str]  # Those in which runs of its agent differ.
    games: dict[str, list[Run]]
    lost: list[Run]  # Those with nothing to show.

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.games.values() for run in runs]

    def within(self, benchmark: str) -> "Group":
        games = {game: runs for game, runs in self.games.items() if runs[0].benchmark == benchmark}
        lost = [run for run in self.lost if run.benchmark == benchmark]
        return dataclasses.replace(self, games=games, lost=lost)


def group(runs: list[Run], notes: list[str]) -> list[Group]:
    """The groups, as yet without labels."""
    by_agent = collections.defaultdict(list)
    for run in runs:
        by_agent[run.agent].append(run)
    return [found for same in by_agent.values() for found in _split(same, notes)]


def panels(groups: list[Group]) -> dict[str, dict[str, list[Run]]]:
    """The runs that may share axes, by game and then by group."""
    has_both = {ATARI, atari100k.NAME} <= {run.benchmark for g in groups for run in g.runs}
    found: dict[str, dict[str, list[Run]]] = {}
    for each in groups:
        for game, runs in each.games.items():
            is_apart = has_both and runs[0].is_atari_100k
            title = f"{game} ({atari100k.NAME})" if is_apart else game
            found.setdefault(title, {})[each.label] = runs
    return dict(sorted(found.items()))


def identity_of(run: Run) -> dict[str, str]:
    """The run's settings, and what else sets its group apart."""
    identity = dict(run.settings)
    if run.fork:
        identity[FORK] = str(run.fork.iteration)
        for name, (then, now) in run.fork.changes.items():
            identity |= {name: now, f"{name} of the parent": then}
    if run.is_atari_100k:  # Runner.num_iterations decides that too, and is not a setting.
        identity["protocol.atari_100k"] = "True"
    return identity


def _split(runs: list[Run], notes: list[str]) -> list[Group]:
    """One agent's groups."""
    identities = list(map(identity_of, runs))
    values = collections.defaultdict(list)
    for identity in identities:
        for name, value in identity.items():
            values[name].append(comparable(value))
    names = [
        name
        for name, found in sorted(values.items(), key=lambda item: -len(item[1]))
        if len(set(found)) > 1 or (len(found) < len(runs) and found[0] != _our_default(name))
    ]
    by_values = collections.defaultdict(list)
    first: dict[tuple[str, ...], dict[str, str]] = {}
    for run, identity in zip(runs, identities, strict=True):
        own = {name: identity.get(name, UNSET) for name in names}
        first.setdefault(key := tuple(map(comparable, own.values())), own)
        by_values[run.name, key].append(run)
    return [
        Group(
            "",
            first[key],
            _by_game([run for run in members if run.series], notes),
            [run for run in members if not run.series],
        )
        for (_, key), members in by_values.items()
        if any(run.series for run in members)
    ]


def _our_default(name: str) -> str | None:
    """A setting's default, which is how a run from before that setting behaves."""
    owner, parameter = name.rsplit(".", 1)
    ours = [n for n in gin_state.matches(owner) if n.startswith(("agents.", "runner."))]
    defaults = gin_state.defaults(ours[0]) if ours else {}
    return comparable(as_text(defaults[parameter])) if parameter in defaults else None


def _by_game(runs: list[Run], notes: list[str]) -> dict[str, list[Run]]:
    """The runs of each game, less repeats of a seed, which would narrow the intervals."""
    games: dict[str, list[Run]] = {}
    first: dict[tuple[object, ...], Run] = {}
    for run in sorted(runs, key=lambda run: (run.game, run.state == "diverged", -len(run.frames))):
        paths = (Path(run.inputs.get(name, "").strip("'")) for name in PATHS)
        key = run.game, run.seed, run.fork and run.fork.parent_seed, *paths
        if run.seed is None or first.setdefault(key, run) is run:
            games.setdefault(run.game, []).append(run)
        else:
            notes.append(f"Left out: {run.source} repeats {first[key].source}.")
    return games
