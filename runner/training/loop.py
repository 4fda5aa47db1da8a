"""The one loop. Training, evaluation and recording differ only in when they stop."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from agents import Agent
from agents.backend.stopwatch import Stopwatch
from replay.disk.storage import Tree
from runner.envs.vector import OWN_INFO, UNNORMALIZED_REWARD, Info, episode_ends, named_scalars
from runner.output import console
from runner.training.chunking import Chunking
from runner.training.stop_rules import FinalInfos


class StopRule(Protocol):
    @property
    def finished(self) -> bool: ...

    @property
    def evaluates(self) -> bool:
        """Whether the agent is in `eval_mode`. Its unfinished episodes are then cut at the end."""

    def steps_left(self, num_envs: int) -> float:
        """The agent steps after which it could finish, if no episode ends."""

    @property
    def awaits_an_end(self) -> bool:
        """Whether an episode's end could finish it."""

    def record(
        self, returns: np.ndarray, lengths: np.ndarray, ended: np.ndarray, steps: int
    ) -> None:
        """Takes each environment's episode so far, all [N], after so many agent `steps`."""

    def record_infos(self, infos: FinalInfos) -> None:
        """Takes the last infos of the episodes that the next `record` ends, if they have any."""


class Loop:
    """Steps an agent through N environments. Episodes carry over from one `run` to the next."""

    def __init__(
        self,
        env: Any,  # A `VectorEnv`, and a `RunEnv` if it is to be saved.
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

    def state(self) -> Tree | None:
        """The games that are under way, if any are."""
        if self.observations is None:
            return None
        return {"env": self._env.state(), "returns": self.returns, "lengths": self.lengths}

    def restore(self, games: Tree) -> bool:
        """False if the environments did not repeat those games. They then start again."""
        done = 0.0

        def on_progress(fraction: float) -> None:
            nonlocal done
            done = fraction
            tick()

        with console.progress(
            lambda: (done, f"Replaying the games in progress: {done:.0%}")
        ) as tick:
            self.observations = self._env.restore(games["env"], on_progress)
        self.returns[:], self.lengths[:] = games["returns"], games["lengths"]
        return self.observations is not None

    def _reset(self, ended: np.ndarray | None) -> None:
        with self._stopwatch("emulator"):
            self.observations = self._env.reset() if ended is None else self._env.reset(~ended)
        self.returns[ended], self.lengths[ended] = 0, 0

    def _step(self, rule: StopRule) -> np.ndarray:
        """Takes one step on the host. Returns bool [N]: the episodes that ended."""
        assert self.observations is not None
        actions = self._agent.batch_act(self.observations)
        with self._stopwatch("emulator"):
            self.observations, rewards, dones, infos = self._env.step(actions)
        paid = zip(infos, rewards, strict=True)
        self.returns += [info.get(UNNORMALIZED_REWARD, reward) for info, reward in paid]
        self.lengths += 1

        game_over, truncated = episode_ends(dones, infos)
        resets = truncated | (self.lengths >= self._max_episode_len)
        ended = game_over | resets
        _record_infos(rule, {env: infos[env].get(OWN_INFO, {}) for env in np.flatnonzero(ended)})
        rule.record(self.returns, self.lengths, ended, len(ended))
        is_last = rule.evaluates and rule.finished
        self._agent.batch_observe(
            self.observations, rewards, np.array(dones, bool), resets | is_last
        )
        return ended

    def _play_chunk(self, chunking: Chunking, rule: StopRule) -> np.ndarray:
        """Takes many steps in one dispatch. Returns bool [N]: the episodes that the last ended."""
        assert self.observations is not None
        cap, count = self._max_episode_len, len(self.lengths)
        limits = (rule.steps_left(count), cap - self.lengths, cap, rule.awaits_an_end)
        chunk = chunking.play(self.observations, *limits)
        self.observations, rewards = chunk.steps.frames[-1], chunk.steps.rewards

        ends = chunk.game_over | chunk.steps.truncations
        stops = [*(np.flatnonzero(ends[:-1].any(axis=1)) + 1).tolist(), chunk.length]
        for start, stop in itertools.pairwise([0, *stops]):
            # Added in order, so that no rounding depends on where a chunk ends.
            self.returns[:] = np.vstack([self.returns, rewards[start:stop]]).cumsum(axis=0)[-1]
            self.lengths += stop - start
            ended: np.ndarray = ends[stop - 1]
            last = {name: values[stop - 1] for name, values in chunk.info.items()}
            _record_infos(
                rule, {env: {n: x[env] for n, x in last.items()} for env in np.flatnonzero(ended)}
            )
            rule.record(self.returns, self.lengths, ended, (stop - start) * count)
            if stop < chunk.length:  # These games have restarted by themselves.
                self.returns[ended], self.lengths[ended] = 0, 0
        if rule.evaluates and rule.finished:
            chunking.end_evaluation()
        return ended


def _record_infos(rule: StopRule, infos: dict[Any, Info]) -> None:
    """Hands the rule the finite scalars in the last infos of some environments' episodes."""
    if scalars := {int(env): _finite_scalars(info) for env, info in infos.items() if info}:
        rule.record_infos(scalars)


def _finite_scalars(info: Info) -> dict[str, float]:
    values = {name: np.asarray(value, float).item() for name, value in named_scalars(info)}
    return {name: value for name, value in values.items() if np.isfinite(value)}
