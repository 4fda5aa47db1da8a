"""An auxiliary loss: DR3 (Kumar et al. 2022) keeps consecutive states' features apart."""

import gin
import jax
import jax.numpy as jnp

from agents import BoundNetwork, Transitions


@gin.configurable
def dr3(
    online: BoundNetwork,
    target: BoundNetwork,
    batch: Transitions,
    key: jax.Array,
    weight: float = 0.03,
) -> dict[str, jax.Array]:
    features = online(batch.states).features  # [B, d]
    next_features = online(batch.next_states).features
    goes_on = batch.discounts > 0  # After a terminal step there is no next state.
    products = jnp.sum(features * next_features, axis=-1) * goes_on
    return {"dr3_penalty": weight * products.mean()}
