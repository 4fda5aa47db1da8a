"""Loops and branches for compiled programs, in the form that suits the device.

On a GPU, every test of a loop or a branch that depends on data waits for the host. Under `vmap`
such a test selects over all the state, the replay included. So there a loop has a fixed length,
and its body takes a flag `active`, without which it must change nothing. On a CPU tests are free,
and `active` is Python's `True`, which compiles to nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

_T = TypeVar("_T")


def tests_wait_for_host() -> bool:
    return jax.default_backend() != "cpu"


def repeated(
    most: int | None, condition: Callable[[_T], Any], body: Callable[..., _T]
) -> Callable[[_T], _T]:
    """The loop that applies `body(state, active=True)` while `condition(state)` holds.

    With `most`, it always takes so many turns, and `active` is the condition.
    """
    if most is None:
        return functools.partial(jax.lax.while_loop, condition, body)
    return functools.partial(jax.lax.fori_loop, 0, most, lambda _, s: body(s, condition(s)))


def select(active: Any, new: _T, old: _T) -> _T:
    """The pytree `new` if the scalar `active` holds, and otherwise `old`."""
    return new if active is True else jax.tree.map(functools.partial(jnp.where, active), new, old)


def put_row(rows: _T, row: _T, index: jax.Array, active: Any = True) -> _T:
    """Writes a pytree of rows at `index` of a pytree of arrays, in place, if `active`."""

    def put(column: jax.Array, value: jax.Array) -> jax.Array:
        if active is True:
            return jax.lax.dynamic_update_index_in_dim(column, value, index, 0)
        place = jnp.where(active, index, len(column))
        return column.at[place].set(value, mode="drop", unique_indices=True)

    return jax.tree.map(put, rows, row)


def when(condition: jax.Array, change: Callable[[_T], _T], state: _T) -> _T:
    """`change(state)` if `condition` holds. A loop works in place, where `lax.cond` may copy."""
    return jax.lax.fori_loop(0, condition.astype(jnp.int32), lambda _, s: change(s), state)


def skipped_unless(is_needed: jax.Array, compute: Callable[[], _T], shortcut: _T) -> _T:
    """`compute()`, for which `shortcut` can stand unless `is_needed`. Only a CPU takes that."""
    if tests_wait_for_host():
        return compute()
    return jax.lax.cond(for_any_seed(is_needed), compute, lambda: shortcut)


@jax.custom_batching.custom_vmap
def for_any_seed(flag: jax.Array) -> jax.Array:
    """`flag`. Under `vmap` it is one flag for the whole batch, which holds if any does."""
    return flag


@for_any_seed.def_vmap
def _over_seeds(size: int, is_batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return for_any_seed(flags.any()), False
