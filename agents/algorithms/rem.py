"""Random ensemble mixture (Agarwal et al. 2020), an agent for offline data."""

import dataclasses
from typing import Annotated

import jax
import optax

from agents import (
    BoundNetwork,
    Changes,
    LossOutput,
    NetworkOutput,
    PositiveCount,
    ReplayAgent,
    Transitions,
    at_actions,
    configurable,
)


@configurable()
@dataclasses.dataclass(eq=False, kw_only=True)
class REMAgent(ReplayAgent):
    """REM, whose network gives each action `num_heads` values.

    Each batch trains one random mixture of the heads.
    """

    num_heads: Annotated[PositiveCount, Changes.NEVER] = 200

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.num_actions, self.num_heads)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs.mean(axis=-1)

    def loss(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, key: jax.Array
    ) -> LossOutput:
        shares = jax.random.uniform(key, (self.num_heads, 1))
        shares /= shares.sum()

        def mixed(network: BoundNetwork) -> BoundNetwork:
            """Mixes a network's heads into one, so that the best action is chosen after mixing."""
            return lambda states: NetworkOutput(network(states).outputs @ shares, states, {})

        best_next = self.next_outputs(mixed(online), mixed(target), batch.next_states)[:, 0]
        chosen = at_actions(mixed(online)(batch.states).outputs, batch.actions)[:, 0]
        losses = optax.huber_loss(chosen, batch.targets(best_next))
        return LossOutput(losses, metrics={"mean_q": chosen.mean()})
