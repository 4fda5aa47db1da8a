"""What the loop needs of an agent, and what the learner needs of a network and a loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np


class Agent(Protocol):
    """Acts in N environments at once, and learns unless `eval_mode` is set."""

    eval_mode: bool

    def batch_act(self, observations: Sequence[Any], /) -> Any:
        """Returns one action for each observation."""

    def batch_observe(
        self, observations: Sequence[Any], rewards: Any, dones: np.ndarray, resets: np.ndarray, /
    ) -> None:
        """Takes in what the actions led to. A done is terminal; a reset alone is a truncation."""


class NetworkOutput(NamedTuple):
    """What a network returns for states [B, *frame_shape, stack_size].

    A network is a flax module with the field `output_shape`, which the agent sets.
    """

    outputs: jax.Array  # [B, *output_shape]
    features: jax.Array  # [B, d]: the penultimate layer, after its nonlinearity.
    activations: Mapping[str, jax.Array]  # Each hidden layer by name, [B, ..., units].


# A network with its weights filled in.
BoundNetwork = Callable[..., NetworkOutput]


class Transitions(NamedTuple):
    states: Any  # [B, *frame_shape, stack_size]
    actions: Any  # [B]
    returns: Any  # [B]: the discounted sum of the n rewards.
    discounts: Any  # [B]: gamma ** n, or 0 where the episode ended.
    next_states: Any  # As states, n steps later.

    def targets(self, next_values: jax.Array) -> jax.Array:
        """The Bellman targets, from the next states' values [B] or samples of them [B, M]."""
        return jax.lax.stop_gradient((self.returns + self.discounts * next_values.T).T)


class RolloutBatch(NamedTuple):
    states: Any  # [B, *frame_shape, stack_size]
    actions: Any  # [B]
    returns: Any  # [B]: lambda-returns.
    advantages: Any  # [B]: the returns less the states' values.
    outputs: Any  # [B, *output_shape]: the network's, when it acted.


class LossOutput(NamedTuple):
    per_sample: jax.Array  # [B]: weighted by the learner, and the source of priorities.
    batch_term: jax.Array | float = 0.0  # Added once, and kept out of the priorities.
    metrics: Mapping[str, jax.Array] = {}  # Scalars, averaged over each iteration.


class Loss(Protocol):
    """A pure function. Gradients flow through `online` alone."""

    def __call__(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, key: jax.Array, /
    ) -> LossOutput: ...
