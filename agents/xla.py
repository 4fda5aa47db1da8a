"""How functions are compiled."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# In JAX 0.10 these fusions make convolutions on a CPU about half as fast.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with the compiler options that pay on this device."""
    return jax.jit(function, compiler_options=_compiler_options(), **options)


def jit_for_one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves out optimisation, which for a network's random initialisation takes 6 s."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


@functools.cache
def _compiler_options() -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    try:  # The option is experimental, and a later XLA may not know it.
        jax.jit(lambda: 0, compiler_options=_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return _CPU_OPTIONS
