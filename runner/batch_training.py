"""Training with evaluation at intervals, for any agent and environments, without gin."""

import collections
import csv
import logging
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agents.core.episodes import EndedEpisodes, RunningEpisodes
from replay.disk.storage import PathLike
from runner.envs.vector import VectorEnv
from runner.evaluation import batch_run_evaluation_episodes, evaluation_rule, summarise
from runner.training.batch_record import BatchRecord
from runner.training.loop import Loop

_COLUMNS = ("steps", "episodes", "elapsed", "mean", "median", "stdev", "max", "min")


def train_agent_batch_with_evaluation(
    agent: Any,
    env: VectorEnv,
    steps: int,
    eval_n_steps: int | None,
    eval_n_episodes: int | None,
    eval_interval: int,
    outdir: PathLike,
    max_episode_len: int | None = None,
    step_offset: int = 0,
    eval_max_episode_len: int | None = None,
    return_window_size: int = 100,
    eval_env: VectorEnv | None = None,
    log_interval: int | None = None,
    successful_score: float | None = None,
    step_hooks: Sequence[Callable[[VectorEnv, Any, int], object]] = (),
    save_best_so_far_agent: bool = True,
    logger: logging.Logger | None = None,
    *,
    save_weights: bool = True,
) -> None:
    """Trains until the step count t reaches `steps`, or an evaluation `successful_score`.

    The agent is an `agents.Agent` with `save(directory)` and `get_statistics()`. `outdir` gets
    scores.txt, and the agent in best/ and {t}_finish/. After an exception it gets {t}_except/,
    and the environments are closed.

    `runner.report` reads `outdir` too. With `save_weights`, one of our agents leaves its weights
    at each evaluation, for `runner.coherence`.
    """
    evaluation_rule(eval_n_steps, eval_n_episodes)  # A wrong budget fails now, not hours in.
    if eval_interval < 1:
        raise ValueError(f"eval_interval is {eval_interval}, and must be 1 or more.")
    logger, folder = logger or logging.getLogger(__name__), Path(outdir)
    eval_env = env if eval_env is None else eval_env
    progress = _Progress(step_offset, steps, return_window_size)
    loop, best = Loop(env, agent, max_episode_len), -np.inf
    plan = {
        "training_steps": eval_interval,
        "num_envs": env.num_envs,
        "successful_score": successful_score,
    } | ({"max_steps_per_episode": max_episode_len} if max_episode_len else {})
    record = BatchRecord(folder, agent, (env, eval_env), plan, save_weights=save_weights)
    scores = _ScoreTable(folder / "scores.txt", agent, continues=step_offset > 0)
    record.begin(step_offset, max(steps // eval_interval - step_offset // eval_interval, 0))

    def save(name: str, *, is_last: bool = False) -> None:
        agent.save(str(folder / name))
        record.note_save(name, is_last=is_last)

    try:
        for _ in loop.run(progress):
            t, before = progress.t, progress.t - env.num_envs
            for unit in range(before + 1, t + 1):
                for hook in step_hooks:
                    hook(env, agent, unit)
            if log_interval and t // log_interval > before // log_interval:
                logger.info("step %d: %d episodes, mean return %g", *progress.report())
            if t // eval_interval == before // eval_interval:
                continue

            cap = eval_max_episode_len or max_episode_len
            returns = batch_run_evaluation_episodes(
                eval_env, agent, eval_n_steps, eval_n_episodes, cap, logger
            )
            if eval_env is env:
                loop.observations = None  # Its episodes are gone, so new ones start.
            own = agent.get_statistics()
            mean = scores.add(t, progress.episodes, returns, own)
            record.add(t, scores.elapsed(), progress.take_returns(), returns, dict(own))
            if mean > best:
                best = mean
                if save_best_so_far_agent:
                    save("best")
            if successful_score is not None and best >= successful_score:
                break
    except BaseException:
        try:
            save(f"{progress.t}_except")
        finally:
            env.close()
            if eval_env is not env:
                eval_env.close()
        raise
    save(f"{progress.t}_finish", is_last=progress.finished)


class _Progress:
    """The loop's stop rule, which counts steps and keeps the recent returns."""

    evaluates, ends_left = False, np.inf

    def __init__(self, start: int, stop: int, window: int) -> None:
        self.t = start
        self.episodes = 0
        self._stop = stop
        self._recent: collections.deque[float] = collections.deque(maxlen=window)
        self._since_taken: list[float] = []

    @property
    def finished(self) -> bool:
        return self.t >= self._stop

    def steps_left(self, num_envs: int) -> float:
        return self._stop - self.t

    def record(self, ended: EndedEpisodes, running: RunningEpisodes, steps: int) -> None:
        self.t += steps
        self.episodes += len(ended.returns)
        self._recent.extend(ended.returns)
        self._since_taken.extend(ended.returns)

    def take_returns(self) -> list[float]:
        """The returns of the episodes that have ended since the last call."""
        returns, self._since_taken = self._since_taken, []
        return returns

    def report(self) -> tuple[int, int, float]:
        return self.t, self.episodes, statistics.fmean(self._recent or [np.nan])


class _ScoreTable:
    def __init__(self, path: Path, agent: Any, *, continues: bool) -> None:
        self._path = path
        self._started = time.monotonic()
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (continues and path.exists()):
            self._write("w", [*_COLUMNS, *(name for name, _ in agent.get_statistics())])

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def add(
        self, steps: int, episodes: int, returns: list[float], own: list[tuple[str, Any]]
    ) -> float:
        """Appends an evaluation and the agent's `own` statistics. Returns the mean return."""
        row = {"steps": steps, "episodes": episodes, "elapsed": self.elapsed()}
        row |= summarise(returns)
        self._write("a", [*(row[name] for name in _COLUMNS), *(value for _, value in own)])
        return row["mean"]

    def _write(self, mode: str, cells: list[Any]) -> None:
        with self._path.open(mode, encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t", lineterminator="\n").writerow(cells)
