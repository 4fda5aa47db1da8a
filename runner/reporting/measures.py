"""Every number that runs have for each iteration, under one name each, and as one table."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replay.disk.storage import PathLike
from replay.errors import SettingError, suggestion
from runner.reporting.groups import Group
from runner.reporting.report import Report, load_report
from runner.reporting.runs import IN_TRAINING, Run

_ABOUT_A_RUN = ("run", "group", "game", "seed", "state", "fork_iteration", "measured")
_ABOUT_AN_ITERATION = ("task", "iteration", "frames", "steps", "hours")
_AGENT = "create_agent.agent_name"


class Measures:
    """Diagnostics of one origin have their plain names, and the others' say where they are from.

    So `coherence` never pools values that were measured on different numbers of states.
    """

    def __init__(self, groups: list[Group]) -> None:
        self._runs = [run for group in groups for run in group.runs]
        counts = collections.Counter(origin for run in self._runs for origin in run.diagnostics)
        self.origin = max(
            reversed(counts),
            key=lambda o: ("random" not in o, not o.startswith(IN_TRAINING), counts[o]),
            default=None,
        )

    def columns(self, run: Run) -> dict[str, np.ndarray]:
        """Its columns of the table. Each is [iterations + 1], and ends with iteration -1."""
        found = {}
        diagnostics = {
            name if origin == self.origin else f"{name} {origin}": values
            for origin, measures in run.diagnostics.items()
            for name, values in measures.items()
        }
        for name, values in run.scalars.items():
            is_taken = name in (*_ABOUT_A_RUN, *_ABOUT_AN_ITERATION) or name in diagnostics
            found[f"{name} {IN_TRAINING}" if is_taken else name] = np.append(values, np.nan)
        return found | diagnostics

    def drawable(self, run: Run) -> dict[str, np.ndarray]:
        """Its columns and series, each [iterations]."""
        columns = {name: values[:-1] for name, values in self.columns(run).items()}
        return run.series | {
            n: values for n, values in columns.items() if np.isfinite(values).any()
        }

    def require(self, name: str) -> None:
        names = list(dict.fromkeys(name for run in self._runs for name in self.drawable(run)))
        if name not in names:
            raise SettingError(
                f"No run has {name!r}.{suggestion(name, names)} There are: {'; '.join(names)}."
            )


def run_table(source: Report | Iterable[PathLike]) -> list[dict[str, Any]]:
    """The rows of runs.csv, for a report or for folders of runs. `pandas.DataFrame` takes them.

    All have the same keys. A number that is not known is NaN, and anything else None.
    """
    header, *rows = runs(source if isinstance(source, Report) else load_report(source))
    return [dict(zip(header, row, strict=True)) for row in rows]


def runs(report: Report) -> Iterator[tuple[Any, ...]]:
    """A header, and a row for each iteration of each run but the published ones."""
    measures = Measures(report.groups)
    own = [(group, run) for group in report.groups for run in group.runs if not run.is_published]
    names = list(dict.fromkeys(name for _, run in own for name in measures.columns(run)))
    varying = _varying_settings(report.groups)
    yield *_ABOUT_A_RUN, *_ABOUT_AN_ITERATION, *varying, *names
    for group, run in own:
        columns, unknown = measures.columns(run), np.full(len(run.frames) + 1, math.nan)
        numbers = [np.append(values, 0) for values in (run.frames, run.steps, run.hours)]
        table = np.array([*numbers, *(columns.get(name, unknown) for name in names)]).T
        measured = measures.origin if measures.origin in run.diagnostics else None
        fork = run.fork.iteration if run.fork else None
        about = run.source, group.label, run.game, run.seed, run.state, fork, measured
        settings = [_settings(run).get(name) for name in varying]
        was_analysed_untrained = np.isfinite(table[-1, len(numbers) :]).any()
        for iteration in range(
            -1 if was_analysed_untrained else run.first_iteration, len(run.frames)
        ):
            task = run.tasks[max(iteration, 0)] if run.tasks else run.game
            frames, steps, hours, *values = table[iteration].tolist()
            yield *about, task, iteration, frames, steps, hours, *settings, *values


def _settings(run: Run) -> dict[str, str]:
    return {_AGENT: run.agent, **run.settings} if run.settings else {}


def _varying_settings(groups: list[Group]) -> list[str]:
    values = collections.defaultdict(set)
    for group in groups:
        for name, value in _settings(group.runs[0]).items():
            values[name].add(value)
    splitting = {name for group in groups for name in group.settings}
    return [name for name, found in values.items() if len(found) > 1 or name in splitting]
