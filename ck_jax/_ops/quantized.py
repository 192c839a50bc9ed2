"""`Quantized`: narrow values, and the scales and zero points that they share.

`vmap`, `scan`, `shard_map` and `jax.tree.map` add, remove, move and resize the axes of its arrays,
but cannot change a pytree's static data. So that data names no axis, and each use of a `Quantized`
checks that its scales still line up with its values.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._engine.scaling import dequantized, picked
from ck_jax._fusion.shards import following, gathered, reshape
from ck_jax._ops import arguments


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


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """An array held as `(values - zero_point) * scale`. It is a pytree of the arrays given.

    Args:
        values: the narrow values: int8, uint8, int4, uint4, float4_e2m1fn or an fp8 type.
        scale: a scalar, or an array of the rank of `values`. It keeps its type.
        block: for each axis, how many neighbouring values share a scale; the last block may be
            ragged. With None, `scale` broadcasts against `values`.
        dtype: the float type that the array stands for: the default `out_dtype` of a GEMM on it.
        zero_point: integers or floats of the shape of `scale`. They keep their type.
        group_index: (K,) integers that give each row's block, where blocks are not runs of rows.
            It runs along the one axis that has blocks, and may have the batch axes of `values`.
    """

    __module__ = "ck_jax"

    _zero_point: Any = None
    _group_index: Any = None
    _indexed: IndexedAxis | None = None
    _optional: tuple[str, ...] = ()  # the names of the leaves after the first two

    def __init__(
        self,
        values: Any,
        scale: Any,
        block: Sequence[int] | None = None,
        dtype: Any = jnp.float32,
        zero_point: Any = None,
        group_index: Any = None,
    ) -> None:
        self.values = _array_or_type(values, "Quantized values")
        scale = _array_or_type(scale, "Quantized scale")
        self.dtype = arguments.dtype(dtype, "Quantized dtype")
        if not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"Quantized dtype is {self.dtype}; give the float type it stands for.")
        sizes = None if block is None else _checked_block(block, self.shape)
        # A scalar is stored with an axis for each of the values', or else nothing would show
        # where among them `vmap` or `stack` has put a new one. So is a group index.
        self._added_axes = 0 if scale.shape else self.ndim
        self._scale = _with_shape(scale, scale.shape or (1,) * self.ndim)
        self._blocked = None
        if zero_point is not None:
            zero_point = _checked_zero_point(zero_point, scale.shape)
            self._zero_point = _with_shape(zero_point, self._scale.shape)
            self._optional += ("zero_point",)
        if group_index is not None:
            axis = _axis_with_groups(self._scale.shape, self.shape, sizes)
            groups = self._scale.shape[axis]
            self._group_index = _checked_index(group_index, self.shape, self._scale.shape, axis)
            size = sizes[axis] if sizes else max(-(-self.shape[axis] // groups), 1)
            self._indexed = IndexedAxis(size, groups)
            self._optional += ("group_index",)
        elif scale.shape:
            _check_scale(scale.shape, self.shape, sizes)
            self._blocked = sizes and tuple(
                BlockedAxis(size, None if length % size == 0 else length)
                for size, length in zip(sizes, self.shape, strict=True)
                if size != 1
            )

    @property
    def scale(self) -> Any:
        """The scales. One that was given as a scalar has no axes but leading batch axes."""
        return self._as_given(self._scale)

    @property
    def zero_point(self) -> Any:
        """The zero points, of the shape of `scale`; or None."""
        return self._as_given(self._zero_point)

    @property
    def group_index(self) -> Any:
        """The block of each row, (K,) after any batch axes of its own; or None."""
        index = self._group_index
        if not isinstance(index, _Shaped) or (axis := self._indexed_axis()) is None:
            return index
        shape = [n for d, n in enumerate(index.shape) if d == axis or n != 1]
        batch = index.shape[:-2]
        is_matrix = axis >= len(batch) and 1 in index.shape[-2:]
        if is_matrix and len(shape) > 1:
            return _with_shape(index, (*batch, index.shape[axis]))
        return _with_shape(index, tuple(shape)) if len(shape) == 1 else index

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def block(self) -> tuple[int, ...] | None:
        """For each axis, how many values share a scale; None if the scales broadcast."""
        self._check_alignment()
        return self._block_sizes()

    @property
    def T(self) -> "Quantized":
        self._check_alignment()
        result = jax.tree.map(lambda x: x.T, self)
        result._blocked = self._blocked and self._blocked[::-1]
        return result

    def aligned(self) -> tuple[jax.Array, jax.Array | None]:
        """The scales and zero points at the rank of `values`, and sharded only along with them."""
        self._check_alignment()

        def align(x: Any) -> jax.Array:
            x = jnp.asarray(x)
            if x.ndim != self.ndim:
                return x.reshape((1,) * self.ndim)
            axis = self._indexed_axis()
            return following(x if axis is None else gathered(x, axis), self.values)

        return jax.tree.map(align, (self._scale, self._zero_point))

    def aligned_index(self) -> tuple[jax.Array, int] | None:
        """The group index likewise, as int32, and the axis along which it runs."""
        self._check_alignment()
        if (axis := self._indexed_axis()) is None:
            return None
        return following(jnp.asarray(self._group_index, jnp.int32), self.values), axis

    def without_index(self) -> "Quantized":
        """The same array, with a scale and a zero point for each place that the index has."""
        index = self.aligned_index()
        if index is None:
            return self
        scale, zero = jax.tree.map(lambda x: picked(x, *index, self.values), self.aligned())
        return Quantized(self.values, scale, None, self.dtype, zero)

    def standing_for(self, dtype: np.dtype) -> "Quantized":
        result = copy.copy(self)
        result.dtype = dtype
        return result

    def dequantize(self) -> jax.Array:
        """`(values - zero_point) * scale`, in float32."""
        values, blocks = jnp.asarray(self.values).astype(jnp.float32), self.block or ()
        return dequantized(values, *self.aligned(), blocks, self.aligned_index())

    def _as_given(self, x: Any) -> Any:
        count = self._added_axes
        if count and isinstance(x, _Shaped) and math.prod(x.shape[-count:]) == 1:
            return _with_shape(x, x.shape[:-count])
        return x

    def _block_sizes(self) -> tuple[int, ...] | None:
        """The blocked axes are, in order, those with fewer scales than values."""
        if self._indexed is not None:
            indexed = self._indexed_axis()
            return tuple(self._indexed.size if d == indexed else 1 for d in range(self.ndim))
        if self._blocked is None:
            return None
        sizes = (axis.size for axis in self._blocked)
        lengths = zip(self.shape, self._scale.shape, strict=True)
        return tuple(1 if values == scales else next(sizes) for values, scales in lengths)

    def _indexed_axis(self) -> int | None:
        """The one axis that has an index for each value, and all the groups' scales."""
        shapes = self.shape, np.shape(self._group_index), np.shape(self._scale)
        if self._indexed is None or len(set(map(len, shapes))) > 1:
            return None
        axes = list(zip(*shapes, strict=True))
        found = [
            axis
            for axis, (values, indices, scales) in enumerate(axes)
            if (indices, scales) == (values, self._indexed.groups)
            and all(_is_plain_axis(*other) for other in (*axes[:axis], *axes[axis + 1 :]))
        ]
        return found[0] if len(found) == 1 or (found and self._indexed.groups == 1) else None

    def _is_aligned(self) -> bool:
        shape = np.shape(self._scale)
        if "zero_point" in self._optional and np.shape(self._zero_point) != shape:
            return False
        if self._indexed is not None:
            return self._indexed_axis() is not None
        if self._blocked is None:
            return math.prod(shape) == 1 or _broadcasts(shape, self.shape)
        shared = [(n, s) for n, s in zip(self.shape, shape, strict=False) if n != s]
        return (len(shape), len(shared)) == (self.ndim, len(self._blocked)) and all(
            axis.fits(*lengths) for axis, lengths in zip(self._blocked, shared, strict=True)
        )

    def _check_alignment(self) -> None:
        if self._is_aligned():
            return
        made = " and ".join(map(repr, self._blocked or ())) or self._indexed or "no blocks"
        others = "".join(
            f", {name} of shape {np.shape(getattr(self, f'_{name}'))}" for name in self._optional
        )
        rule = (
            "The rows and their group_index may be cut, but each part needs all groups' scales"
            if self._indexed
            else "Along an axis where values share scales, jax.tree.map and shard_map may only cut "
            "or join whole blocks"
        )
        raise ValueError(
            f"The scales of a Quantized no longer line up with its values. It was made with "
            f"{made}, and now has values of shape {self.shape}{others} and scales of shape "
            f"{np.shape(self._scale)}. {rule}. Change the float array and quantize that; or, if "
            "the scales are right, say how with ck.Quantized(q.values, q.scale, block)."
        )

    def __repr__(self) -> str:
        are_arrays = isinstance(self.values, _Shaped) and isinstance(self._scale, _Shaped)
        block = self._block_sizes() if are_arrays and self._is_aligned() else self._blocked
        others = "".join(f", {name}={getattr(self, name)!r}" for name in self._optional)
        given = f"{self.values!r}, {self.scale!r}, block={block}, dtype={self.dtype}{others}"
        return f"Quantized({given})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        children = [(key("values"), self.values), (key("scale"), self._scale)]
        children += [(key(name), getattr(self, f"_{name}")) for name in self._optional]
        static = self._blocked, self._added_axes, self.dtype
        return children, (*static, self._optional, self._indexed) if self._optional else static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Quantized":
        result = object.__new__(cls)  # unchecked: JAX puts all sorts of objects at the leaves
        result.values, result._scale, *others = children
        result._blocked, result._added_axes, result.dtype, *optional = static
        if optional:
            result._optional, result._indexed = optional
            for name, leaf in zip(result._optional, others, strict=True):
                setattr(result, f"_{name}", leaf)
        return result


_Shaped = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def _array_or_type(value: Any, name: str) -> Any:
    return value if isinstance(value, jax.ShapeDtypeStruct) else arguments.array(value, name)


def _with_shape(x: Any, shape: tuple[int, ...]) -> Any:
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


def _is_plain_axis(values: int, indices: int, scales: int) -> bool:
    """Whether an axis with these lengths may lie beside the one that an index runs along."""
    return (indices, scales) in ((1, 1), (1, values), (values, values))


def _broadcasts(scale: tuple[int, ...], values: tuple[int, ...]) -> bool:
    pairs = zip(scale, values, strict=False)
    return len(scale) == len(values) and all(s in (1, n) for s, n in pairs)


def _check_scale(
    given: tuple[int, ...], shape: tuple[int, ...], block: tuple[int, ...] | None
) -> None:
    if block is None:
        wanted = f"a scalar, or of rank {len(shape)} and broadcast to {shape}"
        fits = _broadcasts(given, shape)
    else:
        counts = tuple((n + b - 1) // b for n, b in zip(shape, block, strict=True))
        wanted = f"{counts} for values of shape {shape} in blocks of {block}"
        fits = given == counts
    if not fits:
        raise ValueError(f"Quantized scale has shape {given}; it must be {wanted}.")


def _checked_zero_point(zero_point: Any, shape: tuple[int, ...]) -> Any:
    zero_point = _array_or_type(zero_point, "Quantized zero_point")
    if not any(jnp.issubdtype(zero_point.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"Quantized zero_point is {zero_point.dtype}; give integers or floats.")
    if zero_point.shape != shape:
        raise ValueError(
            f"Quantized zero_point has shape {zero_point.shape}; it must have the scale's, {shape}."
        )
    return zero_point


def _axis_with_groups(
    scale: tuple[int, ...], shape: tuple[int, ...], block: tuple[int, ...] | None
) -> int:
    """The axis along which a group index runs: the one with blocks, or else that of the rows."""
    axes = [axis for axis, size in enumerate(block or ()) if size != 1]
    if len(scale) == len(shape):
        axes = axes or [axis for axis, n in enumerate(shape) if scale[axis] not in (1, n)]
        axis = axes[0] if axes else max(len(shape) - 2, 0)
        rest = [(*some[:axis], *some[axis + 1 :]) for some in (scale, shape)]
        if shape and len(axes) < 2 and scale[axis] and _broadcasts(*rest):
            return axis
    raise ValueError(
        f"Quantized has a group_index, values of shape {shape}, scales of shape {scale} and "
        f"block={block}. Only one axis may have groups: (K, N) values take (groups, N) scales."
    )


def _checked_index(index: Any, shape: tuple[int, ...], scale: tuple[int, ...], axis: int) -> Any:
    """The group index, at the rank of the values."""
    index = _array_or_type(index, "Quantized group_index")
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
        _is_plain_axis(*lengths) for lengths in axes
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
    return _with_shape(index, tuple(full))


def _checked_block(block: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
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
