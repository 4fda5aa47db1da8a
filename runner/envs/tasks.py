"""The tasks that a run cycles through. The task in force decides which game a new environment is.

It is a context variable and no gin binding, so that it reaches through a user's wrappers and gin
scopes, and affects only one thread.
"""

import contextlib
import contextvars
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from replay.errors import SettingError

VARIANT = ("mode", "difficulty")
_OPTION = r"\s*(mode|difficulty)\s*=\s*([0-9]{1,9})\s*"


class Task(NamedTuple):
    game: str
    mode: int | None = None
    difficulty: int | None = None
    among_other_games: bool = False  # The games then need one set of actions.

    @property
    def label(self) -> str:
        """The task as `Runner.tasks` spells it, such as "Freeway:mode=3"."""
        options = {name: getattr(self, name) for name in VARIANT}
        given = ",".join(f"{name}={value}" for name, value in options.items() if value is not None)
        return f"{self.game}:{given}" if given else self.game


_in_force: contextvars.ContextVar[Task | None] = contextvars.ContextVar("task", default=None)


def parse(texts: Sequence[str]) -> list[Task]:
    """Parses a list of tasks such as ['Boxing', 'Freeway:mode=3,difficulty=1']."""
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise SettingError(f"The tasks are {texts!r}, and must be a list such as ['Boxing'].")
    found = list(map(_one, texts))
    games = {re.sub(r"[\W_]", "", task.game.lower()) for task in found}
    return [task._replace(among_other_games=len(games) > 1) for task in found]


def of_protocol(protocol: Mapping[str, Any]) -> Task:
    """The task that the protocol in a run.json describes."""
    return Task(str(protocol["game"]), protocol.get("mode"), protocol.get("difficulty"))


def game_of(label: str) -> str:
    """The game in a `Task.label`. A user's environment may have any name, colons and all."""
    return re.split(":(?:mode|difficulty)=", label)[0]


def _one(text: str) -> Task:
    game, _, options = text.rpartition(":") if "=" in text else (text, "", "")
    matches = [re.fullmatch(_OPTION, option) for option in options.split(",") if options]
    values = {match[1]: int(match[2]) for match in matches if match}
    if not game.strip() or len(values) < len(matches):
        raise SettingError(
            f"The task {text!r} must be like 'Boxing' or 'Freeway:mode=3,difficulty=1'."
        )
    return Task(game.strip(), values.get("mode"), values.get("difficulty"))


@contextlib.contextmanager
def in_force(task: Task | None) -> Iterator[None]:
    token = _in_force.set(task)
    try:
        yield
    finally:
        _in_force.reset(token)


def current() -> Task | None:
    return _in_force.get()


def game_or(bound: str | None) -> str | None:
    return task.game if (task := current()) else bound


def games_differ() -> bool:
    return bool((task := current()) and task.among_other_games)
