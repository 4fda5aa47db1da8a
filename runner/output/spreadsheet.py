"""Reads CSV files as spreadsheets save them, and writes CSV that they can safely open."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer

from replay.disk.storage import Tree

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = ",;\t|"
_NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "none")
_OWN_FORMATS = (".xlsx", ".xls", ".ods", ".numbers")


def read(
    path: Path,
    columns: Sequence[str],
    *,
    numeric: Sequence[str],
    filled: Sequence[str],
    aliases: Mapping[str, str] | None = None,
) -> dict[int, Tree]:
    """Reads the table whose header has `columns`. Its rows are by line, with lower-case keys.

    The `numeric` columns become floats, and those in `filled` may have no empty cell.
    The message of a ValueError completes a sentence that begins with the file's name.
    """
    if path.suffix.lower() in _OWN_FORMATS:
        raise ValueError("is in a spreadsheet's own format. Save it as CSV")
    # A sample of one byte gives no guess any weight, so the first encoding that fits is chosen.
    # With more, valid UTF-8 that is mostly digits is taken for Windows-1252.
    text = charset_normalizer.from_path(path, 1, 1, cp_isolation=_ENCODINGS).best()
    if text is None:
        raise ValueError("is not a text file")
    lines = io.StringIO(str(text), None).readlines()

    def names(row: list[str]) -> list[str]:
        return [(aliases or {}).get(name, name) for name in (cell.strip().lower() for cell in row)]

    def cells_of(start: int, delimiter: str) -> Iterator[list[str]]:
        return csv.reader(
            itertools.islice(lines, start, None), delimiter=delimiter, skipinitialspace=True
        )

    # Title rows may come first, so the header is the row that names the most of our columns.
    # csv.Sniffer would be misled by those rows, and by a comma in another column's name.
    headers = {
        (line, mark): names(next(cells_of(line, mark)))
        for line, mark in itertools.product(range(min(len(lines), 100)), _DELIMITERS)
    }
    first, delimiter = max(
        headers, key=lambda at: len({*headers[at]} & {*columns}), default=(0, "")
    )
    header = headers.get((first, delimiter), [])
    if lacking := [name for name in columns if name not in header]:
        raise ValueError(
            f"has no column {_titles(lacking, ' or ')}. It needs {_titles(columns, ', ')}"
        )
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise ValueError(f"has more than one column for {_titles(repeated, ' and ')}")

    width = max(place for place, name in enumerate(header, 1) if name)
    rows: dict[int, Tree] = {}
    for line, row in enumerate(cells_of(first + 1, delimiter), first + 2):
        cells = [cell.strip() for cell in row]
        if any(cells[width:]):
            raise ValueError(f"at line {line} has more cells than its header")
        if any(cells) and names(cells) != header:
            rows[line] = dict(zip(header, cells + [""] * width, strict=False))
            if not all(rows[line][name] for name in filled):
                raise ValueError(f"at line {line} lacks its {_titles(filled, ' or ')}")
    cells_by_place = {(line, name): row[name] for line, row in rows.items() for name in numeric}
    for (line, name), number in _numbers(cells_by_place, delimiter).items():
        rows[line][name] = number
    return rows


def _titles(names: Sequence[str], between: str) -> str:
    return between.join(name.title() for name in names)


def _numbers(cells: dict[tuple[int, str], str], delimiter: str) -> dict[tuple[int, str], float]:
    """Parses cells, keyed by line and column, with the one decimal mark that fits them all."""
    readings = [{at: _number(text, mark) for at, text in cells.items()} for mark in ".,"]
    valid = [{at: n for at, n in each.items() if n is not None} for each in readings]
    best, other = sorted(valid, key=len, reverse=True)
    for at, text in cells.items():
        if at not in best:
            raise ValueError(f"at line {at[0]} has {text!r}, which is not a number like the others")
        if len(other) == len(cells) and delimiter != "," and abs(best[at] - other[at]) > 0:
            raise ValueError(
                f"at line {at[0]} has {text!r}, which could be {best[at]:g} or {other[at]:g}. "
                "Save it with commas between the cells, or with another number of decimals"
            )
    return best


def _number(text: str, decimal_mark: str) -> float | None:
    if text.lower() in _NO_VALUE:
        return math.nan
    thousands = r"[,\s'\u2019]" if decimal_mark == "." else r"[.\s'\u2019]"
    whole = rf"[1-9]\d{{0,2}}({thousands}\d{{3}})+|\d*"
    text = text.replace("\N{MINUS SIGN}", "-")
    if not re.fullmatch(rf"[+-]?(?=.?\d)({whole})(\{decimal_mark}\d*)?([eE][+-]?\d+)?", text):
        return None
    return float(re.sub(thousands, "", text).replace(",", "."))


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    is_text = isinstance(value, str) and not re.fullmatch(r"-\d+(\.\d+)?(e[+-]?\d+)?", value)
    if is_text and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # Or a spreadsheet would take it for a formula.
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    return value
