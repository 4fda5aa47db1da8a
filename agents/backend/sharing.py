"""Lets runs that differ only in their seed trace, compile and measure each thing once."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")


class Shared:
    """A cache that the seeds of a pack share. Nothing that depends on a seed may go in."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def get(self, name: Hashable, make: Callable[[], _T]) -> _T:
        if name not in self._made:
            self._made.setdefault(name, make())  # If two threads race, the first result stays.
        return self._made[name]

    def clear(self) -> None:
        self._made.clear()


_current: contextvars.ContextVar[Shared | None] = contextvars.ContextVar("shared", default=None)


@contextlib.contextmanager
def among_seeds() -> Iterator[Shared]:
    """Opens a cache for the runs built in the block, which may differ only in their seed."""
    token = _current.set(shared := Shared())
    try:
        yield shared
    finally:
        _current.reset(token)


def current() -> Shared | None:
    return _current.get()


def once(shared: Shared | None, name: Hashable, make: Callable[[], _T]) -> _T:
    return shared.get(name, make) if shared else make()
