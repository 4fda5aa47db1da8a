import collections
import errno
import gzip
import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from replay.circular_replay_buffer import CHECKPOINT_DURATION, ReplayBuffer
from replay.dopamine import interchange, safe_pickle
from replay.errors import DamagedFileError
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer
from tests.helpers import snapshot
from tests.replay.model import filled

NAMES = [f"$store$_{name}" for name in ("observation", "action", "reward", "terminal")]
NAMES += ["add_count", "invalid_range"]


class Note:
    text = "a user's own class"


class MakesADirectory:
    def __reduce__(self):
        return os.mkdir, ("was_run",)


def write_files(folder, suffix, **replacements):
    arrays = {name: np.full(10, index + 1.0) for index, name in enumerate(NAMES)}
    arrays |= {"add_count": np.array(7), **replacements}
    for name, array in arrays.items():
        with gzip.open(folder / f"{name}_ckpt.{suffix}.gz", "wb") as file:
            np.save(file, array)
    return arrays


def test_save_writes_a_file_for_each_attribute_and_removes_old_ones(tmp_path):
    buffer = ReplayBuffer((84, 84), 4, 5, 2)
    buffer.count, buffer.label, buffer.note = 3, "text", Note()
    folder = tmp_path / "new" / "folder"
    for iteration in (1, 1 + CHECKPOINT_DURATION):
        buffer.save(folder, iteration)
        expected = {f"{name}_ckpt.{iteration}.gz" for name in [*NAMES, "count", "label", "note"]}
        assert {path.name for path in folder.iterdir()} == expected
    with gzip.open(folder / "$store$_observation_ckpt.5.gz") as file:
        assert np.load(file).shape == (5, 84, 84)

    buffer.count = 0
    with pytest.raises(safe_pickle.ForbiddenPickleError, match="Note"):
        buffer.load(folder, 5)
    assert buffer.count == 0
    buffer.load(folder, 5, trusted=True)
    assert (buffer.count, buffer.label, buffer.note.text) == (3, "text", Note.text)


def test_a_failed_save_deletes_and_replaces_nothing(tmp_path, monkeypatch):
    buffer = ReplayBuffer((2,), 1, 5, 2)
    buffer.save(tmp_path, 1)
    before, calls = snapshot(tmp_path), iter(range(3, -1, -1))

    def write_until_full(file, value):
        if not next(calls):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(interchange, "_write_value", write_until_full)
    with pytest.raises(OSError, match="No space"):
        buffer.save(tmp_path, 5)
    assert snapshot(tmp_path) == before


def test_arrays_that_do_not_fit_are_adopted_but_cannot_be_sampled(tmp_path):
    arrays = write_files(tmp_path, 3)
    buffer = ReplayBuffer((84, 84), 4, 5, 2)
    with pytest.warns(UserWarning, match="shape"):
        buffer.load(tmp_path, "3")
    for name, column in buffer._store.items():
        np.testing.assert_array_equal(column, arrays[f"$store$_{name}"])
    assert buffer.add_count == 7
    np.testing.assert_array_equal(buffer.invalid_range, arrays["invalid_range"])
    with pytest.raises(ValueError, match=r"shape \(10,\), and this buffer needs \(5, 84, 84\)"):
        buffer.sample_transition_batch()


def test_a_missing_or_damaged_file_leaves_the_buffer_untouched(tmp_path):
    write_files(tmp_path, 3)
    buffer = ReplayBuffer((84, 84), 4, 5, 2)
    reward = tmp_path / "$store$_reward_ckpt.3.gz"
    reward.write_bytes(reward.read_bytes()[:-6])
    with pytest.raises(DamagedFileError, match="reward_ckpt"):
        buffer.load(tmp_path, "3")
    reward.unlink()
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="reward_ckpt"):
            buffer.load(folder, "3")
    assert buffer.is_empty()
    assert buffer._store["observation"].shape == (5, 84, 84)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("buffer_type", [ReplayBuffer, PrioritizedReplayBuffer])
def test_a_loaded_buffer_goes_on_as_the_saved_one(tmp_path, buffer_type, seed):
    case = filled(buffer_type, seed, steps=[10, 300][seed % 2], compress=seed % 3 == 0)
    slots = np.arange(case.buffer.replay_capacity)
    if buffer_type is PrioritizedReplayBuffer:
        case.buffer.set_priority(slots, slots + 1)
    case.buffer.save(tmp_path, 0)
    loaded = case.create()
    loaded.load(tmp_path, 0)
    case.assert_matches(loaded)
    if buffer_type is PrioritizedReplayBuffer:
        np.testing.assert_array_equal(loaded.get_priority(slots), case.buffer.get_priority(slots))
    for _ in range(20):
        case.model.step(case.rng, loaded)
        case.assert_matches(loaded)


def test_loading_replaces_rows_that_were_forgotten(tmp_path):
    case = filled(ReplayBuffer, 0, steps=300)
    case.buffer.save(tmp_path, 0)
    case.buffer.forget()
    case.buffer.load(tmp_path, 0)
    case.assert_matches(case.buffer)


@pytest.mark.parametrize("steps_since", [0, 8, 300])
@pytest.mark.parametrize("seed", range(4))
def test_rows_forgotten_before_a_save_stay_forgotten(tmp_path, seed, steps_since):
    case = filled(ReplayBuffer, seed, steps=300)
    case.buffer.forget()
    for _ in range(steps_since):
        case.model.step(case.rng, case.buffer)
    case.buffer.save(tmp_path, 0)
    loaded = case.create()
    loaded.load(tmp_path, 0)
    slots = range(case.buffer.replay_capacity)
    assert [*map(loaded.is_valid_transition, slots)] == [
        *map(case.buffer.is_valid_transition, slots)
    ]


def test_damaged_priorities_leave_the_buffer_untouched(tmp_path):
    case = filled(PrioritizedReplayBuffer, 0, steps=300)
    case.buffer.save(tmp_path, 0)
    (tmp_path / "$priorities$_ckpt.0.gz").write_bytes(b"no gzip")
    buffer = case.create()
    with pytest.raises(DamagedFileError, match="priorities"):
        buffer.load(tmp_path, 0)
    assert buffer.is_empty()
    (tmp_path / "$store$_reward_ckpt.0.gz").unlink()
    with pytest.raises(FileNotFoundError, match="reward"):
        buffer.load(tmp_path, 0)


def test_a_real_prioritized_buffer_loads_with_its_priorities(dopamine_files):
    buffer = PrioritizedReplayBuffer((11, 1), 1, 50_000, 32, 3, observation_dtype=np.float32)
    buffer.load(dopamine_files / "prioritized-wrapped" / "checkpoints", 9)
    assert (buffer.add_count, buffer.cursor()) == (1_004_500, 4_500)
    batch = buffer.sample_transition_batch()
    assert batch.state.shape == (32, 11, 1, 1)
    assert len(set(buffer.get_priority(batch.indices))) > 16


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_values_unpickle(protocol):
    value = {
        "a": np.arange(6.0).reshape(2, 3).T,
        "b": {np.int64(3)},
        "c": collections.OrderedDict(x=1),
    }
    loaded = safe_pickle.load(io.BytesIO(pickle.dumps(value, protocol)), Path("file"))
    np.testing.assert_array_equal(loaded.pop("a"), value.pop("a"))
    assert loaded == value


def test_a_pickle_outside_the_allow_list_is_refused_unrun():
    with pytest.raises(safe_pickle.ForbiddenPickleError, match="mkdir"):
        safe_pickle.load(io.BytesIO(pickle.dumps([1, MakesADirectory()])), Path("file"))
    assert not Path("was_run").exists()


@pytest.mark.parametrize(
    "data", [b"", b"junk", pickle.dumps([1, 2])[:-2], pickle.dumps(np.array([None]))]
)
def test_a_broken_pickle_is_named(data):
    with pytest.raises(DamagedFileError, match="some_file"):
        safe_pickle.load(io.BytesIO(data), Path("some_file"))


def test_priorities_that_did_not_fit_are_not_saved_as_blanks_and_another_load_mends_it(tmp_path):
    buffer = PrioritizedReplayBuffer((84, 84), 4, 5, 2)
    buffer.save(tmp_path, 2)
    write_files(tmp_path, 3)
    with pytest.warns(UserWarning, match="shape"):
        buffer.load(tmp_path, 3)
    with pytest.raises(ValueError, match="this buffer needs"):
        buffer.save(tmp_path, 3)
    buffer.load(tmp_path, 2)
    assert buffer.count_transitions() == 0
