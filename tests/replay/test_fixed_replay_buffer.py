import gzip
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest

from replay.circular_replay_buffer import ReplayBuffer
from replay.disk.archive import ReplayArchive
from replay.dopamine import checksums, export, interchange, segment_shards, shards
from replay.dopamine.safe_pickle import ForbiddenPickleError
from replay.errors import DamagedFileError, SettingError
from replay.fixed_replay_buffer import FixedReplayBuffer
from tests.helpers import flip_a_bit, metrics, snapshot, train_cartpole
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


def saved_every(period, folder, seed):
    """Keeps the same 300 steps whatever the period of the saves."""
    case = filled(ReplayBuffer, seed, size=24, compress=True)
    archive = ReplayArchive(folder, keep=True)
    for step in range(300):
        case.model.step(case.rng, case.buffer)
        archive.keep_up_with(case.buffer)
        if (step + 1) % period == 0:
            archive.save(case.buffer)
    archive.save(case.buffer)
    return case.model


@pytest.mark.parametrize("seed", range(10))
def test_kept_segments_hold_every_transition_and_episode_across_their_seams(tmp_path, seed):
    model = saved_every(1000, tmp_path, seed)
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


def test_a_list_of_suffixes_names_the_shards_to_draw_from(tmp_path):
    for suffix in range(4):
        marked_shard(tmp_path, suffix)
    assert open_bytes(tmp_path, [3, 1], num_buffers=9).loaded_suffixes == [1, 3]
    with pytest.raises(FileNotFoundError, match="no shard 7"):
        open_bytes(tmp_path, [1, 7])


NOISE = np.random.default_rng(0).integers(256, size=(400, 100), dtype=np.uint8)
OBSERVATIONS = Path("$store$_observation_ckpt.0.gz")


def open_noise(**options):
    """Reads the first quarter of each shard."""
    return open_bytes(".", shape=(100,), capacity=100, **options)


@pytest.fixture
def large_gzips(monkeypatch):
    """Every gzip counts as too large to verify while loading. Returns the list of verifications."""
    verify, verified = interchange.verify_gzip, []
    monkeypatch.setattr(interchange, "QUICK_BYTES", 0)
    monkeypatch.setattr(interchange, "verify_gzip", lambda p: verified.append(p) or verify(p))
    write_shard(Path(), 0, NOISE)
    return verified


@pytest.mark.parametrize("quick_bytes", [0, interchange.QUICK_BYTES])
def test_no_flipped_bit_in_a_shard_that_is_read_in_part_goes_unnoticed(quick_bytes, monkeypatch):
    monkeypatch.setattr(interchange, "QUICK_BYTES", quick_bytes)
    write_shard(Path(), 0, NOISE)
    whole = OBSERVATIONS.read_bytes()
    for at in np.linspace(0.01, 0.99, 40):
        OBSERVATIONS.write_bytes(whole)
        flip_a_bit(OBSERVATIONS, at)
        with pytest.raises(DamagedFileError, match=r"observation_ckpt\.0\.gz is cut off or dam"):
            open_noise().require_intact()


def test_the_first_batch_does_not_wait_for_the_checksum_and_none_follows_its_failure(
    large_gzips, monkeypatch
):
    verify, may_verify = interchange.verify_gzip, threading.Event()
    monkeypatch.setattr(interchange, "verify_gzip", lambda p: may_verify.wait(20) and verify(p))
    OBSERVATIONS.write_bytes(OBSERVATIONS.read_bytes()[:-5000])
    replay = open_noise()
    batch = replay.sample_transition_batch(indices=replay.valid_indices)
    np.testing.assert_array_equal(batch.state[..., 0], NOISE[:99])
    assert not large_gzips
    may_verify.set()
    for use in (replay.require_intact, replay.sample_transition_batch, replay.episodes().__next__):
        with pytest.raises(DamagedFileError, match="is cut off"):
            use()


def test_a_shard_is_verified_once_and_again_after_it_changes(large_gzips, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))
    monkeypatch.setattr(checksums, "_SETTLING_SECONDS", -1)
    for _ in range(2):
        monkeypatch.setattr(checksums, "_started", {})  # As in a new process.
        open_noise().require_intact()
    assert large_gzips.count(OBSERVATIONS) == 1
    flip_a_bit(OBSERVATIONS, at=0.1)
    os.utime(OBSERVATIONS, (0, 0))  # The clock may not have ticked since it was first written.
    with pytest.raises(DamagedFileError):
        open_noise().require_intact()


def test_verifying_first_draws_another_shard_in_place_of_a_damaged_one(large_gzips):
    write_shard(Path(), 1, NOISE)
    flip_a_bit(OBSERVATIONS, at=0.1)
    with pytest.warns(UserWarning, match="Shard 0 is left out"):
        assert open_noise(num_buffers=2, verify_first=True).loaded_suffixes == [1]
    with pytest.raises(DamagedFileError):
        open_noise(num_buffers=2, verify_first=True, skip_damaged=False)


@pytest.mark.parametrize("seed", range(4))
def test_fractions_draws_and_exports_do_not_depend_on_when_saves_fell(seed, monkeypatch):
    monkeypatch.setattr(segment_shards, "SHARD_ROWS", 150)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    found = []
    for period in (3, 1000):
        model = saved_every(period, folder := Path(str(period)), seed)
        paths = [shard.path for shard in shards.find_shards(folder).values()]
        list(export.write_shards(paths, folder / "exported", 100))
        drawn = open_like(model, folder, recut_segments=True, num_buffers=2)
        half = open_like(model, folder, fraction=0.5, num_buffers=99)
        found.append([everything(drawn), everything(half), snapshot(folder / "exported")])
    assert found[0] == found[1]
    assert set() < set(everything(half)) < set(model.transitions().values())


def test_a_fraction_of_segments_is_the_leading_part_of_each_recut_shard(monkeypatch):
    monkeypatch.setattr(segment_shards, "SHARD_ROWS", 100)
    buffer = ReplayBuffer((2,), 1, 500, 1, compress=True)
    archive = ReplayArchive(Path(), keep=True)
    for step in range(200):
        buffer.add(np.full(2, step, np.uint8), 0, 0.0, False)
        if step in (6, 95, 107, 199):
            archive.save(buffer)
    replay = open_bytes(".", fraction=0.1, num_buffers=9)
    frames = [episode.observations[:, 0].tolist() for episode in replay.episodes()]
    assert frames == [list(range(10)), list(range(100, 110))]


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
