import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest

from replay.circular_replay_buffer import ReplayBuffer
from replay.disk.archive import ReplayArchive
from replay.dopamine.safe_pickle import ForbiddenPickleError
from replay.errors import DamagedFileError, SettingError
from replay.fixed_replay_buffer import FixedReplayBuffer
from tests.helpers import flip_a_bit, metrics, train_cartpole
from tests.replay.dopamine_files import DopamineBuffer, write_array, write_shard
from tests.replay.model import NaiveReplay, as_tuples, filled
from tests.replay.test_interchange import MakesADirectory


def open_like(model, folder, capacity=10**6, **options):
    dimensions = ((2,), model.stack_size, capacity, 8, model.horizon, 0.5)
    return FixedReplayBuffer(folder, None, *dimensions, np.int32, **options)


def everything(replay):
    if not replay.count_transitions():
        return []
    return sorted(as_tuples(replay.sample_transition_batch(indices=replay.valid_indices)))


def open_bytes(folder, suffix=None, shape=(2,), capacity=100, **options):
    return FixedReplayBuffer(folder, suffix, shape, 1, capacity, 8, **options)


def marked_shard(folder, suffix):
    write_shard(folder, suffix, np.full((20, 2), suffix, np.uint8))


@pytest.mark.parametrize("seed", range(40))
def test_a_dopamine_shard_yields_the_naive_models_transitions(tmp_path, seed):
    rng = np.random.default_rng(seed)
    stack_size, horizon, size = int(rng.integers(1, 5)), int(rng.integers(1, 4)), 60
    model, theirs = NaiveReplay(stack_size, horizon, 0.5, 1), DopamineBuffer(size, stack_size)
    for _ in range(rng.choice([20, 45, 200])):
        model.step(rng, theirs)
    theirs.save(tmp_path, 0)
    expected = model.transitions(size)
    assert everything(open_like(model, tmp_path)) == sorted(expected.values())

    # Of the first rows alone, every transition that lies well inside them, and no false one.
    found = set(everything(open_like(model, tmp_path, capacity=40)))
    inside = {value for slot, value in expected.items() if stack_size - 1 <= slot < 40 - horizon}
    assert inside <= found <= {value for slot, value in expected.items() if slot < 40}


def kept_run(folder, seed):
    case = filled(ReplayBuffer, seed, size=24, compress=True)
    archive = ReplayArchive(folder, keep=True)
    for _ in range(300):
        case.model.step(case.rng, case.buffer)
        archive.keep_up_with(case.buffer)
    archive.save(case.buffer)
    return case.model


@pytest.mark.parametrize("seed", range(10))
def test_kept_segments_hold_every_transition_and_episode_across_their_seams(tmp_path, seed):
    model = kept_run(tmp_path, seed)
    replay = open_like(model, tmp_path, num_buffers=1000)
    assert len(replay.loaded_suffixes) > 3
    assert everything(replay) == sorted(model.transitions().values())
    played = [episode for stream in model.streams for episode in stream]
    assert [
        (e.observations[:, 0].tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminal, e.cut)
        for e in replay.episodes()
    ] == [
        (e.frames, e.actions, e.rewards, e.ending == "terminal", e.ending is None) for e in played
    ]

    replay.reload_buffer(3)
    assert set(everything(replay)) < set(model.transitions().values())
    whole = [e.frames for e in played if e.ending]
    episodes = list(replay.episodes())
    assert all(e.observations[:, 0].tolist() in whole for e in episodes if not e.cut)
    assert any(e.cut for e in episodes)


@pytest.mark.slow
def test_keep_replay_turns_a_run_into_a_dataset_of_all_its_episodes():
    run = train_cartpole("run", "Runner.keep_replay = True", "ReplayBuffer.replay_capacity = 30")
    replay = FixedReplayBuffer(run / "replay", None, (4,), 1, 10, 8, observation_dtype=np.float32)
    replay.reload_buffer(1000)
    returns = [score for row in metrics(run) for score in row["train_episode_returns"]]
    assert [episode.rewards.sum() for episode in replay.episodes()] == returns

    train_cartpole("run", "Runner.num_iterations = 6", "ReplayBuffer.replay_capacity = 30")
    assert all((run / f"replay/segment.{n}.safetensors").exists() for n in replay.loaded_suffixes)


def test_shard_0_is_a_shard_and_10_comes_after_2(tmp_path):
    for suffix in (0, 2, 10):
        marked_shard(tmp_path, suffix)
    for suffix in (0, 10, "10"):
        assert np.unique(
            open_bytes(tmp_path, suffix, num_buffers=3).sample_transition_batch().state
        ) == [int(suffix)]
    replay = open_bytes(tmp_path, num_buffers=50)
    assert [episode.observations[0, 0] for episode in replay.episodes()] == [0, 2, 10]
    batch = replay.sample_transition_batch(500)
    assert (batch.state == batch.next_state).all()
    with pytest.raises(FileNotFoundError, match=r"no shard 1\. It has 0, 2, 10"):
        open_bytes(tmp_path, 1)


def test_shards_are_drawn_without_replacement_by_the_seed(tmp_path):
    for suffix in range(8):
        marked_shard(tmp_path, suffix)
    draws = [open_bytes(tmp_path, seed=seed, num_buffers=4).loaded_suffixes for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    assert {len(set(draw)) for draw in draws} == {4}


def test_a_wrong_path_an_empty_folder_and_another_shape(tmp_path):
    with pytest.raises(FileNotFoundError, match="no replay directory"):
        open_bytes(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="holds no replay"):
        open_bytes(tmp_path)
    marked_shard(tmp_path, 0)
    with pytest.raises(SettingError, match=r"shape \(2,\) and type uint8, not \(84, 84\)"):
        open_bytes(tmp_path, shape=(84, 84))
    assert open_bytes(tmp_path, shape=(2, 1)).sample_transition_batch().state.shape == (8, 2, 1, 1)


def test_it_stops_unpacking_at_the_rows_it_needs_and_names_a_cut_before_them(tmp_path):
    write_shard(
        tmp_path, 0, np.random.default_rng(0).integers(256, size=(4000, 1000), dtype=np.uint8)
    )
    path = tmp_path / "$store$_observation_ckpt.0.gz"
    path.write_bytes(path.read_bytes()[:2_000_000])
    assert open_bytes(tmp_path, shape=(1000,), capacity=100).count_transitions() == 99
    with pytest.raises(DamagedFileError, match=r"observation_ckpt\.0\.gz is cut off"):
        open_bytes(tmp_path, shape=(1000,), capacity=3000)


def test_an_unreadable_shard_is_named_and_another_drawn(tmp_path):
    for suffix in range(3):
        marked_shard(tmp_path, suffix)
    (tmp_path / "$store$_observation_ckpt.1.gz").unlink()
    flip_a_bit(tmp_path / "$store$_action_ckpt.2.gz", at=0.95)
    with pytest.warns(UserWarning) as caught:
        assert open_bytes(tmp_path, num_buffers=3).loaded_suffixes == [0]
    messages = sorted(str(warning.message) for warning in caught)
    assert "lacks $store$_observation_ckpt.1.gz" in messages[0]
    assert "$store$_action_ckpt.2.gz is cut off or damaged" in messages[1]


@pytest.mark.parametrize("name", ["$store$_observation", "add_count"])
@pytest.mark.parametrize("shape", [(10**12, 2), (20, 10**12)])
def test_a_header_that_claims_a_huge_array_is_refused(tmp_path, name, shape):
    marked_shard(tmp_path, 0)
    with gzip.open(tmp_path / f"{name}_ckpt.0.gz", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": shape}
        )
    with pytest.raises(DamagedFileError, match="header claims"):
        open_bytes(tmp_path)


def test_a_shards_pickle_is_refused_unrun(tmp_path):
    marked_shard(tmp_path, 0)
    (tmp_path / "episode_end_indices_ckpt.0.gz").write_bytes(
        gzip.compress(pickle.dumps(MakesADirectory()))
    )
    with pytest.raises(ForbiddenPickleError):
        open_bytes(tmp_path)
    assert not Path("was_run").exists()


def test_arrays_of_different_lengths_are_refused(tmp_path):
    marked_shard(tmp_path, 0)
    write_array(tmp_path, "$store$_reward", 0, np.zeros(7, np.float32))
    with pytest.raises(DamagedFileError, match="differ in length"):
        open_bytes(tmp_path)


def real(folder, name, suffix, shape, horizon=1):
    return FixedReplayBuffer(
        folder / name / "checkpoints",
        suffix,
        shape,
        1,
        50_000,
        32,
        horizon,
        0.99,
        np.float32,
        num_buffers=9,
    )


def test_the_real_wrapped_buffer(dopamine_files):
    replay = real(dopamine_files, "prioritized-wrapped", 9, (11, 1), horizon=3)
    with gzip.open(
        dopamine_files / "prioritized-wrapped/checkpoints/$store$_observation_ckpt.9.gz"
    ) as file:
        in_write_order = np.roll(np.load(file), -4500, axis=0)
    np.testing.assert_array_equal(
        np.concatenate([e.observations for e in replay.episodes()]), in_write_order
    )
    assert 50_000 - 3 <= replay.count_transitions() <= 50_000


def test_the_real_cut_off_save(dopamine_files):
    with pytest.warns(UserWarning, match="Shard 5 is left out"):
        replay = real(dopamine_files, "cut-off-save", None, (6, 1))
    assert sum(len(episode.actions) for episode in replay.episodes()) == 5204
    with pytest.raises(FileNotFoundError, match=r"lacks \$store\$_observation_ckpt\.5\.gz"):
        real(dopamine_files, "cut-off-save", 5, (6, 1))


def test_the_real_replay_without_observations(dopamine_files):
    with pytest.raises(FileNotFoundError, match=r"lacks \$store\$_observation_ckpt\.4\.gz"):
        real(dopamine_files, "metrics-2023", None, (84, 84))


def test_padding_is_no_transition_when_the_stack_was_larger(tmp_path):
    rng, model, theirs = np.random.default_rng(0), NaiveReplay(4, 1, 0.5, 1), DopamineBuffer(200, 4)
    for _ in range(80):
        model.step(rng, theirs)
    theirs.save(tmp_path, 0)
    write_array(tmp_path, "invalid_range", 0, np.arange(5))
    replay = FixedReplayBuffer(tmp_path, 0, (2,), 1, 200, 8, observation_dtype=np.int32)
    expected = sorted(state[-1:] for state, *_ in model.transitions().values())
    assert [state for state, *_ in everything(replay)] == expected


def test_an_empty_shard_is_left_out(tmp_path):
    marked_shard(tmp_path, 0)
    write_shard(tmp_path, 1, np.zeros((20, 2), np.uint8), add_count=0)
    with pytest.warns(UserWarning, match="has no rows"):
        assert {open_bytes(tmp_path, seed=seed).loaded_suffixes[0] for seed in range(6)} == {0}
