"""The gin names that configure a replay, wherever it lives."""

from typing import Annotated, NamedTuple

from agents.changes import Changes
from agents.settings import Fraction, NonNegative, Positive, PositiveCount, configurable
from replay.core.priorities import PriorityRule


class ReplaySize(NamedTuple):
    replay_capacity: int
    batch_size: int


@configurable("ReplayBuffer")
def replay_size(
    replay_capacity: Annotated[PositiveCount, Changes.NEVER] = 1_000_000,
    batch_size: PositiveCount = 32,
) -> ReplaySize:
    """The size of any agent's replay, in steps over all environments, and of its batches."""
    return ReplaySize(replay_capacity, batch_size)


@configurable("PrioritizedReplayBuffer")
def priority_rule(
    priority_alpha: NonNegative = PriorityRule.alpha,
    priority_epsilon: Positive = PriorityRule.epsilon,
    priority_clip: Positive | None = PriorityRule.clip,
    priority_beta: Fraction = PriorityRule.beta,
    priority_beta_period: PositiveCount | None = PriorityRule.beta_period,
) -> PriorityRule:
    """A priority is (min(loss, clip) + epsilon) ** alpha, and its weight priority ** -beta.

    With a period, beta rises to 1 over that many steps.
    """
    return PriorityRule(
        alpha=priority_alpha,
        epsilon=priority_epsilon,
        clip=priority_clip,
        beta=priority_beta,
        beta_period=priority_beta_period,
    )
