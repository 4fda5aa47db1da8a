"""Many steps in one dispatch, in environments that step inside a compiled program."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from agents.acting.policy import ActorState, Step

_C = TypeVar("_C")


class Outcome(NamedTuple):
    state: Any
    frames: Any  # [N, ...]
    rewards: Any  # [N]
    terminals: Any  # bool [N]
    game_over: Any  # bool [N]
    truncations: Any = False  # bool [N]: the environment has cut an episode itself.
    # The environment's own scalars by name, each float32 [N].
    info: Any = {}  # noqa: RUF012


class CompiledStep(Protocol):
    """One step of N environments, as a function to trace. It is hashable, and holds no arrays."""

    @property
    def restarts(self) -> bool:
        """Whether a game that is over restarts in that step, whose frames are the new game's."""

    def __call__(self, state: Any, actions: jax.Array, /) -> Outcome: ...


class Request(NamedTuple):
    env_state: Any
    step: Step  # The frames to act on first, and where episodes ended before them.
    epsilons: Any  # float32 [T]: one for each vector step that a chunk has room for.
    length: Any  # int32: vector steps to take at most.
    steps_left: Any  # int32 [N]: until each episode is truncated.
    cap: Any  # int32: the same, for an episode that starts within the chunk.
    stops_at_game_over: Any  # bool: even if the game restarts by itself.


class Chunk(NamedTuple):
    """What was played. Only the last step can truncate an episode."""

    env_state: Any
    length: Any  # int32: the rows of the next three that count.
    actions: Any  # [T, N]
    steps: Step  # Each [T, N, ...].
    game_over: Any  # bool [T, N]
    halted: Any  # bool: `after_step` asked to stop.
    info: Any  # `Outcome.info`, each [T, N]. The first `length` rows count.


class _Carry(NamedTuple):
    agent: Any
    step: Step
    chunk: Chunk
    deadlines: jax.Array  # int32 [N]: the chunk's length at which each episode is truncated.
    needs_host: jax.Array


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

    def goes_on(carry: _Carry) -> jax.Array:
        chunk = carry.chunk
        return (chunk.length < request.length) & ~carry.needs_host & ~chunk.halted

    def take_step(carry: _Carry) -> _Carry:
        agent, step, chunk, deadlines, _ = carry
        t = chunk.length
        agent, actor = act(agent, step, request.epsilons[t])
        env_state, frames, rewards, terminals, game_over, is_cut, info = env_step(
            chunk.env_state, actor.actions
        )
        deadlines = jnp.where(game_over & env_step.restarts, t + 1 + request.cap, deadlines)
        frames = frames.reshape(step.frames.shape).astype(step.frames.dtype)
        step = Step(frames, rewards.astype(jnp.float32), terminals, is_cut | (deadlines <= t + 1))
        agent, halted = after_step(agent, step)
        actions, steps, ends, infos = jax.tree.map(
            lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, t, 0),
            (chunk.actions, chunk.steps, chunk.game_over, chunk.info),
            (actor.actions, step, game_over, info),
        )
        stops = request.stops_at_game_over | (not env_step.restarts)
        needs_host = (step.truncations | game_over & stops).any()
        chunk = Chunk(env_state, t + 1, actions, steps, ends, halted, infos)
        return _Carry(agent, step, chunk, deadlines, needs_host)

    info = jax.eval_shape(env_step, request.env_state, request.steps_left).info
    actions, steps, ends, infos = jax.tree.map(
        lambda row: jnp.zeros((len(request.epsilons), *row.shape), row.dtype),
        (request.steps_left, request.step, request.step.terminals, info),
    )
    no = jnp.bool_(False)
    empty = Chunk(request.env_state, jnp.int32(0), actions, steps, ends, no, infos)
    last = jax.lax.while_loop(
        goes_on, take_step, _Carry(agent, request.step, empty, request.steps_left, no)
    )
    return last.agent, last.chunk
