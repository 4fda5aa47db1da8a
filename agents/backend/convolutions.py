"""Convolutions in the one layout for which XLA has a fast kernel on a CPU.

XLA arranges that itself, but only outside loops. Inside one, the gradient of a convolution's
weights takes a naive kernel, which is ten times slower.
"""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core


def in_fast_layout(traced: Any, shapes: Any, *arguments: Any) -> Any:
    """Applies what `jax.make_jaxpr(function, return_shape=True)` returned to `arguments`."""
    on_cpu = jax.default_backend() == "cpu"
    equations = [
        _rewritten(equation)
        if on_cpu and equation.primitive is lax.conv_general_dilated_p
        else equation
        for equation in traced.jaxpr.eqns
    ]
    rewritten = core.ClosedJaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)
    results = core.jaxpr_as_fun(rewritten)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewritten(equation: Any) -> Any:
    """The same convolution, of inputs [B, ..., I] and a kernel [..., I, O]."""
    # Each lists the batch's axis or the kernel's outputs, then the features', then the spatial.
    inputs, kernel, outputs = equation.params["dimension_numbers"]
    last = len(inputs) - 1
    channels_last = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(
        channels_last, (last, last - 1, *range(last - 1)), channels_last
    )

    @jax.jit
    def convolve(x: jax.Array, weights: jax.Array) -> jax.Array:
        result = equation.primitive.bind(
            x.transpose(inputs[0], *inputs[2:], inputs[1]),
            weights.transpose(*kernel[2:], kernel[1], kernel[0]),
            **equation.params | {"dimension_numbers": layout},
        )
        return result.transpose(*np.argsort([outputs[0], *outputs[2:], outputs[1]]).tolist())

    (call,) = jax.make_jaxpr(convolve)(*(each.aval for each in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
