"""Many steps in one dispatch, in environments that step inside a compiled program."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from agents.acting.policy import ActorState, Step

_C = TypeVar("_C")


class CompiledStep(Protocol):
    """One step of N environments, as a function to trace. It is hashable, and holds no arrays."""

    def __call__(self, state: Any, actions: jax.Array, /) -> tuple[Any, Any, Any, Any, Any]:
        """The new state, frames [N, ...], and rewards, terminals and ends of games, each [N]."""


class Request(NamedTuple):
    env_state: Any
    step: Step  # The frames to act on first, and where episodes ended before them.
    epsilons: Any  # float32 [T]: one for each vector step that a chunk has room for.
    length: Any  # int32: vector steps to take at most.
    steps_left: Any  # int32 [N]: until each episode is truncated.


class Chunk(NamedTuple):
    """What was played. Only the last step can end a game or truncate an episode."""

    env_state: Any
    length: Any  # int32: the rows of the next two that count.
    actions: Any  # [T, N]
    steps: Step  # Each [T, N, ...].
    game_over: Any  # bool [N]
    halted: Any  # bool: `after_step` asked to stop.


def play(
    env_step: CompiledStep,
    act: Callable[[_C, Step, jax.Array], tuple[_C, ActorState]],
    after_step: Callable[[_C, Step], tuple[_C, jax.Array]],
    agent: _C,
    request: Request,
) -> tuple[_C, Chunk]:
    """Acts and steps until the host is needed, to reset an environment or as it has asked.

    The length is no part of the program, so where chunks end cannot change the result.
    """

    def goes_on(carry: tuple[_C, Step, Chunk]) -> jax.Array:
        _, step, chunk = carry
        has_ended = (chunk.length > 0) & (chunk.game_over | step.truncations).any()
        return (chunk.length < request.length) & ~has_ended & ~chunk.halted

    def take_step(carry: tuple[_C, Step, Chunk]) -> tuple[_C, Step, Chunk]:
        agent, step, chunk = carry
        t = chunk.length
        agent, actor = act(agent, step, request.epsilons[t])
        env_state, frames, rewards, terminals, game_over = env_step(chunk.env_state, actor.actions)
        frames = frames.reshape(step.frames.shape).astype(step.frames.dtype)
        step = Step(frames, rewards.astype(jnp.float32), terminals, request.steps_left <= t + 1)
        agent, halted = after_step(agent, step)
        actions, steps = jax.tree.map(
            lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, t, 0),
            (chunk.actions, chunk.steps),
            (actor.actions, step),
        )
        return agent, step, Chunk(env_state, t + 1, actions, steps, game_over, halted)

    def rows(row: jax.Array) -> jax.Array:
        return jnp.zeros((len(request.epsilons), *row.shape), row.dtype)

    empty = Chunk(
        request.env_state,
        jnp.int32(0),
        rows(request.steps_left),
        jax.tree.map(rows, request.step),
        jnp.zeros_like(request.step.terminals),
        jnp.bool_(False),
    )
    agent, _, chunk = jax.lax.while_loop(goes_on, take_step, (agent, request.step, empty))
    return agent, chunk
