"""What such a loss subclasses, and what it is given."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from flax import linen as nn

from agents.networks.bound import Bound
from agents.settings import check_fields


class Steps(NamedTuple):
    """K steps from each of a batch's states."""

    states: Callable[[int], jax.Array]  # After so many steps, 0 to K. Each is augmented afresh.
    actions: jax.Array  # [B, K]
    rewards: jax.Array  # [B, K]
    valid: jax.Array  # bool [B, K]: the step is in the first state's episode.
    continues: jax.Array  # bool [B, K]: so is the state that it led to.


class LossContext(NamedTuple):
    online: Bound
    target: Bound
    batch: Any  # As the agent's own loss has it.
    window: Steps  # As long as `AuxiliaryModule.num_steps` asks.
    key: jax.Array  # No other loss has it.
    updates: jax.Array  # int32: those made before this one.
    num_actions: int


class AuxiliaryModule(nn.Module):
    """An auxiliary loss as a flax module. Its weights are trained, saved and reset with the rest.

    `__call__` returns terms by name. One of shape [B] gets the importance weights, and a scalar is
    added as it is. Each is logged, and none counts towards priorities.
    """

    def __post_init__(self) -> None:
        check_fields(self)
        super().__post_init__()

    @nn.nowrap
    def num_steps(self) -> int:
        """The K of the window that it needs."""
        return 1

    def __call__(self, context: LossContext) -> Mapping[str, jax.Array]:
        raise NotImplementedError
