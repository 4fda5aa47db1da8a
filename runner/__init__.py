"""Levodopa's experiment runner: the commands, the loop, checkpoints and analysis."""

import importlib.util
import sys
from pathlib import Path

__version__ = "0.2.0"


def _refuse_namesakes() -> None:
    """A user's own `agents/` or `replay.py` would otherwise be imported in place of ours."""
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


_refuse_namesakes()

import replay  # noqa: E402, F401  It keeps the old names of our modules importable.
