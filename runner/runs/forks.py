"""Whole states that a run keeps, and starting another run's directory from one.

Their files never change once written, so they are shared by hard link.
"""

import contextlib
from pathlib import Path

from replay.disk import archive, storage
from replay.disk.storage import Tree
from replay.errors import MissingFileError, UserError
from runner.runs import checkpoints
from runner.runs.run_directory import RunDirectory

_STATE_FILE = "state.safetensors"


def keep(run: RunDirectory, iteration: int, state: Tree) -> None:
    """Its folder needs nothing that the run deletes later. Deleting the folder frees it."""
    folder = _folder(run, iteration)
    for entry in state["agent"]["replay"]["live"]:
        storage.link(run.replay / entry["name"], folder / entry["name"])
    if (best := run.weights("best")).exists():
        storage.link(best, folder / best.name)
    storage.link(run.weights(iteration), folder / run.weights(iteration).name)
    checkpoints.write_whole(folder / _STATE_FILE, state)


def state_after(run: RunDirectory, iteration: int | None) -> Tree:
    """The run's state after that iteration, or after the latest one that it can be forked at."""
    kept = sorted(
        int(path.parent.name)
        for path in run.states.glob(f"*/{_STATE_FILE}")
        if path.parent.name.isdecimal()
    )
    if iteration in kept:
        return checkpoints.read_whole(_folder(run, iteration) / _STATE_FILE)
    newest = None
    with contextlib.suppress(UserError):
        newest = checkpoints.read_newest(run)
    if newest and (last := checkpoints.iteration_ended(newest)) is not None:
        if iteration in (None, last):
            return newest
        kept = sorted({*kept, last})
    if iteration is None and kept:
        return state_after(run, kept[-1])
    which = "any iteration" if iteration is None else f"iteration {iteration}"
    possible = f"It can be forked after {', '.join(map(str, kept))}. " if kept else ""
    raise MissingFileError(
        f"{run.root} has not kept its state after {which}. {possible}A run keeps more states with "
        "Runner.keep_state_every, and --init_from needs only the weights."
    )


def start(run: RunDirectory, parent: RunDirectory, iteration: int) -> None:
    """Gives `run` the parent's history and replay, and last of all its save."""
    state, kept = state_after(parent, iteration), _folder(parent, iteration)
    is_kept = (kept / _STATE_FILE).exists()
    for segment in archive.files_named(state["agent"]["replay"]):
        source = kept if is_kept and (kept / segment).exists() else parent.replay
        storage.link(source / segment, run.replay / segment)
    numbers = [number for number in parent.weights_by_iteration() if number < iteration]
    # A kept state has the best weights of its own time.
    own = kept.glob("weights.*") if is_kept else ()
    names: list[int | str] = (
        ["init", *numbers] if is_kept else ["init", *numbers, iteration, "best"]
    )
    for path in [*own, *filter(Path.exists, map(parent.weights, names))]:
        storage.link(path, run.checkpoints / path.name)
    if is_kept:
        storage.link(kept / _STATE_FILE, checkpoints.first_save(run))
    else:
        checkpoints.share_newest(parent, run, iteration)


def _folder(run: RunDirectory, iteration: int) -> Path:
    return run.states / str(iteration)
