"""`conv` and `conv_transpose`: the public functions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from ck_jax import _backend
from ck_jax._ops.gemm.layer import layer, run
from ck_jax._ops.gemm.operands import product
from ck_jax._ops.rearrange.windows import Padding, window_axes
from ck_jax._plan.conv.windows import Windows


def conv(
    image: Any,
    kernel: Any,
    *,
    strides: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    groups: int = 1,
    epilogue: Callable[..., Any] | None = None,
    dtype: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
) -> Any:
    """`round(epilogue(convolution))` as one kernel."""
    backend, rank = _backend.current(), kernel.ndim - 2
    batch, spatial = image.shape[: -1 - rank], image.shape[-1 - rank : -1]
    windows = Windows(window_axes(spatial, kernel.shape[:rank], strides, dilation, padding), groups)
    shape = (*batch, *(axis.windows for axis in windows.axes), kernel.shape[-1])

    def layers() -> Any:
        a = jnp.reshape(image, (*batch, windows.pixels, image.shape[-1]))
        b = lax.expand_dims(jnp.reshape(kernel, (-1, kernel.shape[-1])), range(len(batch)))
        bare = product(a[..., :1], b[..., :1, :], backend, dtype=dtype, precision=precision)
        bare = replace(bare, spec=replace(bare.spec, windows=windows), factors=[a, b])
        fn = epilogue or (lambda y: y)
        return layer(bare, backend, lambda y: fn(y.reshape(shape)), out_dtype)

    return run(layers, backend)
