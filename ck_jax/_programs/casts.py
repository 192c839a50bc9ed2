"""The kernels' casts in plain JAX. XLA's own go by way of float32, and so may round twice."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._programs.dtypes import is_float

# At least two more than a narrow float has, and few enough for float32 to hold them even where
# bfloat16 is subnormal.
_KEPT_BITS = 16


def needs_two_steps(source: Any, target: Any) -> bool:
    """Whether `source` has more digits than float32, and `target` is a float with fewer."""
    is_long = source != jnp.float32 and jnp.dtype(source).itemsize >= 4
    return is_long and is_float(target) and jnp.dtype(target).itemsize < 4


def convert(x: jax.Array, dtype: Any) -> jax.Array:
    """`x.astype(dtype)`, but a float is rounded only once."""
    if is_float(x.dtype) and needs_two_steps(x.dtype, dtype):
        x = _shortened(x)
    return lax.convert_element_type(x, dtype)


def round_for_good(x: jax.Array, dtype: Any) -> jax.Array:
    """`x.astype(dtype)`, rounded beforehand: XLA drops a cast that a widening one follows."""
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, info.nexp, info.nmant)
    if info.nexp < jnp.finfo(x.dtype).nexp:  # then `reduce_precision` flushes subnormals
        unit = float(info.smallest_subnormal)
        rounded = jnp.where(abs(x) < float(info.tiny), jnp.round(x / unit) * unit, rounded)
    return rounded.astype(dtype)


def saturate(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` rounded to nearest even and clamped to the finite values of `dtype`."""
    if is_float(dtype):
        x = _shortened(x) if needs_two_steps(x.dtype, dtype) else x
        return clamp_to_float(x, dtype)
    low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    if not is_float(x.dtype):
        held = jnp.iinfo(x.dtype)
        bounds = np.array([max(low, int(held.min)), min(high, int(held.max))], x.dtype)
        return jnp.clip(x, *bounds).astype(dtype)
    # XLA's cast to an integer saturates, but only at 8 bits and more.
    wide = jnp.round(x.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32))
    return jnp.clip(jnp.where(jnp.isnan(wide), 0, wide), float(low), float(high)).astype(dtype)


def clamp_to_float(x: jax.Array, dtype: Any) -> jax.Array:
    """The part of `saturate` that has a derivative."""
    wide = x.astype(jnp.float64 if jnp.float64 in (x.dtype, dtype) else jnp.float32)
    limit = float(jnp.finfo(dtype).max)
    return jnp.clip(wide, -limit, limit).astype(dtype)


def _shortened(x: jax.Array) -> jax.Array:
    """`x` rounded to odd, so that a second rounding is as good as a direct one."""
    if is_float(x.dtype):
        dropped = np.uint64(jnp.finfo(x.dtype).nmant + 1 - _KEPT_BITS)
        return _to_odd(x.view(jnp.uint64), dropped).view(x.dtype)
    length = 8 * x.dtype.itemsize - lax.clz(jnp.where(x < 0, ~x, x))
    return _to_odd(x, jnp.maximum(length, _KEPT_BITS) - _KEPT_BITS)


def _to_odd(bits: jax.Array, dropped: Any) -> jax.Array:
    """Clears the last `dropped` bits, and sets the one above them if any was set."""
    mask = (jnp.ones_like(bits) << dropped) - 1
    return (bits | ((bits & mask) + mask)) & ~mask
