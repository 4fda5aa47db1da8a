"""Writes shards as Dopamine does, with none of the package's code."""

import gzip
import pickle

import numpy as np


def write_array(folder, name, suffix, array):
    folder.mkdir(parents=True, exist_ok=True)
    with gzip.open(folder / f"{name}_ckpt.{suffix}.gz", "wb", compresslevel=1) as file:
        np.save(file, array)


def write_shard(folder, suffix, observations, *, actions=0, terminals=0, add_count=None):
    rows = len(observations)
    write_array(folder, "$store$_observation", suffix, observations)
    write_array(folder, "$store$_action", suffix, np.broadcast_to(np.int32(actions), rows))
    write_array(folder, "$store$_reward", suffix, np.ones(rows, np.float32))
    write_array(folder, "$store$_terminal", suffix, np.broadcast_to(np.uint8(terminals), rows))
    write_array(folder, "add_count", suffix, np.int32(rows if add_count is None else add_count))


class DopamineBuffer:
    """Takes the naive model's steps. Rows start as garbage, and a timeout is a listed slot."""

    def __init__(self, capacity, stack_size):
        self.columns = {
            "observation": np.full((capacity, 2), -7, np.int32),
            "action": np.full(capacity, 99, np.int32),
            "reward": np.full(capacity, np.nan, np.float32),
            "terminal": np.arange(capacity, dtype=np.uint8) % 2,
        }
        self.capacity, self.stack_size = capacity, stack_size
        self.count, self.ends, self.starts_episode = 0, set(), True

    def add(self, observation, action, reward, terminal, final_observation, stream):
        for _ in range(self.starts_episode * (self.stack_size - 1)):
            self._row(0, 0, 0, 0)
        self._row(observation, action, reward, terminal)
        if final_observation is not None:
            self._row(final_observation, 0, 0, 0)
        self.starts_episode = terminal or final_observation is not None
        if self.starts_episode:
            self.ends.add(np.int64((self.count - 1) % self.capacity))

    def _row(self, *values):
        self.ends.discard(self.count % self.capacity)
        for column, value in zip(self.columns.values(), values, strict=True):
            column[self.count % self.capacity] = value
        self.count += 1

    def save(self, folder, suffix):
        for name, column in self.columns.items():
            write_array(folder, f"$store$_{name}", suffix, column)
        write_array(folder, "add_count", suffix, np.int32(self.count))
        (folder / f"episode_end_indices_ckpt.{suffix}.gz").write_bytes(
            gzip.compress(pickle.dumps(self.ends))
        )
