"""Beside the real Dopamine, whose interpreter DOPAMINE_PYTHON names."""

import pickle
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from agents import DQNAgent, RainbowAgent, xla
from agents.protocols import Transitions
from runner import train
from runner.envs import stacked_atari_environment
from runner.envs.atari_lib import create_atari_environment
from tests.analysis.helpers import analyse
from tests.helpers import training_flags

pytestmark = pytest.mark.slow

THEIR_LAYERS = {
    "conv_0": "Conv_0",
    "conv_1": "Conv_1",
    "conv_2": "Conv_2",
    "dense_0": "Dense_0",
    "head": "Dense_1",
}


@pytest.fixture
def dopamine(dopamine_python, tmp_path):
    def run(task, *arguments, folder=tmp_path):
        script = Path(__file__).with_name("dopamine_side.py")
        done = subprocess.run(
            [dopamine_python, script, task, folder, *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]

    return run


@pytest.mark.parametrize("game", ["Pong", "Breakout", "Qbert", "Seaquest", "MsPacman"])
def test_same_pixels(dopamine, game):
    dopamine("pixels", game, "5")
    theirs = np.load("pixels.npz")
    env = create_atari_environment(game)
    frames = [env.reset(seed=5)[0]]
    for action, their_reward, their_done in theirs["steps"]:
        frame, reward, done, *_ = env.step(int(action))
        assert (reward, done) == (their_reward, their_done)
        frames.append(env.reset()[0] if done else frame)
    np.testing.assert_array_equal(frames, theirs["frames"])
    assert theirs["steps"][:, 2].any()


@pytest.mark.parametrize(("name", "agent_type"), [("dqn", DQNAgent), ("rainbow", RainbowAgent)])
def test_same_loss_and_gradients(dopamine, name, agent_type):
    rng, env = np.random.default_rng(0), stacked_atari_environment("Pong")
    env.reset(seed=0)
    stacks = np.array([env.step(action)[0] for action in rng.integers(6, size=128)])
    agent = agent_type(num_actions=6)
    online, target = (
        jax.tree.map(
            lambda x: x + rng.normal(0, 0.01, x.shape).astype(np.float32), agent.learner.weights()
        )
        for _ in range(2)
    )
    given = {
        "states": stacks[0::4],
        "next_states": stacks[3::4],
        "actions": rng.integers(6, size=32),
        "returns": rng.integers(-1, 2, size=32).astype(np.float32),
        "terminals": (rng.random(32) < 0.2).astype(np.uint8),
        "weights": rng.random(32, np.float32) if name == "rainbow" else np.ones(32, np.float32),
    }
    for role, params in [("online", online), ("target", target)]:
        given[role] = {"params": {THEIR_LAYERS[layer]: params[layer] for layer in params}}
    Path("given.pickle").write_bytes(pickle.dumps(given))
    dopamine("gradients", name)
    their_loss, their_gradients = pickle.loads(Path("result.pickle").read_bytes())

    discounts = np.where(given["terminals"], 0, 0.99**agent.update_horizon).astype(np.float32)
    batch = Transitions(
        given["states"], given["actions"], given["returns"], discounts, given["next_states"]
    )
    gradient = xla.jit(jax.grad(agent.learner.objective, has_aux=True))
    gradients, result = gradient(online, target, batch, given["weights"], jax.random.key(0))
    assert result.metrics["loss"] == pytest.approx(their_loss, rel=1e-5)
    for layer, parts in gradients.items():
        for part, ours in parts.items():
            theirs = their_gradients["params"][THEIR_LAYERS[layer]][part]
            np.testing.assert_allclose(
                ours, theirs, rtol=0, atol=1e-5 * min(np.abs(theirs).max(), 1)
            )


@pytest.mark.parametrize("name", ["dqn", "rainbow"])
def test_a_real_run_is_analysed_with_its_own_networks_features(dopamine, name):
    dopamine("short_run", name, folder="theirs")
    collect = [
        "Runner.num_iterations = 1",
        "Runner.training_steps = 200",
        "Runner.evaluation_steps = 0",
    ]
    assert train.main(training_flags("dqn.gin", "ours", collect)) == 0
    output = analyse("theirs", "--replay_dir=ours")
    assert output["checkpoints.npy"].tolist() == [-1, 0, 1]
    assert np.isfinite(output.column("train_average_return")[1:]).all()

    dopamine("features", name, output.folder / "states.npz", folder="theirs")
    theirs = np.load("theirs/their_features.npy")
    assert theirs.max() > 0.01
    np.testing.assert_allclose(output["features.npy"][2], theirs, atol=1e-5, rtol=0)
