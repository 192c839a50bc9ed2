"""Describes a pass to the depthwise and patch kernels: along each axis, dense phases in tiles.

`kernels/conv/stencil.h` is the other side of this interface, and explains the terms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.gemm.assemble import StoreTile
from ck_jax._plan.gemm.problem import GemmProblem, partners
from ck_jax._plan.members import Members
from ck_jax._plan.rearrange.geometry import Axis
from ck_jax._plan.sizes import Size, ceil_div, round_up

_LONGEST_AXIS = 2**29  # kernels count pixels along an axis in 32 bits


class Lattice(NamedTuple):
    """Where the pixels of each phase lie along an axis of `size`."""

    size: int
    first: int
    phase_pitch: int
    pitch: int


@dataclass(frozen=True)
class Stencil:
    """One axis of a pass.

    A dilated convolution is several dense ones, its `phases`. In each, input `i` reaches output `o`
    by tap `i * up - o * down + shift`. A forward's stride is `down`, and an image gradient's `up`.
    """

    inputs: Lattice
    outputs: Lattice
    taps: int
    up: int
    down: int
    shift: int
    phases: int
    is_reversed: bool
    length: int  # the outputs of a phase
    tile: int  # the outputs of a tile

    def tiled(self, outputs: int) -> "Stencil":
        """Returns the same with tiles of at least this many outputs."""
        return replace(self, tile=round_up(outputs, self.up))

    def split(self, tiles: int) -> "Stencil":
        """Returns the same with each phase cut evenly, into at most this many tiles."""
        return self.tiled(ceil_div(self.length, tiles))

    @property
    def tiles(self) -> int:
        return ceil_div(self.length, self.tile)

    @property
    def tasks(self) -> int:
        return self.tiles * self.phases

    @property
    def reach(self) -> int:
        """How many inputs a tile reads."""
        return max((self.tile - 1) * self.down + self.taps - 1 - self.shift, 0) // self.up + 1

    @property
    def window(self) -> int:
        """How many inputs the smallest tile reads."""
        return self.tiled(1).reach

    @property
    def lag(self) -> int:
        """How many outputs before a tile's first are reached by its first input."""
        return max(self.taps - 1 - self.shift, 0) // self.down

    def as_constant(self, name: str) -> str:
        lattices = ("{{{}, {}, {}, {}}}".format(*side) for side in (self.inputs, self.outputs))
        numbers = (self.taps, self.up, self.down, self.shift, self.phases, self.is_reversed)
        fields = ", ".join(map(str, (*lattices, *numbers, self.tile, self.tiles))).lower()
        return f"static constexpr conv::Stencil {name}() {{ return {{{fields}}}; }}\n"


def stencils(problem: ConvProblem) -> tuple[Stencil, ...] | None:
    """Returns the stencils of the depth, the height and the width, each with its smallest tile.

    A lone axis becomes the height. A weight gradient has the forward's stencils. There are none for
    an image gradient whose stride and dilation share a factor, since its phases would differ.
    """
    depth, height, width = problem.geometry.axes
    ordered = (depth, width, height) if height == Axis() else (depth, height, width)
    axes = [replace(axis, dilation=1) if axis.taps == 1 else axis for axis in ordered]
    if any(axis.padded_size > _LONGEST_AXIS for axis in axes):
        return None
    if problem.kind != "image_gradient":
        return tuple(map(_forward, axes))
    if any(math.gcd(axis.stride, axis.dilation) > 1 for axis in axes):
        return None
    return tuple(map(_transposed, axes))


def _forward(axis: Axis) -> Stencil:
    step = axis.window_step
    return Stencil(
        inputs=Lattice(axis.size, -axis.padding, axis.stride, axis.dilation),
        outputs=Lattice(axis.windows, 0, 1, step),
        taps=axis.taps,
        up=1,
        down=axis.tap_step,
        shift=0,
        phases=min(step, axis.windows),
        is_reversed=False,
        length=ceil_div(axis.windows, step),
        tile=1,
    )


def _transposed(axis: Axis) -> Stencil:
    """In phase p, tap t of window `p + dilation * i` lies on its place `i * stride + t`."""
    stride, dilation, padding = axis.stride, axis.dilation, axis.padding
    first_place = ceil_div(padding - (dilation - 1) * stride, dilation)
    last_place = (axis.size - 1 + padding) // dilation
    first_window = ceil_div(first_place - (axis.taps - 1), stride)
    return Stencil(
        inputs=Lattice(axis.windows, first_window * dilation, 1, dilation),
        outputs=Lattice(axis.size, first_place * dilation - padding, stride, dilation),
        taps=axis.taps,
        up=stride,
        down=1,
        shift=axis.taps - 1 - first_place + first_window * stride,
        phases=dilation,
        is_reversed=True,
        length=last_place - first_place + 1,
        tile=stride,
    )


def tile_count(problem: ConvProblem, axes: Sequence[Stencil]) -> Size:
    """Counts the tiles of one entry of the batch."""
    return problem.images * math.prod(axis.tasks for axis in axes)


def stencil_members(problem: ConvProblem, axes: Sequence[Stencil]) -> Members:
    """Returns the kernel's `depth()`, `height()` and `width()`, and its number of `tiles`."""
    code = "".join(map(Stencil.as_constant, axes, ("depth", "height", "width")))
    return Members(arguments={"tiles": tile_count(problem, axes)}, code=code)


def with_constant_rows(members: Members) -> Members:
    """Compiles in the lengths of rows, so that a tile's pixels share one address register."""
    return members.compiled_in(
        x for x in members.arguments if x == "n" or x.endswith("_row_stride")
    )


def pixel_tile(gemm: GemmProblem, parts: Size) -> StoreTile:
    """Describes `kernels/conv/pixel_store.h`, which stores `parts` rows of partial results.

    A thread sees only a few channels, so an epilogue that combines channels gets its own launch.
    """
    program = gemm.spec.epilogue
    axes = [gemm.reduced_axis(i) for i, result in enumerate(program.results) if result.summed]
    return StoreTile(1, 1, -1 not in axes and not partners(program), row_parts=parts)


# A weight gradient's kernel runs no epilogue. It only stores its partial sums.
PARTIAL_SUMS_TILE = StoreTile(1, 1, holds_partners=False)
