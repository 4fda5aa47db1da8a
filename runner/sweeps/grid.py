"""Parses a sweep's --games and --grid."""

import hashlib
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from replay.errors import SettingError
from runner import cli
from runner.cli import MAX_RUNS
from runner.config import gin_statements
from runner.config.gin_statements import Binding
from runner.envs.game_names import find_game, states_protocol
from runner.envs.games import GAME_SETS

_LONGEST_NAME = 60
_HAVE_FLAGS = {"seed": "--seeds", "game_name": "--games", "environment_name": "--games"}


class Choice(NamedTuple):
    """One value of one --grid."""

    name: str
    binding: str
    folder: str


def games(text: str) -> list[str]:
    """The games in a list of names and names of sets, between commas."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    listed = [game for name in names for game in GAME_SETS.get(name.lower(), [name])]
    if not listed:
        raise SettingError("--games names no game.")
    return list(dict.fromkeys(g if states_protocol(g) else find_game(g) or g for g in listed))


def axes(grids: Sequence[str]) -> list[list[Choice]]:
    """Parses each `binding=[a, b]` into the list of its values."""
    found: dict[str, list[Choice]] = {}
    for text in grids:
        statements = gin_statements.read([], [text])
        binding = statements[0] if len(statements) == 1 else None
        if not isinstance(binding, Binding) or type(binding.value) is not list:
            raise SettingError(f"--grid is {text!r}, and must be like 'Runner.num_envs=[1, 8]'.")
        if not (values := binding.value):
            raise SettingError(f"--grid is {text!r}, and must be like {binding.name}=[a, b].")
        if binding.name in found:
            raise SettingError(f"Two --grid flags set {binding.name}. Make them one list.")
        if binding.parameter in _HAVE_FLAGS:
            raise SettingError(f"Vary {binding.name} with {_HAVE_FLAGS[binding.parameter]}.")
        texts = dict.fromkeys(map(repr, values))
        found[binding.name] = [
            Choice(binding.name, f"{binding.name} = {text}", _folder(binding.name, text))
            for text in texts
        ]
    return list(found.values())


def require_size(*counts: int) -> None:
    if (total := math.prod(counts)) > MAX_RUNS:
        raise SettingError(
            f"The sweep has {total:,} runs, and the limit is {MAX_RUNS:,}. Split it."
        )


def _folder(name: str, value: str) -> str:
    """The folder `name=value`, with a digest where a file's name cannot spell that."""
    if re.fullmatch(r"'[a-z_]+'|@\w+", value):
        value = value.strip("'@")
    plain = f"{name}={value}"
    safe = f"{cli.file_name(name)}={cli.file_name(f'_{value}')[1:]}"[:_LONGEST_NAME]
    return safe if safe == plain else f"{safe}_{hashlib.sha256(plain.encode()).hexdigest()[:8]}"
