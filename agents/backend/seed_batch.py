"""Joins the calls that the threads of several seeds make to one program into one `vmap`."""

import dataclasses
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(eq=False)
class Call:
    """One seed's call of `program(static, state, *others, request)`, which uses up `state`."""

    program: Callable[..., Any]  # Compiled for arguments that have a leading axis of seeds.
    static: Hashable
    arguments: tuple[Any, ...]  # The state, the others and the request.
    idle_request: Callable[[], Any]  # Makes a request for nothing, for a seed that is absent.
    rank: Any  # Of calls that cannot go together, the one with the lowest rank goes first.
    result: Any = None
    error: BaseException | None = None
    seconds: float | None = None  # The time that the whole batch took, once it is done.

    def goes_with(self, other: "Call") -> bool:
        mine, theirs = (jax.tree.map(np.shape, call.arguments) for call in (self, other))
        return (self.program, self.static, mine) == (other.program, other.static, theirs)


class SeedBatch:
    """A batch with a lane for each of `seeds`, of which those that are `present` have a thread.

    A program runs once every seed that is present waits for one. It always runs at the full width,
    so that a seed's bits do not depend on which others are there. Between calls each seed has its
    own state, as it does alone.
    """

    def __init__(self, seeds: list[int], present: Iterable[int]) -> None:
        self.seeds, self.width, self._present = seeds, len(seeds), set(map(seeds.index, present))
        self._waiting: dict[int, Call] = {}
        self._changed = threading.Condition()

    def run(self, lane: int, call: Call) -> Any:
        """Waits for the other seeds, and returns this one's result."""
        with self._changed:
            self._waiting[lane] = call
            while call.seconds is None:
                if len(self._waiting) < len(self._present):
                    self._changed.wait()
                    continue
                calls, started = self._next_calls(), time.perf_counter()
                first = next(iter(calls.values()))
                try:
                    _hand_out(first.program(first.static, *self._stacked(calls)), calls)
                except BaseException as error:
                    for each in calls.values():
                        each.error = error
                seconds = time.perf_counter() - started
                for each in calls.values():
                    each.seconds = seconds
                self._changed.notify_all()
        if call.error:
            raise call.error
        return call.result

    def leave(self, lane: int) -> None:
        """Lets the other seeds go on without this one."""
        with self._changed:
            self._present.discard(lane)
            self._changed.notify_all()

    def _next_calls(self) -> dict[int, Call]:
        """Takes the call with the lowest rank, and all that can go with it."""
        first = min(self._waiting.values(), key=lambda call: call.rank)
        lanes = [lane for lane, call in self._waiting.items() if call.goes_with(first)]
        return {lane: self._waiting.pop(lane) for lane in lanes}

    def _stacked(self, calls: dict[int, Call]) -> Any:
        lanes = {lane: call.arguments for lane, call in calls.items()}
        some = next(iter(calls.values()))
        idle = (*some.arguments[:-1], some.idle_request()) if len(lanes) < self.width else None
        stacked = _stack([lanes.get(lane, idle) for lane in range(self.width)])
        for array in jax.tree.leaves([state for state, *_ in lanes.values()]):
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.delete()  # Or the replays would be held three times over.
        return stacked


def _hand_out(results: Any, calls: dict[int, Call]) -> None:
    for lane, call in calls.items():
        call.result = _take(results, np.int32(lane))
    jax.block_until_ready([call.result for call in calls.values()])


@jax.jit
def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


@jax.jit
def _take(stacked: Any, lane: jax.Array) -> Any:
    return jax.tree.map(lambda array: array[lane], stacked)


@dataclasses.dataclass(frozen=True)
class Lane:
    """A seed's place in a batch."""

    batch: SeedBatch
    index: int
