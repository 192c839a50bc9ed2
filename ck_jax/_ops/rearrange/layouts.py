"""From the layouts that callers use to those of the operations, and back."""

import math
from functools import partial

import jax

from ck_jax._backend import Backend
from ck_jax._ops.rearrange.operation import ColumnToImage, ImageToColumn
from ck_jax._plan.rearrange.geometry import Axis
from ck_jax._programs.shards import reshape
from ck_jax._rules.operation import Operation
from ck_jax._rules.primitives import bind
from ck_jax._rules.sharding import align


# Both are jitted so that, in an eager call too, their reshapes copy nothing.
@partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=True)
def to_columns(
    image: jax.Array,
    axes: tuple[Axis, ...],
    groups: int | None,
    channels_first: bool,
    backend: Backend,
) -> jax.Array:
    rank = len(axes)
    axis = image.ndim - 1 - (rank if channels_first else 0)
    channels = image.shape[axis] // (groups or 1)
    if channels_first:
        planes = image if groups is None else _split_axis(image, axis, groups, channels)
        columns = _apply(ImageToColumn(axes, None, mean=False), planes, backend)
        return _merge_axes(columns, columns.ndim - rank - 2)
    image = _split_axis(image, axis, groups or 1, channels)
    columns = _apply(ImageToColumn(axes, channels, mean=False), image, backend)
    return columns if groups else columns.squeeze(-2)


@partial(jax.jit, static_argnums=(1, 2, 3, 4, 5), inline=True)
def to_image(
    columns: jax.Array,
    axes: tuple[Axis, ...],
    groups: int | None,
    channels_first: bool,
    mean: bool,
    backend: Backend,
) -> jax.Array:
    rank, taps = len(axes), math.prod(axis.taps for axis in axes)
    axis = columns.ndim - 1 - (rank if channels_first else 0)
    channels = columns.shape[axis] // taps
    if channels_first:
        columns = _split_axis(columns, axis, channels, taps)
        planes = _apply(ColumnToImage(axes, None, mean), columns, backend)
        return planes if groups is None else _merge_axes(planes, axis - 1)
    columns = columns if groups else columns[..., None, :]
    image = _apply(ColumnToImage(axes, channels, mean), columns, backend)
    return _merge_axes(image, image.ndim - 2)


def _split_axis(x: jax.Array, axis: int, major: int, minor: int) -> jax.Array:
    return reshape(x, (*x.shape[:axis], major, minor, *x.shape[axis + 1 :]))


def _merge_axes(x: jax.Array, axis: int) -> jax.Array:
    """Joins `axis` and the next."""
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _apply(operation: Operation, operand: jax.Array, backend: Backend) -> jax.Array:
    # The transpose of this resharding gives the gradient the sharding of the operand.
    (operand,) = align(operation, [operand])
    if backend.name == "xla":
        return operation.reference(operand)[0]
    return bind(operation, operand, backend=backend)[0]
