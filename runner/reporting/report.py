"""A report's contents: groups of runs, their curves and comparisons, and what to beware of."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replay.disk.storage import PathLike
from replay.errors import MissingFileError
from runner.reporting import cautions, comparison, groups, scores
from runner.reporting.comparison import Comparison
from runner.reporting.groups import Group
from runner.reporting.labels import labelled_groups
from runner.reporting.normalisation import from_table
from runner.reporting.reading import baselines as published_runs
from runner.reporting.reading import find_runs
from runner.reporting.runs import AXES, RETURNS, Run


class Curve(NamedTuple):
    """A group's mean on one game, at the iterations [T] where some seed has a value."""

    iterations: np.ndarray
    frames: np.ndarray
    hours: np.ndarray
    seeds: np.ndarray  # How many have it.
    mean: scores.Estimate
    steps: np.ndarray


Curves = dict[str, dict[str, Curve]]  # By game, then by group.


@dataclasses.dataclass(frozen=True)
class Report:
    groups: list[Group]
    curves: dict[str, Curves]  # By series, such as "training return".
    # For "training return" and "evaluation return". A second benchmark's name follows a comma.
    comparisons: dict[str, Comparison]
    notes: list[str]


def load_report(
    paths: Iterable[PathLike],
    baselines: Iterable[PathLike] = (),
    *,
    frames: float | None = None,
    normalisation: PathLike | None = None,
    labels: Mapping[str, str] | None = None,
) -> Report:
    """Of the runs, sweeps and Dopamine logs under `paths`, beside published `baselines`.

    Runs are compared after `frames`, or by default as far as the longest have come.
    `normalisation` is a CSV of Game, Low and High. `labels` gives groups their names and order:
    each key is a folder of runs, or a group's default label.
    """
    notes: list[str] = []
    paths = [paths] if isinstance(paths, str | Path) else paths
    found = find_runs.find([Path(path) for path in paths], notes)
    played = {run.game for run in found}
    runs = found + published_runs.find(map(Path, baselines), played, notes)
    if not any(run.series for run in runs):
        raise MissingFileError(
            "\n".join(
                ["No run has a return to report yet.", *sorted(notes, key=cautions.urgency)[:10]]
            )
        )
    table = from_table(Path(normalisation), {run.game for run in runs}) if normalisation else None

    grouped = labelled_groups(runs, {str(key): name for key, name in (labels or {}).items()}, notes)
    notes += cautions.about(grouped)
    names = dict.fromkeys([*RETURNS, *(n for g in grouped for run in g.runs for n in run.series)])
    curves = {name: mean_curves(grouped, name, lambda run: run.series) for name in names}
    return Report(
        grouped,
        {name: by_game for name, by_game in curves.items() if by_game},
        comparison.compare_all(grouped, frames, table, notes),
        sorted(dict.fromkeys(notes), key=cautions.urgency),
    )


def mean_curves(
    grouped: list[Group], name: str, columns: Callable[[Run], Mapping[str, np.ndarray]]
) -> Curves:
    """The curves of one of the `columns` of a run, each of which begins with [iterations]."""
    curves: Curves = {}
    for game, by_group in groups.panels(grouped).items():
        for label, runs in by_group.items():
            if seeds := [(run, own[name]) for run in runs if name in (own := columns(run))]:
                curves.setdefault(game, {})[label] = _curve(seeds)
    return curves


def _curve(seeds: list[tuple[Run, np.ndarray]]) -> Curve:
    table = np.full((1 + len(AXES), len(seeds), max(len(run.frames) for run, _ in seeds)), np.nan)
    for row, (run, values) in enumerate(seeds):
        count = len(run.frames)
        table[:, row, :count] = values[:count], *map(run.position, AXES)
    is_known = np.isfinite(table[0])
    iterations = np.flatnonzero(is_known.any(axis=0))
    counts = is_known.sum(axis=0)[iterations]
    means = np.where(is_known, table[1:], 0).sum(axis=1)[:, iterations] / counts
    at = dict(zip(AXES, means, strict=True))
    mean = scores.mean_curve(table[0][:, iterations])
    return Curve(iterations, at["frames"], at["hours"], counts, mean, at["steps"])
