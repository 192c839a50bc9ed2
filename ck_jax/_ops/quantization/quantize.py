"""`quantize`: cuts an array into the values that share a scale. It fuses in a norm's epilogue."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax import _backend
from ck_jax._engine.fused import run_rows
from ck_jax._ops import arguments, rounding
from ck_jax._ops.quantization.codes import TYPES, Codes, encode
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._ops.staging import staged
from ck_jax._programs import markers
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.shards import entries, gathered, mesh_axes, reshape, resharded
from ck_jax._programs.space import Space
from ck_jax._programs.trace import is_tracing, trace
from ck_jax._rules.refusal import without_derivative

_NO_DERIVATIVE = (
    "ck.quantize has no derivative. Quantize outside the differentiated function, or pass the "
    "gradient straight through: w + jax.lax.stop_gradient(ck.quantize(w, ...).dequantize() - w)."
)


def quantize(x: Any, dtype: Any, *, axis: Any = -1, block: Any = None) -> Quantized:
    """`x` as narrow values and float32 scales, and for an unsigned type zero points.

    The scale is `max|x| / max(dtype)`. For int4, the value of the largest magnitude becomes -8, so
    a scale may be negative. An unsigned type spans the range of the values, and 0. Values that are
    all zero get the scale 1, and no scale is subnormal. There is no derivative.

    Args:
        x: a float array.
        dtype: int8, uint8, int4, uint4, float4_e2m1fn or an fp8 type.
        axis: the axis or axes along which values share a scale; None for the whole array. For a
            (K, N) weight, that is 0.
        block: if given, only each run of this many values along `axis` shares a scale. A tuple of
            axes takes a tuple of blocks.
    """
    x = arguments.array(x, "x")
    if not is_float(x.dtype):
        raise TypeError(f"quantize takes a float array, but got {x.dtype}; cast it first.")
    quantized = _quantize(lax.stop_gradient(x), dtype, axis=axis, block=block)
    return without_derivative(quantized, x, _NO_DERIVATIVE)


@staged("x")
def _quantize(x: jax.Array, dtype: Any, *, axis: Any, block: Any) -> Quantized:
    dtype = arguments.dtype(dtype, "dtype")
    if dtype.name not in TYPES:
        raise TypeError(f"Cannot quantize to {dtype}; use one of {', '.join(TYPES)}.")
    axes = tuple(range(-x.ndim, 0)) if axis is None else arguments.axes(axis, x.ndim)
    if block is None:
        codes, sizes = _along(axes, x, dtype), None
    else:
        blocks = _checked_blocks(block, axis, x.ndim)
        codes, sizes = _in_blocks(blocks, x, dtype), [blocks.get(d, 1) for d in range(-x.ndim, 0)]
    values, *shared = codes.packed(dtype)
    scale, zero_point = jax.tree.map(jnp.squeeze, shared) if axis is None else shared
    return Quantized(values, scale, sizes, rounding.default_out_dtype(x.dtype), zero_point)


def _checked_blocks(block: Any, axis: Any, rank: int) -> dict[int, int]:
    """The size of the blocks along each axis that has them, counted from the end."""
    axes, sizes = (list(x) if isinstance(x, tuple | list) else [x] for x in (axis, block))
    sizes = [arguments.integer(size, "block") for size in sizes]
    if axis is None or len(axes) != len(sizes) or min(sizes) < 1:
        raise ValueError(
            f"block is {block!r} and axis is {axis!r}; blocks need a positive size for each axis, "
            "as in axis=0, block=32 or axis=(0, 1), block=(128, 128)."
        )
    return {arguments.axes(own, rank)[0]: size for own, size in zip(axes, sizes, strict=True)}


def _along(axes: tuple[int, ...], x: jax.Array, dtype: np.dtype) -> Codes:
    initial = 0 if x.size == 0 else None
    reference = partial(encode, lambda y: y.max(axes, keepdims=True, initial=initial), dtype)
    backend = _backend.current()
    if backend.name == "xla" or is_tracing():
        return reference(x)
    if axes != (-1,) and not backend.demands_kernel:
        # Unlike the kernel, XLA also need not gather a sharded axis.
        backend.note("quantize: XLA is as fast, except along the last axis")
        return reference(x)
    return run_rows(trace(reference, x), [x], Space(x.shape or (1,), axes), backend)


def _in_blocks(blocks: Mapping[int, int], x: jax.Array, dtype: np.dtype) -> Codes:
    blocks = {axis: size for axis, size in sorted(blocks.items()) if size != 1}
    cut = {axis: size for axis, size in blocks.items() if not size >= x.shape[axis] > 0}
    if not cut:
        return _along(tuple(blocks), x, dtype)
    aval = jax.typeof(x)
    for axis, size in cut.items():
        names = mesh_axes(entries(aval)[axis])
        shards = math.prod(aval.sharding.mesh.shape[name] for name in names)
        if shards > 1 and x.shape[axis] % (shards * size):  # a block would straddle two devices
            codes = _in_blocks(blocks, gathered(x, axis), dtype)
            return codes._replace(values=resharded(codes.values, entries(aval)))
    if is_tracing() and list(blocks) == [-1] and x.shape[-1]:
        values, *shared = encode(partial(markers.block_max, block=cut[-1]), dtype, x)
        return Codes(
            values,
            *jax.tree.map(lambda y: lax.slice_in_dim(y, 0, None, cut[-1], y.ndim - 1), shared),
        )
    return _along_inner_axes(blocks, cut, x, dtype)


def _along_inner_axes(
    blocks: Mapping[int, int], cut: Mapping[int, int], x: jax.Array, dtype: np.dtype
) -> Codes:
    """Gives each `cut` axis a second one for its blocks. Zeros fill the last, and move no scale."""
    apart: list[Any] = []
    inner, counts, padding = [], [], []
    for axis, length in enumerate(x.shape, -x.ndim):
        count = -(-length // cut[axis]) if axis in cut else 1 if axis in blocks else length
        apart += [count, cut[axis]] if axis in cut else [length]
        inner += [len(apart) - 1] if axis in blocks else []
        counts.append(count)
        padding.append((0, count * cut[axis] - length if axis in cut else 0))
    padded = jnp.pad(x, padding)
    values, *shared = _along(tuple(d - len(apart) for d in inner), reshape(padded, apart), dtype)
    values = lax.slice(reshape(values, padded.shape), [0] * x.ndim, x.shape)
    return Codes(values, *jax.tree.map(lambda y: reshape(y, counts), shared))
