"""The index space of a kernel, and how the arrays of a traced function lie in it.

A kernel's axes are fixed, but the function may reshape and transpose its values. So a dimension of
an array runs over *parts* of those axes: an axis of length H * D that is cut into heads has a part
of size H, and after it one of size D.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

# An array is small next to a kernel's results if they have this many times its elements, or if it
# has so few that XLA's pass over it costs no more than a launch.
_SMALL_RATIO = 8
_SMALL_SIZE = 2**16


class Part(NamedTuple):
    """An axis of the space, or one of the factors into which reshapes have cut it."""

    axis: Any  # counted from the end; or a coordinate that derives from axes, see coordinates.py
    outer: Any  # the product of the sizes of that axis's earlier parts
    size: Any  # never 1

    @property
    def end(self) -> Any:
        """The `outer` of the part that comes next."""
        return self.outer * self.size

    def precedes(self, other: "Part") -> bool:
        """Whether this part lies wholly before `other`, in the space's row-major order."""
        if self.axis != other.axis:
            return self.axis < other.axis
        return self.size != 0 and other.outer % self.end == 0


Parts: TypeAlias = tuple[Part, ...]

# For each dimension of an array, the parts that it runs over. A dimension of size 1 has none.
Layout: TypeAlias = tuple[Parts, ...]


def rough_size(shape: Sequence[Any]) -> int:
    """The number of elements, with a guess for each symbolic size."""
    return math.prod(size if isinstance(size, int) else 64 for size in shape)


def parts_of(layout: Iterable[Parts]) -> Parts:
    return tuple(itertools.chain.from_iterable(layout))


def axes_of(parts: Iterable[Part]) -> tuple[int, ...]:
    """The axes that the parts belong to, in order."""
    return tuple(sorted({part.axis for part in parts}))


def is_ordered(parts: Parts) -> bool:
    """Whether the parts are in the space's order, and no two of them overlap."""
    return all(first.precedes(second) for first, second in itertools.pairwise(parts))


@functools.lru_cache(maxsize=1024)
def ordered(parts: Parts) -> Parts:
    """The parts in the space's order. Sizes may be symbolic, so they are not compared."""
    return tuple(sorted(parts, key=lambda part: sum(other.precedes(part) for other in parts)))


@functools.lru_cache(maxsize=1024)
def joined(parts: Parts) -> Parts:
    """The same sequence, with each run of neighbouring parts of an axis made into one."""
    runs: list[Part] = []
    for part in parts:
        if runs and (runs[-1].axis, runs[-1].end) == (part.axis, part.outer):
            runs[-1] = runs[-1]._replace(size=runs[-1].size * part.size)
        else:
            runs.append(part)
    return tuple(runs)


def regroup(parts: Parts, shape: Sequence[Any]) -> Layout | None:
    """The layout of an array of `shape` that runs over `parts`, which are cut where it needs.

    None if a dimension would end at no whole factor of a part, as when (4, 6) becomes (6, 4).
    """
    remaining, groups = list(joined(parts)), []
    for size in shape:
        group = []
        while size != 1:
            if not remaining:
                return None
            part = remaining.pop(0)
            if part.size == 0:  # an empty axis has no factors to cut
                if size != 0:
                    return None
                group.append(part)
                break
            if size % part.size != 0:
                if part.size % size != 0:
                    return None
                remaining.insert(0, Part(part.axis, part.outer * size, part.size // size))
                part = part._replace(size=size)
            group.append(part)
            size //= part.size
        groups.append(tuple(group))
    return None if remaining else tuple(groups)


@dataclass(frozen=True)
class Space:
    shape: tuple[Any, ...]
    row: tuple[int, ...] = ()  # the axes over which reductions fuse
    views: tuple[tuple[Any, ...], ...] = ()  # other shapes of arrays that fill the space
    sums: bool = False  # whether a result may be summed over any axes, as gradients are
    merged: tuple[tuple[Any, ...], ...] = ()  # of the last axes, as a `GemmSpec` has of M and N

    def proper(self, axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(axis for axis in axes if self.shape[axis] != 1)

    @functools.cached_property
    def axes(self) -> tuple[int, ...]:
        return self.proper(range(-len(self.shape), 0))

    @property
    def merged_axes(self) -> dict[int, tuple[Any, ...]]:
        return {axis: own for axis, own in enumerate(self.merged, -len(self.merged)) if own}

    def size(self, axes: Iterable[int]) -> Any:
        return math.prod(self.shape[axis] for axis in axes)

    @functools.cached_property
    def parts(self) -> Parts:
        """Each proper axis as one part."""
        return self.uncut(self.axes)

    def uncut(self, axes: Iterable[int]) -> Parts:
        """Each of the axes as one part."""
        return tuple(Part(axis, 1, self.shape[axis]) for axis in self.proper(sorted(axes)))

    def whole_axes(self, parts: Parts) -> tuple[int, ...]:
        """The axes of which all is among `parts`."""
        return tuple(p.axis for p in joined(ordered(parts)) if p.size == self.shape[p.axis])

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def gaps(self, parts: Parts) -> Parts:
        """The rest of each axis of which `parts` hold only some."""
        gaps = []
        for axis in axes_of(parts):
            own = ordered(tuple(part for part in parts if part.axis == axis))
            starts = [1, *(part.end for part in own)]
            stops = [*(part.outer for part in own), self.shape[axis]]
            gaps += [Part(axis, a, b // a) for a, b in zip(starts, stops, strict=True) if a != b]
        return tuple(gaps)

    def shape_of(self, parts: Parts) -> tuple[Any, ...]:
        """The shape of the kernel's array for a value that runs over `parts`."""
        spanned = axes_of(parts)
        return tuple(self.shape[a] if a in spanned else 1 for a in range(-len(self.shape), 0))

    def is_small(self, parts: Parts) -> bool:
        """Whether that array is small next to one that fills the space."""
        ratio = self.size(set(self.axes).difference(axes_of(parts)))
        return self.is_short(parts) or not isinstance(ratio, int) or ratio >= _SMALL_RATIO

    def is_short(self, parts: Parts) -> bool:
        """Whether XLA's pass over that array costs no more than a launch."""
        size = self.size(axes_of(parts))
        return isinstance(size, int) and size <= _SMALL_SIZE

    def is_small_array(self, shape: Sequence[Any]) -> bool:
        """Whether an array of `shape` is small, wherever it may lie."""
        size = math.prod(shape)
        return (isinstance(size, int) and size <= _SMALL_SIZE) or self.dwarfs(shape)

    def dwarfs(self, shape: Sequence[Any]) -> bool:
        """Whether the space has many elements for each of an array of `shape`."""
        return rough_size(self.shape) >= _SMALL_RATIO * rough_size(shape)

    def batched(self, size: Any) -> "Space":
        views = tuple((size, *view) for view in self.views)
        return replace(self, shape=(size, *self.shape), views=views)

    def viewed_as(self, shapes: Iterable[tuple[Any, ...]]) -> "Space":
        """The space with more views: those of `shapes` that it can be cut and merged into."""
        fitting = [s for s in shapes if s != self.shape and regroup(self.parts, s) is not None]
        return replace(self, views=tuple(dict.fromkeys([*self.views, *fitting])))

    def is_mixed_by(self, shape: Sequence[Any]) -> bool:
        """Whether a reshape to `shape` merges a mere part of an axis with another axis."""
        merges = (group for group in regroup(self.parts, shape) or () if len(group) > 1)
        return any(part not in self.parts for group in merges for part in group)

    def complete(self, shape: Sequence[Any], known: Layout) -> Layout | None:
        """`known`, with the dimensions that a broadcast has added filled in by their position."""
        if all(group or size == 1 for size, group in zip(shape, known, strict=True)):
            return known
        for view in (self.shape, *self.views):
            if len(view) != len(shape):
                continue
            layout = regroup(self.parts, view)
            assert layout is not None
            if all(
                size == 1 or (size == full and given in ((), group))
                for size, full, group, given in zip(shape, view, layout, known, strict=True)
            ):
                return tuple(() if n == 1 else g for n, g in zip(shape, layout, strict=True))
        return None

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def filling(self, shape: tuple[Any, ...]) -> Layout | None:
        """The layout of an array of `shape` if it fills the space."""
        layout = self.complete(shape, ((),) * len(shape))
        fills = layout is not None and joined(parts_of(layout)) == self.parts
        return layout if fills else None
