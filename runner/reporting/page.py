"""Writes a report: one HTML page that needs no other file, with PNG, PDF and CSV beside it."""

import base64
import html
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from replay.disk import storage
from runner import cli
from runner.reporting import figures, tables
from runner.reporting.report import Report
from runner.reporting.scores import AGGREGATES, Estimate

_DPI = 130
_NOTES_SHOWN = 12
_FIGURE_FILE = re.compile(r".+_(by_frames|by_hours|aggregates|profiles|improvement)\.(png|pdf)")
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
    "seeds they are too narrow, and with one there is none. Human scores were measured without "
    "sticky actions."
)


def write(report: Report, page: Path) -> list[str]:
    """Writes the page and its files. Returns the names of older figures that lie beside them."""
    for table in (tables.curves, tables.scores, tables.aggregates, tables.profiles):
        storage.write_text(page.with_name(f"{table.__name__}.csv"), tables.as_csv(table(report)))
    body = "\n".join(_body(report, page.parent))
    storage.write_text(page, f"{_HEAD}{body}\n</html>\n")
    drawn = set(map(cli.file_name, re.findall('<img alt="(.*?)"', body)))
    figures_there = (path for path in page.parent.iterdir() if _FIGURE_FILE.fullmatch(path.name))
    return sorted(path.name for path in figures_there if path.stem not in drawn)


def _body(report: Report, folder: Path) -> Iterator[str]:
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
    for series, by_game in report.curves.items():
        yield _element("h2", series[0].upper() + series[1:])
        if series in report.comparisons:
            yield from _comparison(report, series, folder)
            yield _element("h3", "Each game")
        yield _image(figures.curves(report, series), folder, f"{series} by frames")
        hours = (curve.hours for by_group in by_game.values() for curve in by_group.values())
        if series in report.comparisons and any(np.isfinite(each).any() for each in hours):
            yield _image(figures.curves(report, series, "hours"), folder, f"{series} by hours")


def _comparison(report: Report, kind: str, folder: Path) -> Iterator[str]:
    comparison = report.comparisons[kind]
    if not comparison.aggregates:
        return
    games = f"{len(comparison.games)} game(s): {', '.join(comparison.games)}"
    yield _element("p", f"Human-normalised, after {comparison.frames:,.0f} frames, on {games}.")
    yield _table(
        ("Group", *AGGREGATES),
        ((label, *map(_text, own.values())) for label, own in comparison.aggregates.items()),
    )
    yield _image(figures.aggregates(report, kind), folder, f"{kind} aggregates")
    yield _element("h3", "Performance profiles")
    yield _image(figures.profiles(report, kind), folder, f"{kind} profiles")
    if comparison.improvements:
        yield _element("h3", "Probability of improvement")
        yield _image(figures.improvements(report, kind), folder, f"{kind} improvement")


def _image(figure: Figure, folder: Path, title: str) -> str:
    """An <img> that holds the figure, which is also saved beside the page."""
    encoded = {}
    for suffix in ("png", "pdf"):
        content = io.BytesIO()
        with figures.styled():
            figure.savefig(content, format=suffix, dpi=_DPI)
        with storage.atomic_write(folder / f"{cli.file_name(title)}.{suffix}") as file:
            file.write(content.getbuffer())
        encoded[suffix] = content.getvalue()
    source = f"data:image/png;base64,{base64.b64encode(encoded['png']).decode()}"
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
