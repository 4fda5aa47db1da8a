"""A report's numbers as rows, the first of which is the header."""

import csv
import io
import math
from collections.abc import Iterable, Iterator
from typing import Any

from runner.envs.games import RANDOM_AND_HUMAN
from runner.reporting.report import Report
from runner.reporting.scores import human_normalised

Rows = Iterator[tuple[Any, ...]]
_INTERVAL = ("value", "low", "high")


def curves(report: Report) -> Rows:
    yield "series", "game", "group", "iteration", "frames", "hours", "seeds", *_INTERVAL
    for series, by_game in report.curves.items():
        for game, by_group in by_game.items():
            for label, (*columns, mean) in by_group.items():
                points = zip(*(column.tolist() for column in (*columns, *mean)), strict=True)
                yield from ((series, game, label, *point) for point in points)


def scores(report: Report) -> Rows:
    yield "series", "game", "group", "seed", "frames", "score", "human_normalised", "run"
    for kind, comparison in report.comparisons.items():
        for final in comparison.finals:
            game, seed, source = final.run.game, final.run.seed, final.run.source
            scaled = (
                float(human_normalised(game, final.value)) if game in RANDOM_AND_HUMAN else None
            )
            yield kind, game, final.group, seed, final.frames, final.value, scaled, source


def aggregates(report: Report) -> Rows:
    yield "series", "measure", "group", "against", "frames", "games", *_INTERVAL
    for kind, comparison in report.comparisons.items():
        basis = comparison.frames, len(comparison.games)
        for label, measures in comparison.aggregates.items():
            for name, estimate in measures.items():
                yield kind, name, label, None, *basis, *estimate
        for pair, estimate in comparison.improvements.items():
            yield kind, "probability of improvement", *pair, *basis, *estimate


def profiles(report: Report) -> Rows:
    yield "series", "group", "threshold", *_INTERVAL
    for kind, comparison in report.comparisons.items():
        for label, profile in comparison.profiles.items():
            points = zip(comparison.thresholds, *profile, strict=True)
            yield from ((kind, label, *point) for point in points)


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # Or a spreadsheet would take it for a formula.
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    return value
