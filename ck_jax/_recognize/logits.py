"""Pads the weights of a wide product whose width is odd, as that of GPT-2's 50257 logits is.

Tensor cores read only aligned rows, so each gradient's GEMM would first copy the cotangent. Now the
rows are aligned, and XLA cuts off the padding while it reads the product for the loss.
"""

from dataclasses import replace
from functools import partial

import jax
from jax import lax

from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.function import Function, Step, makers_of, needed
from ck_jax._programs.trace import splice
from ck_jax._recognize.products import before_rounding, without_transposes
from ck_jax._rules.sharding import spans_devices

_ALIGNMENT, _CACHE_LINE = 8, 64  # in elements of 16 bits
_FEWEST_ROWS = 4096  # that repay a copy of the weights
_LEAST_WIDENING = 5  # more than an MLP's, whose activation is better off in the epilogue


def padded(function: Function) -> Function:
    """Returns the same function with such products padded."""
    makers = makers_of(function.steps)
    body: list[Step] = []
    for step in function.steps:
        # XLA would have to copy a product that is itself a result.
        if step.name == "dot_general" and step.outputs[0] not in function.outputs:
            stored = without_transposes(step, makers)
            if _is_wide_and_odd(stored):
                operands = [stored.inputs[0], before_rounding(stored.inputs[1], makers)]
                body += splice(partial(_multiply, stored), operands, step.outputs)[0]
                continue
        body.append(step)
    return replace(function, steps=needed(body, function.outputs))


def _is_wide_and_odd(product: Step) -> bool:
    (x, weights), (y,) = product.inputs, product.outputs
    (_, contracted), (batch, _) = product.eqn.params["dimension_numbers"]
    is_dense = len(weights.shape) == 2 and len(contracted) == 1 and not batch
    is_static = all(isinstance(size, int) for size in (*x.shape, *weights.shape))
    if not (is_dense and is_static and weights.dtype in HALVES):
        return False
    depth, width = weights.shape[contracted[0]], y.shape[-1]
    is_large = y.aval.size >= _FEWEST_ROWS * width and width >= _LEAST_WIDENING * depth > 0
    return is_large and width % _ALIGNMENT != 0 and not spans_devices(y.aval)


def _multiply(product: Step, x: jax.Array, weights: jax.Array) -> list[jax.Array]:
    (_, contracted), _ = product.eqn.params["dimension_numbers"]
    width = product.outputs[0].shape[-1]
    padding = [(0, 0 if axis in contracted else -width % _CACHE_LINE, 0) for axis in range(2)]
    with product.source():
        weights = lax.pad(weights, weights.dtype.type(0), padding)
        (y,) = product.bind(x, weights.astype(product.inputs[1].aval.dtype))
        # Without the barrier, the kernel would take in the slice and store odd rows again.
        return [lax.slice_in_dim(lax.optimization_barrier(y), 0, width, axis=-1)]
