"""The optimizer that gin files configure."""

import warnings
from typing import Any, Literal

import jax
import optax

from agents.config.settings import Count, Decay, NonNegative, Positive, PositiveCount, configurable
from replay.errors import SettingError


@configurable()
def create_optimizer(
    name: Literal["adam", "radam", "rmsprop", "sgd"] = "adam",
    learning_rate: NonNegative = 6.25e-5,
    beta1: Decay = 0.9,
    beta2: Decay = 0.999,
    eps: NonNegative = 1.5e-4,
    centered: bool = False,
    *,
    initial_mean_square: NonNegative = 0.0,
    max_gradient_norm: Positive | None = None,
    weight_decay: NonNegative = 0.0,
    anneal_start: Count = 0,
    anneal_end: PositiveCount | None = None,
) -> optax.GradientTransformation:
    """For RMSProp `beta2` is the decay, and `eps` is inside the root.

    With `anneal_end`, the rate falls linearly to 0 between those two counts of updates.
    `weight_decay` is decoupled, as in AdamW, and spares biases.
    """
    if (centered or initial_mean_square) and name != "rmsprop":
        setting = "centered" if centered else "initial_mean_square"
        raise SettingError(
            f"create_optimizer.{setting} is for 'rmsprop', and the name is {name!r}."
        )
    if name in ("rmsprop", "sgd") and beta1 not in (0, 0.9):
        warnings.warn(
            f"create_optimizer.beta1 has no effect: {name} has no momentum.", stacklevel=2
        )
    steps = [optax.clip_by_global_norm(max_gradient_norm)] if max_gradient_norm else []
    if name == "adam":
        steps.append(optax.scale_by_adam(beta1, beta2, eps))
    elif name == "radam":
        steps.append(optax.scale_by_radam(beta1, beta2, eps))
    elif name == "rmsprop":
        scale = optax.scale_by_stddev if centered else optax.scale_by_rms
        steps.append(scale(beta2, eps, initial_mean_square))
    if weight_decay:
        steps.append(optax.add_decayed_weights(weight_decay, mask=_matrices))
    rate = _annealed(learning_rate, anneal_start, anneal_end)
    return optax.chain(*steps, optax.scale_by_learning_rate(rate))


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda weights: weights.ndim > 1, params)


def _annealed(rate: float, start: int, end: int | None) -> optax.ScalarOrSchedule:
    if not start and end is None:
        return rate
    if end is None or end <= start:
        raise SettingError(f"create_optimizer.anneal_end is {end}, and must be above {start}.")
    return optax.linear_schedule(rate, 0.0, end - start, start)
