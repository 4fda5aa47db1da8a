"""Groups of runs that differ only in game and seed, labelled by their other settings."""

import collections
import dataclasses
from collections.abc import Iterable

from agents.config import gin_state
from runner import run_experiment  # noqa: F401, as it defines our gin names.
from runner.config import resolved_config
from runner.reporting.runs import Run

_UNSET = "unset"


@dataclasses.dataclass(frozen=True)
class Group:
    label: str
    settings: dict[str, str]  # Those in which runs of its agent differ.
    games: dict[str, list[Run]]
    lost: list[Run]  # Those with nothing to show.

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.games.values() for run in runs]


def group(runs: Iterable[Run], notes: list[str]) -> list[Group]:
    by_agent = collections.defaultdict(list)
    for run in runs:
        by_agent[run.agent].append(run)
    return [found for agent, same in by_agent.items() for found in _split(agent, same, notes)]


def _split(agent: str, runs: list[Run], notes: list[str]) -> list[Group]:
    values = collections.defaultdict(list)
    for run in runs:
        for name, value in run.settings.items():
            values[name].append(value)
    names = [
        name
        for name, found in sorted(values.items(), key=lambda item: -len(item[1]))
        if len(set(found)) > 1 or (len(found) < len(runs) and found[0] != _our_default(name))
    ]
    by_values = collections.defaultdict(list)
    for run in runs:
        by_values[tuple(run.settings.get(name, _UNSET) for name in names)].append(run)

    settings = [dict(zip(names, key, strict=True)) for key in by_values]
    distinguishing = _distinguishing_settings(settings, names)
    return [
        Group(
            ", ".join(
                [agent, *(f"{name}={own[own_name]}" for own_name, name in distinguishing.items())]
            ),
            own,
            _by_game([run for run in members if run.series], notes),
            [run for run in members if not run.series],
        )
        for own, members in zip(settings, by_values.values(), strict=True)
        if any(run.series for run in members)
    ]


def _our_default(name: str) -> str | None:
    """A setting's default, which is how a run from before that setting behaves."""
    owner, parameter = name.rsplit(".", 1)
    ours = [n for n in gin_state.matches(owner) if n.startswith(("agents.", "runner."))]
    defaults = gin_state.defaults(ours[0]) if ours else {}
    return resolved_config.as_text(defaults[parameter]) if parameter in defaults else None


def _distinguishing_settings(settings: list[dict[str, str]], names: list[str]) -> dict[str, str]:
    """The fewest settings that tell the groups apart, each with its shortest name."""

    def kinds(chosen: list[str]) -> int:
        return len({tuple(own[name] for name in chosen) for own in settings})

    chosen: list[str] = []
    while kinds(chosen) < len(settings):
        chosen.append(max(names, key=lambda name: kinds([*chosen, name])))
    short = [name.rsplit(".", 1)[-1] for name in chosen]
    return {n: s if short.count(s) == 1 else n for n, s in zip(chosen, short, strict=True)}


def _by_game(runs: list[Run], notes: list[str]) -> dict[str, list[Run]]:
    """The runs of each game, less repeats of a seed, which would narrow the intervals."""
    games: dict[str, list[Run]] = {}
    first: dict[tuple[str, int], Run] = {}
    for run in sorted(runs, key=lambda run: (run.game, run.state == "diverged", -len(run.frames))):
        if run.seed is None or first.setdefault((run.game, run.seed), run) is run:
            games.setdefault(run.game, []).append(run)
        else:
            notes.append(f"Left out: {run.source} repeats {first[run.game, run.seed].source}.")
    return games
