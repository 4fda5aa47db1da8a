"""Implicit quantile networks (Dabney et al. 2018), and Munchausen IQN (Vieillard et al. 2020)."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from agents.agent import NetworkClass
from agents.losses import at_actions, quantile_huber_loss
from agents.networks.nature import RainbowNetwork
from agents.protocols import BoundNetwork, LossOutput, Transitions
from agents.replay_agent import Horizon, ReplayAgent
from agents.settings import Fraction, Number, Positive, PositiveCount, configurable


@configurable()
@dataclasses.dataclass(eq=False, kw_only=True)
class ImplicitQuantileAgent(ReplayAgent):
    """IQN, whose network takes random fractions [B, L] and gives quantiles [B, num_actions, L]."""

    network: NetworkClass = RainbowNetwork
    update_horizon: Horizon = 3
    num_tau_samples: PositiveCount = 64  # The number of quantiles that an update trains.
    num_tau_prime_samples: PositiveCount = 64  # The number of samples of the target's return.
    # The number of quantiles averaged for an action value.
    num_quantile_samples: PositiveCount = 32
    kappa: Positive = 1.0  # Where the Huber loss turns linear.

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.num_actions,)

    def network_inputs(self, states: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        return states, jax.random.uniform(key, (len(states), self.num_quantile_samples))

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs.mean(axis=-1)

    def draw_levels(self, key: jax.Array, batch_size: int) -> list[jax.Array]:
        """Draws the quantile fractions [B, ·] for the loss, the target and the action values."""
        counts = (self.num_tau_samples, self.num_tau_prime_samples, self.num_quantile_samples)
        keys = jax.random.split(key, 3)
        return [jax.random.uniform(k, (batch_size, n)) for k, n in zip(keys, counts, strict=True)]

    def loss(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, key: jax.Array
    ) -> LossOutput:
        levels, target_levels, value_levels = self.draw_levels(key, len(batch.actions))
        # One pass takes both sets of fractions, so that the torso runs once.
        both = target(batch.next_states, jnp.hstack([target_levels, value_levels])).outputs
        next_quantiles, judged = jnp.split(both, [self.num_tau_prime_samples], axis=-1)
        if self.double_dqn:
            judged = online(batch.next_states, value_levels).outputs
        outputs = online(batch.states, levels).outputs

        def values_now(by_online: bool) -> jax.Array:
            return self.q_values(
                outputs if by_online else target(batch.states, value_levels).outputs
            )

        targets = self.targets(batch, next_quantiles, self.q_values(judged), values_now)
        quantiles = at_actions(outputs, batch.actions)
        losses = quantile_huber_loss(quantiles, levels, jax.lax.stop_gradient(targets), self.kappa)
        return LossOutput(losses / self.kappa, metrics={"mean_q": quantiles.mean()})

    def targets(
        self,
        batch: Transitions,
        next_quantiles: jax.Array,
        next_values: jax.Array,
        values_now: Callable[[bool], jax.Array],
    ) -> jax.Array:
        """Samples [B, M] of the return, from quantiles [B, A, M] and action values [B, A]."""
        return batch.targets(at_actions(next_quantiles, next_values.argmax(axis=-1)))


@configurable()
@dataclasses.dataclass(eq=False, kw_only=True)
class MunchausenIQNAgent(ImplicitQuantileAgent):
    """IQN that adds the action's scaled log-probability under softmax(Q / tau) to the reward."""

    update_horizon: Horizon = 1
    alpha: Fraction = 0.9  # The weight of the log-probability bonus.
    tau: Positive = 0.03  # The temperature of the softmax policy.
    clip_value_min: Number = -1.0  # The lower clip of tau times the log-probability.
    # The network whose policy gives the bonus.
    bonus_network: Literal["target", "online"] = "target"
    # Whether the agent samples its policy, or takes the best action.
    interact: Literal["stochastic", "greedy"] = "stochastic"

    def policy(self, outputs: jax.Array, key: jax.Array) -> jax.Array:
        if self.interact == "greedy":
            return super().policy(outputs, key)
        return jax.random.categorical(key, self.q_values(outputs) / self.tau)

    def targets(
        self,
        batch: Transitions,
        next_quantiles: jax.Array,
        next_values: jax.Array,
        values_now: Callable[[bool], jax.Array],
    ) -> jax.Array:
        log_policy = jax.nn.log_softmax(values_now(self.bonus_network == "online") / self.tau)
        bonus = jnp.clip(self.tau * at_actions(log_policy, batch.actions), self.clip_value_min, 0)
        next_log_policy = jax.nn.log_softmax(next_values / self.tau)[..., None]
        soft = jnp.sum(jnp.exp(next_log_policy) * (next_quantiles - self.tau * next_log_policy), 1)
        return batch.targets(soft) + self.alpha * bonus[:, None]
