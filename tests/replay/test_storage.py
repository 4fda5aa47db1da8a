import numpy as np
import pytest
import safetensors.numpy

from replay.circular_replay_buffer import ReplayBuffer
from replay.disk import archive, storage
from replay.errors import DamagedFileError, UserError
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer
from tests.helpers import assert_batches_equal, snapshot
from tests.replay.model import filled

TREE = {
    "layer": {"kernel": np.arange(6.0).reshape(2, 3).T, "empty": {}},
    "count": np.array(3),
    "flags": np.zeros((0, 2), bool),
    "rng": {"state": 2**100, "name": "é", "none": None},
}


def test_a_tree_survives_whatever_its_strides(tmp_path):
    storage.save_tree(tmp_path / "tree", TREE)
    np.testing.assert_equal(storage.load_tree(tmp_path / "tree"), TREE)
    plain = safetensors.numpy.load_file(tmp_path / "tree")
    assert plain["layer/kernel"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_damage_anywhere_is_caught_or_harmless(tmp_path):
    path = tmp_path / "tree"
    storage.save_tree(path, TREE)
    whole = path.read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))
    ]
    for data in [*flipped, whole[:-1], whole[:20], b""]:
        path.write_bytes(data)
        try:
            np.testing.assert_equal(storage.load_tree(path), TREE)
        except DamagedFileError as error:
            assert "tree is damaged" in str(error)


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        storage.save_tree(tmp_path / "tree", TREE)
    with pytest.raises(UserError, match="format 99"):
        storage.load_tree(tmp_path / "tree")


def test_files_are_found_in_numerical_order(tmp_path):
    for name in ("log_10", "log_2", "log_0", "log_x", ".log_3.partial"):
        (tmp_path / name).touch()
    assert list(storage.numbered_files(tmp_path, "log_{}")) == [0, 2, 10]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("buffer_type", [ReplayBuffer, PrioritizedReplayBuffer])
def test_a_restored_buffer_draws_what_the_original_draws(tmp_path, buffer_type, seed):
    case = filled(buffer_type, seed, compress=True)
    segments = archive.ReplayArchive(tmp_path / "replay")
    for _ in range(8):
        for _ in range(case.rng.choice([0, 3, 20, 200])):
            case.model.step(case.rng, case.buffer)
        storage.save_tree(tmp_path / "manifest", segments.save(case.buffer))
        saved = storage.load_tree(tmp_path / "manifest")
        segments.prune(archive.files_named(saved))

        restored, segments = case.create(), archive.ReplayArchive(tmp_path / "replay")
        segments.restore(restored, saved)
        case.assert_matches(restored)
        if restored.count_transitions():
            batch = restored.sample_transition_batch()
            assert_batches_equal(batch, case.buffer.sample_transition_batch())
            if buffer_type is PrioritizedReplayBuffer:
                restored.update_priorities(batch.indices, case.rng.random(8) * 9)
        case.buffer = restored


def test_a_save_writes_only_new_rows_and_old_segments_go(tmp_path):
    buffer, segments = (
        ReplayBuffer((64,), 1, 100, 2, compress=True),
        archive.ReplayArchive(tmp_path),
    )
    rng, before = np.random.default_rng(0), {}
    for number in range(6):
        for _ in range(50):
            buffer.add(rng.integers(256, size=64), 0, 0, 0)
        segments.prune(archive.files_named(segments.save(buffer)))
        now = snapshot(tmp_path)
        assert now.keys() == {f"segment.{n}.safetensors" for n in {max(number - 1, 0), number}}
        assert all(now[name] == before[name] for name in now.keys() & before.keys())
        assert all(len(data) < 100 * 64 for data in now.values())
        before = now
