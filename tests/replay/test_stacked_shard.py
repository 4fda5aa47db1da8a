"""Files laid out as Dopamine 4.1's replay. tests/peer has one that it wrote itself."""

from pathlib import Path

import cramjam
import msgpack
import numpy as np
import pytest

from replay.errors import DamagedFileError, SettingError
from replay.fixed_replay_buffer import FixedReplayBuffer
from runner import train
from tests.helpers import cartpole_flags, metrics


def encoded(array):
    dtype = array.dtype.descr if array.dtype.names else array.dtype.str
    return {"shape": array.shape, "data": array.tobytes(), "dtype": repr(dtype)}


def packed(state, data=None):
    data = np.frombuffer(data or cramjam.snappy.compress_raw(state.tobytes()), np.uint8)
    fields = [("data", "u1", data.shape), ("shape", "i4", (state.ndim,)), ("dtype", "S3")]
    return encoded(np.array((data, state.shape, state.dtype.str), fields))


def write(folder, frames, stack_size, horizon, pack=packed):
    """Returns the states. Transition t has the action t % 2 and the reward t."""
    states = np.lib.stride_tricks.sliding_window_view(frames, stack_size, axis=0)
    values = [
        [
            pack(states[t]),
            encoded(np.int32(t % 2)),
            float(t),
            pack(states[t + horizon]),
            t == 7,
            False,
        ]
        for t in range(len(states) - horizon)
    ]
    memory = {"keys": list(range(len(values))), "values": values, "treedef": b"cos\nsystem\n"}
    path = Path(folder, "3/replay/checkpoint.msgpack")
    path.parent.mkdir(parents=True)
    path.write_bytes(msgpack.packb({"add_count": len(values), "memory": memory}))
    return states


FRAMES = np.random.default_rng(0).integers(256, size=(300, 3, 2), dtype=np.uint8)


@pytest.mark.parametrize(("stack_size", "horizon", "pack"), [(4, 3, packed), (1, 1, encoded)])
def test_it_gives_the_transitions_as_they_were_stored(stack_size, horizon, pack):
    states = write("run", FRAMES, stack_size, horizon, pack)
    replay = FixedReplayBuffer("run", None, (3, 2), stack_size, 280, 8, horizon)
    batch = replay.sample_transition_batch(indices=replay.valid_indices)
    np.testing.assert_array_equal(batch.state, states[:280])
    np.testing.assert_array_equal(batch.next_state, states[horizon : 280 + horizon])
    steps = np.arange(280)
    np.testing.assert_array_equal(
        [batch.action, batch.reward, batch.terminal], [steps % 2, steps, steps == 7]
    )


def test_what_it_cannot_give_is_said():
    write("run", FRAMES, 4, 3)
    with pytest.raises(SettingError, match="spans 3 steps, not 1"):
        FixedReplayBuffer("run", None, (3, 2), 4, 9, 8)
    replay = FixedReplayBuffer("run", None, (3, 2), 4, 9, 8, update_horizon=None)
    assert replay.update_horizon == 3
    with pytest.raises(SettingError, match="no episodes"):
        next(replay.episodes())
    with pytest.raises(SettingError, match="stacks of 4 frames, not 2"):
        FixedReplayBuffer("run", None, (3, 2), 2, 9, 8)
    write("bomb", FRAMES, 4, 1, lambda state: packed(state, b"\xff\xff\xff\xff\x0f"))
    with pytest.raises(DamagedFileError, match="unpacks to more than"):
        FixedReplayBuffer("bomb", None, (3, 2), 4, 9, 8)


def test_offline_training_needs_its_horizon(capsys):
    write("data/checkpoints", np.random.default_rng(0).normal(size=(50, 4, 1)), 1, 3)
    assert train.main([*cartpole_flags("wrong"), "--replay_dir=data"]) == 1
    assert "Bind DQNAgent.update_horizon = 3" in capsys.readouterr().err
    flags = cartpole_flags("run", "DQNAgent.update_horizon = 3")
    assert train.main([*flags, "--replay_dir=data"]) == 0
    assert metrics("run")[-1]["updates"] == 75
