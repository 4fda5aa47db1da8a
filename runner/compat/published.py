"""Learning curves as Dopamine publishes them: points of Iteration, Value and Agent."""

import collections
import csv
import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replay.disk.storage import Tree
from replay.errors import DamagedFileError
from runner.compat.logs import up_to_last
from runner.output import spreadsheet

SUFFIXES = (".json", ".csv", ".tsv")
_COLUMNS = ("iteration", "value", "agent")


class PublishedRun(NamedTuple):
    agent: str
    game: str | None  # None unless a column names the game.
    returns: np.ndarray  # [iterations]. NaN where there is no point.


def is_chart(path: Path) -> bool:
    """Whether a file is one of the Vega-Lite specifications that lie beside Dopamine's data."""
    return path.name.endswith(".vg.json")


def read(path: Path) -> list[PublishedRun]:
    try:
        if is_chart(path):
            raise ValueError(f"describes a chart. Its data is in {path.name.replace('.vg', '')}")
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
    rows = spreadsheet.read(path, _COLUMNS, numeric=_COLUMNS[:2], filled=("iteration", "agent"))
    return list(rows.values())


def _runs(points: list[Tree]) -> list[PublishedRun]:
    by_owner = collections.defaultdict(list)
    spellings: dict[str, str] = {}

    def spelt(name: object) -> str:
        """The first spelling of a name that may differ in case and spacing, like dqn and DQN."""
        return spellings.setdefault(" ".join(str(name).casefold().split()), str(name).strip())

    for point in points:
        try:
            iteration = float(point["iteration"])
            value = math.nan if point["value"] is None else float(point["value"])
        except (ValueError, TypeError):
            raise ValueError(f"has a point that is not numbers: {point}") from None
        if not iteration.is_integer():
            raise ValueError(f"has an iteration {iteration}, which is not a whole number")
        seed = point.get("seed", point.get("run"))
        owner = spelt(point["agent"]), spelt(point.get("game") or "") or None, seed
        by_owner[owner].append((int(iteration), value))

    # Dopamine counts iterations from 0, and people often count from 1.
    start = int(min(iteration for own in by_owner.values() for iteration, _ in own) == 1)
    runs = []
    for (agent, game, seed), own in by_owner.items():
        split = _split([(iteration - start, value) for iteration, value in own])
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
