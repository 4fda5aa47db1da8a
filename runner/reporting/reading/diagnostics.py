"""The diagnostics of a run: those logged in training, and those that `runner.coherence` found."""

import csv
from pathlib import Path

import numpy as np

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import UserError
from runner.analysis.diagnostics import STATES_COLUMN
from runner.analysis.results import FOLDER_NAME, Results
from runner.analysis.table import CAVEATS
from runner.config.plan import Plan
from runner.reporting.runs import IN_TRAINING, PLASTICITY_PROBE, RETURNS, Diagnostics
from runner.runs.metrics import column, columns, names_in

_PLOTTED = ("coherence", "srank", "dormant_ratio_0.1", "plasticity")
_NOT_MEASURES = ("iteration", *RETURNS.values())


def is_diagnostic(name: str) -> bool:
    """Whether `feature_diagnostics` logs a scalar of this name."""
    return name in ("coherence", "srank") or name.startswith("dormant_ratio_")


def read(
    folder: Path, rows: list[Tree], notes: list[str], inputs: dict[str, str], logged_on: int
) -> Diagnostics:
    """What the metrics `rows` log, and what `runner.coherence` found.

    `logged_on` is the number of states of rows that do not give it.
    `inputs` gains where each analysis took its states from.
    """
    found, names = {}, list(filter(is_diagnostic, names_in(rows)))
    for count in dict.fromkeys(row.get(STATES_COLUMN, logged_on) for row in rows):
        own = [row if row.get(STATES_COLUMN, logged_on) == count else {} for row in rows]
        if logged := columns([*own, {}], names):
            states = "" if count == Plan.diagnostic_states else f" on {count:,} states"
            found[f"{IN_TRAINING}{states}"] = logged
    try:
        by_size = storage.numbered_files(folder / "coherence", FOLDER_NAME)
    except UserError as error:
        notes.append(f"Left out: {error.message}")
        return found
    for size, analysis in by_size.items():
        results = Results(analysis.parent, size, residual=False)
        path = results.path("diagnostics.csv")
        try:
            if path.exists():
                settings = results.settings()
                source = settings.get("source", {})
                is_random = settings.get("random") or "debug_mode" in source
                states = f"{size:,} {'random states' if is_random else 'states'}"
                if table := _read(path, rows, notes):
                    names = [name for name in names_in(table) if name not in _NOT_MEASURES]
                    found[f"on {states}"] = columns(table, names)
                given = source.get("states") or source.get("replay_dir")
                inputs[f"the analysis's {states}"] = given or "the run's own replay"
                if probe := settings.get("plasticity"):
                    method = ", ".join(f"{name}={value}" for name, value in probe.items())
                    inputs[f"{PLASTICITY_PROBE} on {states}"] = method
                if (overrides := settings.get("overrides")) and (folder / "run.json").exists():
                    notes.append(f"Flagged: {path} was made with {'; '.join(overrides)}.")
        except UserError as error:
            notes.append(f"Left out: {error.message}")
        except OSError as error:
            notes.append(f"Left out: {path} cannot be read: {error.strerror}.")
        except (ValueError, KeyError, TypeError, csv.Error):
            notes.append(f"Left out: {path} is damaged.")
    return found


def series(diagnostics: Diagnostics) -> dict[str, np.ndarray]:
    """Those that every report draws, each [iterations]."""
    return {
        # Plasticity is fitted on only the first of the states.
        f"{name} {origin}".replace("plasticity on", "plasticity on some of"): measures[name][:-1]
        for origin, measures in diagnostics.items()
        for name in _PLOTTED
        if name in measures and np.isfinite(measures[name][:-1]).any()
    }


def _read(path: Path, metrics: list[Tree], notes: list[str]) -> list[Tree]:
    """A row for each of `metrics` and then for iteration -1, empty if it was not analysed."""
    with path.open(encoding="utf-8-sig") as file:
        by_iteration = {int(row["iteration"]): row for row in csv.DictReader(file)}
    rows: list[Tree] = [by_iteration.get(i, {}) for i in (*range(len(metrics)), -1)]
    then, now = (
        np.array([column(each, n) for n in RETURNS.values()]) for each in (rows[:-1], metrics)
    )
    if (np.abs(then - now) > 1e-6 * (1 + np.abs(now))).any():
        notes.append(f"Left out: {path} is of an earlier run in that folder. Analyse it again.")
        return []
    for flag, explanation in CAVEATS.items():
        if count := np.sum(column(rows[:-1], flag) == 1):
            checkpoints = f"{count} of {sum(map(bool, rows[:-1]))} checkpoints"
            notes.append(f"Flagged: {path} has {flag} at {checkpoints}: {explanation}.")
    collapsed = column(rows, "collapsed") == 1
    return [row | {"coherence": None} if c else row for row, c in zip(rows, collapsed, strict=True)]
