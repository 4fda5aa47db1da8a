"""A report's contents: groups of runs, their curves and comparisons, and what to beware of."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replay.disk.storage import PathLike
from replay.errors import MissingFileError
from runner.envs.games import RANDOM_AND_HUMAN
from runner.reporting import baselines as published_runs
from runner.reporting import comparison, groups, runs, scores
from runner.reporting.comparison import Comparison
from runner.reporting.groups import Group
from runner.reporting.runs import NOT_STARTED, RETURNS, Run


class Curve(NamedTuple):
    """A group's mean on one game, at the iterations [T] where some seed has a value."""

    iterations: np.ndarray
    frames: np.ndarray
    hours: np.ndarray
    seeds: np.ndarray  # How many have it.
    mean: scores.Estimate


@dataclasses.dataclass(frozen=True)
class Report:
    groups: list[Group]
    # By series (such as "training return"), then game, then group.
    curves: dict[str, dict[str, dict[str, Curve]]]
    comparisons: dict[str, Comparison]  # For "training return" and "evaluation return".
    notes: list[str]


def load_report(
    paths: Iterable[PathLike], baselines: Iterable[PathLike] = (), *, frames: float | None = None
) -> Report:
    """Of the runs, sweeps and Dopamine logs under `paths`, beside published `baselines`.

    Runs are compared after `frames`, or by default as far as the longest have come.
    """
    notes: list[str] = []
    found = runs.find([Path(path) for path in paths], notes)
    played = {run.game for run in found}
    published = published_runs.find(map(Path, baselines), played, notes)
    if not any(run.series for run in found + published):
        raise MissingFileError(
            "\n".join(["No run has a return to report yet.", *sorted(notes, key=_urgency)[:10]])
        )

    grouped = groups.group(found + published, notes)
    notes += [
        *_missing(grouped),
        *_mixed_protocols(grouped),
        *_mixed_code(grouped),
        *_mixed_inputs(grouped),
        *_copies(grouped),
    ]
    if unscored := sorted({run.game for run in found + published} - RANDOM_AND_HUMAN.keys()):
        notes.append(f"No human score, so in no aggregate: {', '.join(unscored)}.")

    curves: dict[str, dict[str, dict[str, Curve]]] = {kind: {} for kind in RETURNS}
    for group in grouped:
        for game, seeds in group.games.items():
            for name in dict.fromkeys(name for run in seeds for name in run.series):
                by_group = curves.setdefault(name, {}).setdefault(game, {})
                by_group[group.label] = _curve([run for run in seeds if name in run.series], name)
    curves = {name: dict(sorted(by_game.items())) for name, by_game in curves.items() if by_game}
    comparisons = {
        kind: comparison.compare(grouped, kind, frames, notes) for kind in RETURNS if kind in curves
    }
    return Report(grouped, curves, comparisons, sorted(dict.fromkeys(notes), key=_urgency))


def _curve(seeds: list[Run], name: str) -> Curve:
    table = np.full((3, len(seeds), max(len(run.frames) for run in seeds)), np.nan)
    for row, run in enumerate(seeds):
        table[:, row, : len(run.frames)] = run.frames, run.hours, run.series[name]
    is_known = np.isfinite(table[2])
    iterations = np.flatnonzero(is_known.any(axis=0))
    counts = is_known.sum(axis=0)[iterations]
    frames, hours = np.where(is_known, table[:2], 0).sum(axis=1)[:, iterations] / counts
    return Curve(iterations, frames, hours, counts, scores.mean_curve(table[2][:, iterations]))


def _missing(grouped: list[Group]) -> Iterator[str]:
    """The seeds that a group has on some of its games, and not on others."""
    for group in grouped:
        seeds = {run.seed for run in group.runs if run.seed is not None}
        for game, present in group.games.items():
            if lacking := sorted(seeds - {run.seed for run in present}):
                yield f"Missing: {group.label} on {game} lacks the seeds {lacking}."


def _mixed_protocols(grouped: list[Group]) -> Iterator[str]:
    for game in dict.fromkeys(game for group in grouped for game in group.games):
        protocols = {g.label: g.games[game][0].protocol for g in grouped if game in g.games}
        for name in dict.fromkeys(itertools.chain(*protocols.values())):
            labels: dict[str, list[str]] = {}
            for label, protocol in protocols.items():
                if protocol:
                    labels.setdefault(str(protocol.get(name, "as in training")), []).append(label)
            if len(labels) > 1:
                sides = "; ".join(f"{v} for {' and '.join(same)}" for v, same in labels.items())
                yield f"Mixed protocols, so scores are not comparable: {name} is {sides}."
    if len(grouped) > 1 and (unknown := [g.label for g in grouped if not g.runs[0].protocol]):
        yield f"The protocol is not recorded, and so not checked, for {'; '.join(unknown)}."


def _mixed_inputs(grouped: list[Group]) -> Iterator[str]:
    """Seeds may each have data of their own, so this splits no group."""
    for group in grouped:
        for game, seeds in group.games.items():
            for name in sorted({name for run in seeds for name in run.inputs}):
                found = sorted({run.inputs[name] for run in seeds if name in run.inputs})
                if len(found) > 1:
                    values = ", ".join(found)
                    yield f"The seeds of {group.label} on {game} differ in {name}: {values}."


def _mixed_code(grouped: list[Group]) -> Iterator[str]:
    for group in grouped:
        first, *others = group.runs
        for name, checksum in first.modules.items():
            if other := next(
                (r for r in others if r.modules.get(name, checksum) != checksum), None
            ):
                yield f"Mixed code in a group: {name} differs in {first.source} and {other.source}."


def _copies(grouped: list[Group]) -> Iterator[str]:
    """Dopamine's logs record no seed, so only their returns can show a run that is there twice."""
    first: dict[tuple[str, bytes], Run] = {}
    for run in (run for group in grouped for run in group.runs):
        if run.seed is None and not run.is_published:
            key = run.game, np.hstack(list(run.series.values())).tobytes()
            if first.setdefault(key, run) is not run:
                yield f"{run.source} has the very returns of {first[key].source}. Both are counted."


def _urgency(note: str) -> int:
    """Runs that went wrong come first, and last the many that a sweep has yet to start."""
    if note.startswith(("Diverged:", "Failed:", "Left out:", "Mixed")):
        return 0
    return 2 if note.endswith(NOT_STARTED) else 1
