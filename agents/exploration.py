"""Schedules for epsilon. Each takes (decay_period, step, warmup_steps, epsilon)."""

from agents.settings import configurable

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
