"""Measures the time that a run spends in each part of its work."""

import contextlib
import time
from collections.abc import Iterator

# A chunk is one program that acts, steps the emulators and, with a store on the device, learns.
PARTS = ("emulator", "acting", "replay", "learning", "chunk")


class Stopwatch:
    """Time goes to the innermost part that is open, so no second is counted twice."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self._open: list[str] = []
        self._since = 0.0

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        self._charge()
        self._open.append(part)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def take(self) -> dict[str, float]:
        """The seconds of each part since the last call."""
        seconds, self.seconds = self.seconds, dict.fromkeys(PARTS, 0.0)
        return seconds

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._open:
            self.seconds[self._open[-1]] += now - self._since
        self._since = now
