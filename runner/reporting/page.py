"""Writes a report: one HTML page that needs no other file, with PNG, PDF and CSV beside it."""

import base64
import html
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from replay.disk import storage
from runner import cli
from runner.output import plot_style, spreadsheet
from runner.reporting import atari100k, figures, runs_csv, tables
from runner.reporting.report import Report
from runner.reporting.runs import RETURNS
from runner.reporting.scores import Estimate

_DPI = 130
_NOTES_SHOWN = 12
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
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>Levodopa report</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white;
         max-width: 76rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
  h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd }
  img { display: block; max-width: 100%; margin: 1rem 0 }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { padding: .25rem 1.2rem .25rem 0; text-align: left; vertical-align: top;
           border-bottom: 1px solid #eee; white-space: pre-line; overflow-wrap: break-word }
  aside { background: #fff8e6; padding: .1rem 1rem; margin: 1.5rem 0; border-radius: 4px }
</style>
"""
_METHOD = (
    "Bands and brackets are 95% bootstrap intervals over seeds, drawn within each game. With few "
    "seeds they are too narrow, and with one there is none."
)
_100K_SCORE = (
    "A run's score is the mean of its final evaluation. Published agents are on the same games. "
    "Their figures are means of each game, which give no interval, and no IQM on fewer than all 26."
)
_NOT_100K_SCORE = (
    "These are not scores of Atari 100k, which are evaluation returns after 100,000 steps. "
    "Do not set them beside published ones."
)
_ATARI5 = (
    "Human-normalised, by the regression of Aitchison et al. (2022) on five games. Its own error, "
    "about 10% on the published agents that it was fitted to, is not in the interval."
)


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
    written = dict(_TABLES)
    if any(comparison.is_100k_score for comparison in report.comparisons.values()):
        written["atari_100k.csv"] = tables.atari_100k
    for name, table in written.items():
        storage.write_text(page.with_name(name), spreadsheet.as_csv(table(report)))
    body = "\n".join(_body(report, page.parent, axis, asked))
    storage.write_text(page, f"{_HEAD}{body}\n</html>\n")
    drawn = {cli.file_name(html.unescape(title)) for title in re.findall('<img alt="(.*?)"', body)}
    figures_there = (path for path in page.parent.iterdir() if _FIGURE_FILE.fullmatch(path.name))
    return sorted(path.name for path in figures_there if path.stem not in drawn)


def _body(
    report: Report, folder: Path, axis: figures.Axis, asked: dict[str, Figure]
) -> Iterator[str]:
    yield _element("h1", "Levodopa report") + _element("p", _METHOD)
    yield _table(
        ("Group", "Games", "Runs", "Settings that differ"),
        (
            (g.label, len(g.games), len(g.runs), "\n".join(map(" = ".join, g.settings.items())))
            for g in report.groups
        ),
    )
    if notes := report.notes:
        yield f"<aside>{_list(notes[:_NOTES_SHOWN])}"
        if rest := notes[_NOTES_SHOWN:]:
            yield f"<details>{_element('summary', f'{len(rest):,} more')}{_list(rest)}</details>"
        yield "</aside>"
    # A benchmark's score leads, so that no training return is taken for it.
    leading = [c.kind for c in report.comparisons.values() if c.is_100k_score]
    for series in dict.fromkeys([*leading, *report.curves]):
        yield _element("h2", series[0].upper() + series[1:])
        for title, comparison in report.comparisons.items():
            if comparison.kind == series:
                yield from _comparison(report, title, folder)
        if series in RETURNS:
            yield _element("h3", "Each game")
        curves = [
            curve for by_group in report.curves[series].values() for curve in by_group.values()
        ]
        wanted: list[figures.Axis] = [axis, "hours"] if series in RETURNS else [axis]
        known = [a for a in wanted if any(np.isfinite(getattr(c, a)).any() for c in curves)]
        for against in dict.fromkeys(known if axis in known else ["frames", *known]):
            yield _image(figures.curves(report, series, against), folder, f"{series} by {against}")
    for title, figure in asked.items():
        yield _element("h2", title) + _image(figure, folder, title)


def _comparison(report: Report, title: str, folder: Path) -> Iterator[str]:
    comparison = report.comparisons[title]
    if comparison.aggregates:
        scale = comparison.normalisation
        yield _element("h3", comparison.benchmark[0].upper() + comparison.benchmark[1:])
        games = f"{len(comparison.games)} game(s): {', '.join(comparison.games)}"
        basis = f"{scale.name.capitalize()}, after {comparison.frames:,.0f} frames, on {games}."
        yield _element("p", f"{basis} {scale.statement}")
        if comparison.benchmark == atari100k.NAME:
            yield _element("p", _100K_SCORE if comparison.is_100k_score else _NOT_100K_SCORE)
        names = list(next(iter(comparison.aggregates.values())))
        rows = [*comparison.aggregates.items(), *comparison.published.items()]
        yield _table(
            ("Group", *names),
            ((label, *(_text(own[n]) if n in own else "" for n in names)) for label, own in rows),
        )
        yield _image(figures.aggregates(report, title), folder, f"{title} aggregates")
    if comparison.is_100k_score and comparison.finals:
        yield _element("h3", "Raw scores: mean \N{PLUS-MINUS SIGN} standard deviation (runs)")
        yield _beside_published(report)
    if comparison.atari5:
        yield _element("h3", tables.ATARI5) + _element("p", _ATARI5)
        yield _table(("Group", "estimate"), ((n, _text(e)) for n, e in comparison.atari5.items()))
    if comparison.profiles:
        yield _element("h3", "Performance profiles")
        yield _image(figures.profiles(report, title), folder, f"{title} profiles")
    if comparison.improvements:
        yield _element("h3", "Probability of improvement")
        yield _image(figures.improvements(report, title), folder, f"{title} improvement")


def _beside_published(report: Report) -> str:
    _, *rows = tables.atari_100k(report)
    cells: dict[str, dict[str, str]] = {}
    for game, label, mean, std, runs in rows:
        spread = "" if math.isnan(std) else f" \N{PLUS-MINUS SIGN} {std:,.1f}"
        cells.setdefault(game, {})[label] = f"{mean:,.1f}{spread} ({runs})"
    order = dict.fromkeys([*(group.label for group in report.groups), *atari100k.published()])
    labels = [label for label in order if any(label in own for own in cells.values())]
    return _table(
        ("Game", *labels),
        ((game, *(own.get(n, "") for n in labels)) for game, own in cells.items()),
    )


def _image(figure: Figure, folder: Path, title: str) -> str:
    """An <img> that holds the figure, which is also saved beside the page."""
    path = folder / f"{cli.file_name(title)}.png"
    with figures.styled():
        plot_style.save(figure, path, _DPI)
    source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return (
        f'<img alt="{html.escape(title)}" width="{100 * figure.get_figwidth():.0f}" src="{source}">'
    )


def _text(estimate: Estimate) -> str:
    value, low, high = estimate
    return f"{value:.3f}" if math.isnan(low) else f"{value:.3f} [{low:.3f}, {high:.3f}]"


def _element(tag: str, text: object) -> str:
    """An HTML element. All text goes through here, and so is escaped."""
    return f"<{tag}>{html.escape(str(text))}</{tag}>"


def _list(items: Iterable[str]) -> str:
    return "<ul>" + "\n".join(_element("li", item) for item in items) + "</ul>"


def _table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [[_element("th", title) for title in header]]
    lines += [[_element("td", cell) for cell in row] for row in rows]
    return "<table>" + "\n".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"
