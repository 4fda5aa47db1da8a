"""The compressed replay in the host's memory, which gets every training step and is saved."""

from typing import Any

import jax
import numpy as np

from agents import spaces
from agents.stores.window import Step
from replay.circular_replay_buffer import ReplayBuffer, ReplayElement
from replay.core import records
from replay.core.transitions import EXTRAS, PADDING, TERMINAL, Rows


def columns(frame: Any, step: Step) -> dict[str, Any]:
    """The arguments that give a `ReplayBuffer` columns for such frames and for one such step.

    A pytree of several arrays makes one column of records.
    """
    shape, dtype = records.layout(spaces.by_name(frame))
    action_shape, action_dtype = records.layout(spaces.by_name(step.action))
    extras = ReplayElement(EXTRAS, *records.layout(spaces.by_name(step.extras)))
    return {
        "observation_shape": shape,
        "observation_dtype": dtype,
        "action_shape": action_shape,
        "action_dtype": action_dtype,
        "extra_storage_types": [extras] if jax.tree.leaves(step.extras) else [],
    }


class HostReplay:
    """Translates between the pytrees of steps and the columns of a `ReplayBuffer`.

    `example` is a step of one environment, which gives the pytrees their structure.
    """

    def __init__(self, buffer: ReplayBuffer, example: Step) -> None:
        self.buffer, self.example = buffer, example
        self._rows_seen = buffer.add_count

    @property
    def was_changed(self) -> bool:
        """Whether a user has added rows to the buffer, which a store on the device lacks."""
        return self.buffer.add_count != self._rows_seen

    def add(self, steps: Step, last_frame: Any) -> None:
        """Appends steps [T, N] whose observations are single frames.

        Only the last step can be truncated, and `last_frame` [N, ...] is what it led to.
        """
        arrays = [_column(steps.observation), _column(steps.action), steps.reward, steps.terminal]
        if EXTRAS in self.buffer.row_store.columns:
            arrays.append(_column(steps.extras))
        self.buffer.add_steps(*arrays)
        self.truncate(steps.truncated[-1], last_frame)

    def add_rows(self, rows: Rows, added: np.ndarray) -> None:
        """Appends `added` [N] rows to each environment, of which `rows` has those that fit."""
        frames = np.array(_column(rows.observation, 1))
        frames[rows.kinds == PADDING] = np.zeros((), frames.dtype)  # A ring leaves them unwritten.
        arrays = [frames, _column(rows.action, 1), rows.reward, rows.kinds == TERMINAL]
        if EXTRAS in self.buffer.row_store.columns:
            arrays.append(_column(rows.extras, 1))
        self.buffer.add_rows(arrays, rows.kinds, added)
        self._rows_seen += int(added.sum())

    def truncate(self, is_cut: np.ndarray, last_frame: Any) -> None:
        """Ends the episodes that `is_cut` [N] marks with their `last_frame` [N, ...]."""
        for env in np.flatnonzero(is_cut).tolist():
            frame = jax.tree.map(lambda frames, env=env: frames[env], last_frame)
            self.buffer.truncate(_column(frame, 0), stream=env)
        self._rows_seen = self.buffer.add_count


def steps_between(
    first: Any, action: Any, following: Any, *scalars: np.ndarray, extras: Any = ()
) -> tuple[Step, Any]:
    """The arguments of `HostReplay.add` for T steps that start from the frames `first` [N, ...].

    `following` [T, N, ...] are the frames that the actions led to. `scalars` are the rewards, the
    terminal flags and the truncations.
    """
    acted_on = jax.tree.map(lambda a, b: np.concatenate([a[None], b[:-1]]), first, following)
    last = jax.tree.map(lambda frames: frames[-1], following)
    return Step._make([acted_on, action, *scalars, extras]), last


def as_trees(rows: Rows, example: Step) -> Rows:
    """Turns the columns of rows, from a replay or a dataset, into pytrees like `example`'s."""
    return rows._replace(
        observation=tree_of(rows.observation, example.observation),
        action=tree_of(rows.action, example.action),
        extras=() if rows.extras is None else tree_of(rows.extras, example.extras),
    )


def tree_of(column: np.ndarray, like: Any) -> Any:
    return spaces.from_names(records.split(column), like)


def _column(tree: Any, leading_axes: int = 2) -> np.ndarray:
    return records.join(spaces.by_name(tree), leading_axes)
