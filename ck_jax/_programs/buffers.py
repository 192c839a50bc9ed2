"""Converts between a function's arrays and a kernel's, which span only whole axes, in order.

That is a free reshape, unless the array is transposed or spans only a part of an axis.
"""

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._programs.region import Exit
from ck_jax._programs.shards import reshape
from ck_jax._programs.space import Parts, Space, is_ordered, ordered, parts_of


def to_kernel(x: jax.Array, parts: Parts, space: Space) -> jax.Array:
    """The operand for `x`, which runs over `parts`. It repeats `x` along the rest of their axes."""
    gaps = space.gaps(parts)
    if gaps or not is_ordered(parts):
        spanned = ordered(parts + gaps)
        x = lax.expand_dims(reshape(x, _sizes(parts)), range(len(parts), len(spanned)))
        x = lax.transpose(x, [(parts + gaps).index(part) for part in spanned])
        x = jnp.broadcast_to(x, _sizes(spanned))
    return reshape(x, space.shape_of(parts))


def unpacked(y: jax.Array, way: Exit, space: Space) -> jax.Array:
    """The elements that leave a kernel that way in its result `y`, for the caller to reshape."""
    parts = parts_of(way.layout)
    shape = space.shape_of(parts + way.partly_summed)
    if way.step != 1:
        shape = (*shape[:-1], y.shape[-1])
    if y.shape != shape:
        y = jnp.broadcast_to(y[tuple(slice(1) if n == 1 else slice(None) for n in shape)], shape)
    return _from_kernel(y, parts, space, way.partly_summed)


def _from_kernel(y: jax.Array, parts: Parts, space: Space, summed: Parts) -> jax.Array:
    """The elements of the result `y` in the order of `parts`.

    It is added up along the `summed` parts, and is constant along any others.
    """
    others = summed or space.gaps(parts)
    if not others and is_ordered(parts):
        return y
    spanned = ordered(parts + others)
    y = lax.transpose(reshape(y, _sizes(spanned)), [spanned.index(p) for p in others + parts])
    return y.sum(range(len(others))) if summed else y[(0,) * len(others)]


def _sizes(parts: Parts) -> list[int]:
    return [part.size for part in parts]
