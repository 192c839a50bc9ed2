"""The ways to cut a convolution into patches in shared memory, and what each costs.

`kernels/conv/patch` explains the terms. Times count the cycles of one multiprocessor.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ck_jax._fusion.dtypes import bits
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.conv.stencil import Stencil, tile_count
from ck_jax._plan.gemm.units import Unit
from ck_jax._plan.sizes import ceil_div, typical

_MOST_COLUMNS = 64  # of a block
_MOST_SUMS = 80  # of a lane
_MOST_WAVES = 8
_OTHER_REGISTERS = 56
_REGISTER_FILE = 65536
_WINDOWS = (32, 64, 128, 256, 512)  # that a tile aims at
_BYTES_PER_CYCLE = 18  # a multiprocessor's share of an H200's memory


class Layout(NamedTuple):
    """That of a `Patch`."""

    depth: int
    height: int
    width: int
    planes: int
    groups: int
    channels: int
    padded: int
    pitch: int

    def bytes(self, element: int) -> int:
        line = ceil_div(self.width, self.planes) * self.planes
        return _aligned((self.depth * self.height * line + 1) * self.pitch * element)

    def filling(self, element: int) -> float:
        """The instructions of a thread that would fill it alone."""
        chunk = math.gcd(self.padded, 16 // element)
        loads = ceil_div(min(self.channels, chunk), math.gcd(self.channels, chunk))
        pixels = self.depth * self.height * self.width
        return pixels * self.groups * self.padded / chunk * (24 + 4 * loads)


@dataclass(frozen=True)
class PatchTiling:
    """What the two kernels have in common."""

    problem: ConvProblem
    arch: Architecture
    unit: Unit
    axes: tuple[Stencil, ...]
    groups: int  # of a block
    columns: int  # of a block, in each group
    bands: int
    waves: int

    @property
    def threads(self) -> int:
        return self.waves * self.arch.wave_size

    @property
    def slabs(self) -> int:
        return typical(self.problem.gemm.n) // (self.groups * self.columns)

    @property
    def across(self) -> int:
        return ceil_div(self.columns, self.unit.columns)

    @property
    def element(self) -> int:
        return bits(self.unit.a) // 8

    @property
    def windows(self) -> int:
        return math.prod(axis.tile // axis.up for axis in self.axes)

    @property
    def sums(self) -> int:
        """Those of a lane, in one group."""
        return self.bands * self.across * self.unit.rows * self.unit.columns // self.arch.wave_size

    @property
    def layouts(self) -> dict[str, Layout]:
        raise NotImplementedError

    @property
    def constants(self) -> dict[str, int]:
        """Those that only one kernel reads."""
        return {}

    @cached_property
    def shared_bytes(self) -> int:
        return sum(layout.bytes(self.element) for layout in self.layouts.values())

    @property
    def resident(self) -> int:
        """How many blocks a multiprocessor holds."""
        by_registers = _REGISTER_FILE // (self.sums + _OTHER_REGISTERS) // 128 * 4 // self.waves
        return max(min(self.arch.shared_bytes // (self.shared_bytes + 1024), by_registers), 1)

    @property
    def _multiplying(self) -> float:
        """A tile's time once its patches are there."""
        raise NotImplementedError

    @cached_property
    def time(self) -> float:
        layouts = self.layouts.values()
        filling = sum(layout.filling(self.element) for layout in layouts) / 128
        # A tile's own time on the multiprocessor, and the wait for memory that other blocks hide.
        busy = filling + self._multiplying
        waiting = 1500 + sum(layout.bytes(self.element) for layout in layouts) / _BYTES_PER_CYCLE
        tiles = typical(tile_count(self.problem, self.axes) * self.problem.gemm.batch_count)
        turns = ceil_div(tiles * self.slabs, self.arch.cores)
        resident = min(self.resident, turns)
        return turns * (busy * (1 + 4 / (resident * self.waves)) + waiting / resident)


@dataclass(frozen=True)
class WindowTiling(PatchTiling):
    """That of the forward pass or the image gradient, whose waves share out a tile's windows."""

    @cached_property
    def image(self) -> Layout:
        channels, _ = group_shape(self.problem)
        piece = min(self.unit.k_per_lane, 16 // self.element, 1 << (channels - 1).bit_length())
        padded = ceil_div(channels, piece) * piece
        # The lanes that read together take up to 32 bytes from each of some neighbouring windows.
        run = math.gcd(padded, 32 // self.element) // math.gcd(self.axes[2].down, 2)
        pitch = _odd_multiple(self.groups * padded, max(run, math.gcd(padded, 16 // self.element)))
        depth, height, width = (axis.reach for axis in self.axes)
        return Layout(depth, height, width, 1, self.groups, channels, padded, pitch)

    @property
    def layouts(self) -> dict[str, Layout]:
        return {"Image": self.image}

    @property
    def sums(self) -> int:
        return self.groups * super().sums

    @property
    def store_run(self) -> int:
        return math.gcd(self.groups * self.columns, 8)

    @property
    def rows_at_once(self) -> int:
        """The pixels that a wave stores together."""
        lanes = self.groups * self.columns // self.store_run
        return min(self.arch.wave_size // lanes, self.unit.rows)

    @property
    def _classes(self) -> int:
        return math.prod(axis.up for axis in self.axes)

    @cached_property
    def constants(self) -> dict[str, int]:
        taps = math.prod(ceil_div(axis.taps, axis.up) for axis in self.axes)
        depth = ceil_div(taps * self.image.padded, self.unit.depth) * self.unit.depth
        return {
            "class_depth": depth,
            "weight_pitch": _odd_multiple(self._classes * depth, max(self.unit.depth, 8)),
            "slab_stride": _odd_multiple(self.groups * self.columns, 8),
            "store_run": self.store_run,
        }

    @cached_property
    def shared_bytes(self) -> int:
        sizes = self.constants
        piece = math.gcd(self.image.padded, self.unit.k_per_lane, 16 // self.element)
        weights = self.groups * self.columns * sizes["weight_pitch"] * self.element
        offsets = 4 * self._classes * sizes["class_depth"] // piece
        slabs = 4 * self.waves * self.unit.rows * sizes["slab_stride"]
        return self.image.bytes(self.element) + sum(map(_aligned, (weights, offsets, slabs)))

    @property
    def _multiplying(self) -> float:
        unit = self.unit
        steps = ceil_div(self.problem.taps * self.image.padded, unit.depth)
        lines = self.bands * unit.rows + self.across * unit.columns
        reading = steps * (self.groups * lines * unit.depth * self.element / 128 + 1)
        stores = self._classes * self.bands * ceil_div(unit.rows, self.rows_at_once)
        storing = stores * (30 + self.store_run * (2 + 3 * self.problem.gemm.epilogue_steps)) / 4
        shares = ceil_div(self.windows, self.bands * unit.rows)
        # An idle wave costs half as much as a busy one, since other blocks take some of its time.
        return (shares + ceil_div(shares, self.waves) * self.waves) / 2 * (reading + storing)


@dataclass(frozen=True)
class TapTiling(PatchTiling):
    """That of the weight gradient, whose waves share out the groups and their taps."""

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        def layout(sizes: Sequence[int], planes: int, channels: int) -> Layout:
            padded = _transposable(channels, self.unit)
            pitch = _odd_multiple(self.groups * padded, math.gcd(padded, 16 // self.element))
            depth, height, width = sizes
            return Layout(depth, height, width, planes, self.groups, channels, padded, pitch)

        reaches, channels = [axis.reach for axis in self.axes], self.problem.geometry.channels
        return {
            "Image": layout(reaches, self.axes[2].down, channels),
            "Cotangent": layout([axis.tile for axis in self.axes], 1, self.columns),
        }

    @property
    def _multiplying(self) -> float:
        unit = self.unit
        lines = self.bands * unit.rows + self.across * unit.columns
        step = lines * unit.depth * self.element / 128 + 4
        return ceil_div(self.windows, unit.depth) * self.waves * step


def group_shape(problem: ConvProblem) -> tuple[int, int]:
    """Returns the channels of a group in the patch, and its columns in the result."""
    shape = problem.geometry.channels, problem.features
    return shape[::-1] if problem.kind == "image_gradient" else shape


def tilings(
    problem: ConvProblem, arch: Architecture, unit: Unit, axes: Sequence[Stencil]
) -> Iterator[PatchTiling]:
    """Yields those that fit in shared memory and in registers."""
    channels, group_columns = group_shape(problem)
    slabs = [(1, n) for n in _divisors(group_columns, _MOST_COLUMNS)]
    slabs += [(n, group_columns) for n in _divisors(problem.geometry.groups, 8)[1:]]
    slabs = [slab for slab in slabs if math.prod(slab) <= _MOST_COLUMNS]
    for tile, (groups, columns) in itertools.product(_tiles(axes), slabs[-3:]):
        common = (problem, arch, unit, tile, groups, columns)
        found: list[PatchTiling]
        if problem.kind == "weight_gradient":
            bands = ceil_div(problem.taps * _transposable(channels, unit), unit.rows)
            shares = {ceil_div(bands, n) for n in range(1, _MOST_WAVES // groups + 1)}
            found = [TapTiling(*common, n, groups * ceil_div(bands, n)) for n in sorted(shares)]
        else:
            ways = (WindowTiling(*common, *way) for way in itertools.product((1, 2, 4), (4, 8)))
            found = [tiling for tiling in ways if tiling.rows_at_once]
        yield from (
            t for t in found if t.sums <= _MOST_SUMS and t.shared_bytes <= arch.shared_bytes
        )


def _tiles(axes: Sequence[Stencil]) -> list[tuple[Stencil, ...]]:
    """Returns boxes of about each of `_WINDOWS`, which cut every axis evenly."""
    found = []
    for windows, wide, deep in itertools.product(_WINDOWS, (8, 16, 32), (1, 4)):
        box = {}
        for i, most in ((2, wide), (0, deep), (1, windows)):
            axis = axes[i]
            box[i] = axis.split(ceil_div(axis.length, max(min(most, windows), 1) * axis.up))
            windows //= box[i].tile // axis.up
        found.append((box[0], box[1], box[2]))
    return list(dict.fromkeys(found))


def _transposable(channels: int, unit: Unit) -> int:
    """Pads channels to the 16 bytes that NVIDIA's transposing loads take of a pixel."""
    run = 8 if unit.kind == "mma_sync" and bits(unit.a) == 16 else 1
    return ceil_div(channels, run) * run


def _divisors(n: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, most + 1) if n % divisor == 0]


def _odd_multiple(length: int, run: int) -> int:
    """Pads a row so that the same runs of neighbouring rows lie in different banks."""
    return (ceil_div(length, run) | 1) * run


def _aligned(size: int) -> int:
    return ceil_div(size, 16) * 16
