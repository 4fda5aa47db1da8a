"""Keeps an evaluation's episodes, with each step's return beside the agent's estimate of it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from agents import Step
from agents.agent import BaseAgent
from agents.backend import xla
from replay.batch import Batch
from replay.disk import storage
from replay.episodic_buffer import EpisodicBuffer
from replay.returns import TRUNCATED, compute_episodic_return


@dataclasses.dataclass
class _Recorded:
    observation: np.ndarray
    action: int
    reward: float
    terminal: bool
    cut_at: np.ndarray | None  # The observation that followed, if it was the last and no terminal.


class Recorder:
    """A `loop.Recorder` that keeps every step. It must see each game from its start."""

    def __init__(self, agent: BaseAgent) -> None:
        self._agent = agent
        self._steps: list[list[_Recorded]] = []  # Of each environment.
        self._values = agent.jit(lambda *args: agent.state_values(agent.forward(*args).outputs))

    def __call__(self, steps: Step, last_frames: np.ndarray) -> None:
        self._steps = self._steps or [[] for _ in last_frames]
        shape = self._agent.observation_shape
        for t, env in np.ndindex(steps.reward.shape):
            frame, action, reward, is_terminal, is_truncated = (c[t, env] for c in steps[:5])
            cut_at = last_frames[env].reshape(shape) if is_truncated and not is_terminal else None
            self._steps[env].append(
                _Recorded(frame.reshape(shape), int(action), reward, is_terminal, cut_at)
            )

    def buffer(self, lengths: Sequence[int]) -> EpisodicBuffer:
        """The first games to start, whose `lengths` the stop rule gives.

        A lost life that is terminal ends an episode here, and `info.game` numbers the games.
        """
        buffer = EpisodicBuffer(sum(lengths))
        starts = [0] * len(self._steps)
        for game, length in enumerate(lengths):
            env = int(np.argmin(starts))  # The next to start a game, the lowest on a tie.
            episode: list[_Recorded] = []
            for step in self._steps[env][starts[env] : starts[env] + length]:
                episode.append(step)
                if step.terminal or step.cut_at is not None:
                    self._add(buffer, episode, game)
                    episode = []
            starts[env] += length
        return buffer

    def _add(self, buffer: EpisodicBuffer, episode: list[_Recorded], game: int) -> None:
        last = episode[-1].cut_at
        seen = [step.observation for step in episode]
        values = self._estimate(np.array([*seen, seen[-1] if last is None else last]))
        for t, step in enumerate(episode):
            buffer.add(
                Batch(
                    obs=step.observation,
                    act=step.action,
                    rew=np.clip(step.reward, -1, 1) if self._agent.clip_rewards else step.reward,
                    done=step is episode[-1],
                    info={
                        "game": game,
                        "score": float(step.reward),
                        TRUNCATED: step.cut_at is not None,
                    },
                    policy={"value": values[t], "next_value": values[t + 1]},
                )
            )

    def _estimate(self, observations: np.ndarray) -> np.ndarray:
        """The values [n] of an episode's states, from its observations [n, ...]."""
        agent, count = self._agent, len(observations)
        stack_size = agent.state_shape[-1]
        frames = observations.astype(agent.observation_dtype).reshape(count, *agent.frame_shape)
        # Blank frames come before the episode, and fill the last chunk so that one shape compiles.
        padding = [(stack_size - 1, -count % xla.CHUNK_STATES)] + [(0, 0)] * len(agent.frame_shape)
        states = np.lib.stride_tricks.sliding_window_view(np.pad(frames, padding), stack_size, 0)
        return xla.in_chunks(self._values, agent.executor.acting_params, states)[:count]


def save(path: Path, buffer: EpisodicBuffer, gamma: float) -> float:
    """Writes an .npz of arrays [steps, ...]. Returns the mean of estimate less return."""
    steps, indices = buffer.sample(0)
    returns, _ = compute_episodic_return(
        steps, buffer, indices, steps.policy.next_value, gamma=gamma, gae_lambda=1.0
    )
    with storage.atomic_write(path) as file:
        np.savez_compressed(
            file,
            obs=steps.obs,
            act=steps.act,
            rew=steps.rew,
            done=steps.done,
            truncated=steps.info[TRUNCATED],
            game=steps.info.game,
            score=steps.info.score,
            estimate=steps.policy.value,
            discounted_return=returns,
        )
    return float(np.mean(steps.policy.value - returns))
