import copy
import pickle

import numpy as np
import pytest

from replay.batch import Batch
from replay.episodic_buffer import EpisodicBuffer


def record(rew=0, done=False, **fields):
    return Batch({"obs": 0, "act": 0, "rew": rew, "done": done} | fields)


def test_a_batch_converts_and_indexes_what_it_holds():
    batch = Batch({"a": [1, 2, 3], "b": {"c": np.arange(8).reshape(4, 2)}}, names=["x", "yz", "w"])
    batch.number, batch["label"] = 4, "text"
    assert (type(batch.number), batch.label, batch.names.dtype) == (np.ndarray, "text", object)
    assert list(batch.keys()) == ["a", "b", "names", "number", "label"]
    assert "b" in batch and "c" not in batch and not hasattr(batch, "c")

    batch.number = [4, 5, 6]
    assert (len(batch), batch[1].names, batch[[2, 0]].b.c.tolist()) == (3, "yz", [[4, 5], [0, 1]])
    rows = list(batch)
    rows[0].info = {"lives": 3}
    assert ([row.a for row in rows], rows[0].info.lives) == ([1, 2, 3], 3)
    for twin in (copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        assert repr(twin) == repr(batch)


def test_assigning_rows_blanks_the_keys_that_they_lack():
    batch = Batch(a=[1, 2], b={"c": [3.0, 4.0]}, names=["x", "y"])
    batch[0] = {"a": 7}
    assert (batch.a.tolist(), batch.b.c.tolist(), batch.names.tolist()) == (
        [7, 2],
        [0, 4],
        [None, "y"],
    )
    with pytest.raises(KeyError, match="new"):
        batch[1] = {"new": 1}


def test_stacking_fills_absent_keys_with_blanks():
    stacked = Batch.stack([Batch(a=1, b={"c": [1.5, 2]}), Batch(a=2.5, name="x", b={}), {}])
    assert stacked.a.tolist() == [1, 2.5, 0]
    assert stacked.b.c.tolist() == [[1.5, 2], [0, 0], [0, 0]]
    assert stacked.name.tolist() == [None, "x", None]
    assert Batch(rows=[{"a": 1}, {"b": 2}]).rows.b.tolist() == [0, 2]
    with pytest.raises(ValueError, match="nested"):
        Batch.stack([{"a": 1}, {"a": {"b": 1}}])


def test_the_worked_example():
    buffer = EpisodicBuffer(10)
    assert (str(buffer), len(buffer), buffer.maxsize) == ("EpisodicBuffer()", 0, 10)

    def add(*arguments):
        results = buffer.add(*arguments)
        assert {result.shape for result in results} == {(1,)}
        return [result[0] for result in results]

    def neighbours():
        return [step(buffer.sample_indices(0)).tolist() for step in (buffer.prev, buffer.next)]

    assert add(record(1, 1, info={"a": 3, "b": {"c": 5.0}}, other=1)) == [0, 1, 1, 0]
    second = record(2, 0, info={"a": 4, "d": {"e": -np.inf}})
    assert add(second) == [1, 0, 0, 1]
    second.info.e, second.done = np.zeros((1, 4)), [1]
    assert add(Batch.stack([second]), [0]) == [2, 4, 2, 1]
    assert neighbours() == [[0, 1, 1], [0, 2, 2]]
    second.done = [0]
    assert add(Batch.stack([second]), [0]) == [3, 0, 0, 3]
    assert neighbours() == [[0, 1, 1, 3], [0, 2, 2, 3]]

    assert (buffer.info.b.c[1], buffer.info.e.shape, buffer[1].info.d.e) == (0, (10, 1, 4), -np.inf)
    assert (buffer.rew.dtype, buffer.done.dtype, hasattr(buffer, "other")) == (float, bool, False)
    with pytest.raises(IndexError):
        buffer[22]


def test_columns_take_their_values_type_and_never_truncate():
    buffer = EpisodicBuffer(20)
    buffer.add(record(act=[1], obs=np.uint8(3), info={"name": "a"}))
    assert (buffer.act.shape, buffer.act.dtype.kind) == ((20, 1), "i")
    buffer.add(record(act=[0.5], obs=4, info={"name": "longer"}))
    assert (buffer.act[:2, 0].tolist(), buffer.obs.dtype) == ([1, 0.5], np.uint8)
    buffer.add(record(act=[0], obs=300))
    assert (buffer.obs[2], buffer.info.name[:3].tolist()) == (300, ["a", "longer", None])


@pytest.mark.parametrize(
    "bad", [Batch(obs=1), record(5, act=[1, 2]), record(5, obs={"a": 1}), record([1, 2])]
)
def test_a_bad_record_changes_nothing(bad):
    buffer = EpisodicBuffer(1)
    buffer.add(record(1))
    before = repr(buffer)
    with pytest.raises(ValueError):
        buffer.add(bad)
    assert repr(buffer) == before


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_a_list(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 9))
    buffer, history = EpisodicBuffer(size, seed=0), []  # (episode, reward, done, tag)
    assert (
        buffer.update(buffer).size
        == buffer.unfinished_index().size
        == len(buffer.sample(0)[0])
        == 0
    )
    for t in range(25):
        episode = sum(done for _, _, done, _ in history)
        reward, done, tag = int(rng.integers(5)), rng.random() < 0.3, int(rng.integers(2)) * t
        history.append((episode, reward, done, tag))
        own = [i for i, step in enumerate(history) if step[0] == episode]
        total = sum(history[i][1] for i in own)
        added = buffer.add(record(reward, done, obs=t, info={"tag": tag} if tag else {}))
        assert np.ravel(added).tolist() == [t % size, total * done, len(own) * done, own[0] % size]

        kept = list(range(t + 1))[-size:]
        rows, slots = buffer.sample(0)
        assert (rows.obs.tolist(), slots.tolist()) == (kept, [i % size for i in kept])
        assert "info" not in rows or rows.info.tag.tolist() == [history[i][3] for i in kept]
        for step, move in [(buffer.next, 1), (buffer.prev, -1)]:
            stays = [i + move not in kept or history[i + move][0] != history[i][0] for i in kept]
            assert buffer.obs[step(slots)].tolist() == [
                i if stay else i + move for i, stay in zip(kept, stays, strict=True)
            ]
        assert buffer.unfinished_index().tolist() == ([] if done else [t % size])
    assert set(buffer.sample(200)[0].obs) == set(kept)
    assert buffer.sample_indices(-1).size == 0

    other = EpisodicBuffer(20)
    other.add(record(obs=-1))
    assert other.update(buffer).tolist() == list(range(1, size + 1))
    assert other[:].obs.tolist() == [-1, *kept]
    buffer.reset()
    assert len(buffer) == 0
