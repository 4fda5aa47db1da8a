"""Datasets from saved weights."""

import json
import signal
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest

from agents.stores.host_replay import HostReplay
from replay.fixed_replay_buffer import FixedReplayBuffer
from runner import collect, export, train
from runner.run_experiment import load_agent
from tests.helpers import cartpole_flags, metrics, train_cartpole
from tests.runner.analysis.helpers import analyse
from tests.runner.analysis.test_dopamine_runs import cartpole, write_checkpoint


def episodes(folder):
    options = {"observation_dtype": np.float32, "num_buffers": 99}
    return list(FixedReplayBuffer(f"{folder}/replay", None, (4,), 1, 9999, 1, **options).episodes())


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    run = train_cartpole(tmp_path_factory.mktemp("run"), "Runner.max_steps_per_episode = 12")
    return [f"--checkpoint_dir={run}", "--num_envs=2", "--epsilon=0.5"]


def test_it_holds_real_steps_of_that_policy_and_resumes_exactly(flags):
    assert collect.main([*flags, "--steps=800", "--out=whole"]) == 0
    assert collect.main([*flags, "--steps=100", "--out=parts"]) == 0
    observe = HostReplay.add

    def signalling(*arguments):
        observe(*arguments)
        signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(HostReplay, "add", signalling), pytest.raises(SystemExit):
        collect.main([*flags, "--steps=800", "--out=parts"])
    assert collect.main([*flags, "--steps=800", "--out=parts"]) == 0
    whole = episodes("whole")
    np.testing.assert_equal([tuple(each) for each in episodes("parts")], list(map(tuple, whole)))
    assert sum(len(episode.actions) for episode in whole) == 800

    cartpole = gymnasium.make("CartPole-v1").unwrapped
    for observations, actions, *_ in whole:
        for before, action, after in zip(observations, actions, observations[1:], strict=False):
            cartpole.state, cartpole.steps_beyond_terminated = before, None
            np.testing.assert_allclose(cartpole.step(action)[0], after, atol=1e-5)
    agent = load_agent(flags[0].split("=")[1])
    states = np.concatenate([each.observations[: len(each.actions)] for each in whole])
    greedy = agent.inspect(agent.learner.params, states[..., None]).outputs.argmax(axis=1)
    taken = np.concatenate([episode.actions for episode in whole])
    assert np.mean(greedy == taken) == pytest.approx(0.75, abs=0.05)


def test_it_refuses_to_mix_datasets(flags, capsys):
    assert collect.main([*flags, "--steps=4", "--out=data"]) == 0
    described = Path("data/dataset.json").read_text()
    assert json.loads(described)["run"] == "dqn_cartpole/CartPole-v1/seed_0"
    assert '"/' not in described
    assert collect.main([*flags, "--steps=8", "--out=data", "--epsilon=0.1", "--iteration=0"]) == 1
    assert "epsilon: was 0.5, is now 0.1" in capsys.readouterr().err
    assert collect.main([*flags, "--steps=4", flags[0].replace("checkpoint_dir", "out")]) == 1
    assert collect.main([*flags, "--steps=4", "--out=more", "--epsilon=lots"]) == 1
    errors = capsys.readouterr().err
    assert "holds other files" in errors
    assert "must be a number from 0 to 1" in errors


@pytest.mark.slow
def test_offline_training_analysis_and_export_read_it(flags):
    assert collect.main([*flags, "--steps=600", "--out=data"]) == 0
    assert train.main([*cartpole_flags("offline"), "--replay_dir=data"]) == 0
    assert metrics("offline")[-1]["updates"] == 75
    assert np.isfinite(analyse("offline", "--replay_dir=data")["features.npy"]).all()
    assert export.main(["--replay_dir=data", "--out=shards"]) == 0


@pytest.mark.slow
def test_dopamines_agent_plays_too(capsys):
    write_checkpoint(3, cartpole(2))
    flags = ["--checkpoint_dir=run", "--steps=40", "--out=data"]
    assert collect.main(flags) == 1
    assert "Name it with --game" in capsys.readouterr().err
    assert collect.main([*flags, "--game=CartPole-v1"]) == 0
    assert sum(len(episode.actions) for episode in episodes("data")) == 40
