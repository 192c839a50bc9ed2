"""Runs a convolution as one product, whose epilogue sees the result's own axes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding

from ck_jax._backend import Backend
from ck_jax._engine.plain_conv import by_groups
from ck_jax._ops.gemm.layer import layer
from ck_jax._ops.gemm.operands import Product, product, summed_in
from ck_jax._plan.conv.windows import Windows
from ck_jax._programs.shards import gathered, reshape, resharded


def convolve(
    image: jax.Array,
    kernel: jax.Array,
    windows: Windows,
    backend: Backend,
    *,
    epilogue: Callable[[jax.Array], Any],
    dtype: Any,
    out_dtype: Any,
    precision: Any,
    out_sharding: NamedSharding | None,
    sum_dtype: Any = None,
) -> Any:
    """Returns `round(epilogue(convolution))`, all with channels last. Call it inside `run`."""
    rank = len(windows.axes)
    batch, features = image.shape[: -1 - rank], kernel.shape[-1]
    is_transposed = windows.kind == "image_gradient"
    spatial = [axis.size if is_transposed else axis.windows for axis in windows.axes]
    if is_transposed:
        kernel = _mirrored(kernel, windows.groups(image.shape))
    a = reshape(image, (*batch, math.prod(image.shape[-1 - rank : -1]), image.shape[-1]))
    b = reshape(kernel, (*[1] * len(batch), math.prod(kernel.shape[:-1]), kernel.shape[-1]))
    bare = summed_in(sum_dtype, _product(a, b, windows, backend, dtype, precision))

    along = None
    if out_sharding is not None:  # merged axes can be sharded only by the first of them
        along = list(out_sharding.spec.partitions)
        groups = windows.groups(b.shape) if windows.group_size else features
        last = by_groups(along[-1], groups, out_sharding.mesh)
        merged = out_sharding.spec.update(partitions=[*along[: len(batch) + 1], last])
        out_sharding = out_sharding.update(spec=merged)

    def unmerged(y: jax.Array) -> Any:
        y = reshape(y, (*batch, *spatial, features))
        return epilogue(resharded(y, along) if along else y)

    return layer(bare, backend, unmerged, out_dtype, out_sharding=out_sharding)


def _mirrored(kernel: jax.Array, groups: int) -> jax.Array:
    """Returns the kernel of the convolution whose image gradient a transposed one is."""
    *window, channels, features = kernel.shape
    for axis in range(len(window)):
        kernel = gathered(kernel, axis)
    kernel = lax.rev(kernel, range(len(window)))
    kernel = reshape(kernel, (*window, channels, groups, features // groups)).swapaxes(-3, -1)
    return reshape(kernel, (*window, features // groups, groups * channels))


def _product(
    a: jax.Array, b: jax.Array, windows: Windows, backend: Backend, dtype: Any, precision: Any
) -> Product:
    """Returns the pass on these factors, with the types that a GEMM of them would have."""
    options = {"dtype": dtype, "precision": precision, "names": ("image", "kernel")}
    bare = product(a, b, backend, transpose_b=windows.transposes[1], windows=windows, **options)
    if bare.spec.multiply == "float8":  # every fp8 value is also a bfloat16 value
        bare = replace(bare, spec=replace(bare.spec, multiply="bfloat16"))
    return bare
