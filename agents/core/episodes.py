"""The returns and lengths of episodes, counted alike on the host and inside a compiled program."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class RunningEpisodes(NamedTuple):
    """The episodes under way in N environments, in NumPy's arrays or JAX's.

    A return is kept as two floats, so that the device's float32 loses nothing of a long sum.
    """

    totals: Any  # [N]: the rounded sums of the rewards.
    errors: Any  # [N]: what that rounding has left out (Knuth's two-sum).
    lengths: Any  # int32 [N]

    @classmethod
    def new(cls, num_envs: int, dtype: Any = np.float32) -> "RunningEpisodes":
        return cls(np.zeros(num_envs, dtype), np.zeros(num_envs, dtype), np.zeros(num_envs, "i4"))

    @classmethod
    def of(cls, totals: Any, errors: Any, lengths: Any, dtype: Any) -> "RunningEpisodes":
        """The same episodes in NumPy arrays, with sums of that type."""
        rounded = np.asarray(totals, dtype)
        return cls(rounded, np.asarray(totals - rounded + errors, dtype), np.asarray(lengths, "i4"))

    @property
    def returns(self) -> np.ndarray:
        return self.totals.astype(np.float64) + self.errors

    def after(self, rewards: Any) -> "RunningEpisodes":
        totals = self.totals + rewards
        added = totals - self.totals
        errors = (self.totals - (totals - added)) + (rewards - added)
        return RunningEpisodes(totals, self.errors + errors, self.lengths + 1)

    def restarted(self, ended: Any, xp: Any = np) -> "RunningEpisodes":
        return RunningEpisodes._make(xp.where(ended, 0, column) for column in self)


class EndedEpisodes(NamedTuple):
    """E episodes in the order in which they ended, and within a step by their environments."""

    envs: np.ndarray  # [E]
    returns: np.ndarray  # float64 [E]
    lengths: np.ndarray  # [E]
    infos: Mapping[str, np.ndarray]  # float64 [E]: the scalars of their last infos, or else NaN.


class EpisodeLog(NamedTuple):
    """The episodes that a chunk has ended, in a list of bounded length for each environment."""

    counts: Any  # int32 [N]
    # int32 [N, most, 4 + I]: the step, the length, and the bits of the return and of the I infos.
    entries: Any

    @classmethod
    def empty(cls, num_envs: int, most: int, num_infos: int) -> "EpisodeLog":
        return cls(jnp.zeros(num_envs, "i4"), jnp.zeros((num_envs, most, 4 + num_infos), "i4"))

    @property
    def is_full(self) -> jax.Array:
        return self.counts.max() == self.entries.shape[1]

    def add(
        self, ended: jax.Array, step: jax.Array, running: RunningEpisodes, info: Mapping[str, Any]
    ) -> "EpisodeLog":
        """Appends the `running` episodes that `ended` [N] marks."""
        floats = (running.totals, running.errors, *(info[name] for name in sorted(info)))
        integers = (jnp.full_like(running.lengths, step), running.lengths)
        entry = jnp.stack([*integers, *(column.view("i4") for column in floats)], axis=1)
        places = np.arange(len(ended)), jnp.where(ended, self.counts, self.entries.shape[1])
        entries = self.entries.at[places].set(entry, mode="drop", unique_indices=True)
        return EpisodeLog(self.counts + ended, entries)

    def episodes(self, info_names: list[str]) -> EndedEpisodes:
        """Reads a log that has been fetched."""
        envs, places = np.nonzero(np.arange(self.counts.max()) < self.counts[:, None])
        order = np.argsort(self.entries[envs, places, 0], kind="stable")
        entries = self.entries[envs[order], places[order]]
        totals, errors, *infos = entries.view(np.float32)[:, 2:].T.astype(np.float64)
        named = dict(zip(sorted(info_names), infos, strict=True))
        return EndedEpisodes(envs[order], totals + errors, entries[:, 1], named)
