"""A report's figures. A group has one colour throughout."""

import contextlib
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from runner.output import plot_style
from runner.reporting.comparison import Comparison
from runner.reporting.report import Report
from runner.reporting.scores import AGGREGATES, Estimate

_PANEL = (2.5, 1.9)  # Inches.
_MOST_COLUMNS = 6
_LABEL_WIDTH = 44
_FEW_POINTS = 12


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """The style to draw and save a figure in. A $ in a user's name is then no formula."""
    with matplotlib.style.context(["default", plot_style.STYLE, {"text.parse_math": False}]):
        yield


@styled()
def curves(report: Report, series: str, against: Literal["frames", "hours"] = "frames") -> Figure:
    """A panel for each game: the mean over seeds, and its 95% interval."""
    by_game = {
        game: shown
        for game, by_group in report.curves[series].items()
        if (shown := {n: c for n, c in by_group.items() if np.isfinite(getattr(c, against)).any()})
    }
    labels = list(dict.fromkeys(itertools.chain(*by_game.values())))
    styles = _line_styles(report)
    figure, panels = _grid(len(by_game), labels, styles)
    for axes, (game, by_group) in zip(panels, by_game.items(), strict=True):
        for label, curve in by_group.items():
            _band(axes, getattr(curve, against), curve.mean, styles[label])
        axes.set_title(textwrap.shorten(game, 60), y=1)  # With y, matplotlib measures nothing.
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_formatter(lambda y, _: f"{y / 1e3:g}k" if abs(y) >= 1e4 else f"{y:g}")
        if against == "frames":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    columns = _columns(len(panels))
    for axes in panels[::columns]:
        axes.set_ylabel(series)
    for axes in panels[-columns:]:
        axes.set_xlabel(against)
    return figure


@styled()
def aggregates(report: Report, kind: str) -> Figure:
    by_group, styles = report.comparisons[kind].aggregates, _line_styles(report)
    figure = Figure(figsize=(11, 1 + 0.35 * len(by_group)), layout="constrained")
    for axes, name in zip(
        figure.subplots(1, len(AGGREGATES), sharey=True), AGGREGATES, strict=True
    ):
        _intervals(axes, [(label, own[name], styles[label]) for label, own in by_group.items()])
        axes.set_title(name)
    figure.supxlabel(f"human-normalised {kind}", fontsize="medium")
    return figure


@styled()
def profiles(report: Report, kind: str) -> Figure:
    comparison: Comparison = report.comparisons[kind]
    figure, styles = Figure(figsize=(8, 3.2), layout="constrained"), _line_styles(report)
    axes = figure.subplots()
    for label, profile in comparison.profiles.items():
        _band(axes, comparison.thresholds, profile, styles[label])
    axes.set(xlabel=f"human-normalised {kind}", ylabel="fraction of runs above", ylim=(-0.02, 1.02))
    figure.legend(*_legend(comparison.profiles, styles), loc="outside right upper")
    return figure


@styled()
def improvements(report: Report, kind: str) -> Figure:
    pairs, styles = report.comparisons[kind].improvements, _line_styles(report)
    figure = Figure(figsize=(8, 0.8 + 0.4 * len(pairs)), layout="constrained")
    axes = figure.subplots()
    _intervals(axes, [(f"{a}  >  {b}", chance, styles[a]) for (a, b), chance in pairs.items()])
    axes.axvline(0.5, color="0.4", linestyle=":", linewidth=0.9)
    axes.set(xlim=(-0.02, 1.02), xlabel=f"probability of a higher {kind}")
    return figure


def _line_styles(report: Report) -> dict[str, dict[str, Any]]:
    styles = itertools.cycle(itertools.product(["-", "--", ":", "-."], plot_style.COLOURS))
    return {
        group.label: {"linestyle": line, "color": colour}
        for group, (line, colour) in zip(report.groups, styles, strict=False)
    }


def _legend(labels: Iterable[str], styles: dict[str, Any]) -> tuple[list[Line2D], list[str]]:
    lines = {label: Line2D([], [], **styles[label]) for label in labels}
    return list(lines.values()), [textwrap.fill(label, _LABEL_WIDTH) for label in lines]


def _columns(panels: int) -> int:
    return panels if panels <= 3 else min(math.ceil(math.sqrt(panels)), _MOST_COLUMNS)


def _grid(count: int, labels: list[str], styles: dict[str, Any]) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels. With 57, matplotlib's own layout would be the slowest part."""
    columns = _columns(count)
    rows, scale = math.ceil(count / columns), 1 if columns > 3 else 1.4
    width = max(columns * scale * _PANEL[0] + 0.4, 6)
    lines, texts = _legend(labels, styles)
    across = max(1, int(width / (0.6 + 0.06 * min(max(map(len, texts)), _LABEL_WIDTH))))
    text_lines = sum(text.count("\n") + 1 for text in texts)
    top = 0.45 + 0.18 * math.ceil(text_lines / across)
    height = rows * scale * _PANEL[1] + top
    figure = Figure(figsize=(width, height))
    margins: Any = {"left": 0.75 / width, "right": 1 - 0.2 / width, "wspace": 0.28, "hspace": 0.42}
    grid = figure.add_gridspec(rows, columns, bottom=0.5 / height, top=1 - top / height, **margins)
    figure.legend(lines, texts, loc="upper center", ncols=across)
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def _band(axes: Axes, x: np.ndarray, estimate: Estimate, style: dict[str, Any]) -> None:
    axes.plot(x, estimate.value, marker="o" if len(x) <= _FEW_POINTS else "", **style)
    axes.fill_between(x, estimate.low, estimate.high, color=style["color"], alpha=0.2, linewidth=0)


def _intervals(axes: Axes, rows: list[tuple[str, Estimate, dict[str, Any]]]) -> None:
    for y, (_, (value, low, high), style) in enumerate(rows):
        axes.plot(
            [low, high],
            [y, y],
            color=style["color"],
            linewidth=9,
            alpha=0.45,
            solid_capstyle="butt",
        )
        axes.plot(value, y, "o", color=style["color"], markersize=5)
    axes.set_yticks(range(len(rows)), [textwrap.fill(row[0], _LABEL_WIDTH + 16) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4))
