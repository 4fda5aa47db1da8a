"""Checks and signal handlers for the seconds that a command spends importing JAX."""

import importlib.util
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

INTERRUPTED = 128 + signal.SIGINT


def refuse_namesakes() -> None:
    """Refuses to start if a user's own `agents/` or `replay.py` hides Levodopa's package."""
    home = Path(__file__).resolve().parent.parent
    for package in ("agents", "replay"):
        spec = importlib.util.find_spec(package)
        if spec and spec.origin and Path(spec.origin).resolve().parent != home / package:
            # Under `python -m`, exit with the message alone.
            error = SystemExit if sys.argv[:1] == ["-m"] else ImportError
            raise error(
                f"{spec.origin} hides Levodopa's package `{package}`. "
                "Rename it, or work from another directory."
            )


def leave_on_ctrl_c() -> None:
    """Makes Ctrl-C end a command without a traceback, until `imports_are_done` is called."""
    if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave)


def imports_are_done() -> None:
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = _exit_on_dropped_signal


def _is_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module.
        return bool(re.fullmatch(r"(-\w*m)?runner\.\w+", sys.orig_argv[-len(sys.argv)]))
    return Path("".join(sys.argv[:1])).name in ("levodopa", "levodopa.exe")


def _leave(*_: object) -> NoReturn:
    os._exit(INTERRUPTED)


def _exit_on_dropped_signal(unraisable: Any) -> None:
    """Exits if a signal's exception was dropped, as it is in JAX's garbage-collection callback."""
    match unraisable.exc_value:
        case KeyboardInterrupt():
            _leave()
        case SystemExit(code=int(status)):
            os._exit(status)
    sys.__unraisablehook__(unraisable)
