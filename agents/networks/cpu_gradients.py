"""Linear maps whose gradients XLA computes faster on a CPU.

Each keeps its usual value, and states its derivative in another, equal form. JAX transposes
that form to get the gradient. Other devices get the plain operation.
"""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

Padding = Literal["SAME", "VALID"]
_Map = Callable[[jax.Array, jax.Array], jax.Array]

_keep = lax.optimization_barrier  # Without it, XLA would simplify each form back into the slow one.
_LARGE_KERNEL = 2**20  # Smaller kernels stay in the cache, where the plain form is as fast.


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """x [B, I] times kernel [I, O]. The gradient transposes the batch and not the kernel."""
    if x.ndim != 2 or kernel.size < _LARGE_KERNEL:
        return x @ kernel

    def transposed(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return _keep(jnp.tensordot(kernel, _keep(x.T), (0, 0))).T

    return _bilinear(jnp.matmul, transposed)(x, kernel)


def convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    """x [B, H, W, I] with kernel [k, k, I, O]. The gradient skips a stride's inserted zeros."""
    plain = functools.partial(_convolve, stride=stride, padding=padding)
    size = len(kernel)
    if stride == 1 or size % stride:
        return plain(x, kernel)

    def over_blocks(x: jax.Array, kernel: jax.Array) -> jax.Array:
        pads = lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), padding)
        blocks = _as_blocks(jnp.pad(x, [(0, 0), *pads, (0, 0)]), stride)
        kernel = jnp.moveaxis(_as_blocks(jnp.moveaxis(kernel, -1, 0), stride), 0, -1)
        return _convolve(blocks, kernel, 1, "VALID")

    return _bilinear(plain, over_blocks)(x, kernel)


def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    """x [B, H, W, O] plus bias [O]. The gradient sums over the batch as a matrix product."""
    if jax.default_backend() != "cpu":
        return x + bias

    def by_product(x: jax.Array, bias: jax.Array) -> jax.Array:
        ones = _keep(jnp.ones((len(x), 1), x.dtype))
        return x + (ones @ jnp.broadcast_to(bias, x.shape[1:]).reshape(1, -1)).reshape(x.shape)

    add = jax.custom_jvp(lambda x, bias: x + bias)
    add.defjvp(lambda inputs, tangents: (add(*inputs), by_product(*tangents)))
    return add(x, bias)


def _bilinear(plain: _Map, for_input: _Map) -> _Map:
    """`plain`, differentiated as `for_input` with respect to its first argument."""
    if jax.default_backend() != "cpu":
        return plain
    function = jax.custom_jvp(lambda x, kernel: plain(x, kernel))
    function.defjvps(
        lambda tangent, _, x, kernel: for_input(tangent, kernel),
        lambda tangent, _, x, kernel: plain(x, tangent),
    )
    return function


def _convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout)


def _as_blocks(x: jax.Array, side: int) -> jax.Array:
    """From [B, H, W, C] to [B, H // side, W // side, side * side * C]."""
    rows, columns = x.shape[1] // side, x.shape[2] // side
    blocks = x[:, : rows * side, : columns * side].reshape(len(x), rows, side, columns, -1)
    return blocks.swapaxes(2, 3).reshape(len(x), rows, columns, -1)
