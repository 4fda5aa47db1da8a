import collections
import gzip
import json
import shutil
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from replay.circular_replay_buffer import ReplayBuffer
from replay.disk.archive import ReplayArchive
from replay.dopamine import interchange
from replay.fixed_replay_buffer import FixedReplayBuffer
from runner import export, train
from runner.runs.checkpoints import Checkpoints
from runner.runs.run_directory import RunDirectory
from runner.training.offline import OfflineData
from tests.helpers import (
    assert_same_outcome,
    cartpole_flags,
    flip_a_bit,
    metrics,
    snapshot,
    stop_at,
    train_cartpole,
    training_flags,
)
from tests.replay.dopamine_files import write_shard
from tests.runner.analysis.helpers import analyse

KEPT = ["Runner.keep_replay = True", "ReplayBuffer.replay_capacity = 90", "Runner.num_envs = 3"]
KEPT += ["DQNAgent.stack_size = 2", "Runner.max_steps_per_episode = 10"]
PLAYED = {"frame_skip": 2, "sticky_actions": False, "frame_size": 12, "full_action_space": True}
TINY_NETWORK = ["NatureNetwork.convolutions = [(2, 4, 4)]", "NatureNetwork.hidden_units = 2"]
TINY_NETWORK += ["ReplayBuffer.replay_capacity = 100"]


@pytest.fixture(scope="module")
def kept_run(tmp_path_factory):
    return train_cartpole(tmp_path_factory.mktemp("kept") / "run", *KEPT)


@pytest.fixture
def data(kept_run):
    """A run with several environments, truncations and a ring that wraps; and its shards."""
    shutil.copytree(kept_run, "data")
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


def test_a_replay_that_has_lost_its_beginning_is_exported_as_it_is_and_not_trained_on(capsys):
    train_cartpole("data", *KEPT[1:])
    assert not Path("data/replay/segment.0.safetensors").exists()
    assert export.main(["--replay_dir=data", "--out=shards"]) == 0
    assert transitions("shards", 1) == transitions("data/replay", 1)
    assert offline("run", source="data") == 1
    assert "has only some of the run's steps" in capsys.readouterr().err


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
            "holds CartPole",
        ),
    ],
)
def test_mistakes(data, flags, message, capsys):
    assert train.main([*flags, "--base_dir=run"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_run_that_was_killed_in_mid_save_is_a_whole_dataset(data, monkeypatch, capsys):
    commit = Checkpoints.commit

    def die_before_the_second_commit(checkpoints, state, segments):
        if len(state["rows"]) == 2:
            raise SystemExit
        commit(checkpoints, state, segments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Checkpoints, "commit", die_before_the_second_commit)
        train_cartpole("killed", *KEPT)
    train_cartpole("killed", *KEPT)
    numbers = [int(path.name.split(".")[1]) for path in Path("killed/replay").iterdir()]
    assert len(numbers) <= max(numbers)
    assert export.main(["--replay_dir=killed", "--out=again", "--shard_rows=60"]) == 0
    assert "Warning" not in capsys.readouterr().err
    assert snapshot("again") == snapshot("shards")
    assert train.main([*cartpole_flags("run"), "--replay_dir=killed", "--dry_run"]) == 0


def test_observations_of_another_shape_are_refused(data, capsys):
    Path("shards/dataset.json").unlink()
    flags = ["--gin_files=dqn_cartpole.gin", "--replay_dir=shards", "--game=Acrobot-v1"]
    assert train.main([*flags, "--base_dir=run"]) == 1
    assert "shape (4,)" in capsys.readouterr().err


def delete(pattern, which=slice(None)):
    paths = sorted(Path().glob(pattern), key=lambda path: int(path.name.split(".")[-2]))
    assert paths[which]
    for path in paths[which]:
        path.unlink()


def cut_the_export_short():
    described = json.loads(Path("shards/dataset.json").read_text())
    Path("shards/dataset.json").write_text(json.dumps(described | {"shards": None}))


@pytest.mark.parametrize(
    ("source", "spoil", "message"),
    [
        ("data", lambda: delete("data/replay/segment.0.*"), "lacks segment.0."),
        ("data", lambda: delete("data/replay/segment.2.*"), "lacks segment.2."),
        ("data", lambda: delete("data/replay/segment.*", slice(-1, None)), "lacks segment."),
        ("data", lambda: flip_a_bit(Path("data/replay/segment.3.safetensors")), "3.safetensors is"),
        ("shards", lambda: delete("shards/*_ckpt.0.gz"), "lacks shard 0."),
        ("shards", lambda: delete("shards/*reward_ckpt.3.gz"), "lacks $store$_reward_ckpt.3.gz"),
        ("shards", lambda: flip_a_bit(Path("shards/$store$_observation_ckpt.4.gz")), "or damaged"),
        ("shards", cut_the_export_short, "did not finish"),
    ],
)
def test_missing_or_damaged_data_is_refused_before_anything_is_written(
    data, source, spoil, message, capsys
):
    spoil()
    assert offline("run", source=source) == 1
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_shards_with_a_gap_are_trained_on_only_when_they_are_named(data, capsys):
    Path("shards/dataset.json").unlink()
    delete("shards/*_ckpt.1.gz")
    assert offline("run") == 1
    assert "lacks shard 1. Restore it, or name" in capsys.readouterr().err
    assert offline("run", "OfflineData.shards = [0, 2]", "Runner.num_iterations = 1") == 0
    replay = FixedReplayBuffer("shards", [0, 2], (4,), 1, 999, 1, 1, 1, np.float32, num_buffers=2)
    assert f"on {replay.count_transitions()} transitions" in capsys.readouterr().err


@pytest.mark.parametrize("save_every_seconds", [0, 999])
def test_nothing_that_was_learnt_from_a_damaged_large_shard_is_kept(
    save_every_seconds, monkeypatch, capsys
):
    """The checksum's verdict comes only once somebody waits for it."""
    write_shard(Path("shards"), 0, np.random.default_rng(0).random((4000, 4), np.float32))
    flip_a_bit(Path("shards/$store$_observation_ckpt.0.gz"), at=0.999)
    verify, require, awaited = interchange.verify_gzip, OfflineData.require_intact, Event()

    def waiting(data):
        if data.agent.dataset:
            assert data.agent.training_steps > 0
            awaited.set()
        require(data)

    monkeypatch.setattr(interchange, "QUICK_BYTES", 0)
    monkeypatch.setattr(interchange, "verify_gzip", lambda path: awaited.wait(20) and verify(path))
    monkeypatch.setattr(OfflineData, "require_intact", waiting)
    saving = f"Runner.save_every_seconds = {save_every_seconds}"
    assert offline("run", "OfflineData.fraction = 0.1", saving) == 1
    assert "observation_ckpt.0.gz is cut off or damaged" in capsys.readouterr().err
    assert metrics("run") == []
    assert not RunDirectory("run").weights_by_iteration()
    assert [path.name for path in Path("run/checkpoints").glob("state.*")] == [
        "state.0.safetensors"
    ]


def test_of_a_run_with_several_games_only_the_agents_game_is_used(capsys):
    buffer, game = ReplayBuffer((4,), 1, 99, 1, observation_dtype=np.float32, compress=True), [""]
    archive = ReplayArchive(Path("data"), keep=True, game=lambda: game[0], task=lambda: game[0])
    for game[0], steps in [("CartPole-v1", 11), ("Other-v0", 20), ("CartPole-v1", 13)]:
        for step in range(steps):
            buffer.add(np.ones(4, np.float32), 0, 1.0, step == steps - 1)
        archive.save(buffer)
    assert offline("run", "Runner.num_iterations = 1", source="data") == 0
    assert "Training on 24 transitions" in capsys.readouterr().err
    assert export.main(["--replay_dir=data", "--out=shards"]) == 1
    assert "mixes steps of CartPole-v1, Other-v0" in capsys.readouterr().err
    assert export.main(["--replay_dir=data", "--out=shards", "--game=Other-v0"]) == 0
    assert "Shard 0: 20 rows" in capsys.readouterr().err


@pytest.fixture(scope="module")
def pong_datasets(tmp_path_factory):
    """A run whose protocol is unlike any preset's, and its export."""
    folder = tmp_path_factory.mktemp("pong")
    bindings = [f"create_atari_environment.{name} = {value}" for name, value in PLAYED.items()]
    bindings += ["Runner.num_iterations = 1", "Runner.training_steps = 20", *TINY_NETWORK]
    bindings += ["Runner.evaluation_steps = 0", "Runner.max_steps_per_episode = 20"]
    assert train.main(training_flags("dqn.gin", folder / "run", bindings)) == 0
    assert export.main([f"--replay_dir={folder}/run", f"--out={folder}/shards"]) == 0
    return folder


def offline_pong(dataset, *bindings):
    small = ["Runner.num_iterations = 1", "Runner.training_steps = 8", *TINY_NETWORK]
    small += ["Runner.evaluation_steps = 2", "Runner.max_steps_per_episode = 2"]
    return [
        *training_flags("offline_dqn.gin", "run", [*small, *bindings]),
        f"--replay_dir={dataset}",
    ]


def test_an_offline_run_plays_by_its_datasets_protocol(pong_datasets):
    flags = offline_pong(pong_datasets / "run", "create_atari_environment.frame_skip = 2")
    assert train.main(flags) == 0
    assert train.main(flags) == 0
    assert PLAYED.items() <= RunDirectory("run").description()["protocol"].items()
    assert metrics("run")[0]["frames"] == 8 * 2
    assert "create_atari_environment.sticky_actions = False" in Path("run/config.gin").read_text()


def test_an_export_carries_the_protocol_along(pong_datasets, capsys):
    assert train.main([*offline_pong(pong_datasets / "shards"), "--dry_run"]) == 0
    settings = {f"create_atari_environment.{name} = {value}" for name, value in PLAYED.items()}
    assert settings <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["create_atari_environment.frame_skip = 4"], "frame_skip: 2 in the dataset, 4 here"),
        (["create_atari_environment.sticky_actions = True"], "False in the dataset, True here"),
        (
            [
                "Runner.create_eval_environment_fn = @eval/create_atari_environment",
                "eval/create_atari_environment.frame_skip = 3",
            ],
            "frame_skip: 2 in the dataset, 3 here",
        ),
    ],
)
def test_a_binding_that_contradicts_the_dataset_is_refused(
    pong_datasets, bindings, message, capsys
):
    assert train.main(offline_pong(pong_datasets / "run", *bindings)) == 1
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
