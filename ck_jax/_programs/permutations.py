"""Transposes that a kernel does as it reads or stores, such as that which puts heads first.

They leave the last dimension last, so that accesses stay wide.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from ck_jax._programs.index_map import OUTSIDE, Maps


class Permutation(NamedTuple):
    """A buffer's consecutive `axes` are cut into `sizes`, which lie in memory in `order`."""

    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    order: tuple[int, ...]

    def apply(self, y: jax.Array) -> jax.Array:
        """The buffer that holds the elements of `y` so. It has the same shape."""
        first, last = y.ndim + self.axes[0], y.ndim + self.axes[-1]
        cut = y.reshape(*y.shape[:first], *self.sizes, *y.shape[last + 1 :])
        moved = [first + k for k in self.order]
        order = [*range(first), *moved, *range(first + len(moved), cut.ndim)]
        return lax.transpose(cut, order).reshape(y.shape)

    def offsets(self, shape: Sequence[int], maps: Maps) -> list[np.ndarray]:
        """For each map or other axis of a buffer of `shape`: what each position adds to the index.

        That index is the flat one over `axes`.
        """
        place = [self.order.index(k) for k in range(len(self.sizes))]
        strides = [math.prod(self.sizes[k] for k in self.order[at + 1 :]) for at in place]
        factors = iter(zip(self.sizes, strides, strict=True))
        tables = {axis: m for m in maps for axis in m.axes}
        offsets = []
        for axis in self.axes:
            along = np.zeros(1, np.int64)
            while len(along) < shape[axis]:
                size, stride = next(factors)
                along = np.add.outer(along, np.arange(size) * stride).ravel()
            if axis not in tables:
                offsets.append(along)
            elif axis == tables[axis].axes[-1]:
                table = tables[axis].table()
                offsets.append(np.where(table == OUTSIDE, OUTSIDE, along[table]))
        return offsets
