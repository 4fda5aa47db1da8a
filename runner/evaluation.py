"""Scores an agent on several environments at once, without favouring short episodes."""

import logging
import statistics
from collections.abc import Sequence

from agents import Agent
from runner.envs.vector import VectorEnv
from runner.training.loop import Loop
from runner.training.stop_rules import EpisodeCount, EpisodesWithinSteps


def evaluation_rule(
    n_steps: int | None, n_episodes: int | None
) -> EpisodeCount | EpisodesWithinSteps:
    if n_steps is not None and n_episodes is None:
        return EpisodesWithinSteps(n_steps)
    if n_episodes is not None and n_steps is None:
        return EpisodeCount(n_episodes)
    raise AssertionError("Give exactly one of n_steps and n_episodes.")


def summarise(returns: Sequence[float]) -> dict[str, float]:
    return {
        "mean": statistics.fmean(returns),
        "median": statistics.median(returns),
        "stdev": statistics.stdev(returns) if len(returns) > 1 else 0.0,
        "min": min(returns),
        "max": max(returns),
    }


def batch_run_evaluation_episodes(
    env: VectorEnv,
    agent: Agent,
    n_steps: int | None,
    n_episodes: int | None,
    max_episode_len: int | None = None,
    logger: logging.Logger | None = None,
) -> list[float]:
    """Returns the undiscounted returns of the episodes that started first, in that order.

    With `n_steps`, they are those that would fit in so many steps if played one after another.
    If none would, it is the first one's return so far.
    """
    rule = evaluation_rule(n_steps, n_episodes)
    for _ in Loop(env, agent, max_episode_len).run(rule):
        pass
    episodes = rule.episodes()
    logger = logger or logging.getLogger(__name__)
    for number, (score, length) in enumerate(zip(*episodes, strict=True)):
        logger.info("evaluation episode %d: length %d, return %g", number, length, score)
    return episodes.returns
