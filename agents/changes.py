"""Marks a setting with when its value may change: `Annotated[int, Changes.ON_RESUME]`.

The mark can go on any parameter of a configurable. An unmarked parameter follows the setting that
refers to its configurable, so a network's parameters never change because `network` does not.
Any other unmarked parameter may change on a fork.
"""

import enum
import typing
from typing import Annotated, Any


class Changes(enum.IntEnum):
    """When a stored run's setting may take another value. Each member allows more than the last."""

    NEVER = 0  # The saved state is built on it, or means something else under another value.
    ON_FORK = 1  # It alters what the run computes, but the saved state can go on under it.
    ON_RESUME = 2  # It cannot alter the iterations that have run.


def mark_of(annotation: Any) -> Changes | None:
    """The `Changes` in a parameter's annotation, or None if it has none."""
    metadata = getattr(annotation, "__metadata__", ())
    return next((item for item in metadata if isinstance(item, Changes)), None)


def without_mark(annotation: Any) -> Any:
    """A parameter's annotation as it would be without its `Changes`."""
    if mark_of(annotation) is None:
        return annotation
    kind, *metadata = (a for a in typing.get_args(annotation) if not isinstance(a, Changes))
    return Annotated[kind, *metadata] if metadata else kind
