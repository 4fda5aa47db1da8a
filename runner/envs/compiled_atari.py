"""A step of ale-py's emulators as an operation inside a compiled program."""

import dataclasses
import functools
import importlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.core.chunks import Outcome

# `AtariVectorEnv.xla()` wraps the same handlers, but needs chex and ties a program to one set of
# emulators.
TARGET = "levodopa_atari_step"
_HANDLERS = {"cpu": ("cpu", "VectorXLAStep"), "gpu": ("CUDA", "VectorXLAStepGPU")}


class AtariState(NamedTuple):
    handle: Any  # uint8 [8]: a pointer into this process. Never save it or compile it in.
    lives: Any  # int32 [N]


@dataclasses.dataclass(frozen=True)
class AtariStep:
    """A `CompiledStep` that calls ale-py's emulators. The host restarts a game that is over."""

    frame_shape: tuple[int, ...]
    terminal_on_life_loss: bool
    is_pure = False

    def __call__(self, state: AtariState, actions: jax.Array, active: Any = True) -> Outcome:
        if active is True:
            return self._step(state, actions)
        idle = spaces.zeros(jax.eval_shape(self._step, state, actions))
        return jax.lax.cond(active, lambda: self._step(state, actions), lambda: idle)

    def restart(self, outcome: Outcome, ended: jax.Array) -> tuple[AtariState, Any, jax.Array]:
        """Leaves every reset to the host, since ale-py's masked reset cannot be compiled."""
        return outcome.state, outcome.frames, ended

    def _step(self, state: AtariState, actions: jax.Array) -> Outcome:
        numbers, flags = (jax.ShapeDtypeStruct(actions.shape, kind) for kind in (np.int32, bool))
        screens = jax.ShapeDtypeStruct((len(actions), *self.frame_shape), np.uint8)
        results = (state.handle, screens, numbers, flags, flags, *[numbers] * 4)
        step = jax.ffi.ffi_call(TARGET, results, has_side_effect=True)
        paddle_strengths = jnp.ones(len(actions), jnp.float32)
        handle, frames, rewards, game_over, _, _, lives, *_ = step(
            state.handle, actions, paddle_strengths
        )
        lost_life = self.terminal_on_life_loss & (lives < state.lives)
        return Outcome(AtariState(handle, lives), frames, rewards, game_over | lost_life, game_over)


@functools.cache
def is_available() -> bool:
    """Whether this build of ale-py has a handler for the device in use. If so, it is registered."""
    platform, name = _HANDLERS.get(jax.default_backend(), ("", ""))
    if handler := getattr(importlib.import_module("ale_py._ale_py"), name, None):
        jax.ffi.register_ffi_target(TARGET, handler(), platform)
    return handler is not None
