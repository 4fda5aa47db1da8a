"""A report's contents: groups of runs, their curves and comparisons, and notes on them."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replay.disk.storage import PathLike
from replay.errors import MissingFileError
from runner.reporting import comparison, run_scores, scores
from runner.reporting.comparison import Comparison
from runner.reporting.grouping import gaps, protocols
from runner.reporting.grouping.groups import Group
from runner.reporting.grouping.labels import labelled_groups
from runner.reporting.measures import Measures
from runner.reporting.normalisation import from_table
from runner.reporting.notes import Notes, Topic
from runner.reporting.reading import baselines as published_runs
from runner.reporting.reading import find_runs
from runner.reporting.runs import AXES, DRAWN_DIAGNOSTICS, RETURNS, Run


class Curve(NamedTuple):
    """A group's mean on one game, at the iterations [T] where some seed has a value."""

    iterations: np.ndarray  # -1 is before training.
    frames: np.ndarray
    hours: np.ndarray
    seeds: np.ndarray  # How many seeds have a value.
    mean: scores.Estimate
    steps: np.ndarray
    is_lower_bound: np.ndarray  # Whether the mean includes a lower bound, and so is one.


Curves = dict[str, dict[str, Curve]]  # By game, then by group.


@dataclasses.dataclass(frozen=True)
class Report:
    groups: list[Group]
    curves: dict[str, Curves]  # By series, such as "training return".
    # For "training return" and "evaluation return". Another benchmark or protocol follows a comma.
    comparisons: dict[str, Comparison]
    notes: list[str]
    notes_by_topic: dict[Topic, list[str]]
    paths: list[Path]  # The files and folders that it was made from.


def load_report(
    paths: Iterable[PathLike],
    baselines: Iterable[PathLike] = (),
    *,
    frames: float | None = None,
    normalisation: PathLike | None = None,
    labels: Mapping[str, str] | None = None,
) -> Report:
    """Reports on the runs, sweeps and Dopamine logs under `paths`, beside published `baselines`.

    Runs are compared after `frames`, or by default as far as the longest have come.
    `normalisation` is a CSV of Game, Low and High. `labels` gives groups their names and order:
    each key is a folder of runs, or a group's default label.
    """
    notes = Notes()
    given = [paths] if isinstance(paths, str | Path) else paths
    folders = [find_runs.top_folder(Path(path)) for path in given]
    files = [Path(path) for path in baselines]
    runs = find_runs.find(folders, notes)
    runs += published_runs.find(files, {run.game for run in runs}, notes)
    if not any(run.series for run in runs):
        raise MissingFileError(
            "\n".join(["No run has a return to report yet.", *notes.sentences()[:10]])
        )
    table = from_table(Path(normalisation), {run.game for run in runs}) if normalisation else None
    runs = run_scores.with_worst_scores(runs, table)

    groups = labelled_groups(runs, {str(key): name for key, name in (labels or {}).items()}, notes)
    for group in groups:
        gaps.describe(group, notes)
    protocols.describe(sets := protocols.comparable_sets(groups), notes)
    comparisons = comparison.compare_all(sets, frames, table, notes)
    curves = {name: mean_curves(groups, name) for name in _series_names(groups)}
    return Report(groups, curves, comparisons, notes.sentences(), notes.by_topic(), folders + files)


def _series_names(groups: list[Group]) -> list[str]:
    """The series that any run has: the returns, and then the diagnostics in their usual order."""
    names = dict.fromkeys(name for group in groups for run in group.runs for name in run.series)
    order = {name: place for place, name in enumerate(DRAWN_DIAGNOSTICS)}
    others = sorted(names.keys() - RETURNS.keys(), key=list(names).index)
    others.sort(key=lambda name: order.get(name.partition(" ")[0], -1))
    return [kind for kind in RETURNS if kind in names] + others


def mean_curves(groups: list[Group], name: str) -> Curves:
    """The curves of a series, or of a column of runs.csv."""
    measures = Measures(groups)
    is_return = name.startswith((*RETURNS, *RETURNS.values()))
    curves: Curves = {}
    for game, by_group in protocols.panels(groups).items():
        for label, runs in by_group.items():
            values = [measures.drawable(run).get(name) for run in runs]
            if any(own is not None for own in values):
                bounds = [measures.lower_bounds(run, name) for run in runs]
                curves.setdefault(game, {})[label] = _curve(runs, values, bounds, is_return)
    return curves


def _curve(
    runs: list[Run], values: list[np.ndarray | None], bounds: list[np.ndarray], is_return: bool
) -> Curve:
    """Averages seeds whose `values` and `bounds` are [iterations + 1], ending with iteration -1."""
    length = 1 + max(len(run.frames) for run in runs)
    table = np.full((2 + len(AXES), len(runs), length), np.nan)  # Iteration -1 comes first here.
    for row, (run, own, bound) in enumerate(zip(runs, values, bounds, strict=True)):
        if own is not None:
            # Training begins at 0 on each axis that the run records.
            places = [np.append(0 * (x := run.position(axis))[:1].sum(), x) for axis in AXES]
            table[:, row, : len(own)] = np.roll(own, 1), np.roll(bound, 1), *places
    is_logged = np.isfinite(table[0])
    points = np.flatnonzero(is_logged.any(axis=0))
    if is_return:  # Or the mean would be that of the seeds that neither diverged nor succeeded.
        for row, run in enumerate(runs):
            if run.worst_score is not None:
                table[0, row, 1 + len(run.frames) :] = run.worst_score
            elif run.state == "succeeded" and is_logged[row].any():
                table[0, row, 1 + len(run.frames) :] = table[0, row, is_logged[row]][-1]
    sums = np.where(is_logged, table[1:], 0).sum(axis=1)[:, points]
    share_of_bounds, *places = sums / is_logged.sum(axis=0)[points]
    at = dict(zip(AXES, places, strict=True))
    mean = scores.mean_curve(table[0][:, points])
    is_lower_bound = share_of_bounds > 0
    return Curve(
        iterations=points - 1,
        frames=at["frames"],
        hours=at["hours"],
        seeds=np.isfinite(table[0]).sum(axis=0)[points],
        mean=mean._replace(high=np.where(is_lower_bound, np.nan, mean.high)),
        steps=at["steps"],
        is_lower_bound=is_lower_bound,
    )
