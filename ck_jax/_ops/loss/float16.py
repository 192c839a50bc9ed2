"""A chunk's gradients in float16, whose range is too small for exponentials about a guessed shift.

The first product stores the shifted logits in 16 bits of fixed point instead, which is as exact for
a probability as float16 is. One pass turns them into the logits' cotangent, scaled row by row. The
epilogue must have the same slopes for all tokens.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._engine import anchors
from ck_jax._ops.loss.products import Chunk, is_label
from ck_jax._programs.space import Space

_STEPS = 512  # in one unit of a logit
_ZERO = 2**15  # the shift's own code. What lies below code 0 has no probability in float16
_WHOLE = 2.0**23  # added to a number, it leaves the nearest integer in the low bits
_TOP = 2.0**14  # the size that a row's largest cotangent may have


def encoded(shifted: jax.Array) -> jax.Array:
    """Rounds to the nearest code. One above the last belongs to a shift that will not be kept."""
    whole = jnp.maximum(shifted * _STEPS + (_ZERO + _WHOLE), _WHOLE)
    return lax.bitcast_convert_type(whole, jnp.uint32).astype(jnp.uint16)


def gradients(
    chunk: Chunk,
    codes: jax.Array,
    sum_exp: jax.Array,
    of_sum: jax.Array,
    at_label: jax.Array,
    sums: Sequence[jax.Array | None],
    active: Sequence[bool],
) -> list[jax.Array | None]:
    """As `Chunk.gradients`, for a cotangent of `of_sum` times each probability, or `at_label`."""
    zeros = jnp.zeros((1, codes.shape[1]), jnp.float32)
    slope, *of_leaves = chunk.head.epilogue.slopes([zeros, *chunk.leaves], [True, *active[3:]])
    steepest = _power_of_two_above(_finite(abs(slope)).max())
    scales = _power_of_two_above(jnp.maximum(_finite(abs(of_sum)), _finite(abs(at_label))))[:, None]
    factors = jnp.where(of_sum[:, None] == 0, 0, of_sum[:, None] / scales / sum_exp[:, None])
    own, slope = at_label[:, None] / scales, slope * (_TOP / steepest)

    def cotangent() -> tuple[jax.Array, jax.Array | None]:
        (stored,) = anchors.rows([codes], Space(codes.shape, sums=True))
        whole = stored.astype(jnp.uint32) | np.float32(_WHOLE).view(np.uint32)
        steps = lax.bitcast_convert_type(whole, jnp.float32) - (_ZERO + _WHOLE)
        terms = jnp.exp2(steps * (math.log2(math.e) / _STEPS)) * factors
        terms = jnp.where(is_label(terms, chunk.labels), own, terms)
        totals = (terms * scales).sum(0, keepdims=True) if of_leaves else None
        return (terms * slope).astype(jnp.float16), totals

    matrix, totals = chunk.run(cotangent)
    unit, restore = scales.max(), steepest / _TOP
    x = (chunk.x.astype(jnp.float32) * (scales / unit)).astype(chunk.x.dtype)
    of_x, of_w = scales * restore, unit * restore
    dx = chunk.run(lambda: chunk.x_gradient(matrix) * of_x) if active[0] else None
    dw = chunk.run(lambda: chunk.w_gradient(x, matrix, sums[1], of_w)) if active[1] else None
    shares = (y * totals for y in of_leaves)
    return [dx, dw, None, *(None if y is None else y + next(shares) for y in sums[3:])]


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _power_of_two_above(x: jax.Array) -> jax.Array:
    bounded = jnp.clip(x, 2.0**-100, 2.0**100)
    return 2 * lax.reduce_precision(bounded, exponent_bits=8, mantissa_bits=0)
