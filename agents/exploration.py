"""Schedules for epsilon. Each takes (decay_period, step, warmup_steps, epsilon).

For these, `step` may be an array of all the steps of a chunk.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from agents.settings import Count, configurable

_GIVEN_BY_AGENT = ("decay_period", "step", "warmup_steps", "epsilon")


def takes_arrays(schedule: Callable[..., Any]) -> bool:
    """Whether a schedule is one of this module's, with no wrapper of a user's around it."""

    def module(function: Any) -> str:
        return getattr(function, "__globals__", {}).get("__name__", "")

    own = inspect.unwrap(schedule, stop=lambda f: not module(f).startswith(("gin.", "agents.")))
    return module(own) == __name__


@configurable(fixed=_GIVEN_BY_AGENT)
def linearly_decaying_epsilon(
    decay_period: int, step: Any, warmup_steps: int, epsilon: float
) -> Any:
    """1 until learning starts, then linear down to `epsilon` over `decay_period` steps."""
    falling = 1.0 - (1.0 - epsilon) * np.maximum(step - warmup_steps, 0) / max(decay_period, 1)
    return np.where(step >= warmup_steps + decay_period, epsilon, falling)[()]


@configurable(fixed=_GIVEN_BY_AGENT)
def identity_epsilon(decay_period: int, step: Any, warmup_steps: int, epsilon: float) -> float:
    """`epsilon` from the first step."""
    return epsilon


@configurable(fixed=_GIVEN_BY_AGENT)
def exponentially_decaying_epsilon(
    decay_period: int, step: Any, warmup_steps: int, epsilon: float, off_after: Count | None = None
) -> Any:
    """Falls from 1 towards `epsilon`, e-fold each `decay_period`. From step `off_after` it is 0."""
    decay = np.exp(-np.maximum(step - warmup_steps, 0) / max(decay_period, 1))
    return (epsilon + (1.0 - epsilon) * decay) * (off_after is None or step < off_after)
