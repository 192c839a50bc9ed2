"""Applies scales and zero points to narrow values, in plain JAX."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._programs.shards import entries, following, gathered, in_auto_axes, reshape


def dequantized(
    values: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array | None,
    blocks: Sequence[int],
    group_index: tuple[jax.Array, int] | None = None,
) -> jax.Array:
    """Returns `(values - zero_point) * scale`, in the float type of `values`.

    All arrays have one rank. Along each axis, runs of `blocks` values share a scale, and a single
    scale broadcasts. `group_index` is an index and the axis along which it picks scales instead.
    """

    def for_each_value(x: jax.Array) -> jax.Array:
        x = x.astype(values.dtype)
        if group_index is not None:
            return picked(x, *group_index, values)
        for axis, block in enumerate(blocks):
            if block != 1 and x.shape[axis] != 1:
                x = spread(x, axis, block, values.shape[axis])
        return x

    centered = values if zero_point is None else values - for_each_value(zero_point)
    return centered * for_each_value(scale)


def spread(scale: jax.Array, axis: int, block: int, size: int) -> jax.Array:
    """The scale of each of `size` values along `axis`. `jnp.repeat` refuses a sharded axis."""
    axis %= scale.ndim
    before, count, after = scale.shape[:axis], scale.shape[axis], scale.shape[axis + 1 :]
    if count * block != size:  # the blocks do not end where the shards of the values do
        scale = gathered(scale, axis)
    blocks = jnp.broadcast_to(jnp.expand_dims(scale, axis + 1), (*before, count, block, *after))
    scale = reshape(blocks, (*before, count * block, *after))
    return scale if count * block == size else lax.slice_in_dim(scale, 0, size, axis=axis)


def picked(scale: jax.Array, index: jax.Array, axis: int, values: jax.Array) -> jax.Array:
    """The scale that `index` names for each place along `axis`, sharded as `values` are."""
    if scale.shape[axis] in (0, 1):
        return scale
    pick: Any = partial(_taken, axis=axis)
    aval = jax.typeof(values)
    if aval.sharding.mesh.explicit_axes:
        spans = zip(entries(aval), scale.shape, index.shape, strict=True)
        along = [None if s == i == 1 else entry for entry, s, i in spans]
        pick = in_auto_axes(pick, aval.sharding.update(spec=jax.P(*along)))
    return pick(following(gathered(scale, axis), values), following(index, values))


def _taken(table: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """Gathers whole slices if one index serves them all, which spares XLA a transpose."""
    if index.size == index.shape[axis]:
        return jnp.take(table, index.ravel(), axis, mode="clip")
    return jnp.take_along_axis(table, index, axis, mode="clip", wrap_negative_indices=False)
