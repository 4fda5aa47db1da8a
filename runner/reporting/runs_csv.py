"""Every number of every run as one table, with a row for each iteration."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replay.disk.storage import PathLike
from runner.config.resolved_config import comparable
from runner.reporting.grouping.groups import Group
from runner.reporting.measures import ABOUT_A_RUN, ABOUT_AN_ITERATION, Measures
from runner.reporting.report import Report, load_report
from runner.reporting.runs import Run

_AGENT = "create_agent.agent_name"


def run_table(source: Report | Iterable[PathLike]) -> list[dict[str, Any]]:
    """The rows of runs.csv, for a report or for folders of runs. `pandas.DataFrame` takes them.

    All rows have the same keys. A number that is not known is NaN, and anything else None.
    """
    header, *rows = table(source if isinstance(source, Report) else load_report(source))
    return [dict(zip(header, row, strict=True)) for row in rows]


def table(report: Report) -> Iterator[tuple[Any, ...]]:
    """A header, and a row for each iteration of each run but the published ones."""
    measures = Measures(report.groups)
    own = [(g, run) for g in report.groups for run in g.runs if not run.is_published]
    names = list(dict.fromkeys(name for _, run in own for name in measures.columns(run)))
    varying = _varying_settings(report.groups)
    yield *ABOUT_A_RUN, *ABOUT_AN_ITERATION, *varying, *names
    for group, run in own:
        columns, unknown = measures.columns(run), np.full(len(run.frames) + 1, math.nan)
        numbers = [np.append(values, 0) for values in (run.frames, run.steps, run.hours)]
        by_iteration = np.array([*numbers, *(columns.get(name, unknown) for name in names)]).T
        measured = measures.origin if measures.origin in run.diagnostics else None
        fork = run.fork.iteration if run.fork else None
        about = run.source, group.label, run.game, run.seed, run.state, fork, measured
        settings = [_settings(run).get(name) for name in varying]
        was_analysed_untrained = np.isfinite(by_iteration[-1, len(numbers) :]).any()
        for iteration in range(
            -1 if was_analysed_untrained else run.first_iteration, len(run.frames)
        ):
            task = run.tasks[max(iteration, 0)] if run.tasks else run.game
            frames, steps, hours, *values = by_iteration[iteration].tolist()
            yield *about, task, iteration, frames, steps, hours, *settings, *values


def _settings(run: Run) -> dict[str, str]:
    return {_AGENT: run.agent, **run.settings} if run.settings else {}


def _varying_settings(groups: list[Group]) -> list[str]:
    values = collections.defaultdict(set)
    for group in groups:
        for name, value in _settings(group.runs[0]).items():
            values[name].add(comparable(value))
    splitting = {name for group in groups for name in group.settings}
    splitting |= {name for g in groups for fork in g.runs[0].forks for name in fork.changes}
    return [name for name, found in values.items() if len(found) > 1 or name in splitting]
