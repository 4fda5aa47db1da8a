"""Environments that a later process can bring back to exactly where they were.

A cloned emulator loses its sticky action, and most environments cannot be cloned at all. But a
seeded reset erases all history, so the last seed and the actions since are a complete save.
Only the statistics of normalising wrappers outlive a reset, and they are saved with the seed.
"""

import dataclasses
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from agents.core.chunks import Chunk, CompiledStep
from replay.disk.storage import Tree
from runner.envs.host.wrappers import Normalizers, pooled
from runner.envs.vector import CompilableEnv, StepResult, VectorEnv, episode_ends


@dataclasses.dataclass
class ActionLog:
    """All that one environment has been through since it was last seeded."""

    seed: int
    actions: list[Any] = dataclasses.field(default_factory=list)  # Ints, or lists of floats.
    restarts: list[int] = dataclasses.field(default_factory=list)  # After how many actions.
    total_reward: float = 0.0  # To check a replay by.
    normalizers: Tree = dataclasses.field(default_factory=dict)  # Their state before the seeding.
    is_stale: bool = False  # The run has a new seed, which the next episode must come from.


class ResumableEnv:
    """Makes a `VectorEnv` a `RunEnv`, by logging its actions.

    To keep the logs short, an environment is reseeded at its first restart after `reseed_after`
    steps.
    """

    def __init__(
        self, env: VectorEnv, reseed_after: int, normalizers: Sequence[Normalizers] = ()
    ) -> None:
        self.num_envs = env.num_envs
        self.logs: list[ActionLog] = []
        self._env = env
        self._normalizers = normalizers  # One for each environment, or none at all.
        self._compilable = env if isinstance(env, CompilableEnv) else None
        self._reseed_after = reseed_after
        self._rng = np.random.default_rng(0)
        self._observations: Sequence[Any] = ()

    @property
    def has_started(self) -> bool:
        return bool(self.logs)

    def seed(self, seed: np.random.SeedSequence) -> None:
        self._rng = np.random.default_rng(seed)
        for log in self.logs:
            log.is_stale = True

    def reset(
        self, mask: Any = None, *, seeds: Sequence[int | None] | None = None
    ) -> Sequence[Any]:
        chosen = list(seeds or [None] * self.num_envs)
        if mask is None:
            self.logs = [ActionLog(0) for _ in range(self.num_envs)]
        for index, log in enumerate(self.logs):
            if mask is not None and mask[index]:
                continue
            seed = chosen[index]
            is_due = mask is None or log.is_stale or len(log.actions) >= self._reseed_after
            if seed is None and is_due:
                seed = chosen[index] = int(self._rng.integers(2**31))
            if seed is None:
                log.restarts.append(len(log.actions))
            else:
                state = self._normalizers[index].state() if self._normalizers else {}
                self.logs[index] = ActionLog(seed, normalizers=state)
        self._observations = self._env.reset(mask, seeds=chosen)
        return self._observations

    def step(self, actions: Any) -> StepResult:
        step = self._env.step(actions)
        taken = np.asarray(actions).tolist()
        for log, action, reward in zip(self.logs, taken, step[1], strict=True):
            log.actions.append(action)
            log.total_reward += float(reward)
        self._observations = step[0]
        return step

    def compiled(self, cap: float = math.inf) -> tuple[CompiledStep, Any] | None:
        return self._compilable.compiled() if self._compilable else None

    def played(self, chunk: Chunk) -> None:
        assert self._compilable
        self._compilable.take_over(chunk.env_state)
        played = chunk.summary.played
        rewards = played.seen.reward.sum(axis=0, dtype=np.float64).tolist()
        for log, actions, reward in zip(self.logs, played.action.T.tolist(), rewards, strict=True):
            log.actions.extend(actions)
            log.total_reward += reward
        self._observations = played.seen.observation[-1]

    def statistics(self) -> Tree:
        return pooled([each.state() for each in self._normalizers] or [{}])

    def load_statistics(self, statistics: Tree) -> None:
        for normalizers in self._normalizers:
            normalizers.load(statistics)

    def close(self) -> None:
        self._env.close()

    def state(self) -> Tree:
        logs = {
            str(index): {
                "seed": h.seed,
                "actions": np.array(h.actions),
                "restarts": list(h.restarts),
                "normalizers": h.normalizers,
                "is_stale": h.is_stale,
            }
            for index, h in enumerate(self.logs)
        }
        rng = self._rng.bit_generator.state
        return {"rng": rng, "histories": logs, "checksum": self._checksum()}

    def restore(self, state: Tree, on_progress: Callable[[float], None]) -> Sequence[Any] | None:
        """Replays the logs. Returns the observations if they are the saved ones, or None."""
        self._rng.bit_generator.state = state["rng"]
        self.logs = [
            ActionLog(
                saved["seed"],
                saved["actions"].tolist(),
                list(saved["restarts"]),
                normalizers=saved.get("normalizers", {}),
                is_stale=saved.get("is_stale", False),
            )
            for saved in state["histories"].values()
        ]
        self._observations = _replay(self._env, self._normalizers, self.logs, on_progress)
        return self._observations if self._checksum() == state["checksum"] else None

    def _checksum(self) -> int:
        rewards = np.array([log.total_reward for log in self.logs])
        arrays = jax.tree.leaves((self._observations, rewards))
        return zlib.crc32(b"".join(np.asarray(array).tobytes() for array in arrays))


def _replay(
    env: VectorEnv,
    normalizers: Sequence[Normalizers],
    logs: list[ActionLog],
    on_progress: Callable[[float], None],
) -> Sequence[Any]:
    """Plays the logs again. Environments step together, so each idles until its log must begin."""
    longest = np.array(max((log.actions for log in logs), key=len))
    length, shape = len(longest), longest.shape[1:]
    starts = [length - len(log.actions) for log in logs]
    actions = np.zeros((length, len(logs), *shape), longest.dtype)
    restarts = np.zeros((length + 1, len(logs)), bool)
    for index, (log, start) in enumerate(zip(logs, starts, strict=True)):
        actions[start:, index] = np.reshape(log.actions, (-1, *shape))
        restarts[start + np.array([0, *log.restarts]), index] = True

    restarts[0] = True
    for now in range(length + 1):
        if restarts[now].any():
            seeds = [
                h.seed if now == start else None for h, start in zip(logs, starts, strict=True)
            ]
            for each, log, start in zip(normalizers, logs, starts, strict=False):
                if now == start:
                    each.load(log.normalizers)
            observations = env.reset(~restarts[now], seeds=seeds)
        if now < length:
            observations, rewards, dones, infos = env.step(actions[now])
            restarts[now + 1] |= np.logical_or(*episode_ends(dones, infos))
            for log, start, reward in zip(logs, starts, rewards, strict=True):
                log.total_reward += float(reward) if now >= start else 0.0
            on_progress(now / length)
    return observations
