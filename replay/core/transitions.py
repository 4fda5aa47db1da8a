"""How stored rows make transitions: which rows start one, and what it holds.

With stack size K and horizon n, the *window* of row i is rows i-K+1 … i+n in write order.
"""

import collections
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

# The kinds of row.
ABSENT = 0  # Not written yet, overwritten, or beyond the edge of a shard.
STEP = 1
TERMINAL = 2
FINAL = 3  # The last observation of a truncated episode. No action was taken from it.
PADDING = 4  # One of the K-1 blank rows before an episode.

BUILT_IN_COLUMNS = ("observation", "action", "reward", "terminal")
EXTRAS = "extras"  # The column for what an agent keeps with a step, if it keeps anything.


class ReplayElement(NamedTuple):
    """A column of the buffer: its name, and the shape and dtype of one row."""

    name: str
    shape: tuple[int, ...] | list[int]
    type: npt.DTypeLike


class Rows(NamedTuple):
    """The columns of a replay, or of B windows in it."""

    observation: Any  # Of windows, [B, K+n, ...].
    action: Any  # Of windows, [B, n, ...], as are the next two.
    reward: Any
    extras: Any  # None if the replay has no such column.
    kinds: Any  # Of windows, uint8 [B, K+n].


def window_offsets(stack_size: int, horizon: int) -> np.ndarray:
    return np.arange(1 - stack_size, horizon + 1)


def starts_transition(kinds: Any, stack_size: int, short_returns: bool = False) -> Any:
    """The validity rule: from the kinds of windows [B, K+n] to bool [B], in NumPy or JAX.

    With `short_returns`, a return may end early at a truncation, as it may at a terminal.
    """
    history, steps = kinds[:, : stack_size - 1], kinds[:, stack_size - 1 : -1]
    stack_is_whole = ((history == STEP) | (history == PADDING)).all(axis=1)
    first_stop = steps[np.arange(len(steps)), (steps != STEP).argmax(axis=1)]
    is_known = (first_stop == TERMINAL) | (first_stop == STEP) & (kinds[:, -1] != ABSENT)
    if short_returns:
        is_known |= (first_stop == FINAL) & (steps[:, 0] == STEP)
    return stack_is_whole & is_known


def steps_present(kinds: Any, stack_size: int) -> Any:
    """From the kinds of windows [B, K+n] to bool [B, n]: the step, and all before it, are whole."""
    steps, following = kinds[:, stack_size - 1 : -1], kinds[:, stack_size:]
    is_whole = (steps == TERMINAL) | (steps == STEP) & (following != ABSENT)
    return (~is_whole).cumsum(axis=1) == 0


def infer_kinds(
    terminals: np.ndarray, timeouts: np.ndarray, stack_size: int, *, from_beginning: bool
) -> np.ndarray:
    """Kinds [n] of rows in write order, from the flags [n] that an interchange file keeps."""
    kinds = np.select([terminals != 0, timeouts], [TERMINAL, FINAL], STEP).astype(np.uint8)
    ends = np.flatnonzero(kinds != STEP)
    if from_beginning:
        ends = np.append(-1, ends)
    padding = (ends[:, None] + np.arange(1, stack_size)).ravel()
    padding = padding[padding < len(kinds)]
    kinds[padding[kinds[padding] == STEP]] = PADDING
    return kinds


def read_windows(
    store: Mapping[str, Any], windows: np.ndarray, kinds: np.ndarray, stack_size: int
) -> Rows:
    """The rows at the slots `windows` [B, K+n], whose `kinds` the caller has looked up."""
    steps = windows[:, stack_size - 1 : -1]
    extras = store[EXTRAS][steps] if EXTRAS in store else None
    observations = store["observation"][windows]
    return Rows(observations, store["action"][steps], store["reward"][steps], extras, kinds)


def gather(
    store: Mapping[str, Any],
    windows: np.ndarray,
    stack_size: int,
    gamma: float,
    kinds: np.ndarray | None = None,
) -> Any:
    """Builds the named tuple of transitions whose windows are the slots [B, K+n].

    Given the `kinds` of those slots, a return ends early at a truncation. The tuple then ends
    with each transition's `discount`.
    """
    rows = np.arange(len(windows))
    slots = windows[:, stack_size - 1]
    steps = windows[:, stack_size - 1 : -1]
    horizon = steps.shape[1]

    terminals = store["terminal"][steps] != 0
    ends = terminals if kinds is None else terminals | (kinds[:, stack_size:] == FINAL)
    lengths = np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, horizon)
    is_terminal = terminals[rows, lengths - 1]
    next_slots = windows[rows, stack_size - 1 + lengths]
    discounts = [] if kinds is None else [(~is_terminal * gamma**lengths).astype(np.float32)]

    rewards = store["reward"][steps]
    rewards[np.arange(horizon) >= lengths[:, None]] = 0
    returns = np.einsum("bn...,n->b...", rewards, gamma ** np.arange(horizon))

    # Both stacks come from one read, so that a compressed block is decoded once.
    next_windows = windows[rows[:, None], lengths[:, None] + np.arange(stack_size)]
    frames = store["observation"][np.hstack([windows[:, :stack_size], next_windows])]

    extras = tuple(name for name in store if name not in BUILT_IN_COLUMNS)
    return _batch_type(extras, kinds is not None)(
        np.moveaxis(frames[:, :stack_size], 1, -1),
        store["action"][slots],
        returns.astype(np.promote_types(rewards.dtype, np.float32)),
        np.moveaxis(frames[:, stack_size:], 1, -1),
        store["action"][next_slots],
        store["reward"][next_slots],
        is_terminal.astype(store["terminal"].dtype),
        slots,
        *(store[name][at] for name in extras for at in (slots, next_slots)),
        *discounts,
    )


@functools.cache
def _batch_type(extras: tuple[str, ...], has_discount: bool) -> Any:
    fields = [prefix + name for prefix in ("", "next_") for name in ("state", "action", "reward")]
    fields += ["terminal", "indices"]
    fields += [prefix + name for name in extras for prefix in ("", "next_")]
    return collections.namedtuple("TransitionBatch", fields + ["discount"] * has_discount)
