"""Brings an operand, an array or a `Quantized`, into the shape in which a GEMM reads it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from ck_jax._engine.scaling import spread
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._programs.shards import entries, mesh_axes, reshape

# For each axis of the folded array, the given axes that it merges. All others have size 1.
Groups = Sequence[Sequence[int]]


def fold(x: Any, groups: Groups, per_shard: bool = False) -> Any:
    """`x`, transposed and reshaped so that each of `groups` is one axis.

    With `per_shard`, each device merges its own shard of an array, so that none is gathered. The
    order within a merged axis then depends on the sharding.
    """
    if isinstance(x, Quantized):
        return _fold_quantized(x, groups)
    order = list(itertools.chain(*groups))
    units = [axis for axis in range(x.ndim) if axis not in order]

    def merge(y: jax.Array) -> jax.Array:
        shape = [math.prod(y.shape[axis] for axis in group) for group in groups]
        kept = sorted(order)
        return reshape(lax.transpose(lax.squeeze(y, units), [*map(kept.index, order)]), shape)

    if not per_shard:
        return merge(x)
    aval = jax.typeof(x)
    along, mesh = entries(aval), aval.sharding.mesh
    merged = [tuple(name for axis in group for name in mesh_axes(along[axis])) for group in groups]
    return jax.shard_map(
        merge,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=PartitionSpec(*along),
        out_specs=PartitionSpec(*(names or None for names in merged)),
    )(x)


def _fold_quantized(x: Quantized, groups: Groups) -> Quantized:
    """Scales survive a merge as longer blocks, or else are repeated along the merged axes."""
    index = x.aligned_index()
    if index is not None:
        if all(len(group) < 2 for group in groups) and [index[1]] in map(list, groups):
            arrays = jax.tree.map(lambda y: fold(y, groups), [x.values, *x.aligned(), index[0]])
            block = [(x.block or ())[group[0]] if group else 1 for group in groups]
            return Quantized(arrays[0], arrays[1], block, x.dtype, *arrays[2:])
        x = x.without_index()
    scale, zero_point = x.aligned()
    blocks, folded_blocks = x.block or (1,) * x.ndim, []
    repeated: list[int] = []
    for group in groups:
        length = math.prod(x.shape[axis] for axis in group)
        varying = [place for place, axis in enumerate(group) if scale.shape[axis] != 1]
        if not varying and isinstance(length, int):
            folded_blocks.append(length)
            continue
        # The scale changes every `block` values, and is constant along the axes after `last`.
        place = varying[-1] if varying else len(group) - 1
        if not all(isinstance(x.shape[axis], int) for axis in group[place + 1 :]):
            place = len(group) - 1
        last = group[place]
        keeps_blocks = scale.shape[last] != 1 and (place == 0 or x.shape[last] % blocks[last] == 0)
        repeated += group[: place if keeps_blocks else place + 1]
        inner = math.prod(x.shape[axis] for axis in group[place + 1 :])
        folded_blocks.append(inner * (blocks[last] if keeps_blocks else 1))

    def folded(y: jax.Array) -> jax.Array:
        for axis in repeated:
            y = _for_each_value(y, axis, blocks[axis], x.shape[axis])
        return fold(y, groups)

    scale, zero_point = jax.tree.map(folded, (scale, zero_point))
    return Quantized(fold(x.values, groups), scale, folded_blocks, x.dtype, zero_point)


def _for_each_value(scale: jax.Array, axis: int, block: int, size: Any) -> jax.Array:
    if scale.shape[axis] == 1:
        return jnp.broadcast_to(scale, (*scale.shape[:axis], size, *scale.shape[axis + 1 :]))
    return scale if block == 1 else spread(scale, axis, block, size)
