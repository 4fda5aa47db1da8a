"""Self-predictive representations (Schwarzer et al. 2021), as Dopamine and BBF have them."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from agents.auxiliary.module import AuxiliaryModule, LossContext
from agents.networks import layers
from agents.networks.base import Network
from agents.settings import NonNegative, PositiveCount, configurable
from replay.errors import SettingError

_LEAST_NORM = 1e-12  # A vector of zeros has no direction, and would make the gradient NaN.


@configurable(fixed=("parent", "name"))
class SPR(AuxiliaryModule):
    """SPR's loss: a model predicts the torso's output on future states, to match the target's.

    Prediction and target are compared after the network's hidden layer, before its ReLU.
    """

    jumps: PositiveCount = 5  # The number of steps that the model predicts.
    weight: NonNegative = 5.0

    @nn.nowrap
    def num_steps(self) -> int:
        return self.jumps + 1  # As published, a state counts only if its own step is not terminal.

    @nn.compact
    def __call__(self, context: LossContext) -> dict[str, jax.Array]:
        online, target, window = context.online, context.target, context.window
        if not isinstance(online.module, Network):
            raise SettingError(
                f"SPR needs the torso and the hidden layer of {type(online.module).__name__}. "
                "Make it a subclass of agents.networks.Network."
            )
        latent = online.intermediates(window.states(0))["latent"]
        model = [self.layer(f"transition_{index}", latent) for index in range(2)]
        latents = []
        for jump in range(self.jumps):
            action = jax.nn.one_hot(window.actions[:, jump], context.num_actions)
            planes = jnp.broadcast_to(
                jnp.expand_dims(action, range(1, latent.ndim - 1)),
                (*latent.shape[:-1], context.num_actions),
            )
            latent = jnp.concatenate([latent, planes], axis=-1, dtype=latent.dtype)
            for layer in model:
                latent = nn.relu(layer(latent))
            latents.append(latent := online.rescale(latent))

        projected = online.project(jnp.concatenate(latents))  # [jumps * B, units]
        predictor = layers.Dense(
            projected.shape[-1], nn.initializers.lecun_normal(), name="predictor"
        )
        future = jnp.concatenate([window.states(jump + 1) for jump in range(self.jumps)])
        targets = target.project(target.intermediates(future)["latent"])
        distances = jnp.square(_unit(predictor(projected)) - _unit(targets)).sum(axis=-1)
        counts = window.continues[:, 1 : self.jumps + 1].T
        masked = jnp.where(counts, distances.reshape(counts.shape), 0)
        return {"spr_loss": self.weight * masked.mean(axis=0)}

    def layer(self, name: str, latent: jax.Array) -> nn.Module:
        """A layer as wide as `latent`: a convolution for images, and dense for vectors."""
        units, initializer = latent.shape[-1], nn.initializers.xavier_uniform()
        if latent.ndim == 4:
            return layers.Conv(units, 3, 1, "SAME", initializer, name=name)
        return layers.Dense(units, initializer, name=name)


def _unit(vectors: jax.Array) -> jax.Array:
    vectors = vectors.astype(jnp.float32)
    return vectors / optax.safe_norm(vectors, _LEAST_NORM, axis=-1, keepdims=True)
