"""How `quantize` chooses the scale, the zero point and the codes of values that share them.

The rules need no reduction but a maximum, which is all that a kernel has for blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._programs import markers
from ck_jax._programs.dtypes import FP8_TYPES, is_float

TYPES = ("int8", "uint8", "int4", "uint4", "float4_e2m1fn", *FP8_TYPES)

# No rows kernel packs these, so their codes first get a type that holds them all.
_WIDER = {"uint4": "uint8", "float4_e2m1fn": "float8_e4m3fn"}

Maxima = Callable[[jax.Array], jax.Array]


class Codes(NamedTuple):
    values: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None = None

    def packed(self, dtype: np.dtype) -> "Codes":
        """The codes of `encode`, in the type that was asked for."""
        zero_point = None if self.zero_point is None else self.zero_point.astype(dtype)
        return Codes(self.values.astype(dtype), self.scale, zero_point)


def encode(maxima: Maxima, dtype: np.dtype, x: jax.Array) -> Codes:
    """Quantizes `x`. `maxima` gives the maximum of each set of values that share a scale."""
    x, stored = x.astype(jnp.float32), _WIDER.get(dtype.name, dtype)
    limits = jnp.finfo(dtype) if is_float(dtype) else jnp.iinfo(dtype)
    if dtype.name in ("uint4", "uint8"):
        return _with_zero_point(maxima, x, float(limits.max), stored)
    if dtype.name == "int4":
        # -8 has no opposite, so the value of the largest magnitude takes it, whatever its sign.
        above, below = maxima(x), maxima(-x)
        step = _usable(jnp.maximum(above, below), lambda largest: largest / 8)
        scale = jnp.where(above > below, -step, step)
    else:
        scale = _usable(maxima(jnp.abs(x)), lambda largest: _divided(largest, float(limits.max)))
    codes = _nearest_float4(x / scale) if dtype.name == "float4_e2m1fn" else x / scale
    return Codes(markers.saturate(codes, stored), scale)


def _with_zero_point(maxima: Maxima, x: jax.Array, top: float, stored: np.dtype | str) -> Codes:
    """Spreads the codes from 0 to `top` over the values' range, which is made to include 0."""
    above, below = (jnp.maximum(maxima(y), 0) for y in (x, -x))
    # The sum of the two may overflow, and XLA turns a sum of their halves into that.
    half_range = above + (below - above) / 2
    scale = _usable(jnp.maximum(above, below), lambda _: _divided(half_range, top / 2))
    zero_point = jnp.minimum(jnp.round(below / scale), top)
    codes = jnp.minimum(jnp.round(x / scale) + zero_point, top)
    return Codes(markers.saturate(codes, stored), scale, markers.saturate(zero_point, stored))


def _usable(largest: jax.Array, step: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The step as a scale: 1 if all values are 0, and never subnormal."""
    return jnp.where(largest == 0, 1, jnp.maximum(step(largest), np.finfo(np.float32).tiny))


def _divided(x: jax.Array, divisor: float) -> jax.Array:
    return markers.true_divide(x, jnp.asarray(np.float32(divisor)))


def _nearest_float4(x: jax.Array) -> jax.Array:
    """Rounds to 0, 0.5, 1, 1.5, 2, 3, 4 or 6 and their opposites, with ties to even."""
    size = jnp.abs(x)
    step = jnp.where(size < 2, 0.5, jnp.where(size < 4, 1.0, 2.0))
    return jnp.clip(jnp.round(x / step) * step, -6, 6)
