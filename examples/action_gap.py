"""A diagnostic: the gap between the two best actions' values, and the size of the weights."""

from collections.abc import Callable

import gin
import jax
import numpy as np

from agents import NetworkOutput, Transitions


@gin.configurable
def action_gap(
    network: Callable[[np.ndarray], NetworkOutput], weights: dict, batch: Transitions
) -> dict[str, float]:
    values = np.sort(network(batch.states).outputs, axis=-1)  # DQN's are [B, actions].
    squares = sum(np.sum(np.square(array)) for array in jax.tree.leaves(weights))
    return {"action_gap": np.mean(values[:, -1] - values[:, -2]), "weight_norm": np.sqrt(squares)}
