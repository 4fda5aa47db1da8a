"""Reads a folder of Dopamine's logs."""

import os
from pathlib import Path

import numpy as np

from replay.errors import MissingFileError
from runner.compat import logs as dopamine_logs
from runner.config.plan import Plan
from runner.envs.game_names import game_in_path
from runner.reporting.reading import diagnostics
from runner.reporting.reading.common import returns, scalars_of, shared_part
from runner.reporting.runs import (
    PROTOCOL_FRAMES,
    Run,
)
from runner.runs.metrics import column


def read(folder: Path, origin: Path, notes: list[str]) -> Run:
    """A run of Dopamine's. Its logs say neither the game nor the settings, so its path has to."""
    rows = dopamine_logs.read(folder, notes.append)
    if not rows:
        raise MissingFileError(f"{folder} has logged no iteration.")
    place = Path(os.path.relpath(folder.resolve(), origin))
    game = game_in_path(folder.resolve())
    is_minatar = "minatar" in str(folder.resolve()).lower()  # Its games have Atari's names.
    steps = column(rows, "train_steps")
    frames = np.cumsum(steps * (4 if game and not is_minatar else 1))
    if not np.isfinite(frames).all():
        frames = PROTOCOL_FRAMES * np.arange(1.0, len(rows) + 1)
        notes.append(f"{folder} does not log its steps. An iteration is taken for 1M frames.")
    with np.errstate(all="ignore"):
        hours = np.cumsum(steps / column(rows, "train_steps_per_second")) / 3600
    label = shared_part(place, game)
    if game and not game_in_path(place):
        notes.append(f"{folder} is taken for {game}, after a folder above it.")
    if game is None:
        notes.append(f"The path {folder} names no Atari game, so it is shown under its own name.")
    elif is_minatar:
        game = f"{game}-MinAtar"
        notes.append(f"{folder} is taken for {game}, as its path names MinAtar.")
    inputs: dict[str, str] = {}
    scalars = scalars_of(rows)
    measured = diagnostics.read(folder, rows, notes, inputs, Plan.diagnostic_states)
    return Run(
        source=str(folder),
        agent=f"Dopamine {label}".rstrip(" ."),
        game=game or str(label),
        frames=frames,
        steps=np.cumsum(steps),
        hours=hours,
        series=returns(scalars) | diagnostics.series(measured),
        inputs=inputs,
        scalars=scalars,
        diagnostics=measured,
    )
