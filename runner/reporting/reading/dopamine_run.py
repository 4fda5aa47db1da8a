"""Reads a folder of Dopamine's logs."""

from pathlib import Path

import numpy as np

from replay.errors import MissingFileError
from runner.compat import logs as dopamine_logs
from runner.envs.game_names import game_in_path
from runner.reporting.notes import Notes, Topic
from runner.reporting.reading import diagnostics
from runner.reporting.reading.common import returns, scalars_of, shared_part
from runner.reporting.runs import EVALUATION, TRAINING, Run
from runner.runs.metrics import column


def read(folder: Path, place: Path, notes: Notes) -> Run:
    """Reads a run whose logs name no game and no settings. `place`, its path's end, names it."""
    rows = dopamine_logs.read(folder, lambda text: notes.add(Topic.LEFT_OUT, text))
    if not rows:
        raise MissingFileError(f"{folder} has logged no iteration.")
    game = game_in_path(folder.resolve())
    is_minatar = "minatar" in str(folder.resolve()).lower()  # MinAtar's games have Atari's names.
    steps = column(rows, "train_steps")
    frames = np.cumsum(steps * (4 if game and not is_minatar else 1))
    with np.errstate(all="ignore"):
        hours = np.cumsum(steps / column(rows, "train_steps_per_second")) / 3600
    label = shared_part(place, game)
    if game and not game_in_path(place):
        notes.add(Topic.INPUTS, f"{folder} is taken for {game}, after a folder above it.")
    if game is None:
        notes.add(Topic.INPUTS, f"{folder} names no Atari game, so it is shown under its own name.")
    elif is_minatar:
        game = f"{game}-MinAtar"
        notes.add(Topic.INPUTS, f"{folder} is taken for {game}, as its path names MinAtar.")
    scalars = scalars_of(rows)
    analyses = diagnostics.analysed(folder, rows, game or str(label), notes)
    return Run(
        source=str(folder),
        agent=f"Dopamine {label}".rstrip(" ."),
        game=game or str(label),
        frames=frames,
        steps=np.cumsum(steps),
        hours=hours,
        returns=returns(scalars),
        episodes={
            TRAINING: column(rows, "train_episodes"),
            EVALUATION: column(rows, "eval_episodes"),
        },
        inputs=analyses.inputs,
        scalars=scalars,
        diagnostics=analyses.measures,
        probes=analyses.probes,
    )
