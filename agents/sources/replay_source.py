"""Replay as the learner's source of batches, and the gin names that configure it."""

from typing import Any, NamedTuple

import jax
import numpy as np

from agents.config.settings import Fraction, NonNegative, Positive, PositiveCount, configurable
from agents.protocols import Transitions
from replay.circular_replay_buffer import ReplayBuffer
from replay.core.priorities import PriorityRule
from replay.fixed_replay_buffer import FixedReplayBuffer
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer

Source = ReplayBuffer | FixedReplayBuffer


class ReplaySize(NamedTuple):
    replay_capacity: int
    batch_size: int


@configurable("ReplayBuffer")
def replay_size(
    replay_capacity: PositiveCount = 1_000_000, batch_size: PositiveCount = 32
) -> ReplaySize:
    """For every agent. The capacity is in steps, over all environments."""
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


class Sample(NamedTuple):
    transitions: Transitions
    weights: np.ndarray  # [B]
    indices: np.ndarray  # [B]


def sample(replay: Source, discount: float, step: int, count: int = 1) -> Sample:
    """Draws a batch, or `count` of them along a new first axis. `discount` is gamma ** n.

    Frames stay uint8 until they reach the device.
    """
    if count > 1:
        samples = [sample(replay, discount, step) for _ in range(count)]
        return jax.tree.map(lambda *parts: np.stack(parts), *samples)
    batch = replay.sample_transition_batch()
    if isinstance(replay, PrioritizedReplayBuffer):
        weights = replay.importance_weights(batch.indices, step)
    else:
        weights = np.ones(len(batch.indices), np.float32)
    return Sample(transitions(batch, discount), weights, batch.indices)


def transitions(batch: Any, discount: float) -> Transitions:
    discounts = np.where(batch.terminal, 0, discount).astype(np.float32)
    return Transitions(batch.state, batch.action, batch.reward, discounts, batch.next_state)
