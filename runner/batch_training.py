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

from replay.disk.storage import PathLike
from runner.envs.vector import VectorEnv
from runner.evaluation import batch_run_evaluation_episodes, evaluation_rule, summarise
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
) -> None:
    """Trains until the step count t reaches `steps`, or an evaluation `successful_score`.

    The agent is an `agents.Agent` with `save(directory)` and `get_statistics()`. `outdir` gets
    scores.txt, and the agent in best/ and {t}_finish/. After an exception it gets {t}_except/,
    and the environments are closed.
    """
    evaluation_rule(eval_n_steps, eval_n_episodes)  # A wrong budget fails now, not hours in.
    if eval_interval < 1:
        raise ValueError(f"eval_interval is {eval_interval}, and must be 1 or more.")
    logger, folder = logger or logging.getLogger(__name__), Path(outdir)
    eval_env = env if eval_env is None else eval_env
    scores = _ScoreTable(folder / "scores.txt", agent, continues=step_offset > 0)
    progress = _Progress(step_offset, steps, return_window_size)
    loop, best = Loop(env, agent, max_episode_len), -np.inf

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
            mean = scores.add(t, progress.episodes, returns)
            if mean > best:
                best = mean
                if save_best_so_far_agent:
                    agent.save(str(folder / "best"))
            if successful_score is not None and best >= successful_score:
                break
    except BaseException:
        try:
            agent.save(str(folder / f"{progress.t}_except"))
        finally:
            env.close()
            if eval_env is not env:
                eval_env.close()
        raise
    agent.save(str(folder / f"{progress.t}_finish"))


class _Progress:
    """The loop's stop rule."""

    evaluates = False

    def __init__(self, start: int, stop: int, window: int) -> None:
        self.t = start
        self.episodes = 0
        self._stop = stop
        self._recent: collections.deque[float] = collections.deque(maxlen=window)

    @property
    def finished(self) -> bool:
        return self.t >= self._stop

    def steps_left(self, num_envs: int) -> float:
        return self._stop - self.t

    def record(
        self, returns: np.ndarray, lengths: np.ndarray, ended: np.ndarray, steps: int
    ) -> None:
        self.t += steps
        self.episodes += int(ended.sum())
        self._recent.extend(returns[ended])

    def report(self) -> tuple[int, int, float]:
        return self.t, self.episodes, statistics.fmean(self._recent or [np.nan])


class _ScoreTable:
    def __init__(self, path: Path, agent: Any, *, continues: bool) -> None:
        self._path = path
        self._agent = agent
        self._started = time.monotonic()
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (continues and path.exists()):
            self._write("w", [*_COLUMNS, *(name for name, _ in agent.get_statistics())])

    def add(self, steps: int, episodes: int, returns: list[float]) -> float:
        """Returns the mean."""
        row = {"steps": steps, "episodes": episodes, "elapsed": time.monotonic() - self._started}
        row |= summarise(returns)
        own = [value for _, value in self._agent.get_statistics()]
        self._write("a", [*(row[name] for name in _COLUMNS), *own])
        return row["mean"]

    def _write(self, mode: str, cells: list[Any]) -> None:
        with self._path.open(mode, encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t", lineterminator="\n").writerow(cells)
