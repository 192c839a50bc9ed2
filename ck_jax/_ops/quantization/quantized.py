"""`Quantized`: narrow values, and the scales and zero points that they share.

`vmap`, `scan`, `shard_map` and `jax.tree.map` add, remove, move and resize the axes of its arrays,
but cannot change a pytree's static data. So that data names no axis, and each use of a `Quantized`
checks that its scales still line up with its values.
"""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax import _checkpoints
from ck_jax._checkpoints import npy
from ck_jax._engine.scaling import dequantized, picked
from ck_jax._ops import arguments
from ck_jax._ops.quantization import blocks
from ck_jax._ops.quantization.blocks import BlockedAxis, IndexedAxis, Shaped, with_shape
from ck_jax._programs.shards import following, gathered

_DEQUANTIZE_IT = (
    "Pass it to ck.gemm, or call ck.dequantize on it or on the model that holds it; under ck.fuse, "
    "products and lookups then read it as it is stored."
)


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

    _blocked: tuple[BlockedAxis, ...] | None = None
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
        self.values = blocks.array_or_type(values, "Quantized values")
        scale = blocks.array_or_type(scale, "Quantized scale")
        self.dtype = arguments.dtype(dtype, "Quantized dtype")
        if not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"Quantized dtype is {self.dtype}; give the float type it stands for.")
        sizes = None if block is None else blocks.checked_block(block, self.shape)
        # A scalar is stored with an axis for each of the values', or else nothing would show
        # where among them `vmap` or `stack` has put a new one. So is a group index.
        self._added_axes = 0 if scale.shape else self.ndim
        self._scale = with_shape(scale, scale.shape or (1,) * self.ndim)
        if zero_point is not None:
            zero_point = blocks.checked_zero_point(zero_point, scale.shape)
            self._zero_point = with_shape(zero_point, self._scale.shape)
            self._optional += ("zero_point",)
        if group_index is not None:
            index = blocks.array_or_type(group_index, "Quantized group_index")
            axis = blocks.axis_with_groups(self._scale.shape, self.shape, sizes, index.shape)
            groups = self._scale.shape[axis]
            self._group_index = blocks.checked_index(index, self.shape, self._scale.shape, axis)
            size = sizes[axis] if sizes else max(-(-self.shape[axis] // max(groups, 1)), 1)
            self._indexed = IndexedAxis(size, groups)
            self._optional += ("group_index",)
        elif scale.shape:
            blocks.check_scale(scale.shape, self.shape, sizes)
            if sizes is not None:
                self._blocked = tuple(
                    BlockedAxis(size, None if length % size == 0 else length)
                    for size, length in zip(sizes, self.shape, strict=True)
                    if size != 1
                )
        leaves = self.values, self._scale, self._zero_point, self._group_index
        self._lost_types = npy.lost_types(x for x in leaves if x is not None)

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
        if not isinstance(index, Shaped) or (axis := self._indexed_axis()) is None:
            return index
        batch, length = index.shape[:-2], index.shape[axis]
        is_matrix = axis >= len(batch) and index.size == math.prod(batch) * length
        if not is_matrix or (axis > len(batch) and self._block_sizes() == (1,) * self.ndim):
            return index  # fewer axes would not tell the constructor which one it runs along
        return with_shape(index, (length,) if math.prod(batch) == 1 else (*batch, length))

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

    def __getitem__(self, index: Any) -> "Quantized":
        """Only `q[...]`, which is how Flax NNX reads a variable."""
        if index is not Ellipsis:
            raise TypeError(
                f"A Quantized takes no index. {_DEQUANTIZE_IT} For one layer of a stack, write "
                "jax.tree.map(lambda x: x[i], q)."
            )
        return self

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"A Quantized is not an array. {_DEQUANTIZE_IT}")

    __matmul__ = __rmatmul__ = __array__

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
        values = jnp.asarray(self.values).astype(jnp.float32)
        return dequantized(values, *self.aligned(), self.block or (), self.aligned_index())

    @classmethod
    def from_checkpoint(
        cls, tensors: Mapping[str, Any], config: Mapping[str, Any], *, dtype: Any = None
    ) -> "Quantized":
        """The (K, N) weight of a linear layer in a quantized checkpoint, or a stack of them.

        Args:
            tensors: the layer's arrays by their last names, such as `qweight` and `scales`.
            config: the `quantization_config` in the model's `config.json`.
            dtype: the float type that it stands for. By default that of the scales, or bfloat16
                if those have 8 bits.
        """
        weight = _checkpoints.read(tensors, config)
        return cls(**vars(weight) | ({} if dtype is None else {"dtype": dtype}))

    def to_checkpoint(
        self, config: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """`(tensors, config)` for safetensors and JSON: the inverse of `from_checkpoint`.

        The format is that of `config`, or else one that holds this array exactly.
        """
        shared: Any = self.aligned() if self.scale.ndim else (self.scale, self.zero_point)
        scale, zero_point = shared
        index = self._group_index
        weight = _checkpoints.Weight(self.values, scale, self.block, self.dtype, zero_point, index)
        return _checkpoints.write(weight, config)

    def _as_given(self, x: Any) -> Any:
        count = self._added_axes
        if count and isinstance(x, Shaped) and math.prod(x.shape[-count:]) == 1:
            return with_shape(x, x.shape[:-count])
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
            and all(blocks.is_plain_axis(*other) for other in (*axes[:axis], *axes[axis + 1 :]))
        ]
        return found[0] if len(found) == 1 or (found and self._indexed.groups == 1) else None

    def _is_aligned(self) -> bool:
        shape = np.shape(self._scale)
        if "zero_point" in self._optional and np.shape(self._zero_point) != shape:
            return False
        if self._indexed is not None:
            return self._indexed_axis() is not None
        if self._blocked is None:
            return math.prod(shape) == 1 or blocks.broadcasts(shape, self.shape)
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
        are_arrays = isinstance(self.values, Shaped) and isinstance(self._scale, Shaped)
        block = self._block_sizes() if are_arrays and self._is_aligned() else self._blocked
        others = "".join(f", {name}={getattr(self, name)!r}" for name in self._optional)
        given = f"{self.values!r}, {self.scale!r}, block={block}, dtype={self.dtype}{others}"
        return f"Quantized({given})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        children = [(key("values"), self.values), (key("scale"), self._scale)]
        children += [(key(name), getattr(self, f"_{name}")) for name in self._optional]
        static = self._blocked, self._added_axes, self.dtype, self._lost_types
        return children, (*static, self._optional, self._indexed) if self._optional else static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Quantized":
        result = object.__new__(cls)  # unchecked: JAX puts all sorts of objects at the leaves
        result._blocked, result._added_axes, result.dtype, result._lost_types, *optional = static
        result.values, result._scale, *others = map(npy.restored, children, result._lost_types)
        if optional:
            result._optional, result._indexed = optional
            for name, leaf in zip(result._optional, others, strict=True):
                setattr(result, f"_{name}", leaf)
        return result


def _static_to_json(static: Any) -> bytes:
    blocked, added_axes, dtype, lost_types, *optional = static
    names = [None if x is None else x.name for x in (dtype, *lost_types)]
    return json.dumps([blocked, added_axes, names, optional]).encode()


def _static_from_json(data: bytes) -> Any:
    blocked, added_axes, names, optional = json.loads(data)
    dtype, *lost_types = (name and jnp.dtype(name) for name in names)
    blocked = None if blocked is None else tuple(BlockedAxis(*axis) for axis in blocked)
    if optional:
        optional = tuple(optional[0]), optional[1] and IndexedAxis(*optional[1])
    return blocked, added_axes, dtype, tuple(lost_types), *optional


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="ck_jax.Quantized",
    serialize_auxdata=_static_to_json,
    deserialize_auxdata=_static_from_json,
)
