"""The ways to cut a convolution into patches in shared memory, and what each costs.

`kernels/conv/patch` explains the terms. Times count the cycles of one multiprocessor, in each of
which it issues four instructions and moves 128 bytes of shared memory. On an H200 the two add up
more than they overlap.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.conv.stencil import Stencil, tile_count
from ck_jax._plan.gemm.units import Unit
from ck_jax._plan.sizes import ceil_div, typical
from ck_jax._programs.dtypes import bits

_MOST_COLUMNS = 64  # of a block
_MOST_ACCUMULATORS = 80  # of a lane
_MOST_WAVES = 8
_MOST_UNROLLED = 1280  # matrix instructions, and loads of their windows
_OTHER_REGISTERS = 56
_REGISTER_FILE = 65536
_WINDOWS = (32, 64, 128, 256, 512)  # that a tile aims at
_BYTES_PER_CYCLE = 16  # a multiprocessor's share of an H200's memory
_LATENCY = 1500
_TILE_CYCLES = 30  # in which a wave finds its place in a tile


class PatchLayout(NamedTuple):
    """How a `Patch` of the kernel lies in shared memory."""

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
        zeros = max(self.pitch * element, 16)
        return _aligned(self.depth * self.height * line * self.pitch * element + zeros)

    def load_cycles(self, element: int) -> float:
        """Returns the time to bring the patch from global memory."""
        chunk = math.gcd(self.padded, 16 // element)
        loads = ceil_div(min(self.channels, chunk), math.gcd(self.channels, chunk))
        chunks = self.groups * self.padded / chunk
        # Each pixel's part of a line of the cache takes a cycle, however short it is.
        lines = 1 if loads == 1 else 0
        return self.depth * self.height * self.width * (chunks * (6 + 6 * loads) / 128 + lines)


@dataclass(frozen=True)
class PatchTiling(ABC):
    """The part of a tiling that the forward's kernel and the weight gradient's share."""

    problem: ConvProblem
    arch: Architecture
    unit: Unit
    axes: tuple[Stencil, ...]
    groups: int  # of a block
    columns: int  # of a block, in each group
    bands: int
    waves: int

    @property
    @abstractmethod
    def layouts(self) -> dict[str, PatchLayout]: ...

    @property
    @abstractmethod
    def constants(self) -> dict[str, int]:
        """The compile-time constants that only this kernel reads."""

    @property
    @abstractmethod
    def _compute_cycles(self) -> float:
        """A tile's time once its patches are there."""

    @property
    def threads(self) -> int:
        return self.waves * self.arch.wave_size

    @property
    def slices(self) -> int:
        return typical(self.problem.gemm.n) // (self.groups * self.columns)

    @property
    def windows(self) -> int:
        return math.prod(axis.tile // axis.up for axis in self.axes)

    @property
    def accumulators(self) -> int:
        """How many accumulators a lane holds."""
        return self._products * self.unit.rows * self.unit.columns // self.arch.wave_size

    @cached_property
    def shared_bytes(self) -> int:
        return sum(layout.bytes(self._element_bytes) for layout in self.layouts.values())

    @property
    def resident(self) -> int:
        """How many blocks a multiprocessor holds."""
        by_registers = (
            _REGISTER_FILE // (self.accumulators + _OTHER_REGISTERS) // 128 * 4 // self.waves
        )
        return max(min(self.arch.shared_bytes // (self.shared_bytes + 1024), by_registers), 1)

    @cached_property
    def time(self) -> float:
        layouts, element = self.layouts.values(), self._element_bytes
        busy = _TILE_CYCLES * self.waves + self._compute_cycles
        busy += sum(layout.load_cycles(element) for layout in layouts)
        waiting = _LATENCY + sum(layout.bytes(element) for layout in layouts) / _BYTES_PER_CYCLE
        tiles = typical(tile_count(self.problem, self.axes) * self.problem.gemm.batch_count)
        turns = ceil_div(tiles * self.slices, self.arch.cores)
        # Other blocks hide one's wait for its patches, and other waves those for shared memory.
        resident = min(self.resident, turns)
        return turns * (busy * (1 + 3 / (resident * self.waves)) + waiting / resident)

    @property
    def _element_bytes(self) -> int:
        return bits(self.unit.a) // 8

    @property
    def _across(self) -> int:
        return ceil_div(self.columns, self.unit.columns)

    @property
    def _products(self) -> int:
        """The matrix instructions of a wave in one step."""
        return self.bands * self._across

    def _fragment_cycles(self, bands: float, across: float) -> float:
        """The time in which a wave reads and multiplies so many fragments of each factor."""
        lines = bands * self.unit.rows + across * self.unit.columns
        return lines * self.unit.depth * self._element_bytes / 128 + bands * across / 2

    def _pitch(self, padded: int) -> int:
        return _odd_multiple(self.groups * padded, math.gcd(padded, 16 // self._element_bytes))

    def _image(self, channels: int, padded: int) -> PatchLayout:
        pitch, (depth, height, width) = self._pitch(padded), (axis.reach for axis in self.axes)
        # Neighbouring taps of narrower pixels fill the banks between two windows.
        planes = self.axes[2].down if pitch * self._element_bytes >= 16 else 1
        return PatchLayout(depth, height, width, planes, self.groups, channels, padded, pitch)


@dataclass(frozen=True)
class WindowTiling(PatchTiling):
    """A tiling of the forward or the image gradient, whose waves share out a tile's windows."""

    @cached_property
    def layouts(self) -> dict[str, PatchLayout]:
        return {"Image": self._image(group_shape(self.problem)[0], self._padded)}

    @cached_property
    def constants(self) -> dict[str, int]:
        depth = self._classes * self._steps * self.unit.depth
        loads = self.groups * self.bands * 16 // math.gcd(self._padded * self._element_bytes, 16)
        # AMD's compiler would request all of those steps' fragments at once, and spill.
        most = _MOST_UNROLLED if self.arch.vendor == "nvidia" else 0
        return {
            "piece": self._piece,
            "unrolled_steps": max(most // (self._products + loads), 1),
            "weight_pitch": _odd_multiple(depth, max(self.unit.depth, 8)),
            "slab_stride": _odd_multiple(self.groups * self.columns, 8),
            "store_run": self._store_run,
        }

    @cached_property
    def shared_bytes(self) -> int:
        sizes = self.constants
        weights = self.groups * self.columns * sizes["weight_pitch"] * self._element_bytes
        offsets = 4 * self._steps * self.unit.depth // self._piece
        slabs = 4 * self.waves * self.unit.rows * sizes["slab_stride"]
        image = self.layouts["Image"].bytes(self._element_bytes)
        return image + sum(map(_aligned, (weights, offsets, slabs)))

    @property
    def rows_at_once(self) -> int:
        """The pixels that a wave stores together."""
        lanes = self.groups * self.columns // self._store_run
        return min(self.arch.wave_size // lanes, self.unit.rows)

    @property
    def _store_run(self) -> int:
        return math.gcd(self.groups * self.columns, 8)

    @property
    def _classes(self) -> int:
        return math.prod(axis.up for axis in self.axes)

    @property
    def _products(self) -> int:
        return self._classes * self.groups * super()._products

    @property
    def _piece(self) -> int:
        # NVIDIA's fragments have no two words of a row in neighbouring registers.
        widest = (4 if self.unit.kind == "mma_sync" else 16) // self._element_bytes
        return min(self.unit.k_per_lane, widest, _power_of_two(group_shape(self.problem)[0]))

    @cached_property
    def _padded(self) -> int:
        run = self._piece if self._classes == 1 else self.unit.depth
        return ceil_div(group_shape(self.problem)[0], run) * run

    @cached_property
    def _steps(self) -> int:
        pixels = math.prod(axis.window for axis in self.axes)
        return ceil_div(pixels * self._padded, self.unit.depth)

    @property
    def _compute_cycles(self) -> float:
        step = self.groups * self._fragment_cycles(self.bands, self._classes * self._across) + 1
        stores = self._classes * self.bands * ceil_div(self.unit.rows, self.rows_at_once)
        instructions = 40 + self._store_run * (2 + 3 * self.problem.gemm.epilogue_steps)
        storing = stores * (instructions / 4 + 2 * self._store_run + self.rows_at_once)
        shares = ceil_div(self.windows, self.bands * self.unit.rows)
        # An idle wave costs half as much as a busy one, since other blocks take some of its time.
        charged = (shares + ceil_div(shares, self.waves) * self.waves) / 2
        return charged * (self._steps * step + storing)


@dataclass(frozen=True)
class TapTiling(PatchTiling):
    """A tiling of the weight gradient, whose waves share out the groups and their taps."""

    @cached_property
    def layouts(self) -> dict[str, PatchLayout]:
        padded, joined = _tap_rows(self.problem, self.unit, self.axes[2])
        image = self._image(self.problem.geometry.channels, padded)
        columns = ceil_div(self.columns, _transposed_run(self.unit)) * _transposed_run(self.unit)
        depth, height, width = (axis.tile for axis in self.axes)
        cotangent = (depth, height, width, 1, self.groups, self.columns, columns)
        return {
            "Image": image._replace(width=ceil_div(image.width, joined) * joined),
            "Cotangent": PatchLayout(*cotangent, self._pitch(columns)),
        }

    @property
    def constants(self) -> dict[str, int]:
        _, joined = _tap_rows(self.problem, self.unit, self.axes[2])
        return {"line_taps": ceil_div(self.axes[2].taps, joined) * joined}

    @property
    def _compute_cycles(self) -> float:
        step = self._fragment_cycles(self.bands, self._across + self._across % 2) + 6
        return ceil_div(self.windows, self.unit.depth) * self.waves * step


def group_shape(problem: ConvProblem) -> tuple[int, int]:
    """Returns the channels of a group in the patch, and its columns in the result."""
    shape = problem.geometry.channels, problem.features
    return shape[::-1] if problem.kind == "image_gradient" else shape


def tilings(
    problem: ConvProblem, arch: Architecture, unit: Unit, axes: Sequence[Stencil]
) -> Iterator[PatchTiling]:
    """Yields the tilings that fit in shared memory and in registers."""
    _, group_columns = group_shape(problem)
    slices = [(1, n) for n in _divisors(group_columns, _MOST_COLUMNS)]
    slices += [(n, group_columns) for n in _divisors(problem.geometry.groups, _MOST_WAVES)[1:]]
    slices = [shape for shape in slices if math.prod(shape) <= _MOST_COLUMNS]
    padded, joined = _tap_rows(problem, unit, axes[2])
    taps = axes[0].taps * axes[1].taps * ceil_div(axes[2].taps, joined) * joined
    bands = ceil_div(taps * padded, unit.rows)
    for tile, (groups, columns) in itertools.product(_tiles(axes), slices[-3:]):
        common = (problem, arch, unit, tile, groups, columns)
        found: list[PatchTiling]
        if problem.kind == "weight_gradient":
            shares = {ceil_div(bands, n) for n in range(1, _MOST_WAVES // groups + 1)}
            found = [TapTiling(*common, n, groups * ceil_div(bands, n)) for n in sorted(shares)]
        else:
            ways = (WindowTiling(*common, *way) for way in itertools.product((1, 2, 4), (4, 8)))
            found = [tiling for tiling in ways if tiling.rows_at_once]
        yield from (
            t
            for t in found
            if t.accumulators <= _MOST_ACCUMULATORS and t.shared_bytes <= arch.shared_bytes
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


def _transposed_run(unit: Unit) -> int:
    """The values that a weight gradient reads at once. NVIDIA's transposing loads take 16 bytes."""
    return 8 if unit.kind == "mma_sync" and bits(unit.a) == 16 else 1


def _tap_rows(problem: ConvProblem, unit: Unit, width: Stencil) -> tuple[int, int]:
    """Returns a weight gradient's padded channels, and how many pixels it reads together.

    Several do where they fill a run that is aligned in every window.
    """
    run, channels = _transposed_run(unit), problem.geometry.channels
    joined = math.gcd(max(run // _power_of_two(channels), 1), width.down)
    if joined > 1 and problem.geometry.groups == 1:
        return run // joined, joined
    return ceil_div(channels, run) * run, 1


def _divisors(n: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, most + 1) if n % divisor == 0]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _odd_multiple(length: int, run: int) -> int:
    """Pads a row so that the same runs of neighbouring rows lie in different banks."""
    return (ceil_div(length, run) | 1) * run


def _aligned(size: int) -> int:
    return ceil_div(size, 16) * 16
