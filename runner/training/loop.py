"""The one loop. Training, evaluation and recording differ only in when they stop."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from agents import Agent
from agents.backend.stopwatch import Stopwatch
from runner.envs.vector import VectorEnv, episode_ends
from runner.training.chunking import Chunking


class StopRule(Protocol):
    @property
    def finished(self) -> bool: ...

    @property
    def evaluates(self) -> bool:
        """Whether the agent is in `eval_mode`. Its unfinished episodes are then cut at the end."""

    def steps_left(self, num_envs: int) -> float:
        """The agent steps after which it could finish, if no episode ends."""

    def record(
        self, returns: np.ndarray, lengths: np.ndarray, ended: np.ndarray, steps: int
    ) -> None:
        """Takes each environment's episode so far, all [N], after so many agent `steps`."""


class Loop:
    """Steps an agent through N environments. Episodes carry over from one `run` to the next."""

    def __init__(
        self,
        env: VectorEnv,
        agent: Agent,
        max_episode_len: int | None,
        stopwatch: Stopwatch | None = None,
        chunking: Chunking | None = None,
    ) -> None:
        self._stopwatch = stopwatch or Stopwatch()
        self._env = env
        self._agent = agent
        self._max_episode_len = max_episode_len or np.inf
        self._chunking = chunking
        self.observations: Sequence[Any] | None = None  # None until the first reset.
        self.returns = np.zeros(env.num_envs)
        self.lengths = np.zeros(env.num_envs, np.int64)
        self.largest_reward = 0.0  # In size, of the steps taken one at a time.
        self.has_capped = False  # Whether `max_episode_len` has cut an episode that would go on.

    def run(self, rule: StopRule) -> Iterator[None]:
        """Yields after each step or chunk, when nothing is half done and all can be saved."""
        previous_mode = getattr(self._agent, "eval_mode", False)
        self._agent.eval_mode = rule.evaluates
        try:
            chunking = self._chunking if self._chunking and self._chunking.is_possible else None
            while not rule.finished:
                if self.observations is None:
                    self._reset(None)
                ended = self._play_chunk(chunking, rule) if chunking else self._step(rule)
                if rule.evaluates and rule.finished:
                    self.observations = None
                elif ended.any():
                    self._reset(ended)
                yield
        finally:
            self._agent.eval_mode = previous_mode

    def _reset(self, ended: np.ndarray | None) -> None:
        with self._stopwatch("emulator"):
            self.observations = self._env.reset() if ended is None else self._env.reset(~ended)
        self.returns[ended], self.lengths[ended] = 0, 0

    def _step(self, rule: StopRule) -> np.ndarray:
        """Returns bool [N]: the episodes that ended."""
        assert self.observations is not None
        actions = self._agent.batch_act(self.observations)
        with self._stopwatch("emulator"):
            self.observations, rewards, dones, infos = self._env.step(actions)
        self.returns += rewards
        self.lengths += 1
        self.largest_reward = max(self.largest_reward, *map(abs, rewards))

        game_over, truncated = episode_ends(dones, infos)
        resets = truncated | (self.lengths >= self._max_episode_len)
        ended = game_over | resets
        self.has_capped |= bool((ended > (game_over | truncated)).any())
        rule.record(self.returns, self.lengths, ended, len(ended))
        is_last = rule.evaluates and rule.finished
        self._agent.batch_observe(
            self.observations, rewards, np.array(dones, bool), resets | is_last
        )
        return ended

    def _play_chunk(self, chunking: Chunking, rule: StopRule) -> np.ndarray:
        """As `_step`, for many."""
        assert self.observations is not None
        steps = rule.steps_left(len(self.lengths))
        chunk = chunking.play(self.observations, steps, self._max_episode_len - self.lengths)
        self.observations = chunk.steps.frames[-1]
        self.returns += chunk.steps.rewards.sum(axis=0, dtype=np.float64)
        self.lengths += chunk.length

        ended: np.ndarray = chunk.game_over | chunk.steps.truncations[-1]
        self.has_capped |= bool((ended > chunk.game_over).any())
        rule.record(self.returns, self.lengths, ended, chunk.actions.size)
        if rule.evaluates and rule.finished:
            chunking.end_evaluation()
        return ended
