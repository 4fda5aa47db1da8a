"""The pure half of acting: frame stacks, and epsilon-greedy choices."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Step(NamedTuple):
    """What N environments gave for the last actions."""

    frames: Any  # [N, *frame_shape]
    rewards: Any  # float32 [N], as they came.
    terminals: Any  # bool [N]
    truncations: Any  # bool [N]: the episode was cut at these frames.


class ActorState(NamedTuple):
    """What the actor last saw and did."""

    stacks: Any  # [N, stack_size, *frame_shape], oldest frame first.
    actions: Any  # int32 [N]
    outputs: Any  # [N, *Policy.kept_shape]: the network's.
    key: Any  # uint32 [2]


@dataclasses.dataclass(frozen=True)
class Policy:
    num_actions: int
    # From weights, states [N, *frame_shape, stack_size] and a key, to actions [N] and outputs.
    choose: Callable[[Any, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
    kept_shape: tuple[int, ...] = (0,)  # The outputs' for one state, where they are needed later.

    def act(self, params: Any, actor: ActorState, step: Step, epsilon: jax.Array) -> ActorState:
        """Acts on `step.frames`, which start an episode wherever the step ended one."""
        ended = (step.terminals | step.truncations).reshape(-1, *[1] * step.frames.ndim)
        stacks = pushed(jnp.where(ended, jnp.zeros_like(actor.stacks), actor.stacks), step.frames)
        key = actor.key + jnp.array([0, 1], jnp.uint32)  # Any two keys are independent.
        explore_key, choose_key = jax.random.split(key)
        coins, dice = jax.random.uniform(explore_key, (2, len(stacks)))
        explores, random_actions = coins < epsilon, (dice * self.num_actions).astype(jnp.int32)

        def choose() -> tuple[jax.Array, jax.Array]:
            actions, outputs = self.choose(params, as_states(stacks), choose_key)
            return jnp.where(explores, random_actions, actions).astype(jnp.int32), outputs

        if actor.outputs.size:
            return ActorState(stacks, *choose(), key)
        # A warm-up is all random, and need not pay for the network.
        actions = jax.lax.cond(explores.all(), lambda: random_actions, lambda: choose()[0])
        return ActorState(stacks, actions, actor.outputs, key)


def pushed(stacks: jax.Array, frames: jax.Array) -> jax.Array:
    """Stacks [N, S, ...] with frames [N, ...] as their newest."""
    return jnp.concatenate([stacks[:, 1:], frames[:, None]], axis=1)


def as_states(stacks: jax.Array) -> jax.Array:
    """From stacks [N, S, *frame_shape] to what a network takes: [N, *frame_shape, S]."""
    return jnp.moveaxis(stacks, 1, -1)
