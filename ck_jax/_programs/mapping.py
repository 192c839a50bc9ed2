"""Index maps in plain JAX.

They become slices, pads and reshapes where they can: XLA runs those faster than a gather, and
shards them as it would have sharded the user's own steps.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._programs.index_map import OUTSIDE, IndexMap, Level, Maps, fit


def inside(index_map: IndexMap, rank: int) -> jax.Array:
    """Whether each position is inside the map, as an array that broadcasts to the space."""
    _, is_inside = index_map.locate(lax.iota(jnp.int32, index_map.extent))
    before, after = rank + index_map.axes[0], -1 - index_map.axes[-1]
    return is_inside.reshape(*[1] * before, *index_map.shape, *[1] * after)


def load(x: jax.Array, maps: Maps) -> jax.Array:
    """The buffer's element at each position of the space."""
    for index_map in maps:
        first, last = x.ndim + index_map.axes[0], x.ndim + index_map.axes[-1]
        shape = (*x.shape[:first], *index_map.shape, *x.shape[last + 1 :])
        x = _spread(x, last, index_map.levels, index_map.offset, index_map.extent).reshape(shape)
    return x


def store(y: jax.Array, maps: Maps, earlier: jax.Array | None) -> jax.Array:
    """The buffer that `y` fills through `maps`, and that is `earlier` where it does not."""
    is_filled = jnp.ones([1] * y.ndim, bool)
    for index_map in maps:
        first, last = y.ndim + index_map.axes[0], y.ndim + index_map.axes[-1]
        table = index_map.table()
        y = y.reshape(*y.shape[:first], *[1] * (last - first), len(table), *y.shape[last + 1 :])
        sources = np.full(index_map.size, OUTSIDE, np.int32)
        sources[table[table != OUTSIDE]] = np.flatnonzero(table != OUTSIDE)
        if inverse := fit(sources, index_map.axes[-1:], [index_map.size], len(table)):
            y, is_filled = load(y, (inverse,)), is_filled & inside(inverse, y.ndim)
        else:
            y = jnp.take(y, sources, last, mode="clip")
            is_filled &= (sources != OUTSIDE).reshape(-1, *[1] * (y.ndim - 1 - last))
    return y if earlier is None else jnp.where(is_filled, y, earlier)


def _spread(x: jax.Array, axis: int, levels: Sequence[Level], offset: int, span: int) -> jax.Array:
    """`x`, with the element for each of `span` positions in place of its `axis`."""
    if not levels:
        return _window(x, axis, offset, span)
    (start, stop, period, stride), *inner = levels
    count, step = -((start - stop) // period), abs(stride)
    reaches = [(level.stop - 1 - level.start) // level.period * level.stride for level in inner]
    low = offset + sum(min(reach, 0) for reach in reaches)
    high = offset + sum(max(reach, 0) for reach in reaches)
    lead, trail = x.shape[:axis], x.shape[axis + 1 :]
    if stride == 0:
        rows = jnp.expand_dims(_spread(x, axis, inner, offset, period), axis)
        rows = jnp.broadcast_to(rows, (*lead, count, period, *trail))
    elif high - low < step:  # the periods read runs that do not overlap
        base = low - low % step if low // step == high // step else low
        rows = _window(x, axis, base + min(0, (count - 1) * stride), count * step)
        rows = rows.reshape(*lead, count, step, *trail)
        rows = rows if stride > 0 else jnp.flip(rows, axis)
        rows = _spread(rows, axis + 1, inner, offset - base, period)
    else:
        whole = IndexMap((-1,), (span,), tuple(levels), offset, x.shape[axis])
        return jnp.take(x, whole.locate(lax.iota(jnp.int32, span))[0], axis, mode="clip")
    return _window(rows.reshape(*lead, count * period, *trail), axis, -start, span)


def _window(x: jax.Array, axis: int, start: int, size: int) -> jax.Array:
    """That many elements from `start`, with zeros beyond either end."""
    held = x.shape[axis]
    x = lax.slice_in_dim(x, max(start, 0), min(start + size, held), axis=axis)
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = (max(-start, 0), max(start + size - held, 0), 0)
    return lax.pad(x, jnp.zeros((), x.dtype), padding) if any(padding[axis]) else x
