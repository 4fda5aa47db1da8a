"""Runs that are killed twenty times, in every combination, equal unbroken ones."""

import pytest

from tests.runner.training.test_kill import PACKS, check, check_pack, settings


@pytest.mark.parametrize("num_envs", [1, 8])
@pytest.mark.parametrize("game", ["Qbert", "Breakout"])
@pytest.mark.parametrize("location", ["device", "host"])
def test_twenty_kills(location, game, num_envs):
    preset, agent = (
        ("rainbow.gin", "RainbowAgent")
        if (game == "Qbert") == (num_envs == 8)
        else ("dqn.gin", "DQNAgent")
    )
    bindings = [*settings(agent, game, num_envs, 1200), f"{agent}.update_period = 8"]
    bindings.append(f"Runner.replay_location = '{location}'")
    assert check(preset, bindings, kills=20, seed=num_envs) >= 3


@pytest.mark.parametrize("preset", PACKS)
def test_twenty_kills_of_a_pack_of_five(preset):
    check_pack(preset, kills=20)
