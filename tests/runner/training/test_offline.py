import collections
import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

from replay.circular_replay_buffer import ReplayBuffer
from replay.fixed_replay_buffer import FixedReplayBuffer
from runner import export, train
from tests.helpers import (
    assert_same_outcome,
    cartpole_flags,
    metrics,
    stop_at,
    train_cartpole,
    training_flags,
)
from tests.runner.analysis.helpers import analyse

KEPT = ["Runner.keep_replay = True", "ReplayBuffer.replay_capacity = 90", "Runner.num_envs = 3"]
KEPT += ["DQNAgent.stack_size = 2", "Runner.max_steps_per_episode = 10"]


@pytest.fixture
def data():
    """A run with several environments, truncations and a ring that wraps; and its shards."""
    train_cartpole("data", *KEPT)
    assert export.main(["--replay_dir=data", "--out=shards", "--shard_rows=60"]) == 0


def offline(folder, *bindings, source="shards", agent="dqn"):
    flags = cartpole_flags(folder, "OfflineData.num_buffers = 2", *bindings, agent=agent)
    return train.main([*flags, f"--replay_dir={source}"])


def transitions(folder, horizon, **options):
    replay = FixedReplayBuffer(
        folder, None, (4,), 2, 999, 1, horizon, 0.9, np.float32, num_buffers=99, **options
    )
    batch = replay.sample_transition_batch(indices=replay.valid_indices)
    batch.next_state[batch.terminal != 0] = 0
    columns = (batch.state, batch.action, batch.reward, batch.next_state, batch.terminal)
    return collections.Counter(
        b"".join(map(np.ndarray.tobytes, map(np.array, row))) for row in zip(*columns, strict=True)
    )


@pytest.mark.parametrize("horizon", [1, 3])
def test_exported_shards_hold_the_same_transitions(data, horizon):
    assert transitions("shards", horizon) == transitions("data/replay", horizon)
    assert transitions("shards", horizon).total() > 200


def test_a_replay_that_has_lost_its_beginning_is_exported_as_it_is():
    train_cartpole("data", *KEPT[1:])
    assert not Path("data/replay/segment.0.safetensors").exists()
    assert export.main(["--replay_dir=data", "--out=shards"]) == 0
    assert transitions("shards", 1) == transitions("data/replay", 1)


def test_exported_atari_shards_have_dopamines_names_shapes_and_types(capsys):
    collect = [
        "Runner.num_iterations = 1",
        "Runner.training_steps = 40",
        "Runner.evaluation_steps = 0",
    ]
    collect += ["Runner.max_steps_per_episode = 40", "NatureNetwork.hidden_units = 1"]
    assert train.main(training_flags("dqn.gin", "data", collect)) == 0
    assert export.main(["--replay_dir=data", "--out=shards"]) == 0
    expected = {
        "$store$_observation": ((44, 84, 84), np.uint8),
        "$store$_action": ((44,), np.int32),
        "$store$_reward": ((44,), np.float32),
        "$store$_terminal": ((44,), np.uint8),
        "add_count": ((), np.int64),
        "invalid_range": ((5,), np.int64),
    }
    for name, layout in expected.items():
        with gzip.open(f"shards/{name}_ckpt.0.gz") as file:
            array = np.load(file)
        assert (array.shape, array.dtype) == layout
    buffer = ReplayBuffer((84, 84), 4, 44, 1)
    buffer.load("shards", 0)
    assert buffer.count_transitions() == 40
    assert export.main(["--replay_dir=data", "--out=shards"]) == 1
    assert "already holds shards" in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["shards", "data/replay"])
def test_a_fraction_is_a_fixed_part_of_the_data(data, folder):
    part, whole = transitions(folder, 1, fraction=0.5), transitions(folder, 1)
    assert part < whole
    assert 0.35 < part.total() / whole.total() < 0.55


@pytest.mark.parametrize(("source", "agent"), [("shards", "rainbow"), ("data", "dqn")])
def test_it_resumes_exactly_and_is_analysed_on_its_dataset(data, source, agent, monkeypatch):
    extras = ["Runner.interventions = [@ReDo]", "ReDo.period = 70"]
    extras.append("Runner.diagnostics = [@feature_diagnostics]")
    assert offline("unbroken", *extras, source=source, agent=agent) == 0
    rows = metrics("unbroken")
    assert [(row["updates"], row["train_average_return"]) for row in rows] == [
        (25, None),
        (50, None),
        (75, None),
    ]
    assert all(row["eval_average_return"] for row in rows)
    for step in (4, 148, 200):
        with stop_at(step):
            offline("stopped", *extras, source=source, agent=agent)
    shutil.move(source, "moved")
    assert offline("stopped", *extras, source="moved", agent=agent) == 0
    assert_same_outcome("stopped", "unbroken")
    monkeypatch.setattr("runner.analysis.plot.save", lambda *_: None)
    assert len(analyse("stopped").column("coherence")) == 4


def test_a_dataset_that_has_changed_is_refused(data, capsys):
    assert offline("run", "Runner.num_iterations = 1") == 0
    rewards = Path("shards/$store$_reward_ckpt.2.gz")
    with gzip.open(rewards) as file:
        values = np.load(file)
    with gzip.open(rewards, "wb") as file:
        np.save(file, 2 * values)
    assert offline("run") == 1
    assert "has changed since the run started: shard 2 is" in capsys.readouterr().err
    assert train.main(cartpole_flags("run", "Runner.replay_dir = None")) == 1
    assert "offline" in capsys.readouterr().err
    assert len(metrics("run")) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gin_files=offline_dqn.gin"], "Name the data with --replay_dir"),
        (["--gin_files=dqn_cartpole.gin", "--replay_dir=absent"], "no replay directory"),
        (["--gin_files=ppo_cartpole.gin", "--replay_dir=data"], "cannot train offline"),
        (
            ["--gin_files=dqn_cartpole.gin", "--replay_dir=data", "--game=Acrobot-v1"],
            "holds CartPole",
        ),
        (
            ["--gin_files=dqn_cartpole.gin", "--replay_dir=shards", "--game=Acrobot-v1"],
            "shape (4,)",
        ),
    ],
)
def test_mistakes(data, flags, message, capsys):
    assert train.main([*flags, "--base_dir=run"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.slow
def test_each_offline_agent_learns_cartpole_from_a_kept_replay():
    collect = [
        "Runner.keep_replay = True",
        "Runner.evaluation_steps = 0",
        "DQNAgent.epsilon_train = 0.3",  # Plain DQN overrates the actions that narrow data lacks.
        "MLPNetwork.hidden_units = 128",
    ]
    assert train.main(training_flags("dqn_cartpole.gin", "data", collect)) == 0
    for preset, owner in [("dqn", "DQNAgent"), ("rem", "REMAgent"), ("cql", "QuantileAgent")]:
        # With the online presets' 100, REM's values diverge.
        bindings = [f"{owner}.network = @MLPNetwork", f"{owner}.target_update_period = 1000"]
        bindings += ["MLPNetwork.hidden_units = 128", "OfflineData.fraction = 1.0"]
        bindings += ["ReplayBuffer.batch_size = 32", "Runner.successful_score = 150"]
        best = []
        for seed in range(3):
            flags = training_flags(f"offline_{preset}.gin", f"{preset}{seed}", bindings)
            flags += ["--gin_files=base/cartpole.gin", "--replay_dir=data", f"--seed={seed}"]
            assert train.main(flags) == 0
            best.append(max(row["eval_average_return"] for row in metrics(f"{preset}{seed}")))
        print(preset, best)
        assert sum(score >= 150 for score in best) >= 2
