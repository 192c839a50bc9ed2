"""Checks a convolution's arguments against one another, and describes the pass that computes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ck_jax._ops.rearrange.windows import Padding, axis_sizes, padding_pair, per_axis, window_axes
from ck_jax._plan.conv.windows import Windows
from ck_jax._plan.rearrange.geometry import Axis


class Shapes(NamedTuple):
    """The sizes of an image and a kernel that fit one another."""

    spatial: tuple[int, ...]
    window: tuple[int, ...]
    channels: int
    features: int


def checked_shapes(
    image: Sequence[Any], kernel: Sequence[Any], groups: int, channels_first: bool, op: str
) -> Shapes:
    """Raises a `ValueError` that names the expected layout, unless the shapes have it."""
    rank = len(kernel) - 2
    inputs = "C / groups" if op == "conv" else "C"

    def layouts(spatial: str, window: str) -> tuple[str, str]:
        if channels_first:
            return f"(*batch, C, {spatial})", f"(N, {inputs}, {window})"
        return f"(*batch, {spatial}, C)", f"({window}, {inputs}, N)"

    if not 1 <= rank <= 3:
        raise ValueError(
            f"kernel must have the shape {layouts('', '*window')[1]}, with a window of 1, 2 or 3 "
            f"axes, but got {kernel}."
        )
    axes = "DHW"[-rank:]
    image_layout, kernel_layout = layouts(", ".join(axes), ", ".join(f"k{x}" for x in axes))
    if len(image) <= rank:
        raise ValueError(
            f"image must have the shape {image_layout} for a kernel of shape {kernel_layout}, but "
            f"got {image} and {kernel}. A single channel needs an axis of size 1."
        )
    if not all(isinstance(size, int) for size in (*image[-1 - rank :], *kernel)):
        raise ValueError(
            f"only the batch axes of {image_layout} may be symbolic, but image has the shape "
            f"{image} and kernel {kernel}."
        )

    def read(channels_first: bool) -> tuple[Shapes, int]:
        if channels_first:
            return Shapes((*image[-rank:],), (*kernel[2:],), image[-1 - rank], kernel[0]), kernel[1]
        return Shapes((*image[-1 - rank : -1],), (*kernel[:-2],), image[-1], kernel[-1]), kernel[-2]

    shapes, given = read(channels_first)
    channels = shapes.channels
    if channels != given * groups:
        other, other_given = read(not channels_first)
        hint = ""
        if other.channels == other_given * groups:
            hint = f" These shapes would fit channels_first={not channels_first}."
        elif op == "conv" and given and channels and channels % given == 0:
            hint = f" These shapes would fit groups={channels // given}."
        raise ValueError(
            f"kernel must have the shape {kernel_layout} for an image of shape {image_layout}. But "
            f"image {image} has C = {channels}, and kernel {kernel} has {inputs} = {given}"
            f"{f', with groups={groups}' * (op == 'conv')}.{hint}"
        )
    if shapes.features % groups:
        raise ValueError(
            f"groups must divide N in a kernel of shape {kernel_layout}, but got groups={groups} "
            f"and {kernel}."
        )
    if 0 in shapes.window:
        raise ValueError(
            f"kernel of shape {kernel_layout} needs a tap along each axis, but got {kernel}."
        )
    return shapes


def forward(
    shapes: Shapes,
    strides: int | Sequence[int],
    dilation: int | Sequence[int],
    padding: Padding,
    groups: int,
) -> Windows:
    axes = window_axes(shapes.spatial, shapes.window, strides, dilation, padding)
    return Windows(axes, shapes.features // groups if groups > 1 else None)


def transposed(
    shapes: Shapes,
    strides: int | Sequence[int],
    dilation: int | Sequence[int],
    padding: Padding,
    groups: int = 1,
) -> Windows:
    """Describes a convolution of an image whose pixels lie `strides` apart, with zeros between.

    That is the image gradient of a strided convolution with the flipped kernel. `padding` surrounds
    the spread image, as in `lax.conv_transpose`.
    """
    rank, axes = len(shapes.window), []
    for pixels, taps, stride, spacing, entry in zip(
        shapes.spatial,
        shapes.window,
        axis_sizes("strides", strides, rank),
        axis_sizes("dilation", dilation, rank),
        per_axis("padding", padding, rank),
        strict=True,
    ):
        reach = (taps - 1) * spacing
        if isinstance(padding, str) and padding.upper() == "SAME":
            low = reach if stride > reach else (reach + stride) // 2
            high = reach + stride - 1 - low
        elif isinstance(padding, str) and padding.upper() == "VALID":
            low, high = reach, max(reach, stride - 1)
        else:
            low, high = padding_pair(entry, padding)
        spread = max((pixels - 1) * stride + 1, 0)
        size = max(low + spread + high - reach, 0)
        stride, spacing = stride if pixels > 1 else 1, spacing if taps > 1 else 1
        axes.append(Axis(size, pixels, taps, stride, spacing, reach - low))
    return Windows(tuple(axes), shapes.channels // groups if groups > 1 else None, "image_gradient")
