"""Reads the training state of an agent that was saved in format 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from agents.protocols import NetworkOutput
from replay.circular_replay_buffer import ReplayBuffer
from replay.disk.storage import Tree


def upgraded(
    saved: Tree,
    replay: ReplayBuffer,
    forward: Callable[[np.ndarray], NetworkOutput],
    state_values: Callable[[Any], Any],
) -> Tree:
    """`saved` as a driver writes it today. One that is already comes back as it is."""
    if "slots" in saved:
        slots = saved["slots"][: 0 if replay.is_empty() else None]
        kept = {name: saved[name] for name in ("updates", "metric_sums", "metric_count")}
        rollout = _rollout(slots, replay, forward, state_values) if len(slots) else {}
        return kept | {"step": 0, "source": rollout}
    if metrics := (saved.get("in_flight") or {}).get("metrics"):  # They were added one late.
        sums = {name: saved["metric_sums"].get(name, 0) + value for name, value in metrics.items()}
        in_flight = {name: saved["in_flight"][name] for name in ("indices", "losses")}
        count = saved["metric_count"] + 1
        return saved | {"metric_sums": sums, "metric_count": count, "in_flight": in_flight}
    return saved


def _rollout(
    slots: np.ndarray,
    replay: ReplayBuffer,
    forward: Callable[[np.ndarray], NetworkOutput],
    state_values: Callable[[Any], Any],
) -> Tree:
    """The steps in `slots` [T, N] kept no outputs, and were to get those of the weights now."""
    batch = replay.sample_transition_batch(slots.size, slots.ravel())
    cursors = [replay.cursor(env) for env in range(slots.shape[1])]
    # A row between two steps is padding or a last observation, so an episode ended there.
    gaps = np.diff(np.vstack([slots, cursors]), axis=0) - 1
    is_terminal = batch.terminal.reshape(slots.shape) != 0
    ends = is_terminal | (gaps % (replay.replay_capacity // slots.shape[1]) != 0)
    outputs = forward(batch.state).outputs
    values = np.reshape(state_values(forward(batch.next_state).outputs), slots.shape)
    return {
        "outputs": outputs.reshape(*slots.shape, *outputs.shape[1:]),
        "ends": ends,
        "end_values": np.where(ends & ~is_terminal, values, 0),
    }
