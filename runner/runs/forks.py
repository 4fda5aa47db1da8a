"""Whole states that a run keeps, and starting another run's directory from one.

Their files never change once written, so they are shared by hard link. The rows of metrics go to
one journal that all the kept states share, so each row is stored once and not in every state.
"""

import contextlib
from pathlib import Path

from replay.disk import archive, storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, MissingFileError, UserError
from runner.runs import checkpoints
from runner.runs.journal import Journal
from runner.runs.run_directory import RunDirectory

_STATE_FILE = "state.safetensors"
_BOTH_COPIES = (0, 1)  # The journal has two copies, so that damage to one loses no state.


def keep(run: RunDirectory, iteration: int, state: Tree) -> None:
    """Keeps the state after an iteration. It needs no other state, and nothing the run deletes."""
    folder = _folder(run, iteration)
    for entry in state["agent"]["replay"]["live"]:
        storage.link(run.replay / entry["name"], folder / entry["name"])
    for best in run.checkpoints.glob("weights.best*"):
        storage.link(best, folder / best.name)
    storage.link(run.weights(iteration), folder / run.weights(iteration).name)
    journal = _journal_before(run, iteration)
    storage.remove(folder / _STATE_FILE)  # An earlier try at this iteration had other timings.
    checkpoints.write(folder / _STATE_FILE, state, journal, *_BOTH_COPIES)


def _kept_iterations(run: RunDirectory) -> list[int]:
    folders = (path.parent.name for path in run.states.glob(f"*/{_STATE_FILE}"))
    return sorted(int(name) for name in folders if name.isdecimal())


def _journal_before(run: RunDirectory, iteration: int) -> Journal:
    """The shared journal, as far as the states that were kept before this iteration need it."""
    for earlier in reversed([number for number in _kept_iterations(run) if number < iteration]):
        with contextlib.suppress(DamagedFileError, MissingFileError):
            return _read_kept(run, earlier)[1]
    return Journal(run.states)


def _read_kept(run: RunDirectory, iteration: int) -> tuple[Tree, Journal]:
    return checkpoints.read(run, _folder(run, iteration) / _STATE_FILE, run.states, *_BOTH_COPIES)


def state_after(run: RunDirectory, iteration: int | None) -> Tree:
    """The run's state after that iteration, or after the latest one that it can be forked at."""
    kept = _kept_iterations(run)
    if iteration is not None and iteration in kept:
        return _read_kept(run, iteration)[0]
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
    own = kept.glob("weights.*") if is_kept else parent.checkpoints.glob("weights.best*")
    names: list[int | str] = ["init", *numbers] if is_kept else ["init", *numbers, iteration]
    for path in [*own, *filter(Path.exists, map(parent.weights, names))]:
        storage.link(path, run.checkpoints / path.name)
    if is_kept:
        _read_kept(parent, iteration)[1].copy_to(run.checkpoints, 0)
        storage.link(kept / _STATE_FILE, checkpoints.first_save(run))
    else:
        checkpoints.share_newest(parent, run, iteration)


def _folder(run: RunDirectory, iteration: int) -> Path:
    return run.states / str(iteration)
