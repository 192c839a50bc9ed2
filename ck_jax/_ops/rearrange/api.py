"""`image_to_column` and `column_to_image`: the public functions, and the checks of their arrays."""

import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ck_jax import _backend
from ck_jax._ops import arguments
from ck_jax._ops.rearrange import layouts, windows
from ck_jax._ops.rearrange.windows import Padding


def image_to_column(
    image: ArrayLike,
    window: Sequence[int],
    *,
    strides: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    groups: int | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """Copies every window of an image into a vector of its own (im2col, or unfold).

    A convolution with an HWIO kernel is then `ck.gemm(columns, kernel.reshape(K, -1))`.

    Args:
        image: `(*batch, *spatial, C)`, or `(*batch, C, *spatial)` with `channels_first`, of any
            dtype of 8 bits or more. Its bits are copied.
        window: the window's size along each of 1, 2 or 3 spatial axes.
        strides: the distance between windows: an int, or one for each axis.
        dilation: the distance between a window's taps: an int, or one for each axis.
        padding: the zeros around the image: "VALID", "SAME", an int, or for each axis an int or
            a `(low, high)` pair.
        groups: splits the channels into this many groups, each with vectors of its own.
        channels_first: where the channel axis is, in the image and in the result.

    Returns:
        `(*batch, *out, K)`, where K runs over `(*window, C)`; with groups, `(*batch, *out, G, K)`.
        With `channels_first`, `(*batch, K, *out)`, where K runs over `(C, *window)`; with groups,
        `(*batch, G, K, *out)`.
    """
    image = _array("image", image)
    channels_first = arguments.flag(channels_first, "channels_first")
    window = windows.window_sizes(window)
    spatial_shape, (channels,) = _split("image", image, len(window), ("C",), channels_first)
    axes = windows.window_axes(spatial_shape, window, strides, dilation, padding)
    if groups is not None:
        groups = windows.positive("groups", groups)
        if channels % groups:
            raise ValueError(
                f"groups must divide the number of channels, but got groups={groups} for the "
                f"{channels} channels of an image of shape {image.shape}."
            )
    return layouts.to_columns(image, axes, groups, channels_first, _backend.current())


def column_to_image(
    columns: ArrayLike,
    spatial_shape: Sequence[int],
    window: Sequence[int],
    *,
    strides: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    groups: int | None = None,
    channels_first: bool = False,
    reduce: Literal["sum", "mean"] = "sum",
) -> jax.Array:
    """Adds every window's vector back onto its pixels (col2im, or fold).

    This is the adjoint of `image_to_column`, whose other arguments it shares. Floats are summed in
    float32 (float64 in its own type) and rounded once, integers wrap, and bools are or-ed.

    Args:
        columns: an array of the shape that `image_to_column` returns.
        spatial_shape: the image's size along each spatial axis.
        reduce: "mean" divides each pixel by the number of windows over it, which undoes
            `image_to_column`; a pixel under none is 0. For floats only.

    Returns:
        `(*batch, *spatial_shape, C)`, or `(*batch, C, *spatial_shape)` with `channels_first`, in
        the dtype of `columns`.
    """
    columns = _array("columns", columns)
    channels_first = arguments.flag(channels_first, "channels_first")
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce must be 'sum' or 'mean', but got {reduce!r}.")
    if reduce == "mean" and not jnp.issubdtype(columns.dtype, jnp.floating):
        raise TypeError(
            f"reduce='mean' needs floats, but columns has dtype {columns.dtype}. Cast it first, or "
            "use reduce='sum'."
        )
    window = windows.window_sizes(window)
    spatial_shape = windows.spatial_sizes(spatial_shape, len(window))
    axes = windows.window_axes(spatial_shape, window, strides, dilation, padding)
    groups = None if groups is None else windows.positive("groups", groups)
    names = ("K",) if groups is None else ("G", "K")
    found, features = _split("columns", columns, len(window), names, channels_first)

    expected, taps = tuple(axis.windows for axis in axes), math.prod(window)
    if found != expected:
        raise ValueError(
            f"columns of shape {columns.shape} has {found} windows, but "
            f"spatial_shape={spatial_shape} has {expected}, with window={window}, "
            f"strides={strides}, dilation={dilation}, padding={padding!r}, groups={groups} and "
            f"channels_first={channels_first}. Pass the arguments that image_to_column was given."
        )
    if groups is not None and features[0] != groups:
        raise ValueError(
            f"columns of shape {columns.shape} has {features[0]} groups, but got groups={groups}."
        )
    if features[-1] % taps:
        raise ValueError(
            f"columns of shape {columns.shape} has K={features[-1]}, which must be a multiple of "
            f"the {taps} taps of window={window}."
        )
    mean = reduce == "mean"
    return layouts.to_image(columns, axes, groups, channels_first, mean, _backend.current())


def _array(name: str, value: ArrayLike) -> jax.Array:
    array = jnp.asarray(value)
    if (
        jnp.issubdtype(array.dtype, jax.dtypes.extended)
        or jax.dtypes.itemsize_bits(array.dtype) < 8
    ):
        raise TypeError(
            f"{name} must hold bools or numbers of 8 bits or more, but got dtype {array.dtype}. "
            "Cast it first."
        )
    return array


def _split(
    name: str, array: jax.Array, rank: int, features: Sequence[str], channels_first: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes of the `rank` spatial axes, and of the axes called `features`."""
    spatial = ("D", "H", "W")[-rank:]
    names = (*features, *spatial) if channels_first else (*spatial, *features)
    expected = f"(*batch, {', '.join(names)})"
    if array.ndim < len(names):
        raise ValueError(
            f"{name} must have the shape {expected} for a window of {rank} axes, but got "
            f"{array.shape}. A single channel needs an axis of size 1."
        )
    sizes = array.shape[-len(names) :]
    if not all(isinstance(size, int) for size in sizes):
        raise ValueError(
            f"only the batch axes of {expected} may be symbolic, but {name} has the shape "
            f"{array.shape}."
        )
    if channels_first:
        return sizes[-rank:], sizes[:-rank]
    return sizes[:rank], sizes[rank:]
