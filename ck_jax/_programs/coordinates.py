"""Coordinates that slices and joins derive from the axes of a space.

A layout's part may belong to such a coordinate in place of an axis. Reshapes cut and merge those
parts like any others, so nothing is simplified on the way from a result to the operands. There,
NumPy evaluates the coordinates at every position, and an index map is fitted to the outcome.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ck_jax._programs.space import Layout, Part, Parts, is_ordered, joined, parts_of, regroup


@dataclass(frozen=True)
class Coordinate:
    """An index below `size`, which follows from the flat position over `parts`."""

    parts: Parts
    start: int
    stride: int
    size: int

    @property
    def whole(self) -> Parts:
        """The parts of a dimension that runs over all of it."""
        return () if self.size == 1 else (Part(self, 1, self.size),)


class Shifted(Coordinate):
    """`start + stride * position`: where an element of a slice lies in the array."""


class Window(Coordinate):
    """The inverse of `Shifted`. Positions that no index would give are outside the window."""

    def source(self, parts: Parts, stride: int) -> Parts | None:
        """If this window cut a dimension over `parts` out of another: the parts of that one.

        A window of one element may have picked it from each group of `stride`.
        """
        if parts == self.whole:
            return self.parts
        is_pick = self.size == 1 and size_of(self.parts) == stride > 1
        return joined(parts + self.parts) if is_pick else None


class View(NamedTuple):
    """Where an array lies in the space: in `layout`, at the positions inside all the `windows`."""

    layout: Layout
    windows: tuple[Window, ...] = ()

    @property
    def is_plain(self) -> bool:
        return not self.windows and is_plain(parts_of(self.layout))

    def replacing(self, dim: int, parts: Parts) -> "View":
        return self._replace(layout=(*self.layout[:dim], parts, *self.layout[dim + 1 :]))

    def shifted(self, dim: int, start: int, stride: int, size: int) -> "View":
        """The view of an array with `size` elements along `dim`, of which this one is a slice."""
        parts = joined(self.layout[dim])
        for window in self.windows:
            source = window.source(parts, stride)
            is_inverse = window.start == start and (window.stride == stride or window.size == 1)
            if source is not None and is_inverse and size_of(source) == size:
                return self.replacing(dim, source)
        return self.replacing(dim, Shifted(parts, start, stride, size).whole)

    def within(self, dim: int, start: int, stride: int, size: int) -> "View":
        """The view of a slice of this array, with `size` elements along `dim`."""
        parts = joined(self.layout[dim])
        source: Any = parts[0].axis if parts else None
        taken = start, stride, size
        is_shifted = isinstance(source, Shifted) and source.whole == parts
        if is_shifted and (source.start, source.stride, size_of(source.parts)) == taken:
            return self.replacing(dim, source.parts)
        window = Window(parts, start, stride, size)
        return View(self.replacing(dim, window.whole).layout, (*self.windows, window))

    def reshaped(self, shape: Sequence[Any]) -> "View":
        """The same elements in `shape`. Parts that cannot be cut so become one coordinate."""
        parts, first, last = parts_of(self.layout), 0, 0
        if (layout := regroup(parts, shape)) is not None:
            return self._replace(layout=layout)
        sizes = [size_of(group) for group in self.layout]
        while sizes[first] == shape[first]:
            first += 1
        while sizes[-1 - last] == shape[-1 - last]:
            last += 1
        before, after = self.layout[:first], self.layout[len(sizes) - last :]
        middle = parts_of(self.layout[first : len(sizes) - last])
        merged = Shifted(middle, 0, 1, size_of(middle)).whole
        return self._replace(layout=regroup(parts_of((*before, merged, *after)), shape) or ())


def size_of(parts: Parts) -> Any:
    return math.prod(part.size for part in parts)


def is_plain(parts: Parts) -> bool:
    """Whether all are parts of the space's own axes."""
    return not any(isinstance(part.axis, Coordinate) for part in parts)


def axes_under(parts: Iterable[Part]) -> set[int]:
    """The axes of the space from which the parts derive."""
    return set[int]().union(
        *(axes_under(p.axis.parts) if isinstance(p.axis, Coordinate) else [p.axis] for p in parts)
    )


def is_in_order(parts: Parts) -> bool:
    """Whether a kernel reaches an array over these parts in place, with no transpose by XLA."""
    if is_plain(parts):
        return is_ordered(parts)
    firsts = [min(axes) for part in parts if (axes := axes_under([part]))]
    return firsts == sorted(firsts)


class Grid:
    """All the positions over some axes of the space, whose `sizes` are static, in order."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self.sizes = dict(sizes)
        self.extent = math.prod(sizes.values())

    def index(self, parts: Parts) -> tuple[np.ndarray, np.ndarray]:
        """At each position, the flat index over `parts`, and whether there is one."""
        index, inside = np.zeros(self.extent, np.int64), np.ones(self.extent, bool)
        for part in parts:
            if isinstance(part.axis, Coordinate):
                (along, exists), size = self.along(part.axis), part.axis.size
                inside &= exists
            else:
                along = np.arange(self.extent)
                size = math.prod(n for axis, n in self.sizes.items() if axis >= part.axis)
            index = index * part.size + along // (size // part.end) % part.size
        return index, inside

    def along(self, coordinate: Coordinate) -> tuple[np.ndarray, np.ndarray]:
        """At each position, the coordinate, and whether there is one."""
        position, inside = self.index(coordinate.parts)
        if isinstance(coordinate, Shifted):
            return coordinate.start + coordinate.stride * position, inside
        index, rest = np.divmod(position - coordinate.start, coordinate.stride)
        return index, inside & (rest == 0) & (index >= 0) & (index < coordinate.size)

    def inside(self, windows: Iterable[Window]) -> np.ndarray:
        """Which positions are inside all those `windows` that depend on no other axes."""
        inside = np.ones(self.extent, bool)
        for window in windows:
            if axes_under(window.parts) <= self.sizes.keys():
                inside &= self.along(window)[1]
        return inside
