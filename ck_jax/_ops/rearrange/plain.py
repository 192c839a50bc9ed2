"""Both ops in plain JAX, along one axis at a time.

Slices and pads move each value untouched. A convolution would be many times slower, and would turn
one inf into NaNs.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._plan.rearrange.geometry import Axis


def _pad(x: jax.Array, position: int, low: int, high: int, interior: int = 0) -> jax.Array:
    config = [(low, high, interior) if i == position else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype), config)


def _tiles_exactly(axis: Axis) -> bool:
    return axis.taps == axis.stride and axis.dilation == 1


def unfold(x: jax.Array, axis: Axis, position: int, tap_position: int) -> jax.Array:
    """Turns the pixels at `position` into windows, whose taps are a new axis at `tap_position`."""
    reach = axis.span(axis.windows)
    x = _pad(x, position, axis.padding, reach - axis.padding - axis.size)
    if _tiles_exactly(axis):
        x = x.reshape(*x.shape[:position], axis.windows, axis.taps, *x.shape[position + 1 :])
        return jnp.moveaxis(x, position + 1, tap_position)
    length = (axis.windows - 1) * axis.stride + 1
    starts = range(0, axis.span(), axis.dilation)
    taps = [lax.slice_in_dim(x, start, start + length, axis.stride, position) for start in starts]
    return jnp.stack(taps, tap_position)


def fold(x: jax.Array, axis: Axis, position: int, tap_position: int) -> jax.Array:
    """The adjoint of `unfold` with the same arguments."""
    reach = axis.span(axis.windows)
    if _tiles_exactly(axis):
        x = jnp.moveaxis(x, tap_position, position + 1)
        x = x.reshape(*x.shape[:position], reach, *x.shape[position + 2 :])
    else:
        starts = range(0, axis.span(), axis.dilation)
        taps = (
            _pad(tap, position, start, axis.span() - 1 - start, axis.stride - 1)
            for tap, start in zip(jnp.unstack(x, axis=tap_position), starts, strict=True)
        )
        x = functools.reduce(operator.add, taps)
    return _pad(x, position, -axis.padding, axis.size + axis.padding - reach)


def coverage(axes: Sequence[Axis]) -> jax.Array:
    """The number of windows over each pixel."""
    counts = (fold(jnp.ones((axis.windows, axis.taps), jnp.int32), axis, 0, 1) for axis in axes)
    return functools.reduce(operator.mul, jnp.ix_(*counts))
