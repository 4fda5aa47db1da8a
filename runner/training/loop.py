"""The one loop. Training, evaluation and collection differ only in when they stop."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from agents import Agent, Step
from agents.agent import BaseAgent
from agents.backend.stopwatch import Stopwatch
from agents.core.acting import TimeStep
from agents.core.chunks import Limits
from agents.stores.host_replay import steps_between
from replay.disk.storage import Tree
from runner.envs.vector import OWN_INFO, UNNORMALIZED_REWARD, Info, episode_ends, named_scalars
from runner.output import console
from runner.training.stop_rules import FinalInfos

_CHUNK_SECONDS = 0.25  # Signals, saves and the progress display wait for a chunk's end.

# Takes steps [T, N] whose observations are single frames, and the frames [N] that they led to.
Recorder = Callable[[Step, Any], None]


class StopRule(Protocol):
    @property
    def finished(self) -> bool: ...

    @property
    def evaluates(self) -> bool:
        """Whether the agent is in `eval_mode`. Its unfinished episodes are then cut at the end."""

    def steps_left(self, num_envs: int) -> float:
        """The agent steps after which the rule could be met, if no episode ends."""

    @property
    def awaits_an_end(self) -> bool:
        """Whether an episode's end could meet the rule."""

    def record(
        self, returns: np.ndarray, lengths: np.ndarray, ended: np.ndarray, steps: int
    ) -> None:
        """Takes each environment's episode so far, all [N], after so many more agent `steps`."""

    def record_infos(self, infos: FinalInfos) -> None:
        """Takes the last infos of the episodes that the next `record` will end."""


class _Results(NamedTuple):
    """What T steps of N environments gave. T is 1 where the host takes each step."""

    scores: np.ndarray  # [T, N]: the rewards as they count towards a return.
    ended: np.ndarray  # bool [T, N]: the game is over, or was truncated.
    info: Callable[[int, int], Info]  # The environment's own, at a step and an environment.


class Loop:
    """Steps an agent through N environments. Episodes carry over from one `run` to the next.

    With `chunk_steps`, a `BaseAgent` plays up to so many vector steps in one dispatch, where the
    environments allow it. `until_needed` gives the agent steps after which the caller needs a turn.
    """

    def __init__(
        self,
        env: Any,  # A `VectorEnv`. To be saved or to play chunks, it must be a `RunEnv`.
        agent: Agent,
        max_episode_len: int | None,
        *,
        stopwatch: Stopwatch | None = None,
        chunk_steps: int = 0,
        until_needed: Callable[[], float] = lambda: math.inf,
        learns: bool = True,
        recorder: Recorder | None = None,
    ) -> None:
        self._env, self._agent, self._cap = env, agent, max_episode_len or np.inf
        self._stopwatch = stopwatch or Stopwatch()
        self._chunk_steps, self._until_needed = chunk_steps, until_needed
        self._learns, self._recorder = learns, recorder
        self._affordable_steps, self._has_seen_updates = 1.0, False
        self.observations: Any = None  # None until the first reset.
        self.returns = np.zeros(env.num_envs)
        self.lengths = np.zeros(env.num_envs, np.int64)

    def run(self, rule: StopRule) -> Iterator[None]:
        """Yields after each step or chunk, when nothing is half done and all can be saved."""
        agent: Any = self._agent
        previous_mode = getattr(agent, "eval_mode", False)
        agent.eval_mode = rule.evaluates or not self._learns
        try:
            in_chunks = bool(self._chunk_steps and self._env.compiled() and agent.plays_chunks)
            while not rule.finished:
                if self.observations is None:
                    self._reset(None)
                first = agent.spaces.frames(self.observations) if self._recorder else None
                actions, seen, results = self._play_chunk(rule) if in_chunks else self._step()
                ended = self._account(results, rule)
                if is_last := rule.evaluates and rule.finished:
                    seen.truncated[-1] = True
                if not in_chunks:
                    agent.batch_observe(*(column[0] for column in seen))
                elif is_last:
                    agent.evaluator.feed.cut()
                if self._recorder:
                    self._record(first, actions, seen, in_chunks)
                if is_last:
                    self.observations = None
                elif ended.any():
                    self._reset(ended)
                yield
        finally:
            agent.eval_mode = previous_mode

    def state(self) -> Tree | None:
        """The games that are under way, if any are."""
        if self.observations is None:
            return None
        return {"env": self._env.state(), "returns": self.returns, "lengths": self.lengths}

    def restore(self, games: Tree) -> bool:
        """Returns False if the environments did not repeat those games. They then start again."""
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

    def _step(self) -> tuple[Sequence[Any], TimeStep, _Results]:
        """Takes one step on the host. The agent has yet to observe it."""
        actions = self._agent.batch_act(self.observations)
        with self._stopwatch("emulator"):
            self.observations, rewards, dones, infos = self._env.step(actions)
        paid = zip(infos, rewards, strict=True)
        scores = np.array([[info.get(UNNORMALIZED_REWARD, reward) for info, reward in paid]], float)
        game_over, truncated = episode_ends(dones, infos)
        truncated |= self.lengths + 1 >= self._cap
        seen = TimeStep([self.observations], [rewards], [np.array(dones, bool)], truncated[None])
        ended = (game_over | truncated)[None]
        return [actions], seen, _Results(scores, ended, lambda _, env: infos[env].get(OWN_INFO, {}))

    def _play_chunk(self, rule: StopRule) -> tuple[Any, TimeStep, _Results]:
        """Takes many steps in one dispatch.

        The length goes by the clock, which is harmless as it never changes the result.
        """
        agent, count = self._agent, len(self.lengths)
        assert isinstance(agent, BaseAgent)
        # A dataset is written between chunks, so one may fill only a part of the replay.
        room = agent.replay_size.replay_capacity // count // (4 * ((agent.stack_size or 1) + 1))
        wanted = min(rule.steps_left(count), self._until_needed()) / count
        length = max(math.ceil(min(wanted, self._chunk_steps, room, self._affordable_steps)), 1)
        limits = Limits(length, self._cap - self.lengths, self._cap, rule.awaits_an_end)

        started, (env_step, env_state) = time.perf_counter(), self._env.compiled()
        chunk = agent.play_chunk(self.observations, env_step, env_state, limits)
        affordable = _CHUNK_SECONDS * chunk.length / (time.perf_counter() - started)
        self._affordable_steps = min(2 * self._affordable_steps, affordable)
        if not self._has_seen_updates and agent.updates:  # The warm-up's pace says nothing now.
            self._affordable_steps, self._has_seen_updates = 1.0, True

        self._env.played(chunk)
        actions, seen, game_over, info, _ = chunk.played
        self.observations = jax.tree.map(lambda frames: frames[-1], seen.observation)
        return (
            actions,
            seen._replace(truncated=seen.truncated.copy()),
            _Results(
                seen.reward,
                game_over | seen.truncated,
                lambda t, env: {name: values[t, env] for name, values in info.items()},
            ),
        )

    def _account(self, results: _Results, rule: StopRule) -> np.ndarray:
        """Adds steps to their episodes, and tells the rule. Returns what the last step ended."""
        scores, ended, info = results
        stops = [*(np.flatnonzero(ended[:-1].any(axis=1)) + 1).tolist(), len(ended)]
        for start, stop in itertools.pairwise([0, *stops]):
            if start:  # These games have restarted by themselves.
                self.returns[ended[start - 1]] = self.lengths[ended[start - 1]] = 0
            for row in scores[start:stop]:  # In order, so that no rounding depends on the chunks.
                self.returns += row
            self.lengths += stop - start
            infos = {env: info(stop - 1, env) for env in np.flatnonzero(ended[stop - 1]).tolist()}
            if scalars := {env: _finite_scalars(each) for env, each in infos.items() if each}:
                rule.record_infos(scalars)
            rule.record(self.returns, self.lengths, ended[stop - 1], ended[start:stop].size)
        return ended[-1]

    def _record(self, first: Any, actions: Any, seen: TimeStep, in_chunks: bool) -> None:
        assert self._recorder and isinstance(self._agent, BaseAgent)
        if not in_chunks:
            frames = self._agent.spaces.frames(seen.observation[0])
            actions, frames = jax.tree.map(lambda row: row[None], (actions[0], frames))
            seen = TimeStep(frames, *map(np.array, seen[1:]))
        self._recorder(*steps_between(first, actions, *seen))


def _finite_scalars(info: Info) -> dict[str, float]:
    values = {name: np.asarray(value, float).item() for name, value in named_scalars(info)}
    return {name: value for name, value in values.items() if np.isfinite(value)}
