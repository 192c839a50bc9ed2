"""Buffers that are reached through index maps or gathers, and how a vector of them lies in memory.

A view's `shape` is that of the array that the space sees. So the planners treat it as any other
buffer, and only its addresses and its `Access` differ.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ck_jax._plan.launch import Buffer
from ck_jax._plan.sizes import Size, product, typical
from ck_jax._programs.index_map import IndexMap, Maps

Shape = tuple[Size, ...]
Axes = tuple[int, ...]  # counted from the end, in order, and none of size 1


@functools.lru_cache(maxsize=1024)
def spanned(shape: Shape) -> Axes:
    """The axes whose size is not 1."""
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] != 1)


def reshaped(shape: Shape, sizes: dict[int, Size]) -> Shape:
    return tuple(sizes.get(axis, shape[axis]) for axis in range(-len(shape), 0))


def known_size(space: Shape, axes: Iterable[int]) -> int:
    """The size of `axes` together; or a divisor of that, if it is not known."""
    return math.prod(size for axis in axes if isinstance(size := space[axis], int))


@dataclass(frozen=True, kw_only=True)
class View(Buffer):
    """The buffer `stored`, seen through `maps`, and at index 0 of the axis that is `gathered`."""

    stored: Buffer
    maps: Maps
    gathered: int | None = None

    @property
    def indirect_axes(self) -> list[int]:
        """The axes along which an index is not the position in the space."""
        mapped = [axis for index_map in self.maps for axis in index_map.axes]
        return mapped if self.gathered is None else [*mapped, self.gathered]


@dataclass(frozen=True, kw_only=True)
class Join(Buffer):
    """Two operands that are read as one: `within` where the position is inside `test`."""

    test: IndexMap
    within: Buffer
    beyond: Buffer


def view(buffer: Buffer, maps: Maps, gathered: int | None = None) -> Buffer:
    if not maps and gathered is None:
        return buffer
    sizes: dict[int, Size] = {a: n for m in maps for a, n in zip(m.axes, m.shape, strict=True)}
    shape = reshaped(buffer.shape, sizes if gathered is None else {**sizes, gathered: 1})
    return View(buffer.index, shape, buffer.dtype, stored=buffer, maps=maps, gathered=gathered)


def is_table(buffer: Buffer) -> bool:
    """Whether the program computes one of the buffer's indices."""
    return isinstance(buffer, View) and buffer.gathered is not None


def stored_size(buffer: Buffer) -> int:
    """About how many elements lie behind `buffer`."""
    if isinstance(buffer, Join):
        return stored_size(buffer.within) + stored_size(buffer.beyond)
    return typical(product((buffer.stored if isinstance(buffer, View) else buffer).shape))


def positions(space: Shape, axes: Iterable[int]) -> Buffer:
    """An imagined buffer that spans just `axes`. Its offsets are the flat positions over them."""
    return Buffer(-1, reshaped((1,) * len(space), {axis: space[axis] for axis in axes}), "int32")


class Access(NamedTuple):
    """How the columns of a vector lie in a buffer, as in ffi/kernels/rows/operands.h."""

    kind: Literal["contiguous", "picked", "scattered", "same_element", "uniform"]
    width: int = 0  # of the aligned vector that they are picked from
    picks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Vectors:
    """The aligned runs of `length` positions over the axes `columns` of a space."""

    space: Shape
    columns: Axes
    length: int

    def access(self, buffer: Buffer) -> Access:
        """The access to a buffer in which, by its shape alone, each vector would be contiguous."""
        if isinstance(buffer, Join):
            access = self.access(buffer.within)
            is_alike = access == self.access(buffer.beyond) and self.are_steady(buffer.test)
            return access if is_alike else Access("scattered")
        if not isinstance(buffer, View) or self._lie_after(max(buffer.indirect_axes)):
            return Access("contiguous")
        for last in buffer.maps[-1:]:
            is_dense = all(axis <= last.axes[-1] for axis in spanned(buffer.stored.shape))
            if is_dense and self._lie_along(last):
                return _access_through(last, self.length)
        return Access("scattered")

    def are_steady(self, index_map: IndexMap) -> bool:
        """Whether each vector is all inside the map or all outside."""
        if self._lie_after(index_map.axes[-1]):
            return True
        return self._lie_along(index_map) and index_map.is_steady(self.length)

    def _lie_after(self, axis: int) -> bool:
        """Whether each vector has one position along `axis` and the axes before it."""
        later = tuple(column for column in self.columns if column > axis)
        return later == self.columns or known_size(self.space, later) % self.length == 0

    def _lie_along(self, index_map: IndexMap) -> bool:
        """Whether each vector is an aligned run of the map's positions."""
        axes = [axis for axis in index_map.axes if self.space[axis] != 1]
        shared = []
        for axis, column in zip(reversed(axes), reversed(self.columns), strict=False):
            if axis != column:
                break
            shared.append(axis)
        return known_size(self.space, shared) % self.length == 0


@functools.lru_cache(maxsize=256)
def _access_through(index_map: IndexMap, length: int) -> Access:
    if index_map.is_contiguous(length):
        return Access("contiguous")
    if (pattern := index_map.pattern(length)) is None:
        return Access("scattered")
    return Access("same_element") if pattern[0] == 1 else Access("picked", *pattern)
