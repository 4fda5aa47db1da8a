"""PQN (Gallici et al. 2024): Q(lambda) on many environments, steadied by LayerNorm."""

import dataclasses
from typing import Annotated

import jax
import optax
from flax import linen as nn

from agents.agent import NetworkClass
from agents.changes import Changes
from agents.epsilon_greedy import EpsilonGreedyAgent
from agents.losses import at_actions
from agents.networks import layers
from agents.networks.base import SET_BY_AGENT
from agents.networks.cpu_gradients import Padding
from agents.networks.nature import NatureNetwork
from agents.protocols import BoundNetwork, LossOutput, RolloutBatch
from agents.rollout_agent import RolloutAgent
from agents.settings import Fraction, PositiveCount, configurable


@configurable(fixed=SET_BY_AGENT)
class PQNNetwork(NatureNetwork):
    """PQN's network, with He-normal weights and LayerNorm before each ReLU."""

    _: dataclasses.KW_ONLY
    padding: Padding = "VALID"
    layer_norm: bool = True

    def initializer(self) -> layers.Initializer:
        return nn.initializers.he_normal()


@configurable()
@dataclasses.dataclass(eq=False, kw_only=True)
class PQNAgent(EpsilonGreedyAgent, RolloutAgent):
    """PQN, which learns lambda-returns of the greedy values. Exploring does not cut the trace."""

    network: NetworkClass = PQNNetwork
    rollout_length: Annotated[PositiveCount, Changes.NEVER] = 32
    num_epochs: PositiveCount = 2
    trace_lambda: Fraction = 0.65

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.num_actions,)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs

    def loss(
        self, online: BoundNetwork, target: BoundNetwork, batch: RolloutBatch, key: jax.Array
    ) -> LossOutput:
        chosen = at_actions(online(batch.states).outputs, batch.actions)
        return LossOutput(optax.l2_loss(chosen, batch.returns), metrics={"mean_q": chosen.mean()})
