"""Dopamine's Rainbow: C51 (Bellemare et al. 2017) with n-step returns and prioritized replay."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from agents.base_agent import FROM_ENVIRONMENT
from agents.config.settings import Number, PositiveCount, Range, configurable
from agents.learning.losses import at_actions, project_distribution
from agents.networks.nature import RainbowNetwork
from agents.protocols import BoundNetwork, LossOutput, Transitions
from agents.replay_agent import ReplayAgent
from replay.errors import SettingError


@configurable(fixed=FROM_ENVIRONMENT)
@dataclasses.dataclass(eq=False, kw_only=True)
class RainbowAgent(ReplayAgent):
    """The network gives each action the logits of a distribution of returns over `support`."""

    network: Callable[..., nn.Module] = RainbowNetwork
    update_horizon: PositiveCount = 3
    replay_scheme: Literal["uniform", "prioritized"] = "prioritized"
    # Evenly spaced from vmin to vmax.
    num_atoms: Annotated[int, Range("a whole number, 2 or more", 2)] = 51
    vmin: Number | None = None  # -vmax.
    vmax: Number = 10.0

    fixed_settings = (*ReplayAgent.fixed_settings, "num_atoms", "vmin", "vmax")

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
