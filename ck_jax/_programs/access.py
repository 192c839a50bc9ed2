"""How a kernel reaches arrays that lie on slices and joins of its axes: by which index maps.

The answers are cached, since every layer of a model asks the same questions.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from ck_jax._programs.coordinates import (
    Grid,
    View,
    Window,
    axes_under,
    is_in_order,
    is_plain,
    size_of,
)
from ck_jax._programs.index_map import OUTSIDE, IndexMap, Maps, fit, mapped_shape
from ck_jax._programs.permutations import Permutation
from ck_jax._programs.region import Frame, NoKernelError
from ck_jax._programs.shards import reshape
from ck_jax._programs.space import Parts, joined, parts_of

_MOST_MERGED = 16  # reads of one array, all pairs of which are tried
_WIDEST_TILE = 256

_cached = functools.lru_cache(maxsize=4096)


class Arrangement(NamedTuple):
    """How an array becomes a kernel's buffer of `shape`.

    If it must be transposed, it is first cut into `sizes`, and those are put in `order`.
    """

    shape: tuple[int, ...]
    sizes: tuple[int, ...] = ()
    order: tuple[int, ...] = ()

    def to_kernel(self, x: jax.Array) -> jax.Array:
        x = lax.transpose(reshape(x, self.sizes), self.order) if self.order else x
        return reshape(x, self.shape)

    def from_kernel(self, y: jax.Array) -> jax.Array:
        """The buffer's elements in the array's order, for the caller to reshape."""
        if not self.order:
            return y
        y = reshape(y, [self.sizes[k] for k in self.order])
        return lax.transpose(y, np.argsort(self.order).tolist())


class Access(NamedTuple):
    arrangement: Arrangement
    maps: Maps
    permutation: Permutation | None = None  # only of a GEMM's result

    @property
    def axes(self) -> set[int]:
        """The axes that the buffer spans, or that a map covers."""
        shape = self.arrangement.shape
        spanned = {axis for axis in range(-len(shape), 0) if shape[axis] != 1}
        return spanned.union(*(index_map.axes for index_map in self.maps))


@dataclass(frozen=True, eq=False)
class _Tables:
    """A buffer, and its index at each position of the runs of axes that it does not simply span."""

    arrangement: Arrangement
    tables: dict[range, np.ndarray]
    frame: Frame

    @property
    def is_empty(self) -> bool:
        return any((table == OUTSIDE).all() for table in self.tables.values())

    def size(self, axes: range) -> int:
        return self.arrangement.shape[axes[-1]]

    @cached_property
    def maps(self) -> Maps | None:
        maps = [
            fit(table, axes, [self.frame.space.shape[axis] for axis in axes], self.size(axes))
            for axes, table in self.tables.items()
        ]
        return None if None in maps else tuple(filter(None, maps))

    def access(self) -> Access | None:
        """The buffer with its maps, or None if no position has an element."""
        if self.is_empty:
            return None
        if self.maps is None:
            raise NoKernelError("the elements lie in no regular pattern")
        return Access(self.arrangement, self.maps)

    def simplified(self) -> "_Tables":
        """The same, with no table where each position that has an index is that index."""
        shape, tables = list(self.arrangement.shape), {}
        for axes, table in self.tables.items():
            is_own = (table == np.arange(len(table))) | (table == OUTSIDE)
            if self.size(axes) == len(table) and is_own.all():
                for axis in axes:
                    shape[axis] = self.frame.space.shape[axis]
            else:
                tables[axes] = table
        return _Tables(self.arrangement._replace(shape=tuple(shape)), tables, self.frame)


def _grid(axes: Iterable[int], frame: Frame) -> Grid:
    run = _hull(axes)
    if run and (obstacle := frame.obstacle_to_mapping(run)):
        raise NoKernelError(obstacle)
    return Grid({axis: frame.space.shape[axis] for axis in run})


def _hull(axes: Iterable[int]) -> range:
    listed = sorted(axes)
    return range(listed[0], listed[-1] + 1) if listed else range(0)


def _spans(parts: Parts) -> list[range]:
    """The axes of each part. A constant index goes with the next part, or else the one before."""
    own = [_hull(axes_under([part])) for part in parts]
    return [next(filter(None, [*own[k:], *own[::-1]]), range(-1, 0)) for k in range(len(own))]


def _mapped_runs(view: View, frame: Frame, more: Iterable[range] = ()) -> list[range]:
    """The runs of axes over which an array in `view` needs a map, joined with `more`."""
    parts = parts_of(view.layout)
    spans = [span for part, span in zip(parts, _spans(parts), strict=True) if not is_plain((part,))]
    spans += filter(None, more)
    for axis in axes_under(parts):
        if joined(tuple(p for p in parts if p.axis == axis)) != frame.space.uncut([axis]):
            spans.append(_hull([axis]))
    runs: list[range] = []
    for span in sorted(spans, key=min):
        runs.append(_hull([*runs.pop(), *span]) if runs and span[0] in runs[-1] else span)
    return runs


def _tabulated(view: View, runs: Sequence[range], frame: Frame) -> _Tables:
    parts = parts_of(view.layout)
    places = [next((run for run in runs if span[0] in run), span) for span in _spans(parts)]
    shape, order, tables = [1] * len(frame.space.shape), [], {}
    for axes in sorted({*places, *runs}, key=min):
        chosen = [k for k, place in enumerate(places) if place == axes]
        own = tuple(parts[k] for k in chosen)
        if axes in runs:
            grid = _grid(axes, frame)
            index, inside = grid.index(own)
            tables[axes] = np.where(inside & grid.inside(view.windows), index, OUTSIDE)
        shape[axes[-1]] = size_of(own)
        order += chosen
    transposition = () if order == sorted(order) else (tuple(p.size for p in parts), tuple(order))
    return _Tables(Arrangement(tuple(shape), *transposition), tables, frame)


def _read(view: View, frame: Frame) -> _Tables:
    return _tabulated(view, _mapped_runs(view, frame), frame).simplified()


@_cached
def reads(views: tuple[View, ...], frame: Frame) -> tuple[Access | None, ...]:
    """How to read one array in each of the views; None where no position needs it.

    One access serves as many as it can. So the two halves of a head, and then Q and K, come to
    read a table as one operand.
    """
    served = [_read(view, frame) for view in views]
    while len(views) <= _MOST_MERGED:
        distinct = (own for own in dict.fromkeys(served) if not own.is_empty and own.maps)
        unions = ((pair, _union(*pair)) for pair in itertools.combinations(distinct, 2))
        pair, union = next((both for both in unions if both[1]), ((), None))
        if union is None:
            break
        served = [union if own in pair else own for own in served]
    accesses = (own.access() for own in served)
    return tuple(own and (own if frame.is_gemm else _in_place(own, frame)) for own in accesses)


def _union(first: _Tables, second: _Tables) -> _Tables | None:
    """The tables that serve both, if they agree and their maps stay simple."""
    if (first.arrangement, first.tables.keys()) != (second.arrangement, second.tables.keys()):
        return None
    pairs = {axes: (table, second.tables[axes]) for axes, table in first.tables.items()}
    if any(((a != b) & (np.minimum(a, b) != OUTSIDE)).any() for a, b in pairs.values()):
        return None
    union = replace(first, tables={axes: np.maximum(*pair) for axes, pair in pairs.items()})
    *own, together = (sum(len(m.levels) for m in x.maps or ()) for x in (first, second, union))
    return union if union.maps and together <= max(own) + 1 else None


@_cached
def stores(views: tuple[View, ...], frame: Frame) -> tuple[tuple[View, Access], ...]:
    """Which of an array's views to store, and how, so that every element is stored once."""
    runs = [_hull(axes_under(window.parts)) for view in views for window in view.windows]
    for view in views:
        runs = _mapped_runs(view, frame, runs)
    pieces = [_tabulated(view, runs, frame) for view in views]
    joins = [axes for axes in runs if not all(_fill([piece], axes) for piece in pieces)]
    is_alike = all(piece.arrangement == pieces[0].arrangement for piece in pieces)
    if not is_alike or len(joins) > 1 or not all(_fill(pieces, axes) for axes in joins):
        raise NoKernelError("a join that is larger than the op has pieces from elsewhere")
    for axes in runs:
        for group in [pieces] if axes in joins else [[piece] for piece in pieces]:
            _drop_repeats([piece.tables[axes] for piece in group])
    accesses = (piece.access() for piece in (pieces if joins else [pieces[0].simplified()]))
    return tuple(
        (view, _in_place(own, frame)) for view, own in zip(views, accesses, strict=False) if own
    )


def _in_place(access: Access, frame: Frame) -> Access:
    """The same access with no transpose by XLA, if the kernel can do that one itself."""
    permutation = _permutation(access, frame)
    if permutation is None:
        return access
    shape, axes = list(access.arrangement.shape), permutation.axes
    if frame.is_gemm:
        return Access(Arrangement(tuple(shape)), access.maps, permutation)
    table = np.zeros(1, np.int64)
    for offsets in permutation.offsets(shape, access.maps):
        is_outside = np.minimum.outer(table, offsets) == OUTSIDE
        table = np.where(is_outside, OUTSIDE, np.add.outer(table, offsets)).ravel()
    joint = fit(table, axes, [frame.space.shape[a] for a in axes], math.prod(permutation.sizes))
    if joint is None:
        return access
    maps = sorted([joint, *(m for m in access.maps if m.axes[0] not in axes)], key=lambda m: m.axes)
    return Access(Arrangement(mapped_shape(shape, (joint,))), tuple(maps))


def _permutation(access: Access, frame: Frame) -> Permutation | None:
    """The arrangement's transpose, over just the axes that it moves, if a kernel can do it."""
    shape, sizes, order = access.arrangement
    if not order or order[-1] != len(order) - 1:
        return None
    homes = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
    axis_of = {}  # each of the array's parts
    held = 1
    for k in order:
        axis_of[k], held = homes[0], held * sizes[k]
        if held == shape[homes[0]]:
            homes, held = homes[1:], 1
    moved = {axis_of[k] for place, k in enumerate(order) if place != k}
    axes = _hull(moved.union(*(m.axes for m in access.maps if not moved.isdisjoint(m.axes))))
    if not (frame.can_permute(axes) and access.axes.issuperset(frame.space.proper(axes))):
        return None
    own = [k for k in order if axis_of[k] in axes]
    return Permutation(tuple(axes), tuple(sizes[k] for k in own), tuple(np.argsort(own).tolist()))


def is_in_place(view: View, frame: Frame, *, is_stored: bool) -> bool:
    """Whether a kernel reaches an array in `view` with no transpose by XLA."""
    if is_in_order(parts_of(view.layout)):
        return True
    try:
        access = stores((view,), frame)[0][1] if is_stored else reads((view,), frame)[0]
    except NoKernelError:
        return False
    if is_stored and access and not access.axes.issuperset(frame.space.axes):
        return False  # statistics, which are small
    return access is None or not access.arrangement.order


def _fill(pieces: Sequence[_Tables], axes: range) -> bool:
    """Whether the pieces have every index along those axes among them."""
    indices = np.concatenate([piece.tables[axes] for piece in pieces])
    return bool(np.bincount(indices[indices != OUTSIDE], minlength=pieces[0].size(axes)).all())


def _drop_repeats(tables: Sequence[np.ndarray]) -> None:
    """Leaves each index only where it first appears."""
    indices, firsts = np.unique(np.concatenate(tables), return_index=True)
    once = np.full(sum(map(len, tables)), OUTSIDE)
    once[firsts] = indices
    for table, own in zip(tables, np.split(once, len(tables)), strict=True):
        table[:] = own


@_cached
def partner(view: View, frame: Frame) -> tuple[int, int] | None:
    """The shift and the period by which to read an accumulator, or None to read it in place."""
    read, width, columns = _read(view, frame), frame.space.shape[-1], range(-1, 0)
    if read.is_empty:
        return None
    if read.arrangement != Arrangement(frame.space.shape) or read.tables.keys() - {columns}:
        raise NoKernelError("a GEMM's result would need the product's other rows")
    if not read.tables:
        return None
    (own,) = np.nonzero(read.tables[columns] != OUTSIDE)
    other = read.tables[columns][own]
    powers = [2**k for k in range(1, min(width, _WIDEST_TILE).bit_length())]
    for period in itertools.chain(powers, (n for n in range(3, width + 1) if width % n == 0)):
        shifts = (other - own) % period
        if (own // period == other // period).all() and (shifts == shifts[0]).all():
            return int(shifts[0]), period
    raise NoKernelError("a GEMM's result would need other columns, at no one distance")


def membership(piece: View, whole: View, frame: Frame) -> IndexMap | bool:
    """Which positions of the `whole` are in that `piece` of it: all, none, or those of a map."""
    return piece.windows == whole.windows or _membership(piece.windows[-1], whole.windows, frame)


@_cached
def _membership(window: Window, earlier: tuple[Window, ...], frame: Frame) -> IndexMap | bool:
    grid = _grid(axes_under(window.parts), frame)
    wanted = grid.inside(earlier) & grid.index(window.parts)[1]
    inside = wanted & grid.along(window)[1]
    if not inside.any() or (inside == wanted).all():
        return bool(inside.any())
    exact = fit(np.where(inside, 0, OUTSIDE), [*grid.sizes], [*grid.sizes.values()], 1)
    if exact is None:
        raise NoKernelError("the pieces of a join lie in no regular pattern")
    # A test that holds for all the heads is cheaper, and the same for Q as for K.
    outer, *inner = exact.levels
    everywhere = outer._replace(start=outer.start % outer.period, stop=grid.extent)
    periodic = replace(exact, levels=(everywhere, *inner))
    return periodic if ((periodic.table() != OUTSIDE) & wanted == inside).all() else exact
