"""Saves and restores gin's bindings, so that code which is traced later sees those of its run."""

import contextlib
from collections.abc import Iterator
from typing import Any

from gin import config

# (scope, full name of a configurable) -> parameter -> value. Gin's own functions give only text.
Table = dict[tuple[str, str], dict[str, Any]]

bound: Table = config._CONFIG


class Snapshot:
    """A copy of gin's bindings as they are now."""

    def __init__(self) -> None:
        self._bound = {key: dict(values) for key, values in bound.items()}

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Gives gin the copied bindings inside the block, and its earlier ones afterwards."""
        outer = type(self)()
        self._apply()
        try:
            yield
        finally:
            outer._apply()

    def _apply(self) -> None:
        # The table is never emptied, since the other seeds of a pack may be reading it.
        bound.update({key: dict(values) for key, values in self._bound.items()})
        for key in bound.keys() - self._bound.keys():
            bound.pop(key, None)
