"""Computes a typical value of each channel of a convolution's result, ahead of its kernel."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._plan.rearrange.geometry import Axis
from ck_jax._programs.reducers import finite_or_zero

# Where each sample lies, as shares of the images and of each axis. Two unusual samples would spoil
# the median, so no two lie in one image, row, column or diagonal, and none at a round fraction.
_PLACES = ((0.17, 0.29, 0.61, 0.43), (0.53, 0.47, 0.23, 0.71), (0.83, 0.79, 0.38, 0.19))


def pivots(
    spec: GemmSpec,
    image: jax.Array,
    kernel: jax.Array,
    epilogue: Callable[[jax.Array], jax.Array],
    of_each_image: bool,
) -> jax.Array:
    """Returns the median of three pixels of a forward pass, as (images or 1, 1, channels).

    This spells out the whole epilogue, of which XLA computes only the elements that are read.
    """
    shape = spec.accumulator_shape([image.shape, kernel.shape])
    rows = _accumulators(spec, of_each_image, image, kernel)
    samples = []
    for (index, *place), row in zip(_places(spec, shape), rows, strict=True):
        y = epilogue(lax.broadcast_in_dim(row, shape, range(len(shape))))
        y = y.reshape(math.prod(shape[:-2]), *shape[-2:])
        pixel = int(np.ravel_multi_index(place, _sizes(spec, shape)[1:]))
        first, last = (0, len(y)) if of_each_image else (index, index + 1)
        samples.append(lax.slice(y, (first, pixel, 0), (last, pixel + 1, shape[-1])))
    return _median(*samples)


def _sizes(spec: GemmSpec, shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the number of images in a result of `shape`, and of windows along each axis."""
    assert spec.windows is not None
    return math.prod(shape[:-2]), *(axis.windows for axis in spec.windows.axes)


def _places(spec: GemmSpec, shape: Sequence[int]) -> list[list[int]]:
    """Returns each sample's image, and its window along each axis."""
    sizes = _sizes(spec, shape)
    return [[int(n * share) for n, share in zip(sizes, own, strict=False)] for own in _PLACES]


@partial(jax.jit, static_argnums=(0, 1))  # which caches its traces
def _accumulators(
    spec: GemmSpec, of_each_image: bool, image: jax.Array, kernel: jax.Array
) -> list[jax.Array]:
    """Returns the row of accumulators at each sample."""
    assert spec.windows is not None
    axes, shape = spec.windows.axes, spec.accumulator_shape([image.shape, kernel.shape])
    windows = [
        _window(image if of_each_image else _one_image(image, shape[:-2], index), axes, place)
        for index, *place in _places(spec, shape)
    ]
    return list(_times_kernel(spec, jnp.stack(windows), kernel))


@jax.jit
def _median(*samples: jax.Array) -> jax.Array:
    first, second, third = (x.astype(jnp.float32) for x in samples)
    median = lax.clamp(lax.min(first, second), third, lax.max(first, second))
    return lax.stop_gradient(finite_or_zero(median))


def _one_image(image: jax.Array, batch: Sequence[int], index: int) -> jax.Array:
    """Returns the image at a flat index into `batch`, to which the images broadcast."""
    place = np.unravel_index(index, batch)
    starts = [min(int(k), size - 1) for k, size in zip(place, image.shape, strict=False)]
    limits = [*(start + 1 for start in starts), *image.shape[-2:]]
    return lax.slice(image, [*starts, 0, 0], limits)


def _window(image: jax.Array, axes: Sequence[Axis], place: Sequence[int]) -> jax.Array:
    """Returns the pixels under one window, as (*batch, taps, channels)."""
    *batch, _, channels = image.shape
    edges: list[Any] = [(0, 0, 0)] * len(batch)
    for axis, window in zip(axes, place, strict=True):
        start = window * axis.stride - axis.padding
        edges.append((-start, start + axis.span() - axis.size, 0))
    pixels = image.reshape(*batch, *(axis.size for axis in axes), channels)
    pixels = lax.pad(pixels, pixels.dtype.type(0), [*edges, (0, 0, 0)])
    strides = [*[1] * len(batch), *(axis.dilation for axis in axes), 1]
    taps = lax.slice(pixels, [0] * pixels.ndim, pixels.shape, strides)
    return taps.reshape(*batch, math.prod(axis.taps for axis in axes), channels)


def _times_kernel(spec: GemmSpec, windows: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns each window's row of accumulators. A dot would not fuse with the steps around it."""
    assert spec.windows is not None
    batch, groups = windows.shape[:-2], spec.windows.groups(kernel.shape)
    windows = windows.reshape(*windows.shape[:-1], groups, -1).mT.reshape(*batch, -1, groups, 1)
    kernel = kernel.reshape(1, *kernel.shape[:-1], groups, -1)
    a, b = (x.astype(spec.multiply).astype(spec.accumulate) for x in (windows, kernel))
    return (a * b).sum(-3).reshape(*batch, 1, -1)
