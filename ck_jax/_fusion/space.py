"""The index space of a kernel, and how the arrays of a traced function lie in it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

# For each dimension of an array, the axes of the space that it runs over, counted from the end.
# Axes of size 1 are left out, so a dimension of size 1 has none.
Layout: TypeAlias = tuple[tuple[int, ...], ...]


def axes_of(layout: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(axis for group in layout for axis in group)


@dataclass(frozen=True)
class Space:
    shape: tuple[Any, ...]
    row: tuple[int, ...] = ()  # the axes over which reductions fuse
    joined: int | None = None  # this axis and the next are one to the user: (groups, channels)
    sums: bool = False  # whether a result may be summed over any axes, as gradients are

    def proper(self, axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(axis for axis in axes if self.shape[axis] != 1)

    @property
    def axes(self) -> tuple[int, ...]:
        return self.proper(range(-len(self.shape), 0))

    def size(self, axes: Iterable[int]) -> Any:
        return math.prod(self.shape[axis] for axis in axes)

    def shape_of(self, layout: Layout) -> tuple[Any, ...]:
        """The shape, at the space's rank, of an array with this layout."""
        spanned = axes_of(layout)
        return tuple(self.shape[a] if a in spanned else 1 for a in range(-len(self.shape), 0))

    def batched(self, size: Any) -> "Space":
        return replace(self, shape=(size, *self.shape))

    def _views(self) -> list[Layout]:
        """The layouts of arrays that fill the space."""
        plain = tuple(self.proper([axis]) for axis in range(-len(self.shape), 0))
        if self.joined is None:
            return [plain]
        at = self.joined + len(plain)
        return [plain, (*plain[:at], plain[at] + plain[at + 1], *plain[at + 2 :])]

    def complete(self, shape: Sequence[Any], known: Layout) -> Layout | None:
        """`known`, with the dimensions that a broadcast has added filled in by their position."""
        if all(group or size == 1 for size, group in zip(shape, known, strict=True)):
            return known
        for view in self._views():
            if len(view) == len(shape) and all(
                size == 1 or (size == self.size(group) and given in ((), group))
                for size, group, given in zip(shape, view, known, strict=True)
            ):
                return tuple(() if n == 1 else group for n, group in zip(shape, view, strict=True))
        return None

    def filling(self, shape: Sequence[Any]) -> Layout | None:
        """The layout of an array of `shape` if it fills the space."""
        layout = self.complete(shape, ((),) * len(shape))
        return layout if layout is not None and axes_of(layout) == self.axes else None

    def regroup(self, layout: Layout, shape: Sequence[Any]) -> Layout | None:
        """The layout after a reshape, unless that cuts an axis."""
        remaining = list(axes_of(layout))
        groups = []
        for size in shape:
            group: list[int] = []
            while self.size(group) != size:
                if not remaining:
                    return None
                group.append(remaining.pop(0))
            groups.append(tuple(group))
        return tuple(groups)
