"""How the scales of a `Quantized` line up with its values, and the checks of its arguments."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._ops import arguments
from ck_jax._programs.shards import reshape

Shaped = jax.Array | np.ndarray | jax.ShapeDtypeStruct


class BlockedAxis(NamedTuple):
    """An axis along which runs of `size` values share a scale."""

    size: int
    ragged_length: int | None  # the axis's length, if its last block is short

    def fits(self, values: int, scales: int) -> bool:
        """Whole blocks may be added and removed. A short one is only known to be last as it was."""
        if self.ragged_length is None:
            return values == scales * self.size
        return values == self.ragged_length and scales == -(-values // self.size)

    def __repr__(self) -> str:
        if self.ragged_length is None:
            return f"whole blocks of {self.size}"
        return f"{self.ragged_length} values in blocks of {self.size}"


class IndexedAxis(NamedTuple):
    """An axis along which an index names each value's scale."""

    size: int  # as the user gave it; the groups may have any sizes
    groups: int

    def __repr__(self) -> str:
        return f"an index into {self.groups} groups"


def array_or_type(value: Any, name: str) -> Any:
    return value if isinstance(value, jax.ShapeDtypeStruct) else arguments.array(value, name)


def with_shape(x: Any, shape: tuple[int, ...]) -> Any:
    """The array or type `x`, with axes of size 1 added or removed."""
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    if not isinstance(x, jax.ShapeDtypeStruct):
        return reshape(x, shape)
    sharding = x.sharding
    if isinstance(sharding, jax.sharding.NamedSharding):
        spanned = iter([e for e, n in zip(sharding.spec, x.shape, strict=False) if n != 1])
        sharding = sharding.update(spec=[None if n == 1 else next(spanned, None) for n in shape])
    return x.update(shape=shape, sharding=sharding)


def is_plain_axis(values: int, indices: int, scales: int) -> bool:
    """Whether an axis with these lengths may lie beside the one that an index runs along."""
    return (indices, scales) in ((1, 1), (1, values), (values, values))


def broadcasts(scale: tuple[int, ...], values: tuple[int, ...]) -> bool:
    pairs = zip(scale, values, strict=False)
    return len(scale) == len(values) and all(s in (1, n) for s, n in pairs)


def check_scale(
    given: tuple[int, ...], shape: tuple[int, ...], block: tuple[int, ...] | None
) -> None:
    if block is None:
        wanted = f"a scalar, or of rank {len(shape)} and broadcast to {shape}"
        fits = broadcasts(given, shape)
    else:
        counts = tuple((n + b - 1) // b for n, b in zip(shape, block, strict=True))
        wanted = f"{counts} for values of shape {shape} in blocks of {block}"
        fits = given == counts
    if not fits:
        raise ValueError(f"Quantized scale has shape {given}; it must be {wanted}.")


def checked_zero_point(zero_point: Any, shape: tuple[int, ...]) -> Any:
    zero_point = array_or_type(zero_point, "Quantized zero_point")
    if not any(jnp.issubdtype(zero_point.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"Quantized zero_point is {zero_point.dtype}; give integers or floats.")
    if zero_point.shape != shape:
        raise ValueError(
            f"Quantized zero_point has shape {zero_point.shape}; it must have the scale's, {shape}."
        )
    return zero_point


def axis_with_groups(
    scale: tuple[int, ...],
    shape: tuple[int, ...],
    block: tuple[int, ...] | None,
    index: tuple[int, ...],
) -> int:
    """The axis along which a group index runs: the one with blocks, or else that of the rows."""
    axes = [axis for axis, size in enumerate(block or ()) if size != 1]
    if len(scale) == len(shape) > 0:
        axes = axes or [axis for axis, n in enumerate(shape) if scale[axis] not in (1, n)]
        if not axes and len(index) == len(shape):
            axes = [axis for axis, n in enumerate(index) if n != 1][-1:]
        axis = axes[0] if axes else max(len(shape) - 2, 0)
        rest = [(*some[:axis], *some[axis + 1 :]) for some in (scale, shape)]
        if len(axes) < 2 and (scale[axis] or not shape[axis]) and broadcasts(*rest):
            return axis
    raise ValueError(
        f"Quantized has a group_index, values of shape {shape}, scales of shape {scale} and "
        f"block={block}. Only one axis may have groups: (K, N) values take (groups, N) scales."
    )


def checked_index(index: Any, shape: tuple[int, ...], scale: tuple[int, ...], axis: int) -> Any:
    """The group index, at the rank of the values."""
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"Quantized group_index is {index.dtype}; give integers.")
    full = [1] * len(shape)
    if len(index.shape) == len(shape):
        full = list(index.shape)
    elif index.shape:
        *batch, full[axis] = index.shape
        if batch:
            fits = len(batch) == len(shape) - 2 <= axis
            full = [*batch, *full[-2:]] if fits else []
    axes = [lengths for d, lengths in enumerate(zip(shape, full, scale, strict=False)) if d != axis]
    if not (full and index.shape and full[axis] == shape[axis]) or not all(
        is_plain_axis(*lengths) for lengths in axes
    ):
        raise ValueError(
            f"Quantized group_index has shape {index.shape}; for values of shape {shape} it must "
            f"be ({shape[axis]},), after any batch axes that the scales have too."
        )
    is_known = isinstance(index, np.ndarray) or (
        isinstance(index, jax.Array)
        and not isinstance(index, jax.core.Tracer)
        and index.is_fully_addressable
    )
    if is_known and index.size:
        low, high = (int(bound(np.asarray(index))) for bound in (np.min, np.max))
        if low < 0 or high >= scale[axis]:
            raise ValueError(
                f"Quantized group_index runs from {low} to {high}, but the scales have only groups "
                f"0 to {scale[axis] - 1}."
            )
    return with_shape(index, tuple(full))


def checked_block(block: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(block, tuple | list):
        raise TypeError(
            f"Quantized block is {block!r}; give one size for each axis, as in (1, 32)."
        )
    sizes = [arguments.integer(size, "Each size in block") for size in block]
    if len(sizes) != len(shape) or any(size < 1 for size in sizes):
        raise ValueError(
            f"Quantized block is {block!r}; give one positive size for each axis of {shape}."
        )
    # No values share a scale along such an axis, so `Quantized.block` could not find it again.
    return tuple(1 if n in (0, 1) else size for size, n in zip(sizes, shape, strict=True))
