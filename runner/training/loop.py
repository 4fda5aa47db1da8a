"""The one loop. Training, evaluation and recording differ only in when they stop."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from agents import Agent
from agents.backend.stopwatch import Stopwatch
from runner.envs.vector import VectorEnv, episode_ends


class StopRule(Protocol):
    @property
    def finished(self) -> bool: ...

    @property
    def evaluates(self) -> bool:
        """Whether the agent is in `eval_mode`. Its unfinished episodes are then cut at the end."""

    def record(self, returns: np.ndarray, lengths: np.ndarray, ended: np.ndarray) -> None:
        """Takes each environment's episode so far, after a step. All are [N]."""


class Loop:
    """Steps an agent through N environments. Episodes carry over from one `run` to the next."""

    def __init__(
        self,
        env: VectorEnv,
        agent: Agent,
        max_episode_len: int | None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._stopwatch = stopwatch or Stopwatch()
        self._env = env
        self._agent = agent
        self._max_episode_len = max_episode_len or np.inf
        self.observations: Sequence[Any] | None = None  # None until the first reset.
        self.returns = np.zeros(env.num_envs)
        self.lengths = np.zeros(env.num_envs, np.int64)

    def run(self, rule: StopRule) -> Iterator[None]:
        """Yields after each round of N steps, when nothing is half done and all can be saved."""
        previous_mode = getattr(self._agent, "eval_mode", False)
        self._agent.eval_mode = rule.evaluates
        try:
            while not rule.finished:
                self._round(rule)
                yield
        finally:
            self._agent.eval_mode = previous_mode

    def _round(self, rule: StopRule) -> None:
        if self.observations is None:
            with self._stopwatch("emulator"):
                self.observations = self._env.reset()
            self.returns[:], self.lengths[:] = 0, 0

        actions = self._agent.batch_act(self.observations)
        with self._stopwatch("emulator"):
            self.observations, rewards, dones, infos = self._env.step(actions)
        self.returns += rewards
        self.lengths += 1

        game_over, truncated = episode_ends(dones, infos)
        resets = truncated | (self.lengths >= self._max_episode_len)
        ended = game_over | resets
        rule.record(self.returns, self.lengths, ended)

        is_last = rule.evaluates and rule.finished
        self._agent.batch_observe(
            self.observations, rewards, np.array(dones, bool), resets | is_last
        )
        if is_last:
            self.observations = None
        elif ended.any():
            with self._stopwatch("emulator"):
                self.observations = self._env.reset(~ended)
            self.returns[ended], self.lengths[ended] = 0, 0
