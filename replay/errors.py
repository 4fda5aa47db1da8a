"""Mistakes that a user can put right. The commands print them without a traceback."""

import difflib
import importlib
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class UserError(Exception):
    """A user's mistake. Its message names the cause, the file or binding, and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        # gin appends its call stack to str(error); this stays as it was written.
        self.message = message


class SettingError(UserError, ValueError):
    """A flag, binding or argument cannot be used."""


class DamagedFileError(UserError, ValueError):
    """A file does not hold what its name promises."""


class MissingFileError(UserError, FileNotFoundError):
    """A file or directory is not there."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean …?" with the nearest known name, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def extra(module: str, name: str) -> ModuleType:
    """Imports a module that only the optional extra `name` installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise SettingError(
            f"This needs {module}. Install Levodopa with its extra: pip install '.[{name}]'."
        ) from None


def first_that_opens(
    read: Callable[[_K], _V], candidates: Sequence[_K], warn: Callable[[str], None] | None = None
) -> _V:
    """Opens the first file that is neither damaged nor missing.

    If there is none, it raises the first file's error.
    """
    failures: list[UserError] = []
    for candidate in candidates:
        try:
            result = read(candidate)
        except (DamagedFileError, MissingFileError) as error:
            failures.append(error)
            continue
        if warn:
            for failure in failures:
                warn(f"{failure.message} An earlier one is used.")
        return result
    raise failures[0]
