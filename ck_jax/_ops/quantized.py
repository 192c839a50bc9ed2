"""`Quantized`: narrow values and the scales that they share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._ops import arguments


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """An array held as `values * scale`. It is a pytree of those two.

    Args:
        values: the narrow values: int8, int4 or an fp8 type.
        scale: a scalar, or an array of the rank of `values`.
        block: for each axis, how many neighbouring values share a scale; the last block may be
            ragged. With None, `scale` broadcasts against `values`.
        dtype: the float type that the array stands for: the default `out_dtype` of a GEMM on it.
    """

    __module__ = "ck_jax"

    def __init__(
        self, values: Any, scale: Any, block: Sequence[int] | None = None, dtype: Any = jnp.float32
    ) -> None:
        self.values = _array_or_type(values, "Quantized values")
        self.scale = _array_or_type(scale, "Quantized scale")
        self.dtype = arguments.dtype(dtype, "Quantized dtype")
        if not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"Quantized dtype is {self.dtype}; give the float type it stands for.")
        self._block = None if block is None else _checked_block(block, self.shape)
        self._check_scale()

    def _check_scale(self) -> None:
        given = self.scale.shape
        if self.block is None:
            wanted = f"a scalar, or of rank {self.ndim} and broadcast to {self.shape}"
            fits = given == () or (
                len(given) == self.ndim
                and all(s in (1, n) for s, n in zip(given, self.shape, strict=True))
            )
        else:
            counts = tuple((n + b - 1) // b for n, b in zip(self.shape, self.block, strict=True))
            wanted = f"{counts} for values of shape {self.shape} in blocks of {self.block}"
            fits = given in ((), counts)
        if not fits:
            raise ValueError(f"Quantized scale has shape {given}; it must be {wanted}.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def block(self) -> tuple[int, ...] | None:
        # `vmap` and `scan` add and remove axes, but cannot change what is stored here. So leading
        # ones are left out, and the sizes go to the axes that have fewer scales than values.
        if self._block is None:
            return None
        sizes = [size for size in self._block if size != 1]
        shared = [s != n for s, n in zip(self.scale.shape, self.shape, strict=False)]
        if len(shared) == self.ndim and sum(shared) == len(sizes):
            return tuple(sizes.pop(0) if is_shared else 1 for is_shared in shared)
        return ((1,) * self.ndim + self._block)[len(self._block) :]

    @property
    def T(self) -> "Quantized":
        block = None if self.block is None else self.block[::-1]
        scale = self.aligned_scale().T if self.scale.ndim else self.scale
        return Quantized(self.values.T, scale, block, self.dtype)

    def aligned_scale(self) -> jax.Array:
        """`scale` at the rank of `values`. `vmap` gives a scalar scale only the batch axes."""
        return jax.lax.expand_dims(self.scale, range(self.scale.ndim, self.ndim))

    def standing_for(self, dtype: np.dtype) -> "Quantized":
        return self.tree_unflatten((self._block, dtype), (self.values, self.scale))

    def dequantize(self) -> jax.Array:
        """`values * scale`, in float32."""
        scale = self.aligned_scale().astype(jnp.float32)
        for axis, block in enumerate(self.block or ()):
            if block != 1 and scale.shape[axis] != 1:
                scale = spread(scale, axis, block, self.shape[axis])
        return self.values.astype(jnp.float32) * scale

    def __repr__(self) -> str:
        are_arrays = hasattr(self.values, "shape") and hasattr(self.scale, "shape")
        block = self.block if are_arrays else self._block
        return f"Quantized({self.values!r}, {self.scale!r}, block={block}, dtype={self.dtype})"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        key = jax.tree_util.GetAttrKey
        children = ((key("values"), self.values), (key("scale"), self.scale))
        return children, (self._block, self.dtype)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Quantized":
        result = object.__new__(cls)  # unchecked: JAX puts all sorts of objects at the leaves
        result.values, result.scale = children
        result._block, result.dtype = static
        return result


def spread(scale: jax.Array, axis: int, block: int, size: int) -> jax.Array:
    """The scale of each of `size` values along `axis`. `jnp.repeat` refuses a sharded axis."""
    axis %= scale.ndim
    before, after = scale.shape[: axis + 1], scale.shape[axis + 1 :]
    blocks = jnp.broadcast_to(jnp.expand_dims(scale, axis + 1), (*before, block, *after))
    scale = jax.lax.collapse(blocks, axis, axis + 2)
    return scale if scale.shape[axis] == size else jax.lax.slice_in_dim(scale, 0, size, axis=axis)


def _array_or_type(value: Any, name: str) -> Any:
    return value if isinstance(value, jax.ShapeDtypeStruct) else arguments.array(value, name)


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
    sizes = [1 if length in (0, 1) else size for size, length in zip(sizes, shape, strict=True)]
    while sizes and sizes[0] == 1:
        sizes.pop(0)
    return tuple(sizes)
