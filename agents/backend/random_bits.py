"""Makes JAX's random numbers cheaper on a CPU, without changing a bit of them."""

import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

_Words = tuple[jax.Array, jax.Array]
_ODD_ROTATIONS, _EVEN_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def threefry(key_0: jax.Array, key_1: jax.Array, x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """Threefry-2x32 with five groups of four rounds (Salmon et al. 2011), on uint32 arrays.

    JAX's own loop makes 65 small operations on a CPU, which in a small environment are most of a
    step's. This one makes 12. With no loop at all, XLA would hash again in every operation that
    reads the result, and fuse those differently, which can change how they round.
    """
    key_2 = key_0 ^ key_1 ^ _PARITY

    def two_groups(turn: jax.Array, words: _Words) -> _Words:
        pairs = zip((key_2, key_0, key_1), (key_1, key_2, key_0), strict=True)
        first, second, third = (jnp.where(turn == 0, early, late) for early, late in pairs)
        number = (2 * turn + 2).astype(jnp.uint32)
        words = _group(words, _EVEN_ROTATIONS, (first, second + number))
        return _group(words, _ODD_ROTATIONS, (second, third + number + 1))

    x, y = jnp.broadcast_arrays(x + key_0, y + key_1)
    return list(
        jax.lax.fori_loop(0, 2, two_groups, _group((x, y), _ODD_ROTATIONS, (key_1, key_2 + 1)))
    )


def _group(words: _Words, rotations: tuple[int, ...], keys: _Words) -> _Words:
    x, y = words
    for bits in rotations:
        x += y
        y = (y << bits | y >> 32 - bits) ^ x
    return x + keys[0], y + keys[1]


def permutation(key: jax.Array, values: Any) -> jax.Array:
    """`jax.random.permutation` of values [n], which sorts them by random numbers, in rounds.

    XLA sorts one array on a CPU four times as fast as two. So each sort is made of two, by half of
    the number each, with the places in the other half.
    """
    if jax.default_backend() != "cpu" or len(values) > 2**16:
        return jax.random.permutation(key, values)
    values, places = jnp.asarray(values), np.arange(len(values), dtype=np.uint32)
    for _ in range(math.ceil(3 * math.log(len(values)) / math.log(2**32 - 1))):
        key, round_key = jax.random.split(key)
        numbers = jax.random.bits(round_key, places.shape, jnp.uint32)
        by_low = jax.lax.sort(numbers << 16 | places, is_stable=False) & 0xFFFF
        by_high = jax.lax.sort(numbers[by_low] >> 16 << 16 | places, is_stable=False) & 0xFFFF
        values = values[by_low[by_high]]
    return values


@functools.cache
def shorten_on_cpu() -> None:
    """Holds for all that the process compiles from now on."""
    primitive = importlib.import_module("jax.extend.random").threefry2x32_p
    mlir.register_lowering(primitive, mlir.lower_fun(threefry), platform="cpu")
