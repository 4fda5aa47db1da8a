"""Turns the signals that ask a run to stop into a flag, which the runner reads between steps."""

import signal
import threading
from types import FrameType
from typing import Any, NoReturn


def _named(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


class StopSignals:
    """The stop signals' handler. Until `defer` there is nothing to save, so it stops at once.

    SIGUSR2 and SIGHUP are taken only if unclaimed: submitit requeues a job from its handler for
    the first, and `nohup` ignores the second.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._deferring = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            unclaimed = [
                n for n in _named("SIGUSR2", "SIGHUP") if signal.getsignal(n) == signal.SIG_DFL
            ]
            for number in _named("SIGTERM", "SIGUSR1", "SIGINT") + unclaimed:
                self._previous[number] = signal.signal(number, self._handle)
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
