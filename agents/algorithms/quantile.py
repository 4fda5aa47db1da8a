"""QR-DQN (Dabney et al. 2018), with Dopamine's n-step returns and prioritized replay."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from agents.agent import NetworkClass
from agents.changes import Changes
from agents.losses import at_actions, quantile_huber_loss
from agents.networks.nature import RainbowNetwork
from agents.protocols import BoundNetwork, LossOutput, Transitions
from agents.replay_agent import Horizon, ReplayAgent, ReplayScheme
from agents.settings import Positive, PositiveCount, configurable


@configurable()
@dataclasses.dataclass(eq=False, kw_only=True)
class QuantileAgent(ReplayAgent):
    """QR-DQN, whose network gives each action `num_atoms` evenly spaced quantiles of its return."""

    network: NetworkClass = RainbowNetwork
    update_horizon: Horizon = 3
    replay_scheme: ReplayScheme = "prioritized"
    num_atoms: Annotated[PositiveCount, Changes.NEVER] = 200
    kappa: Positive = 1.0  # Where the Huber loss turns linear.

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.num_actions, self.num_atoms)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs.mean(axis=-1)

    def loss(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, key: jax.Array
    ) -> LossOutput:
        targets = batch.targets(self.next_outputs(online, target, batch.next_states))
        quantiles = at_actions(online(batch.states).outputs, batch.actions)
        levels = (jnp.arange(self.num_atoms)[None] + 0.5) / self.num_atoms
        losses = quantile_huber_loss(quantiles, levels, targets, self.kappa)
        return LossOutput(losses, metrics={"mean_q": quantiles.mean()})
