"""Mistakes that a user can put right. The commands print them without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Its message names the cause, the file or binding, and the fix."""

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
