"""Real processes on real Atari, killed at random, end as an unbroken run does."""

import signal
import time
from pathlib import Path

import numpy as np
import pytest

from replay import storage
from tests.helpers import assert_same_outcome, finish, metrics, start, training_flags, wait_until


def saves(run):
    return storage.numbered_files(Path(run, "checkpoints"), "state.{}.safetensors")


def is_saving(run):
    return any(Path(run).glob("[cr]*/.*.partial"))


def wait_for_a_new_save(run, process):
    """So that a kill falls in training, and not in start-up."""
    newest = max(saves(run), default=0)
    assert wait_until(lambda: max(saves(run), default=0) > newest, process), finish(process)


def check(preset, bindings, kills, seed):
    def launch(run, save_every_seconds):
        return start(
            "train",
            training_flags(
                preset, run, [*bindings, f"Runner.save_every_seconds = {save_every_seconds}"]
            ),
        )

    assert finish(launch("unbroken", 600))[0] == 0
    seconds = metrics("unbroken")[-1]["elapsed_seconds"] / kills / 3
    rng, cut_saves = np.random.default_rng(seed), 0
    for kill in range(kills):
        process = launch("killed", seconds / 2)
        wait_for_a_new_save("killed", process)
        time.sleep(rng.random() * seconds)
        if kill % 2:
            wait_until(lambda: is_saving("killed"), process)
        process.kill()
        status, errors = finish(process)
        assert (status, "Warning" in errors) == (-signal.SIGKILL, False), errors
        cut_saves += is_saving("killed")
    assert finish(launch("killed", 600))[0] == 0
    assert_same_outcome("killed", "unbroken")
    assert not is_saving("killed")

    process = launch("stopped", 600)
    wait_for_a_new_save("stopped", process)
    time.sleep(seconds)
    process.terminate()
    status, errors = finish(process)
    assert (status, "Run the same command to go on" in errors) == (128 + signal.SIGTERM, True)
    state = storage.load_tree(saves("stopped")[max(saves("stopped"))])
    assert any(
        games["lengths"].any() for p in ("training", "evaluation") if (games := state[p]["games"])
    )
    assert finish(launch("stopped", 600))[0] == 0
    assert_same_outcome("stopped", "unbroken")
    return cut_saves


def settings(agent, game, num_envs, training_steps):
    return [
        f"create_atari_environment.game_name = '{game}'",
        f"Runner.num_envs = {num_envs}",
        "Runner.num_iterations = 3",
        f"Runner.training_steps = {training_steps}",
        "Runner.evaluation_steps = 100",
        "Runner.num_eval_envs = 1",
        "ReplayBuffer.replay_capacity = 1000",
        "ReplayBuffer.batch_size = 4",
        f"{agent}.min_replay_history = 100",
        f"{agent}.target_update_period = 200",
        f"{agent}.epsilon_decay_period = 500",
        f"{agent}.epsilon_train = 0.2",
        f"{agent}.epsilon_eval = 0.2",
    ]


def test_short():
    small = ["import tests.parts", "RainbowAgent.network = @SmallNetwork"]
    check("rainbow.gin", settings("RainbowAgent", "Qbert", 2, 800) + small, kills=3, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("num_envs", [1, 8])
@pytest.mark.parametrize("game", ["Qbert", "Breakout"])
def test_twenty_kills(game, num_envs):
    preset, agent = (
        ("rainbow.gin", "RainbowAgent")
        if (game == "Qbert") == (num_envs == 8)
        else ("dqn.gin", "DQNAgent")
    )
    bindings = [*settings(agent, game, num_envs, 1500), f"{agent}.update_period = 8"]
    assert check(preset, bindings, kills=20, seed=num_envs) >= 3
