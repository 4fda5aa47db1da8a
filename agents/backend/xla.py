"""How functions are compiled."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from agents.config.settings import configurable

# By default JAX takes 75% of a GPU when it first uses it, which leaves no room for a second run.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

CHUNK_STATES = 64

# In JAX 0.10 these fusions make convolutions on a CPU about half as fast.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


@configurable()
def gpu_options(deterministic: bool = True) -> dict[str, Any]:
    """Without deterministic kernels a GPU may be faster, and no run repeats or resumes exactly."""
    return {"xla_gpu_deterministic_ops": deterministic}


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with the compiler options that pay on this device."""
    # Asked for on every device, so that a run has the same settings wherever it is resumed.
    by_device = {"gpu": gpu_options(), "cpu": _cpu_options()}
    return jax.jit(function, compiler_options=by_device.get(jax.default_backend()), **options)


def in_chunks(function: Callable[..., Any], params: Any, states: np.ndarray) -> Any:
    """Joins a jitted `function(params, states)` over pieces of states [n, ...], as NumPy arrays."""
    starts = range(0, len(states), CHUNK_STATES)
    chunks = [function(params, states[start : start + CHUNK_STATES]) for start in starts]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)


def jit_for_one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves out optimisation, which for a network's random initialisation takes 6 s."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


@functools.cache
def _cpu_options() -> dict[str, Any] | None:
    try:  # The option is experimental, and a later XLA may not know it.
        jax.jit(lambda: 0, compiler_options=_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return _CPU_OPTIONS
