"""Maps from a position in a kernel's space to an index in a buffer.

They let a kernel read and write parts of axes in place: a slice, a piece of a join, a table that
every head shares, or the other half of each head.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

OUTSIDE = -1  # in a table of indices
_MOST_LEVELS = 6


class Level(NamedTuple):
    """The positions from `start` to `stop`, in periods whose indices are `stride` apart."""

    start: int
    stop: int
    period: int
    stride: int


@dataclass(frozen=True)
class IndexMap:
    """Takes the flat position over some consecutive axes to an index below `size`, or outside.

    Each level divides one period of the level before it. The buffer has `size` elements along the
    last of the axes, and one along the others.
    """

    axes: tuple[int, ...]
    shape: tuple[int, ...]  # of those axes in the space
    levels: tuple[Level, ...]
    offset: int
    size: int

    @property
    def extent(self) -> int:
        return math.prod(self.shape)

    def locate(self, position: Any) -> tuple[Any, Any]:
        """The index of each position in a NumPy or JAX array, and whether it is inside."""
        index, inside = self.offset, True
        for start, stop, period, stride in self.levels:
            inside = inside & (start <= position) & (position < stop)
            count, position = divmod(position - start, period)
            index = index + count * stride
        return index, inside

    def table(self) -> np.ndarray:
        """The index of every position, or `OUTSIDE`."""
        index, inside = self.locate(np.arange(self.extent))
        return np.where(inside, index, OUTSIDE)

    @property
    def is_total(self) -> bool:
        """Whether every position is inside."""
        spans = (self.extent, *(level.period for level in self.levels))
        return all(level[:2] == (0, span) for level, span in zip(self.levels, spans, strict=False))

    @cached_property
    def period(self) -> int:
        """The positions after which it repeats, as for each head. Devices may share such periods.

        Each has a run of the buffer to itself, unless the first stride is 0 and all read one.
        """
        period, stride = self.levels[0][2:]
        if len(self.axes) > 1 or self.extent % period:
            return self.extent
        table = self.table().reshape(-1, period)
        first = np.where(table == OUTSIDE, OUTSIDE, table - np.arange(len(table))[:, None] * stride)
        divides = self.size == len(table) * stride and first.max() < stride
        return period if (first == first[0]).all() and (divides or not stride) else self.extent

    @property
    def is_divided(self) -> bool:
        """Whether a device that has some of the periods needs only their share of the buffer."""
        return self.levels[0].stride != 0 and self.period != self.extent

    def resized(self, extent: int) -> "IndexMap":
        """The map for a device that has `extent` positions: a whole number of periods."""
        first, *others = self.levels
        first = first._replace(stop=first.stop - self.extent + extent)
        size = self.size * extent // self.extent if first.stride else self.size
        return replace(self, shape=(extent,), levels=(first, *others), size=size)

    def _runs(self, length: int) -> np.ndarray:
        """The indices of each aligned run of `length` positions that is not all outside."""
        table = np.pad(self.table(), (0, -self.extent % length), constant_values=OUTSIDE)
        runs = table.reshape(-1, length)
        return runs[(runs != OUTSIDE).any(axis=1)]

    def is_steady(self, length: int) -> bool:
        """Whether each aligned run of `length` positions is all inside or all outside."""
        inside = np.pad(self.table() != OUTSIDE, (0, -self.extent % length), "edge")
        runs = inside.reshape(-1, length)
        return bool((runs == runs[:, :1]).all())

    def pattern(self, length: int) -> tuple[int, tuple[int, ...]] | None:
        """If each aligned run of `length` positions picks alike from one aligned vector, or is
        outside: the width of that vector, and the element that each position picks."""
        runs = self._runs(length)
        width = 1 << int(runs[0].min() ^ runs[0].max()).bit_length()
        if (runs == OUTSIDE).any() or width > length or self.size % width:
            return None
        picks = runs - runs[:, :1] // width * width
        return (width, tuple(picks[0].tolist())) if (picks == picks[0]).all() else None

    def is_contiguous(self, length: int) -> bool:
        """Whether each aligned run of `length` positions is one of indices too, or outside."""
        runs = self._runs(length)
        aligned = runs[:, :1] // length * length + np.arange(length)
        return self.size % length == 0 and bool(((runs == aligned) & (runs != OUTSIDE)).all())


Maps = tuple[IndexMap, ...]  # over different axes, in order


def mapped_shape(shape: Any, maps: Maps) -> tuple[Any, ...]:
    """The shape of a buffer that would have `shape` if it had no maps."""
    sizes = list(shape)
    for index_map in maps:
        for axis in index_map.axes:
            sizes[axis] = index_map.size if axis == index_map.axes[-1] else 1
    return tuple(sizes)


def fit(table: np.ndarray, axes: Sequence[int], shape: Sequence[int], size: int) -> IndexMap | None:
    """The map with this table, which is not all outside; None if that takes too many levels."""
    (positions,) = np.nonzero(table != OUTSIDE)
    indices, span = table[positions], len(table)
    levels: list[Level] = []
    while len(levels) < _MOST_LEVELS:
        start, last = int(positions[0]), int(positions[-1])
        if start == last:
            levels += [Level(start, start + 1, 1, 0)] if span > 1 or not levels else []
            return IndexMap(tuple(axes), tuple(shape), tuple(levels), int(indices[0]), size)
        count = _period(np.diff(positions) * (2 * size) + np.diff(indices))
        period, stride = int(positions[count]) - start, int(indices[count] - indices[0])
        stop = last + 1
        if len(positions) % count == 0:  # the last period is whole, with any gap at its end
            stop = min(start + len(positions) // count * period, span)
        levels.append(Level(start, stop, period, stride))
        positions, indices, span = positions[:count] - start, indices[:count], period
    return None


def _period(steps: np.ndarray) -> int:
    """A short period of the sequence. One usually ends where a new kind of step first appears."""
    ends = np.sort(np.unique(steps, return_index=True)[1])[: 2 * _MOST_LEVELS] + 1
    return next((n for n in ends.tolist() if (steps[n:] == steps[:-n]).all()), len(steps))
