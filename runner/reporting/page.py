"""Writes a report: one HTML page that needs no other file, with PNG, PDF and CSV beside it."""

import base64
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from replay.disk import storage
from runner import cli
from runner.output import console, plot_style, spreadsheet
from runner.reporting import atari100k, figures, paths, runs_csv, scores, tables
from runner.reporting.comparison import Comparison, Score
from runner.reporting.report import Curve, Report
from runner.reporting.runs import EVALUATION, LEAST_TRAINING_EPISODES, RETURNS, TRAINING
from runner.reporting.scores import Estimate

_DPI = 130
_TABLES = {
    "curves.csv": tables.curves,
    "scores.csv": tables.scores,
    "aggregates.csv": tables.aggregates,
    "profiles.csv": tables.profiles,
    "runs.csv": runs_csv.table,
}
_FIGURE_FILE = re.compile(
    r".+_(by_(frames|steps|iterations|hours)|vs_.+|aggregates|profiles|improvement)\.(png|pdf)"
)
_SCORE_OF_A_RUN = {
    EVALUATION: "A run's score is the mean of its evaluation's episodes.",
    TRAINING: "A run's score is the mean of its last iteration's training episodes, with earlier "
    f"ones added to make {LEAST_TRAINING_EPISODES}. The agent was still learning during them.",
}
_100K_SCORE = (
    "Published agents are on the same games. Their figures are means of each game, which give no "
    "interval, and no IQM on fewer than all 26."
)
_NOT_100K_SCORE = (
    "These are not scores of Atari 100k, which are evaluation returns after 100,000 steps under "
    "its own protocol."
)
_ATARI5 = (
    "Human-normalised, by the regression of Aitchison et al. (2022) on five games. Its own error, "
    "about 10% on the published agents that it was fitted to, is not in the interval."
)
_LOWER_BOUNDS = (
    "A triangle or \N{GREATER-THAN OR EQUAL TO} marks a lower bound: in some seed, one state has "
    "a direction of the features to itself, and more states would raise the value."
)


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Image(NamedTuple):
    title: str
    width: int  # In CSS pixels.
    png: str  # In base 64.


class Block(NamedTuple):
    """A part of a section. The template shows whichever of these it has, in this order."""

    title: str = ""
    text: str = ""
    table: Table | None = None
    images: Sequence[Image] = ()


class Section(NamedTuple):
    title: str
    blocks: list[Block]


def write(
    report: Report,
    page: Path,
    axis: figures.Axis = "frames",
    plots: Sequence[tuple[str, str | None]] = (),
) -> list[str]:
    """Writes the page and its files. Returns the names of older figures that lie beside them.

    `plots` are more figures: a measure against another, or with None its curve.
    """
    # These come first, so that a name that no run has writes nothing.
    asked = {
        f"{y} vs {x}" if x else f"{y} by {axis}": (
            figures.scatter(report, x, y) if x else figures.curves(report, y, axis)
        )
        for y, x in plots
    }
    shorten = paths.shortener(report.paths)
    written = dict(_TABLES)
    if any(comparison.is_100k_score for comparison in report.comparisons.values()):
        written["atari_100k.csv"] = tables.atari_100k
    for name, table in written.items():
        rows = ([shorten(c) if isinstance(c, str) else c for c in row] for row in table(report))
        storage.write_text(page.with_name(name), spreadsheet.as_csv(rows))

    folder = page.parent
    # Evaluation leads, as it measures the weights that a run ended with.
    kinds = [comparison.kind for comparison in report.comparisons.values()]
    order = dict.fromkeys([*([EVALUATION] if EVALUATION in kinds else []), *report.curves])
    sections = [_section(report, series, folder, axis) for series in order]
    sections += [
        Section(title, [Block(images=[_image(figure, folder, title)])])
        for title, figure in asked.items()
    ]
    groups = [
        (g.label, len(g.games), len(g.runs), "\n".join(map(" = ".join, g.settings.items())))
        for g in report.groups
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template("report.html.jinja").render(
        sections=sections,
        groups=Table(("Group", "Games", "Runs", "Settings that differ"), groups),
        notes={topic: list(map(shorten, own)) for topic, own in report.notes_by_topic.items()},
    )
    storage.write_text(page, html)
    images = [image for s in sections for block in s.blocks for image in block.images if image]
    drawn = {cli.file_name(image.title) for image in images}
    figures_there = (path for path in folder.iterdir() if _FIGURE_FILE.fullmatch(path.name))
    return sorted(path.name for path in figures_there if path.stem not in drawn)


def _section(report: Report, series: str, folder: Path, axis: figures.Axis) -> Section:
    """All that the page shows of one kind of return, or of one diagnostic."""
    blocks = [
        block
        for title, comparison in report.comparisons.items()
        if comparison.kind == series
        for block in _comparison(report, title, folder)
    ]
    by_game = report.curves.get(series, {})
    curves = [curve for by_group in by_game.values() for curve in by_group.values()]
    wanted: list[figures.Axis] = [axis, "hours"] if series in RETURNS else [axis]
    axes = [a for a in wanted if any(np.isfinite(getattr(c, a)).any() for c in curves)]
    if not all(np.isfinite(getattr(curve, axis)).any() for curve in curves):
        axes.append("iterations")  # Every curve has them.
    images = [
        _image(figures.curves(report, series, against), folder, f"{series} by {against}")
        for against in dict.fromkeys(axes)
    ]
    if series in RETURNS:
        return Section(series.capitalize(), [*blocks, Block("Curves", images=images)])
    has_bounds = any(curve.is_lower_bound.any() for curve in curves)
    last_values = {
        game: {label: _last_value(curve) for label, curve in by_group.items()}
        for game, by_group in by_game.items()
    }
    text = f"The table has each curve's last point. {_LOWER_BOUNDS if has_bounds else ''}"
    return Section(series, [Block("", text, _by_game(report, last_values), images)])


def _comparison(report: Report, title: str, folder: Path) -> Iterator[Block]:
    comparison = report.comparisons[title]
    if not comparison.by_game:
        return
    benchmark, scale = comparison.benchmark, comparison.normalisation
    name = ", ".join(filter(None, [benchmark[0].upper() + benchmark[1:], comparison.protocol]))
    if comparison.iterations is None:
        name += f", after {comparison.frames:,.0f} frames"
    else:
        name += f", after {console.counted(comparison.iterations, 'iteration')}"
    text = [_SCORE_OF_A_RUN[comparison.kind]]
    if benchmark == atari100k.NAME:
        text.append(_100K_SCORE if comparison.is_100k_score else _NOT_100K_SCORE)
    if not scale.anchors:
        text.append(scale.statement)
    yield Block(name, " ".join(text), _scores_by_game(report, comparison))
    if comparison.aggregates:
        games = f"{console.counted(len(comparison.games), 'game')}: {', '.join(comparison.games)}"
        names = list(next(iter(comparison.aggregates.values())))
        rows = [
            (label, *(_estimate(own[n], ".3f") if n in own else "" for n in names))
            for label, own in (comparison.aggregates | comparison.published).items()
        ]
        yield Block(
            "Aggregates",
            f"{scale.name[0].upper()}{scale.name[1:]} scores on {games}. {scale.statement}",
            Table(("Group", *names), rows),
            [_image(figures.aggregates(report, title), folder, f"{title} aggregates")],
        )
    if comparison.is_100k_score:
        heading = "Raw scores: mean \N{PLUS-MINUS SIGN} standard deviation (runs)"
        yield Block(heading, table=_beside_published(report, comparison))
    if comparison.atari5:
        estimates = [(label, _estimate(e, ".3f")) for label, e in comparison.atari5.items()]
        yield Block(tables.ATARI5, _ATARI5, Table(("Group", "estimate"), estimates))
    if comparison.improvements:
        image = _image(figures.improvements(report, title), folder, f"{title} improvement")
        chances = [(*pair, _estimate(e, ".2f")) for pair, e in comparison.improvements.items()]
        table = Table(("A run of", "beats one of", "with probability"), chances)
        yield Block("Probability of improvement", table=table, images=[image])
    if comparison.profiles:
        image = _image(figures.profiles(report, title), folder, f"{title} profiles")
        yield Block("Performance profiles", images=[image])


def _scores_by_game(report: Report, comparison: Comparison) -> Table:
    cells: dict[str, dict[str, str]] = {}
    for label, by_game in comparison.by_game.items():
        for game, seeds in by_game.items():
            cells.setdefault(game, {})[label] = _game_score(seeds)
    return _by_game(report, dict(sorted(cells.items())))


def _game_score(seeds: list[Score]) -> str:
    """A group's mean score on one game, and below it the runs and episodes that it rests on."""
    mean = scores.mean_curve(np.array([[seed.value] for seed in seeds]))
    basis = [console.counted(len(seeds), "run")]
    if counts := [seed.episodes for seed in seeds if seed.episodes]:
        fewest = "" if min(counts) == max(counts) else f"{min(counts):,} to "
        basis[0] += f" of {fewest}{console.counted(max(counts), 'episode')}"
    if diverged := [seed.value for seed in seeds if seed.has_diverged]:
        basis.append(f"{len(diverged)} diverged and scored {diverged[0]:,.6g}")
    digits = ",.2f" if abs(mean.value[0]) < 10 else ",.1f"
    return f"{_estimate(Estimate(*(part[0] for part in mean)), digits)}\n{', '.join(basis)}"


def _last_value(curve: Curve) -> str:
    last = Estimate(*(part[-1] for part in curve.mean))
    digits = ",.0f" if abs(last.value) >= 100 else ".3g"
    if curve.is_lower_bound[-1]:
        return f"\N{GREATER-THAN OR EQUAL TO} {last.value:{digits}}"
    return _estimate(last, digits)


def _beside_published(report: Report, comparison: Comparison) -> Table:
    cells: dict[str, dict[str, str]] = {}
    for game, label, mean, std, runs in tables.atari_100k_scores(comparison):
        spread = "" if math.isnan(std) else f" \N{PLUS-MINUS SIGN} {std:,.1f}"
        cells.setdefault(game, {})[label] = f"{mean:,.1f}{spread} ({runs})"
    return _by_game(report, cells)


def _by_game(report: Report, cells: dict[str, dict[str, str]]) -> Table:
    """A table of `cells`, which are by game and then by group. Its longer side runs down."""
    order = dict.fromkeys([*(group.label for group in report.groups), *atari100k.published()])
    labels = [label for label in order if any(label in own for own in cells.values())]
    if len(labels) > len(cells):
        rows = [(n, *(own.get(n, "") for own in cells.values())) for n in labels]
        return Table(("Group", *cells), rows)
    rows = [(game, *(own.get(n, "") for n in labels)) for game, own in cells.items()]
    return Table(("Game", *labels), rows)


def _image(figure: Figure, folder: Path, title: str) -> Image:
    """Saves the figure beside the page, and returns it for the page itself."""
    path = folder / f"{cli.file_name(title)}.png"
    with figures.styled():
        plot_style.save(figure, path, _DPI)
    width = round(100 * figure.get_figwidth())
    return Image(title, width, base64.b64encode(path.read_bytes()).decode())


def _estimate(estimate: Estimate, digits: str) -> str:
    value, low, high = (format(number, digits) for number in estimate)
    return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"
