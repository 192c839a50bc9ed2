"""The part of a traced function that becomes a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from ck_jax._programs.coordinates import View
from ck_jax._programs.function import Function, Value
from ck_jax._programs.space import Layout, Parts, Space

_MOST_POSITIONS = 2**20  # of a map; each is evaluated while a function is traced
SHARDED = "the axis is sharded, and not by whole heads"


class NoKernelError(Exception):
    """A region moves elements in a way that no program describes. The message says which."""


@dataclass(frozen=True)
class Exit:
    """How a value leaves the kernel: a placed `source`, perhaps summed or thinned on the way."""

    source: Value
    layout: Layout
    summed: tuple[int, ...] = ()  # the axes over which the kernel sums
    partly_summed: Parts = ()  # parts of other axes, over which XLA then sums that small result
    step: int = 1
    views: tuple[View, ...] = ()  # of a slice, or of the pieces of a join
    reducer: str = "sum"  # or another of `REDUCERS`, which is then taken in place of the sum

    @property
    def is_sum(self) -> bool:
        return bool(self.summed or self.partly_summed)


@dataclass(frozen=True)
class Frame:
    """A kernel's space, and what decides which of its axes an index map may cover."""

    space: Space
    is_gemm: bool
    sharded: frozenset[int]  # the axes that some value has sharded over an Explicit mesh axis
    is_on_auto_mesh: bool  # then XLA may yet shard any axis

    def obstacle_to_mapping(self, axes: Sequence[int]) -> str | None:
        """Why no index map can cover these consecutive axes, or None if one can."""
        size = self.space.size(axes)
        if not isinstance(size, int):
            return "the axis has a symbolic size"
        if size > _MOST_POSITIONS:
            return f"the axis has more than {_MOST_POSITIONS} elements"
        if self.is_gemm:  # whose devices may each take some whole periods of a map
            is_one = len(axes) == 1 and axes[0] >= -2
            return None if is_one else "only a GEMM's rows or its columns can be sliced"
        return None if self.sharded.isdisjoint(axes) else SHARDED

    def can_permute(self, axes: Sequence[int]) -> bool:
        """Whether a kernel can transpose parts of these consecutive axes."""
        if self.is_on_auto_mesh or not self.sharded.isdisjoint(axes):
            return False
        if self.is_gemm:
            is_small = isinstance(size := self.space.size(axes), int) and size < 2**31
            return (
                [*axes] == [-2, -1]
                and is_small
                and not any(self.obstacle_to_mapping([a]) for a in axes)
            )
        return not self.obstacle_to_mapping(axes)


@dataclass(frozen=True, eq=False)
class Region:
    function: Function
    frame: Frame
    placed: dict[Value, Layout]  # the values with an element for each row, or for each position
    exits: Sequence[Exit]  # one for each output

    @property
    def space(self) -> Space:
        return self.frame.space

    def views_of(self, way: Exit) -> tuple[View, ...]:
        """The views in which the kernel computes the source of that exit."""
        return way.views or (View(self.placed[way.source]),)
