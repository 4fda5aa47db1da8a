"""DQN (Mnih et al. 2015)."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from agents.losses import at_actions
from agents.protocols import BoundNetwork, LossOutput, Transitions
from agents.replay_agent import ReplayAgent
from agents.settings import configurable


@configurable()
@dataclasses.dataclass(eq=False, kw_only=True)
class DQNAgent(ReplayAgent):
    """DQN, whose network gives one value for each action."""

    loss_type: Literal["mse", "huber"] = "mse"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.num_actions,)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs

    def loss(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, key: jax.Array
    ) -> LossOutput:
        chosen = at_actions(online(batch.states).outputs, batch.actions)
        best_next = self.next_outputs(online, target, batch.next_states)
        errors = batch.targets(best_next) - chosen
        losses = optax.huber_loss(errors) if self.loss_type == "huber" else jnp.square(errors)
        return LossOutput(losses, metrics={"mean_q": chosen.mean()})
