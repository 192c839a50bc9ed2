"""`conv` and `conv_transpose`: the public functions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax import _backend
from ck_jax._ops import arguments
from ck_jax._ops.conv import geometry
from ck_jax._ops.conv.convolve import convolve
from ck_jax._ops.gemm.layer import run
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._ops.rearrange.windows import Padding, positive
from ck_jax._ops.staging import staged
from ck_jax._plan.conv.windows import Windows


@staged("image", "kernel")
def conv(
    image: Any,
    kernel: Any,
    *,
    strides: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    groups: int = 1,
    channels_first: bool = False,
    epilogue: Callable[..., Any] | None = None,
    dtype: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`round(epilogue(convolution))` as one kernel, which stores no windows.

    The convolution is that of `lax.conv_general_dilated`, in 1 to 3 dimensions.

    Args:
        image: `(*batch, *spatial, C)`, or `(*batch, C, *spatial)` with `channels_first`.
        kernel: `(*window, C / groups, N)`, or `(N, C / groups, *window)` with `channels_first`.
        strides: the distance between windows: an int, or one for each axis.
        dilation: the distance between a window's taps: an int, or one for each axis.
        padding: the zeros around the image: "VALID", "SAME", an int, or for each axis an int or
            a `(low, high)` pair. Negative padding crops.
        groups: splits the channels and the N features into this many convolutions.
        channels_first: where the channel axis is, in the image and in the result.
        epilogue: a function of the unrounded result, `(*batch, *out, N)` or `(*batch, N, *out)`.
            It may close over arrays, and return a pytree.

    The other arguments, and the result's type, are as in `gemm`.
    """
    image, kernel = _array(image, "image"), _array(kernel, "kernel")
    groups, is_first = positive("groups", groups), arguments.flag(channels_first, "channels_first")
    shapes = geometry.checked_shapes(image.shape, kernel.shape, groups, is_first, "conv")
    windows = geometry.forward(shapes, strides, dilation, padding, groups)
    options = {"dtype": dtype, "out_dtype": out_dtype, "precision": precision}
    return _run(image, kernel, windows, is_first, epilogue, out_sharding, **options)


@staged("image", "kernel")
def conv_transpose(
    image: Any,
    kernel: Any,
    *,
    strides: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    channels_first: bool = False,
    epilogue: Callable[..., Any] | None = None,
    dtype: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`round(epilogue(transposed convolution))` as one kernel, which multiplies no zeros.

    The convolution is that of `lax.conv_transpose` with `transpose_kernel=False`.

    Args:
        image: `(*batch, *spatial, C)`, or `(*batch, C, *spatial)` with `channels_first`.
        kernel: `(*window, C, N)`, or `(N, C, *window)` with `channels_first`.
        strides: how far apart the image's pixels are spread: an int, or one for each axis.
        padding: as in `lax`. "SAME" multiplies each size by its stride, "VALID" keeps every pixel
            that a tap reaches, and numbers count zeros around the spread image.

    The other arguments are those of `conv`.
    """
    image, kernel = _array(image, "image"), _array(kernel, "kernel")
    is_first = arguments.flag(channels_first, "channels_first")
    shapes = geometry.checked_shapes(image.shape, kernel.shape, 1, is_first, "conv_transpose")
    windows = geometry.transposed(shapes, strides, dilation, padding)
    options = {"dtype": dtype, "out_dtype": out_dtype, "precision": precision}
    return _run(image, kernel, windows, is_first, epilogue, out_sharding, **options)


def _array(value: Any, name: str) -> jax.Array:
    if isinstance(value, Quantized):
        raise TypeError(f"{name} is a Quantized, but a convolution takes arrays. Dequantize it.")
    return arguments.array(value, name)


def _run(
    image: jax.Array,
    kernel: jax.Array,
    windows: Windows,
    channels_first: bool,
    epilogue: Callable[..., Any] | None,
    out_sharding: Any,
    **options: Any,
) -> Any:
    backend, rank = _backend.current(), len(windows.axes)
    fn = arguments.function(epilogue, "epilogue") or (lambda y: y)
    sharding = arguments.sharding(out_sharding, image.ndim)
    channels = -1 - rank if channels_first else -1
    if channels_first and backend.name != "xla":
        backend.note("conv: with channels first, the image is transposed before the kernel")
    if sharding is not None:
        along = list(sharding.spec.partitions)
        along.append(along.pop(channels))
        sharding = sharding.update(spec=sharding.spec.update(partitions=along))

    def layers() -> Any:
        return convolve(
            jnp.moveaxis(image, channels, -1),
            jnp.moveaxis(kernel, (0, 1), (-1, -2)) if channels_first else jnp.asarray(kernel),
            replace(windows, channels_first=channels_first),
            backend,
            epilogue=lambda y: fn(jnp.moveaxis(y, -1, channels)),
            out_sharding=sharding,
            **options,
        )

    return run(layers, backend, may_transpose=channels_first)
