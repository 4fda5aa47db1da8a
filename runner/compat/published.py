"""Learning curves as Dopamine publishes them: points of Iteration, Value and Agent."""

import collections
import csv
import io
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np

from replay.disk.storage import Tree
from replay.errors import DamagedFileError
from runner.compat.logs import up_to_last

SUFFIXES = (".json", ".csv", ".tsv")
_COLUMNS = ("iteration", "value", "agent")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "none")


class PublishedRun(NamedTuple):
    agent: str
    game: str | None  # If a column names it.
    returns: np.ndarray  # [iterations]. NaN where there is no point.


def is_chart(path: Path) -> bool:
    """Whether it is one of the Vega-Lite specifications that lie beside Dopamine's data."""
    return path.name.endswith(".vg.json")


def read(path: Path) -> list[PublishedRun]:
    try:
        if is_chart(path):
            raise ValueError(f"describes a chart. Its data is in {path.name.replace('.vg', '')}")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
            raise ValueError("is in a spreadsheet's own format. Save it as CSV")
        points = _json_points(path) if path.suffix.lower() == ".json" else _csv_points(path)
        if not points:
            raise ValueError("holds no point")
        return _runs(points)
    except OSError as error:
        raise DamagedFileError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, OverflowError, RecursionError, csv.Error) as error:
        raise DamagedFileError(f"{path} {error}.") from None


def _json_points(path: Path) -> list[Tree]:
    try:
        points = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"is not JSON ({error})") from None
    if not isinstance(points, list) or not all(isinstance(point, dict) for point in points):
        raise ValueError("is not a list of Iteration, Value and Agent, as Dopamine publishes")
    points = [{name.lower(): value for name, value in point.items()} for point in points]
    for number, point in enumerate(points, 1):
        for name in _COLUMNS:
            if name not in point:
                raise ValueError(f"at point {number} has no {name.title()}")
    return points


def _csv_points(path: Path) -> list[Tree]:
    readings = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1.0)
    if not readings:
        raise ValueError("is not a text file")
    # Its own best guess can be Windows-1252 for a file of valid UTF-8 that is mostly digits.
    text = str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))
    # The header is the row with the most of our columns, under any delimiter and any title rows.
    tables = {
        mark: list(csv.reader(io.StringIO(text, None), delimiter=mark, skipinitialspace=True))
        for mark in ",;\t|"
    }
    headers = (
        (mark, line, [cell.strip().lower() for cell in row])
        for mark, rows in tables.items()
        for line, row in enumerate(rows[:100], 1)
    )
    delimiter, first, header = max(
        headers, key=lambda found: len({*found[2]} & {*_COLUMNS}), default=(",", 0, [])
    )
    if lacking := [name.title() for name in _COLUMNS if name not in header]:
        raise ValueError(f"has no column {' or '.join(lacking)}. It needs Iteration, Value, Agent")

    width = max(place for place, name in enumerate(header, 1) if name)
    points: dict[int, Tree] = {}
    for line, row in enumerate(tables[delimiter][first:], first + 1):
        cells = [cell.strip() for cell in row]
        if any(cells[width:]):
            raise ValueError(f"at line {line} has more cells than its header")
        if any(cells) and [cell.lower() for cell in cells] != header:
            points[line] = dict(zip(header, cells + [""] * width, strict=False))
            if not (points[line]["iteration"] and points[line]["agent"]):
                raise ValueError(f"at line {line} lacks its Iteration or Agent")
    cells_by_place = {(line, n): point[n] for line, point in points.items() for n in _COLUMNS[:2]}
    for (line, name), number in _numbers(cells_by_place, delimiter).items():
        points[line][name] = number
    return list(points.values())


def _numbers(cells: dict[tuple[int, str], str], delimiter: str) -> dict[tuple[int, str], float]:
    """The cells, by line and column, under the one decimal mark that fits them all."""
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


def _runs(points: list[Tree]) -> list[PublishedRun]:
    by_owner = collections.defaultdict(list)
    for point in points:
        try:
            iteration = float(point["iteration"])
            value = math.nan if point["value"] is None else float(point["value"])
        except (ValueError, TypeError):
            raise ValueError(f"has a point that is not numbers: {point}") from None
        if not iteration.is_integer():
            raise ValueError(f"has an iteration {iteration}, which is not a whole number")
        seed = point.get("seed", point.get("run"))
        owner = str(point["agent"]), str(point.get("game") or "") or None, seed
        by_owner[owner].append((int(iteration), value))

    runs = []
    for (agent, game, seed), own in by_owner.items():
        split = _split(own)
        if seed not in (None, "") and len(split) > 1:
            raise ValueError(f"has an iteration twice for {agent} with seed {seed}")
        for run in split:
            returns = np.array([run.get(number, math.nan) for number in up_to_last(run)])
            runs.append(PublishedRun(agent, game, returns))
    return runs


def _split(points: list[tuple[int, float]]) -> list[dict[int, float]]:
    """One agent's runs. They follow one another, or else an iteration's k-th point is run k's."""
    consecutive: list[dict[int, float]] = [{}]
    interleaved: dict[int, dict[int, float]] = collections.defaultdict(dict)
    seen: collections.Counter[int] = collections.Counter()
    for iteration, value in points:
        if iteration in consecutive[-1]:
            consecutive.append({})
        consecutive[-1][iteration] = interleaved[seen[iteration]][iteration] = value
        seen[iteration] += 1
    is_sorted = [point[0] for point in points] == sorted(point[0] for point in points)
    if is_sorted or len(consecutive) > len(interleaved):
        return list(interleaved.values())
    return consecutive
