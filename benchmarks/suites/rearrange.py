"""Patch extraction and its adjoint, in both layouts."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax

import ck_jax as ck
from benchmarks import plain
from benchmarks.case import Case, Function, Suite, label
from ck_jax.bench import Input


@dataclass(frozen=True)
class Geometry:
    image: tuple[int, ...]  # as if channels were last
    window: tuple[int, ...]
    stride: int
    padding: int

    def cases(self, dtype: str = "bfloat16", channels_first: bool = False) -> tuple[Case, Case]:
        batch, *spatial, channels = self.image
        image = Input((batch, channels, *spatial) if channels_first else self.image, dtype)
        options: dict[str, Any] = {
            "window": self.window,
            "strides": self.stride,
            "padding": self.padding,
            "channels_first": channels_first,
        }
        layout = ", channels first" if channels_first else ""
        steps = f"stride {self.stride}, padding {self.padding}"
        name = f"{label(image.shape, dtype)}, {label(self.window)}, {steps}{layout}"

        def slices(x: jax.Array) -> jax.Array:
            return plain.patches(x, self.window, self.stride, self.padding, channels_first)

        def convolution(x: jax.Array) -> jax.Array:
            axes = "DHW"[-len(spatial) :]
            order = f"NC{axes}" if channels_first else f"N{axes}C"
            strides, padding = [self.stride] * len(axes), [(self.padding,) * 2] * len(axes)
            patches = jax.lax.conv_general_dilated_patches(
                x, self.window, strides, padding, dimension_numbers=(order, f"OI{axes}", order)
            )
            if channels_first:
                return patches
            # `lax` puts the channel before the window in either layout.
            by_channel = patches.reshape(*patches.shape[:-1], channels, -1)
            return by_channel.swapaxes(-1, -2).reshape(patches.shape)

        def adjoint(fn: Function) -> Function:
            return lambda columns: jax.linear_transpose(fn, image.struct)(columns)[0]

        unfold = functools.partial(ck.image_to_column, **options)
        fold = functools.partial(ck.column_to_image, spatial_shape=tuple(spatial), **options)
        out = [
            (size + 2 * self.padding - w) // self.stride + 1
            for size, w in zip(spatial, self.window, strict=True)
        ]
        depth = channels * math.prod(self.window)
        columns = Input((batch, depth, *out) if channels_first else (batch, *out, depth), dtype)
        return (
            Case(
                f"im2col {name}",
                (image,),
                unfold,
                (slices, _under_xla(unfold)),
                result=columns,
                on_request={"lax": convolution},
            ),
            Case(
                f"col2im {name}",
                (columns,),
                fold,
                (_under_xla(fold), adjoint(slices)),
                result=image,
                on_request={"lax": adjoint(convolution)},
            ),
        )


def _under_xla(op: Function) -> Function:
    """Returns the op's own plain JAX form."""

    def reference(x: jax.Array) -> jax.Array:
        with ck.backend("xla"):
            return op(x)

    return reference


STEM = Geometry((64, 224, 224, 3), (7, 7), 2, 3)
RESNET = Geometry((64, 56, 56, 64), (3, 3), 1, 1)

_GEOMETRIES = (
    RESNET,
    STEM,
    Geometry((256, 224, 224, 3), (16, 16), 16, 0),
    Geometry((4, 16, 56, 56, 32), (3, 3, 3), 1, 1),
    Geometry((32, 3000, 384), (3,), 2, 1),
)

SUITE = Suite(
    "Rearrange",
    tuple(
        case
        for channels_first in (False, True)
        for geometry in _GEOMETRIES
        for case in geometry.cases(channels_first=channels_first)
    ),
)
