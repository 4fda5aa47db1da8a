"""The optimizer that gin files configure."""

from typing import Literal

import optax

from agents.settings import Decay, NonNegative, configurable
from replay.errors import SettingError


@configurable()
def create_optimizer(
    name: Literal["adam", "rmsprop", "sgd"] = "adam",
    learning_rate: NonNegative = 6.25e-5,
    beta1: Decay = 0.9,
    beta2: Decay = 0.999,
    eps: NonNegative = 1.5e-4,
    centered: bool = False,
) -> optax.GradientTransformation:
    """For RMSProp `beta2` is the decay."""
    if centered and name != "rmsprop":
        raise SettingError(f"create_optimizer.centered is for 'rmsprop', and the name is {name!r}.")
    if name == "adam":
        return optax.adam(learning_rate, b1=beta1, b2=beta2, eps=eps)
    if name == "rmsprop":
        return optax.rmsprop(learning_rate, decay=beta2, eps=eps, centered=centered)
    return optax.sgd(learning_rate)
