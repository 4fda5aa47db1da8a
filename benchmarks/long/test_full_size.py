"""The slow tests' checks on every preset, game and notebook as it is shipped."""

import pytest
from ale_py import roms

from tests import test_notebooks
from tests.runner import test_presets
from tests.runner.envs import test_every_game


@pytest.mark.parametrize("preset", test_presets.PRESETS)
def test_a_shipped_preset_resumes_and_is_evaluated_and_analysed(preset, monkeypatch, capsys):
    """On a CPU, bbf.gin alone takes about 100 minutes."""
    test_presets.check_full_cycle(preset, [], monkeypatch, capsys)


@pytest.mark.parametrize("kind", test_presets.KINDS)
def test_each_kind_learns_cartpole(kind):
    test_presets.check_learns_cartpole(kind)


@pytest.mark.parametrize("game", roms.get_all_rom_ids())
def test_a_game_is_played_saved_and_resumed_or_refused(game, capsys):
    test_every_game.check_game(game, capsys)


@pytest.mark.parametrize("name", test_notebooks.SMALL)
def test_a_notebook_runs_from_top_to_bottom(name, installed):
    assert f"{installed}/runner/__init__.py" in test_notebooks.execute(name, "", times=1)
