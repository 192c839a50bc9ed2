"""The two rearrangements as operations. Each is linear, and the transpose of the other.

Channels last, they map `(*batch, *spatial, G, C)` to `(*batch, *out, G, K)` and back. Channels
first, every channel is a plane of its own: `(*batch, *spatial)` and `(*batch, taps, *out)`.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ck_jax._ops.rearrange import plain
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._plan.rearrange.geometry import Axis, Geometry
from ck_jax._plan.rearrange.problem import Direction, RearrangeProblem
from ck_jax._plan.rearrange.select import rearrange_plans
from ck_jax._plan.sizes import product, typical
from ck_jax._programs.casts import clamp_to_float
from ck_jax._programs.dtypes import accumulate_type, is_float
from ck_jax._rules.operation import Labels, Operation, ResultType, Shape, Signature


@dataclass(frozen=True)
class Rearrange(Operation):
    name = "rearrange"
    direction: ClassVar[Direction]

    axes: tuple[Axis, ...]
    channels: int | None  # of one group; None for channels first
    mean: bool  # whether each pixel is divided by the number of windows over it

    def _batch_ndim(self, shape: Shape) -> int:
        """Of the operand, which has this shape."""
        if self.channels is None:
            return len(shape) - len(self.axes) - (self.direction == "column_to_image")
        return len(shape) - len(self.axes) - 2

    def _result_shape(self, shape: Shape) -> Shape:
        batch, to_columns = shape[: self._batch_ndim(shape)], self.direction == "image_to_column"
        spatial = [axis.windows if to_columns else axis.size for axis in self.axes]
        taps = [math.prod(axis.taps for axis in self.axes)] if to_columns else []
        if self.channels is None:
            return (*batch, *taps, *spatial)
        return (*batch, *spatial, shape[-2], math.prod(taps) * self.channels)

    def signature(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Signature:
        batch_ndim, result = self._batch_ndim(shapes[0]), self._result_shape(shapes[0])
        # Behind nothing but axes of size 1, a labelled axis would pass for a batch axis.
        labels_groups = self.channels and any(a.size > 1 or a.windows > 1 for a in self.axes)

        def labels(shape: Shape) -> Labels:
            known = {*range(batch_ndim), *([len(shape) - 2] if labels_groups else [])}
            return tuple(axis if axis in known else None for axis in range(len(shape)))

        return Signature((labels(shapes[0]),), (ResultType(result, dtypes[0], labels(result)),))

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        (x,) = operands
        shape = self._result_shape(x.shape)
        if any(axis.size == 0 or axis.windows == 0 for axis in self.axes):
            return [jnp.zeros(shape, x.dtype)]
        return [self._rearranged(x, self._batch_ndim(x.shape)).reshape(shape)]

    @abstractmethod
    def _rearranged(self, x: jax.Array, batch_ndim: int) -> jax.Array:
        """The reference's result, but for a reshape."""

    def _steps(self, batch_ndim: int) -> list[tuple[Axis, int, int]]:
        """The arguments of the `unfold`s that lead from the image to the columns."""
        rank = len(self.axes)
        if self.channels is None:
            # Each step puts an axis of taps in front, which moves the next axis to the same place.
            return [(axis, batch_ndim + rank - 1, batch_ndim) for axis in self.axes[::-1]]
        return [(self.axes[i], batch_ndim + i, batch_ndim + rank + 1) for i in range(rank)[::-1]]

    def _averaged(self, image: jax.Array) -> jax.Array:
        coverage = plain.coverage(self.axes)
        if self.channels is not None:
            coverage = coverage[..., None, None]
        coverage = jax.lax.broadcast_to_rank(jnp.maximum(coverage, 1), image.ndim)
        return image / coverage.astype(image.dtype)

    def plans(
        self, operands: Sequence[Buffer], results: Sequence[Buffer], arch: Architecture
    ) -> Iterator[Plan]:
        (operand,), (result,) = operands, results
        images = product(operand.shape[: self._batch_ndim(operand.shape)])
        depth, height, width = (Axis(), Axis(), *self.axes)[-3:]
        if self.channels is None:
            geometry = Geometry(depth, height, width, groups=1, channels=1, taps_first=True)
        else:
            groups = typical(operand.shape[-2])  # never symbolic
            geometry = Geometry(depth, height, width, groups, self.channels, taps_first=False)
        problem = RearrangeProblem(
            self.direction, geometry, images, operand, result, result.dtype, self.mean
        )
        return rearrange_plans(problem, arch)


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(accumulate_type(x.dtype.name))


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    return clamp_to_float(x, dtype) if is_float(dtype) and dtype.itemsize == 1 else x.astype(dtype)


@dataclass(frozen=True)
class ImageToColumn(Rearrange):
    direction = "image_to_column"

    def transposed(self) -> Rearrange:
        return ColumnToImage(self.axes, self.channels, self.mean)

    def _rearranged(self, x: jax.Array, batch_ndim: int) -> jax.Array:
        if self.mean:
            x = _rounded(self._averaged(_widened(x)), x.dtype)
        for step in self._steps(batch_ndim):
            x = plain.unfold(x, *step)
        return x


@dataclass(frozen=True)
class ColumnToImage(Rearrange):
    direction = "column_to_image"

    def transposed(self) -> Rearrange:
        return ImageToColumn(self.axes, self.channels, self.mean)

    def _rearranged(self, x: jax.Array, batch_ndim: int) -> jax.Array:
        taps = [axis.taps for axis in self.axes]
        if self.channels is None:
            sums = x.reshape(*x.shape[:batch_ndim], *taps, *x.shape[batch_ndim + 1 :])
        else:
            sums = x.reshape(*x.shape[:-1], *taps, self.channels)
        sums = _widened(sums)
        for step in reversed(self._steps(batch_ndim)):
            sums = plain.fold(sums, *step)
        return _rounded(self._averaged(sums) if self.mean else sums, x.dtype)
