"""Keeps a backward within float16's range.

It rounds the scores' cotangents to the type of q, and they are smaller than the output's by about
the number of keys. So in float16 the output's cotangent is divided by a power of two first.
"""

import jax
import jax.numpy as jnp

from ck_jax._programs.shards import reshape

# The exponent of a bound on the scores' cotangents. Random ones lie a hundred times below it, which
# leaves room for a score function's slope.
_BOUND = 13


def cotangent_unit(d_out: jax.Array, d_lse: jax.Array, v: jax.Array) -> jax.Array:
    """The power of two, in float32, for each group of heads: (B, 1, G, 1)."""
    batch, _, groups, width = v.shape

    def largest(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        of_heads = jnp.abs(x).max(axes).astype(jnp.float32)
        return reshape(of_heads, (batch, 1, groups, of_heads.shape[1] // groups)).max(
            3, keepdims=True
        )

    gain = jnp.maximum(width * largest(v, (1, 3)), 1)
    _, exponent = jnp.frexp(largest(d_out, (1, 3)) * gain + largest(jnp.nan_to_num(d_lse), (2, 3)))
    return jnp.ldexp(jnp.float32(1), jnp.clip(exponent - _BOUND, -100, 100))


def for_heads(unit: jax.Array, heads: int) -> jax.Array:
    """The unit of each of that many heads: (B, 1, H, 1)."""
    batch, _, groups, _ = unit.shape
    return reshape(
        jnp.broadcast_to(unit, (batch, 1, groups, heads // groups)), (batch, 1, heads, 1)
    )
