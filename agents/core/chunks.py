"""Many steps in one dispatch, in environments that step inside a compiled program."""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from agents.core.acting import Policy, TimeStep
from agents.core.core import Core
from agents.core.state import State
from agents.stores.protocol import DeviceStore


class Outcome(NamedTuple):
    """What one step of N environments gives."""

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

    def __call__(self, state: Any, actions: Any, /) -> Outcome: ...


class Limits(NamedTuple):
    """Where a chunk must end. Counts are in vector steps."""

    length: Any
    steps_left: Any  # [N]: until each episode is truncated.
    cap: Any = math.inf  # The same, for an episode that starts within the chunk.
    stops_at_game_over: Any = True  # Even if the game restarts by itself.

    def on_device(self) -> "Limits":
        """The same limits as int32 and bool."""
        counts = (np.array(np.minimum(count, self.length + 1), np.int32) for count in self[:3])
        return Limits._make([*counts, np.bool_(self.stops_at_game_over)])


class Request(NamedTuple):
    """All that the device is told for a chunk."""

    env_state: Any
    seen: TimeStep  # The frames to act on first, and where episodes ended before them.
    exploration: Any  # float32 [T]: one for each vector step that a chunk has room for.
    limits: Limits


class Played(NamedTuple):
    """T steps of N environments. Each array is [T, N, ...]. Only the last step can truncate."""

    action: Any
    seen: TimeStep  # What each action led to.
    game_over: Any  # bool. A lost life can be terminal while the game goes on.
    info: Any  # As `Outcome.info`.
    extras: Any = ()  # For the host's replay.


class Chunk(NamedTuple):
    env_state: Any
    played: Played
    length: Any  # int32: the rows of `played` that were filled.
    has_diverged: Any  # bool


class _Carry(NamedTuple):
    agent: Any  # A `State`, or an `ActorState` where nothing is learned.
    seen: TimeStep
    chunk: Chunk
    deadlines: jax.Array  # int32 [N]: the chunk's length at which each episode is truncated.
    needs_host: jax.Array


def play(
    env_step: CompiledStep,
    policy: Policy,
    learning: Core[DeviceStore] | None,
    params: Any,
    agent: Any,
    request: Request,
) -> tuple[Any, Chunk]:
    """Acts and steps until the host is needed, to reset an environment or as it has asked.

    With a core for `learning`, `agent` is its `State`. Without one, `agent` is an `ActorState`
    and `params` choose the actions. The length is no part of the program, so where chunks end
    cannot change the result.
    """
    limits = request.limits
    keeps_extras = not (learning and learning.store.keeps_extras)

    def goes_on(carry: _Carry) -> jax.Array:
        return (carry.chunk.length < limits.length) & ~carry.needs_host

    def take_step(carry: _Carry) -> _Carry:
        agent, seen, chunk, deadlines, _ = carry
        t = chunk.length
        weights = learning.update.acting_params(agent.learner) if learning else params
        actor = policy.act(
            weights, agent.actor if learning else agent, seen, request.exploration[t]
        )
        outcome = env_step(chunk.env_state, actor.action)
        deadlines = jnp.where(outcome.game_over & env_step.restarts, t + 1 + limits.cap, deadlines)
        seen = TimeStep(
            jax.tree.map(_like, outcome.frames, seen.observation),
            outcome.rewards.astype(jnp.float32),
            outcome.terminals,
            outcome.truncations | (deadlines <= t + 1),
        )
        has_diverged = chunk.has_diverged
        if learning:
            state: State = learning.learn(learning.observe(agent._replace(actor=actor), seen))
            has_diverged = state.counters.diverged_at > 0
        extras = actor.extras if keeps_extras else ()
        played = jax.tree.map(
            lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, t, 0),
            chunk.played,
            Played(actor.action, seen, outcome.game_over, outcome.info, extras),
        )
        stops = limits.stops_at_game_over | (not env_step.restarts)
        needs_host = (seen.truncated | outcome.game_over & stops).any() | has_diverged
        chunk = Chunk(outcome.state, played, t + 1, has_diverged)
        return _Carry(state if learning else actor, seen, chunk, deadlines, needs_host)

    actor, seen, no = agent.actor if learning else agent, request.seen, jnp.bool_(False)
    info = jax.eval_shape(env_step, request.env_state, actor.action).info
    blank = jax.tree.map(
        lambda row: jnp.zeros((len(request.exploration), *row.shape), row.dtype),
        Played(actor.action, seen, seen.terminal, info, actor.extras if keeps_extras else ()),
    )
    first = _Carry(
        agent, seen, Chunk(request.env_state, blank, jnp.int32(0), no), limits.steps_left, no
    )
    last = jax.lax.while_loop(goes_on, take_step, first)
    return last.agent, last.chunk


def _like(array: jax.Array, template: jax.Array) -> jax.Array:
    return array.reshape(template.shape).astype(template.dtype)
