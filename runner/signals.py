"""Turns the signals that ask a run to stop into a flag, which the runner reads between rounds."""

import signal
import threading
from types import FrameType
from typing import Any, NoReturn

_NAMES = ("SIGTERM", "SIGUSR1", "SIGINT")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class StopSignals:
    """Until `defer` is called there is nothing to save, and a signal stops the process at once."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._deferring = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            self._previous = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def defer(self) -> None:
        self._deferring = True

    def stop(self) -> NoReturn:
        """Leaves with the status that a shell gives to the signal."""
        if self.received in (None, signal.SIGINT):
            raise KeyboardInterrupt
        raise SystemExit(128 + self.received)

    def _handle(self, number: int, _: FrameType | None) -> None:
        is_second_ctrl_c = number == self.received == signal.SIGINT
        self.received = signal.Signals(number)
        if is_second_ctrl_c or not self._deferring:
            self.stop()
