"""Schedules for epsilon. Each takes (decay_period, step, warmup_steps, epsilon)."""

import math

from agents.settings import Count, configurable

_GIVEN_BY_AGENT = ("decay_period", "step", "warmup_steps", "epsilon")


@configurable(fixed=_GIVEN_BY_AGENT)
def linearly_decaying_epsilon(
    decay_period: int, step: int, warmup_steps: int, epsilon: float
) -> float:
    """1 until learning starts, then linear down to `epsilon` over `decay_period` steps."""
    if step >= warmup_steps + decay_period:
        return epsilon
    if step <= warmup_steps:
        return 1.0
    return 1.0 - (1.0 - epsilon) * (step - warmup_steps) / decay_period


@configurable(fixed=_GIVEN_BY_AGENT)
def identity_epsilon(decay_period: int, step: int, warmup_steps: int, epsilon: float) -> float:
    """`epsilon` from the first step."""
    return epsilon


@configurable(fixed=_GIVEN_BY_AGENT)
def exponentially_decaying_epsilon(
    decay_period: int, step: int, warmup_steps: int, epsilon: float, off_after: Count | None = None
) -> float:
    """Falls from 1 towards `epsilon`, e-fold each `decay_period`. From step `off_after` it is 0."""
    if off_after is not None and step >= off_after:
        return 0.0
    return epsilon + (1.0 - epsilon) * math.exp(-max(step - warmup_steps, 0) / max(decay_period, 1))
