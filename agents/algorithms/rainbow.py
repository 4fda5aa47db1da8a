"""Dopamine's Rainbow: C51 (Bellemare et al. 2017) with n-step returns and prioritized replay."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import optax

from agents.agent import NetworkClass
from agents.changes import Changes
from agents.losses import at_actions, project_distribution
from agents.networks.nature import RainbowNetwork
from agents.protocols import BoundNetwork, LossOutput, Transitions
from agents.replay_agent import Horizon, ReplayAgent, ReplayScheme
from agents.settings import Number, Range, configurable
from replay.errors import SettingError


@configurable()
@dataclasses.dataclass(eq=False, kw_only=True)
class RainbowAgent(ReplayAgent):
    """Rainbow, whose network gives each action the logits of a distribution over `support`."""

    network: NetworkClass = RainbowNetwork
    update_horizon: Horizon = 3
    replay_scheme: ReplayScheme = "prioritized"
    # The number of returns in the support, evenly spaced from vmin to vmax.
    num_atoms: Annotated[int, Range("a whole number, 2 or more", 2), Changes.NEVER] = 51
    vmin: Annotated[Number | None, Changes.NEVER] = None  # The lowest return. By default, -vmax.
    vmax: Annotated[Number, Changes.NEVER] = 10.0  # The highest return in the support.

    def __post_init__(self) -> None:
        if self.vmin is None:
            self.vmin = -self.vmax
        if self.vmin >= self.vmax:
            raise SettingError(
                f"RainbowAgent.vmin is {self.vmin}, and must be below vmax, {self.vmax}."
            )
        self.support = np.linspace(self.vmin, self.vmax, self.num_atoms, dtype=np.float32)
        super().__post_init__()

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.num_actions, self.num_atoms)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.softmax(outputs) * self.support, axis=-1)

    def loss(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, key: jax.Array
    ) -> LossOutput:
        best_next = self.next_outputs(online, target, batch.next_states)
        atoms = batch.targets(jnp.broadcast_to(self.support, best_next.shape))
        targets = project_distribution(atoms, jax.nn.softmax(best_next), jnp.asarray(self.support))

        logits = at_actions(online(batch.states).outputs, batch.actions)
        losses = optax.softmax_cross_entropy(logits, targets)
        return LossOutput(losses, metrics={"mean_q": self.q_values(logits).mean()})
