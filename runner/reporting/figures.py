"""A report's figures. A group has one colour throughout."""

import contextlib
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from replay.errors import SettingError
from runner.output import plot_style
from runner.output.plot_style import PaperFigure
from runner.reporting import atari100k
from runner.reporting.comparison import Comparison
from runner.reporting.grouping import protocols
from runner.reporting.measures import Measures
from runner.reporting.report import Report, mean_curves
from runner.reporting.runs import AXES, Run
from runner.reporting.scores import Estimate

Axis = Literal["frames", "steps", "iterations", "hours"]

_PANEL = (2.5, 1.9)  # Inches.
_MOST_COLUMNS = 6
_LABEL_WIDTH = 44
_FEW_POINTS = 12
_MOST_TASKS_NAMED = 8
_SHAPES = {"-": "o", "--": "s", ":": "^", "-.": "D"}  # By line style.


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """The style to draw and save a figure in. A $ in a user's name is then no formula."""
    with matplotlib.style.context(["default", plot_style.STYLE, {"text.parse_math": False}]):
        yield


@styled()
def curves(report: Report, series: str, against: Axis = "frames") -> Figure:
    """Draws a panel for each game, with each group's mean over seeds and its 95% interval.

    A mean that is only a lower bound is an open triangle that points up.
    `series` is one of `report.curves`, or a measure of `run_table`, such as "loss".
    """
    if against not in AXES:
        raise SettingError(f"The axis is {against!r}, and must be {' or '.join(AXES)}.")
    if not (found := report.curves.get(series)):
        Measures(report.groups).require(series)
        found = mean_curves(report.groups, series)
    if against == "frames" and not any(
        np.isfinite(curve.frames).any() for own in found.values() for curve in own.values()
    ):
        against = "iterations"  # Some of Dopamine's logs count nothing else.
    by_game = {
        game: shown
        for game, by_group in found.items()
        if (shown := {n: c for n, c in by_group.items() if np.isfinite(getattr(c, against)).any()})
    }
    if not by_game:
        raise SettingError(f"No run with a {series} records its {against}.")
    styles, runs = _line_styles(report), protocols.panels(report.groups)
    has_bounds = any(c.is_lower_bound.any() for own in by_game.values() for c in own.values())
    figure, panels = _grid(by_game, styles, against, series, has_bounds)
    for axes, (game, by_group) in zip(panels, by_game.items(), strict=True):
        for label, curve in by_group.items():
            x, is_bound = getattr(curve, against), curve.is_lower_bound
            _band(axes, x, curve.mean, styles[label], is_bound)
        _mark_tasks(axes, {label: runs[game][label] for label in by_group}, against, styles)
        if against in ("frames", "steps"):
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        elif against == "iterations":
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        if all(len(curve.frames) == 1 for curve in by_group.values()):  # As in Atari 100k.
            axes.set_xlim(0, 1.05 * axes.dataLim.x1 or 1)
    return figure


@styled()
def scatter(report: Report, x: str, y: str) -> Figure:
    """Draws one measure against another: a panel for each game, a dot for each run and iteration.

    A run's last dot is ringed, and a lower bound is a triangle that points to higher values.
    Each measure is one of `report.curves`, or of `run_table`.
    """
    measures = Measures(report.groups)
    measures.require(x)
    measures.require(y)
    # Each run's points [n, 4]: x, y, and whether each of them is a lower bound.
    by_game: dict[str, dict[str, list[np.ndarray]]] = {}
    for game, by_group in protocols.panels(report.groups).items():
        for label, runs in by_group.items():
            for run in runs:
                if {x, y} <= (own := measures.drawable(run)).keys():
                    bounds = [measures.lower_bounds(run, name) for name in (x, y)]
                    points = np.roll(np.column_stack([own[x], own[y], *bounds]), 1, axis=0)
                    if len(points := points[np.isfinite(points).all(axis=1)]):
                        by_game.setdefault(game, {}).setdefault(label, []).append(points)
    if not by_game:
        raise SettingError(f"No iteration of any run has both {x!r} and {y!r}.")
    # Dots cannot be dashed, so shapes tell apart the groups that share a colour.
    styles = {
        label: {"color": style["color"], "linestyle": "", "marker": _SHAPES[style["linestyle"]]}
        for label, style in _line_styles(report).items()
    }
    everything = [p for own in by_game.values() for paths in own.values() for p in paths]
    figure, panels = _grid(by_game, styles, x, y, any(p[:, 2:].any() for p in everything))
    for axes, by_label in zip(panels, by_game.values(), strict=True):
        for label, paths in by_label.items():
            points, style = np.vstack(paths), styles[label]
            exact = points[~points[:, 2:].any(axis=1), :2]
            axes.plot(*exact.T, alpha=0.55, markeredgewidth=0, ms=4, **style)
            ends = np.array([path[-1, :2] for path in paths])
            axes.plot(*ends.T, markerfacecolor="none", ms=7, **style)
            for flag, marker in ((2, ">"), (3, "^")):
                bounded = points[points[:, flag] == 1]
                _lower_bounds(axes, bounded[:, 0], bounded[:, 1], style["color"], marker)
    return figure


@styled()
def aggregates(report: Report, kind: str) -> Figure:
    """Draws the IQM and the other aggregates of `report.comparisons[kind]`, with intervals."""
    comparison, styles = _comparison(report, kind), _line_styles(report)
    rows = [(label, own, styles[label]) for label, own in comparison.aggregates.items()]
    rows += [
        (label, own, {"color": plot_style.GREY}) for label, own in comparison.published.items()
    ]
    figure = PaperFigure(figsize=(11, 1 + 0.35 * len(rows)), layout="constrained")
    names, unknown = list(rows[0][1]), Estimate(np.nan, np.nan, np.nan)
    for axes, name in zip(figure.subplots(1, len(names), sharey=True), names, strict=True):
        _intervals(axes, [(label, own.get(name, unknown), style) for label, own, style in rows])
        axes.set_title(name)
    figure.supxlabel(_score_label(comparison), fontsize="medium")
    return figure


@styled()
def profiles(report: Report, kind: str) -> Figure:
    """Draws the fraction of each group's runs that score above each threshold."""
    comparison = _comparison(report, kind)
    figure, styles = PaperFigure(figsize=(8, 3.2), layout="constrained"), _line_styles(report)
    axes = figure.subplots()
    for label, profile in comparison.profiles.items():
        _band(axes, comparison.thresholds, profile, styles[label])
    axes.set(xlabel=_score_label(comparison), ylabel="fraction of runs above", ylim=(-0.02, 1.02))
    figure.legend(*_legend(comparison.profiles, styles), loc="outside right upper")
    return figure


@styled()
def improvements(report: Report, kind: str) -> Figure:
    """Draws, for pairs of groups, the probability that a run of one beats a run of the other."""
    comparison = report.comparisons.get(kind)
    if not (comparison and comparison.improvements):
        comparison = _comparison(report, kind)
    styles = _line_styles(report)
    pairs = comparison.improvements
    figure = PaperFigure(figsize=(8, 0.8 + 0.4 * len(pairs)), layout="constrained")
    axes = figure.subplots()
    _intervals(axes, [(f"{a}  >  {b}", chance, styles[a]) for (a, b), chance in pairs.items()])
    axes.axvline(0.5, color="0.4", linestyle=":", linewidth=0.9)
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
    axes.set(xlim=(-0.02, 1.02), xlabel=f"probability of a higher {comparison.kind}")
    return figure


def _comparison(report: Report, kind: str) -> Comparison:
    scored = [title for title, comparison in report.comparisons.items() if comparison.aggregates]
    if kind not in scored:
        present = "; ".join(scored) or "none: see its notes"
        raise SettingError(f"The report has no aggregates of {kind!r}. It has {present}.")
    return report.comparisons[kind]


def _score_label(comparison: Comparison) -> str:
    label = f"{comparison.normalisation.name} {comparison.kind}"
    if comparison.is_100k_score:
        return (
            f"{label}, {atari100k.NAME} on {len(comparison.games)} of {len(atari100k.GAMES)} games"
        )
    return label


def _mark_tasks(
    axes: Axes, by_group: dict[str, list[Run]], against: str, styles: dict[str, Any]
) -> None:
    """Marks and names the tasks. Switches take a group's colour if others switch elsewhere."""
    longest = {n: max(runs, key=lambda run: len(run.tasks)) for n, runs in by_group.items()}
    run = max(longest.values(), key=lambda run: len(run.tasks))
    if not run.tasks:
        return
    switches, x = plot_style.task_switches(run.tasks), run.position(against)
    is_shared = all(
        other.tasks == run.tasks[: len(other.tasks)]
        and np.allclose(other.position(against), x[: len(other.tasks)], rtol=0.05)
        for other in longest.values()
    )
    if not is_shared:
        for label, own in longest.items():
            places = own.position(against)[plot_style.task_switches(own.tasks)]
            plot_style.mark_switches(axes, places, styles[label]["color"])
        return
    plot_style.mark_switches(axes, x[switches])
    if len(switches) < _MOST_TASKS_NAMED:
        for last in [*switches, len(x) - 1]:
            axes.annotate(
                run.tasks[last],
                (x[last], 0.98),
                xycoords=axes.get_xaxis_transform(),
                color=plot_style.GREY,
                fontsize=6.5,
                rotation=90,
                ha="right",
                va="top",
            )


def _line_styles(report: Report) -> dict[str, dict[str, Any]]:
    styles = itertools.cycle(itertools.product(_SHAPES, plot_style.COLOURS))
    return {
        group.label: {"linestyle": line, "color": colour}
        for group, (line, colour) in zip(report.groups, styles, strict=False)
    }


def _legend(labels: Iterable[str], styles: dict[str, Any]) -> tuple[list[Line2D], list[str]]:
    lines = {label: Line2D([], [], **styles[label]) for label in labels}
    return list(lines.values()), [textwrap.fill(label, _LABEL_WIDTH) for label in lines]


def _columns(panels: int) -> int:
    return panels if panels <= 3 else min(math.ceil(math.sqrt(panels)), _MOST_COLUMNS)


def _grid(
    by_game: Mapping[str, Mapping[str, Any]],
    styles: dict[str, Any],
    x: str,
    y: str,
    has_bounds: bool,
) -> tuple[Figure, list[Axes]]:
    """Lays out a panel for each game by hand, as matplotlib's layout is slow with 57 of them."""
    count = len(by_game)
    labels = [label for label in styles if any(label in drawn for drawn in by_game.values())]
    columns = _columns(count)
    rows, scale = math.ceil(count / columns), 1 if columns > 3 else 1.4
    width = max(columns * scale * _PANEL[0] + 0.4, 6)
    lines, texts = _legend(labels, styles)
    if has_bounds:
        lines.append(Line2D([], [], ls="", marker="^", ms=5, color=plot_style.GREY, mfc="white"))
        texts.append("lower bound")
    across = max(1, int(width / (0.6 + 0.06 * min(max(map(len, texts)), _LABEL_WIDTH))))
    text_lines = sum(text.count("\n") + 1 for text in texts)
    top = 0.45 + 0.18 * math.ceil(text_lines / across)
    height = rows * scale * _PANEL[1] + top
    figure = PaperFigure(figsize=(width, height))
    margins: Any = {"left": 0.75 / width, "right": 1 - 0.2 / width, "wspace": 0.28, "hspace": 0.42}
    grid = figure.add_gridspec(rows, columns, bottom=0.5 / height, top=1 - top / height, **margins)
    figure.legend(lines, texts, loc="upper center", ncols=across)
    panels = [figure.add_subplot(grid[index]) for index in range(count)]
    for axes, game in zip(panels, by_game, strict=True):
        # With y, matplotlib measures nothing.
        if len(game) <= 28 * scale:
            axes.set_title(game, y=1)
        else:
            title = textwrap.fill(game, round(38 * scale), max_lines=2, placeholder=" ...")
            axes.set_title(title, y=1, fontsize="small")
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_formatter(lambda v, _: f"{v / 1e3:g}k" if abs(v) >= 1e4 else f"{v:g}")
    for axes in panels[::columns]:
        axes.set_ylabel(textwrap.fill(y, round(28 * scale)))
    for axes in panels[-columns:]:
        axes.set_xlabel(x)
    return figure, panels


def _lower_bounds(axes: Axes, x: np.ndarray, y: np.ndarray, colour: str, marker: str = "^") -> None:
    if len(x):
        axes.plot(x, y, marker, color=colour, markerfacecolor="white", ms=5)


def _band(
    axes: Axes,
    x: np.ndarray,
    estimate: Estimate,
    style: dict[str, Any],
    is_lower_bound: np.ndarray | None = None,
) -> None:
    """Draws a line [T] with its interval, which a lower bound does not have."""
    axes.plot(x, estimate.value, marker="o" if len(x) <= _FEW_POINTS else "", **style)
    if is_lower_bound is not None:
        _lower_bounds(axes, x[is_lower_bound], estimate.value[is_lower_bound], style["color"])
    axes.fill_between(x, estimate.low, estimate.high, color=style["color"], alpha=0.2, linewidth=0)
    has_interval = np.pad(np.isfinite(estimate.high), 1)
    alone = has_interval[1:-1] & ~has_interval[:-2] & ~has_interval[2:]  # Its band has no width.
    if alone.any():
        ends = estimate.low[alone], estimate.high[alone]
        axes.vlines(x[alone], *ends, color=style["color"], alpha=0.35, linewidth=5)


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
