"""The diagnostics of a run, as series for a report."""

import csv
from pathlib import Path

import numpy as np

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import UserError
from runner.analysis.table import CAVEATS
from runner.config.plan import Plan

_DIAGNOSTICS = ("coherence", "srank", "dormant_ratio_0.1")


def series(
    folder: Path, rows: list[Tree], notes: list[str], inputs: dict[str, str], logged_on: int
) -> dict[str, np.ndarray]:
    """What the metrics `rows` log on so many states, and what `runner.coherence` found.

    Each is [iterations]. `inputs` gains where each analysis took its states from.
    """
    count = "" if logged_on == Plan.diagnostic_states else f" on {logged_on:,} states"
    found = _columns(rows, f"in training{count}")
    try:
        by_size = storage.numbered_files(folder / "coherence", "batch_size_{}")
    except UserError as error:
        notes.append(f"Left out: {error.message}")
        return found
    for size, analysis in by_size.items():
        path = analysis / "diagnostics.csv"
        try:
            if path.exists():
                settings = _settings(analysis)
                source = settings.get("source", {})
                is_random = settings.get("random") or "debug_mode" in source
                states = f"{size:,} {'random states' if is_random else 'states'}"
                found |= _columns(_read(path, rows, notes), f"on {states}")
                given = source.get("states") or source.get("replay_dir")
                inputs[f"the analysis's {states}"] = given or "the run's own replay"
                if (overrides := settings.get("overrides")) and (folder / "run.json").exists():
                    notes.append(f"Flagged: {path} was made with {'; '.join(overrides)}.")
        except UserError as error:
            notes.append(f"Left out: {error.message}")
        except OSError as error:
            notes.append(f"Left out: {path} cannot be read: {error.strerror}.")
        except (ValueError, KeyError, TypeError, csv.Error):
            notes.append(f"Left out: {path} is damaged.")
    return found


def column(rows: list[Tree], name: str) -> np.ndarray:
    return np.array([row.get(name) for row in rows], float)  # None becomes NaN.


def _settings(analysis: Path) -> Tree:
    if not (path := analysis / "settings.json").exists():
        return {}
    with storage.loaded_json(path) as settings:
        return dict(settings)


def _read(path: Path, metrics: list[Tree], notes: list[str]) -> list[Tree]:
    """A row for each of `metrics`, which is empty if its checkpoint was not analysed."""
    with path.open(encoding="utf-8-sig") as file:
        by_iteration = {int(row["iteration"]): row for row in csv.DictReader(file)}
    rows: list[Tree] = [by_iteration.get(iteration, {}) for iteration in range(len(metrics))]
    then, now = (column(each, "train_average_return") for each in (rows, metrics))
    if (np.abs(then - now) > 1e-6 * (1 + np.abs(now))).any():
        notes.append(f"Left out: {path} is of an earlier run in that folder. Analyse it again.")
        return []
    for flag, explanation in CAVEATS.items():
        if count := np.sum(column(rows, flag) == 1):
            checkpoints = f"{count} of {sum(map(bool, rows))} checkpoints"
            notes.append(f"Flagged: {path} has {flag} at {checkpoints}: {explanation}.")
    collapsed = column(rows, "collapsed") == 1
    return [row | {"coherence": None} if c else row for row, c in zip(rows, collapsed, strict=True)]


def _columns(rows: list[Tree], origin: str) -> dict[str, np.ndarray]:
    columns = {f"{name} {origin}": column(rows, name) for name in _DIAGNOSTICS}
    return {title: values for title, values in columns.items() if np.isfinite(values).any()}
