"""The names by which an Atari game can be asked for."""

import re

import gymnasium
from ale_py import roms
from ale_py.registration import rom_id_to_name

from replay.errors import SettingError, suggestion

ROM_IDS = {rom_id_to_name(rom): rom for rom in roms.get_all_rom_ids()}
_TWO_PLAYER_GAMES = ("Combat", "Joust", "MazeCraze", "Warlords")  # Loading one ends the process.


def find_game(name: str) -> str | None:
    """MsPacman, for any of `MsPacman`, `ms_pacman` and `ALE/MsPacman-v5`."""
    bare = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d$|[\W_]", "", name.lower())
    return next((game for game in ROM_IDS if game.lower() == bare), None)


def same_game(name: str, other: str) -> bool:
    """For Gymnasium ids too, whatever their versions."""
    first, second = (find_game(n) or n.rsplit(":")[-1].split("-v")[0] for n in (name, other))
    return first == second


def game_named(name: str) -> str:
    game = find_game(name)
    if game is None:
        hint = suggestion(name, ROM_IDS)
        if name in gymnasium.registry:
            hint = " For a Gymnasium environment, start from dqn_cartpole.gin."
        raise SettingError(f"There is no Atari game called {name!r}.{hint}")
    if game in _TWO_PLAYER_GAMES:
        raise SettingError(f"{game} needs two players, so an agent cannot play it alone.")
    return game
