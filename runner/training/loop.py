"""The one loop. Training, evaluation and collection differ only in when they stop."""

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
from agents.core.chunks import ChunkSpec, Limits
from agents.core.episodes import EndedEpisodes, RunningEpisodes
from agents.stores.host_replay import steps_between
from replay.disk.storage import Tree
from runner.envs.jax_envs import JaxEnvs
from runner.envs.vector import OWN_INFO, UNNORMALIZED_REWARD, Info, episode_ends, named_scalars
from runner.output import console

_CHUNK_SECONDS = 0.25  # Signals, saves and the progress display wait for a chunk's end.
_BATCH_SECONDS = 1.0  # A batch of seeds gathers and hands back their states for each chunk.
_NONE_ENDED = EndedEpisodes(np.zeros(0, int), np.zeros(0), np.zeros(0, int), {})

# Takes steps [T, N] whose observations are single frames, and the frames [N] that they led to.
Recorder = Callable[[Step, Any], None]


class StopRule(Protocol):
    @property
    def finished(self) -> bool: ...

    @property
    def evaluates(self) -> bool:
        """Whether the agent is in `eval_mode`. Its unfinished episodes are then cut at the end."""

    def steps_left(self, num_envs: int) -> float:
        """The agent steps after which the rule could be met, if `ends_left` episodes do not end."""

    @property
    def ends_left(self) -> float:
        """The episodes that must end before the rule could be met within `steps_left`."""

    def record(self, ended: EndedEpisodes, running: RunningEpisodes, steps: int) -> None:
        """Takes the episodes that so many more agent `steps` have ended, and those under way."""


class _Turn(NamedTuple):
    """What T steps of N environments gave. T is 1 where the host takes each step."""

    steps: int  # T * N
    ended: EndedEpisodes
    needs_reset: np.ndarray  # bool [N]: the episode has ended, and the next has yet to start.
    actions: Any  # [T, N]. With `seen`, it is None for a chunk whose steps stay on the device.
    seen: Any  # A `TimeStep` [T, N].


class Loop:
    """Steps an agent through N environments. Episodes carry over from one `run` to the next.

    With `chunk_steps`, a `BaseAgent` plays up to so many vector steps in one dispatch, where the
    environments allow it. `until_needed` gives the agent steps after which the caller needs a turn.
    `keeps_steps` says that the caller reads each step from the replay before it is overwritten.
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
        keeps_steps: bool = False,
        learns: bool = True,
        recorder: Recorder | None = None,
    ) -> None:
        self._env, self._agent, self._cap = env, agent, max_episode_len or np.inf
        self._stopwatch = stopwatch or Stopwatch()
        self._chunk_steps, self._until_needed = chunk_steps, until_needed
        self._keeps_steps, self._learns, self._recorder = keeps_steps, learns, recorder
        self._affordable_steps, self._has_seen_updates = 1.0, False
        self.observations: Any = None  # None until the first reset.
        # Environments in JAX sum their rewards as a chunk does, whoever takes the step.
        self._sum_type = np.float32 if isinstance(env, JaxEnvs) else np.float64
        self._running = RunningEpisodes.new(env.num_envs, self._sum_type)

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
                turn = self._play_chunk(rule) if in_chunks else self._step()
                rule.record(turn.ended, self._running, turn.steps)
                if (is_last := rule.evaluates and rule.finished) and turn.seen:
                    turn.seen.truncated[-1] = True
                if not in_chunks:
                    agent.batch_observe(*(column[0] for column in turn.seen))
                elif is_last:
                    agent.evaluator.feed.cut()
                if self._recorder:
                    self._record(first, turn.actions, turn.seen, in_chunks)
                if is_last:
                    self.observations = None
                elif turn.needs_reset.any():
                    self._reset(turn.needs_reset)
                yield
        finally:
            agent.eval_mode = previous_mode

    def state(self) -> Tree | None:
        """The games that are under way, if any are."""
        if self.observations is None:
            return None
        return {"env": self._env.state(), "running": self._running._asdict()}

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
        self._running = RunningEpisodes.of(**games["running"], dtype=self._sum_type)
        return self.observations is not None

    def _reset(self, ended: np.ndarray | None) -> None:
        with self._stopwatch("emulator"):
            self.observations = self._env.reset() if ended is None else self._env.reset(~ended)
        if ended is None:
            self._running = self._running.restarted(True)

    def _step(self) -> _Turn:
        """Takes one step on the host. The agent has yet to observe it."""
        actions = self._agent.batch_act(self.observations)
        with self._stopwatch("emulator"):
            self.observations, rewards, dones, infos = self._env.step(actions)
        paid = zip(infos, rewards, strict=True)
        scores = [info.get(UNNORMALIZED_REWARD, reward) for info, reward in paid]
        running = self._running = self._running.after(np.array(scores, self._sum_type))
        game_over, truncated = episode_ends(dones, infos)
        truncated |= running.lengths >= self._cap
        seen = TimeStep([self.observations], [rewards], [np.array(dones, bool)], truncated[None])
        ended, episodes = game_over | truncated, _NONE_ENDED
        if len(envs := np.flatnonzero(ended)):
            own = _by_name([infos[env].get(OWN_INFO, {}) for env in envs])
            episodes = EndedEpisodes(envs, running.returns[envs], running.lengths[envs], own)
            self._running = running.restarted(ended)
        return _Turn(len(ended), episodes, ended, [actions], seen)

    def _play_chunk(self, rule: StopRule) -> _Turn:
        """Takes many steps in one dispatch.

        The length goes by the clock, which is harmless as it never changes the result.
        """
        agent, count = self._agent, self._env.num_envs
        assert isinstance(agent, BaseAgent)
        env_step, env_state = self._env.compiled(self._cap)
        most = self._chunk_steps
        stays_on_device = env_step.is_pure and agent.replay_location == "device"
        if self._keeps_steps or not (stays_on_device or agent.eval_mode):
            # The host's replay is read or written between chunks, so one fills only part of it.
            rows = agent.replay_size.replay_capacity // count
            most = max(min(most, rows // (4 * ((agent.stack_size or 1) + 1))), 1)
        wanted = min(rule.steps_left(count), self._until_needed()) / count
        length, enough = (max(math.ceil(min(n, most)), 1) for n in (wanted, self._affordable_steps))
        limits = Limits(length, enough, rule.ends_left, self._cap)
        spec = ChunkSpec(env_step, env_state, self._running, limits, bool(self._recorder))

        started, frames = time.perf_counter(), agent.spaces.frames(self.observations)
        summary, _, batch_seconds = chunk = agent.player_of(frames).play(frames, spec)
        pace = _CHUNK_SECONDS / (time.perf_counter() - started)
        affordable = int(summary.span) * (_BATCH_SECONDS / batch_seconds if batch_seconds else pace)
        self._affordable_steps = max(min(2 * self._affordable_steps, affordable), 1.0)
        if not self._has_seen_updates and agent.updates:  # The warm-up's pace says nothing now.
            self._affordable_steps, self._has_seen_updates = 1.0, True

        self._env.played(chunk)
        self.observations, self._running = summary.seen.observation, summary.running
        actions, seen, _ = summary.played or (None, None, None)
        seen = seen and seen._replace(truncated=seen.truncated.copy())
        ended = summary.log.episodes(list(summary.info))
        return _Turn(summary.length * count, ended, summary.needs_reset, actions, seen)

    def _record(self, first: Any, actions: Any, seen: TimeStep, in_chunks: bool) -> None:
        assert self._recorder and isinstance(self._agent, BaseAgent)
        if not in_chunks:
            frames = self._agent.spaces.frames(seen.observation[0])
            actions, frames = jax.tree.map(lambda row: row[None], (actions[0], frames))
            seen = TimeStep(frames, *map(np.array, seen[1:]))
        self._recorder(*steps_between(first, actions, *seen))


def _by_name(infos: Sequence[Info]) -> dict[str, np.ndarray]:
    """The scalars of E infos as arrays [E], with NaN where one lacks a name."""
    columns: dict[str, np.ndarray] = {}
    for index, info in enumerate(infos):
        for name, value in named_scalars(info):
            columns.setdefault(name, np.full(len(infos), np.nan))[index] = np.asarray(value).item()
    return columns
