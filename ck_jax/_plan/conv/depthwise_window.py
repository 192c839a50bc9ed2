"""The shapes that a thread's window can take in a depthwise convolution, and what each costs.

`kernels/conv/depthwise/window.h` explains the terms. Times count the cycles of one multiprocessor.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.conv.stencil import Stencil, tile_count
from ck_jax._plan.gemm.problem import Matrix
from ck_jax._plan.sizes import ceil_div, round_up, typical
from ck_jax._programs.dtypes import bits

_WAVES = 4  # of a block
_SECTOR_BYTES = 32
_QUARTER_REGISTERS = 512  # of a lane, which the waves on a quarter of a multiprocessor share
_MOST_REGISTERS = 224
_OTHER_REGISTERS = 32  # for addresses, bounds and the epilogue's arithmetic
_WIDEST_LINE = 8
_LONGEST_WALK = 128  # lines of a tile. Longer ones save next to nothing, and finish unevenly
_CUTS = (1, 2, 3, 4, 8, 16)  # of the longest walk, into shorter ones

# Fitted to an H200's times for windows of 4, 3x3 and 7x7 taps.
_MULTIPLY_ADD = 1.35  # its three operands often meet in the registers' two banks
_GUARDED = 1.5  # a weight gradient's sums, where the last tile of a line is not whole
_BYTES_PER_CYCLE = 16
_LATENCY = 1100


@dataclass(frozen=True)
class SlidingWindow:
    """The pixels that a thread keeps in registers as it moves down the image, a turn at a time."""

    problem: ConvProblem
    arch: Architecture
    depth: Stencil
    height: Stencil  # its tile is one turn's
    width: Stencil
    run: int  # the channels of a thread

    @property
    def step(self) -> int:
        return self.height.tile

    @property
    def vectors(self) -> int:
        """How many vectors of `run` channels a pixel has."""
        return self.problem.geometry.groups // self.run

    @property
    def _outputs(self) -> int:
        """The pixels that a turn finishes."""
        return self.depth.tile * self.step * self.width.tile

    @property
    def _inputs(self) -> int:
        """The pixels that a turn reads."""
        lines = self.step // self.height.up * self.height.down
        return self.depth.reach * lines * self.width.reach

    @cached_property
    def _streamed(self) -> tuple[list[Matrix], list[Matrix]]:
        """The matrices that are read, and those that are written, at each output."""
        gemm = self.problem.gemm
        if self.problem.kind == "weight_gradient":
            return [gemm.b[0]], []
        read, written = ([m for m in ms if m.rows != 1] for ms in (gemm.operands, gemm.results))
        return read, written

    def _run_bytes(self, matrix: Matrix) -> int:
        return self.run * bits(matrix.dtype) // 8

    @cached_property
    def registers(self) -> int:
        gemm, (read, written) = self.problem.gemm, self._streamed
        held = (self.height.lag + self.step) * self.depth.tile * self.width.tile
        values = self.problem.taps + held + self._inputs
        if self.problem.kind != "weight_gradient":
            values += len(gemm.operands) + len(gemm.results) - len(read) - len(written)
        stored = self._inputs * ceil_div(self._run_bytes(gemm.a), 4)
        stored += self._outputs * sum(ceil_div(self._run_bytes(matrix), 4) for matrix in read)
        return values * self.run * bits(gemm.spec.accumulate) // 32 + stored + _OTHER_REGISTERS

    @property
    def resident(self) -> int:
        """The blocks of a multiprocessor, each with a wave on each of its four quarters."""
        return min(_QUARTER_REGISTERS // round_up(self.registers, 8), 8)

    @property
    def threads(self) -> int:
        return _WAVES * self.arch.wave_size

    def lanes(self, tiles: int) -> int:
        """Returns the threads of a team. Few are idle, and a team reads whole pairs of sectors."""
        run_bytes = self._run_bytes(self.problem.gemm.a)

        def merit(lanes: int) -> tuple[float, int, int]:
            busy = self.vectors * tiles / (self._blocks(tiles, lanes) * self.threads)
            is_whole = lanes == self.vectors or lanes * run_bytes >= 2 * _SECTOR_BYTES
            return round(busy if is_whole else 0.8 * busy, 1), math.gcd(lanes, 32), -lanes

        return max(self._teams, key=merit)

    @cached_property
    def _teams(self) -> list[int]:
        """The sizes of teams that start at a sector, and divide the channels or the block."""
        vectors, run_bytes = self.vectors, self._run_bytes(self.problem.gemm.a)
        sizes = (
            n
            for n in range(1, min(vectors, self.threads) + 1)
            if not vectors % n or not self.threads % n
        )
        return [n for n in sizes if n == vectors or n * run_bytes % _SECTOR_BYTES == 0]

    def _blocks(self, tiles: int, lanes: int) -> int:
        return ceil_div(self.vectors, lanes) * ceil_div(tiles, self.threads // lanes)

    @cached_property
    def walk(self) -> Stencil:
        """The height, cut into tiles. More fill the chip, but each reads some lines again."""
        height = self.height
        fewest = ceil_div(height.length, _LONGEST_WALK)
        return min((height.split(fewest * n) for n in _CUTS), key=self._time)

    @cached_property
    def time(self) -> float:
        return self._time(self.walk)

    @cached_property
    def _turn(self) -> tuple[float, float, float]:
        """A block's cycles in one turn: to read its inputs, to sum, and to move its bytes."""
        gemm, (read, written) = self.problem.gemm, self._streamed
        axes = (self.depth, self.height, self.width)
        each = _MULTIPLY_ADD * math.prod(axis.taps / axis.up for axis in axes) + 1
        if self.problem.kind == "weight_gradient":
            each += self.height.lag / self.step
            each *= _GUARDED if self.width.length % self.width.tile else 1
        else:
            each += 3 * gemm.epilogue_steps
        reading = self._inputs * (self.run + 3) + 20 + 6 * (self.height.lag + self.step)
        summing = self._outputs * (self.run * each + 2 * len(read + written))
        scale = math.prod(axis.down / axis.up for axis in axes)
        moved = scale * self._run_bytes(gemm.a) + sum(map(self._run_bytes, read + written))
        return reading, summing, _WAVES * 32 * self._outputs * moved / _BYTES_PER_CYCLE

    def _time(self, walk: Stencil) -> float:
        tiles = typical(tile_count(self.problem, (self.depth, walk, self.width)))
        blocks = self._blocks(tiles, self.lanes(tiles)) * typical(self.problem.gemm.batch_count)
        blocks = ceil_div(blocks, self.arch.cores)
        turns = ceil_div(walk.tile + walk.lag, self.step)
        busy = walk.tile / self.step / turns
        reading, summing, moving = self._turn

        def together(blocks: int) -> float:
            # A turn waits for the loads of the one before. The three limits overlap in part.
            turn = math.hypot(_LATENCY, blocks * (reading + busy * summing), blocks * busy * moving)
            return turns * turn + _LATENCY + blocks * 4 * self.problem.taps * self.run

        full, rest = divmod(blocks, self.resident)
        return full * together(self.resident) + (together(rest) if rest else 0)


def sliding_windows(
    problem: ConvProblem, arch: Architecture, axes: Sequence[Stencil]
) -> Iterator[SlidingWindow]:
    """Yields the windows that fit in a thread's registers."""
    depth, height, width = axes
    gemm = problem.gemm
    alignment = math.gcd(typical(gemm.n), gemm.a.alignment)
    runs = [run for run in (1, 2, 4, 8) if alignment % run == 0]
    heights = dict.fromkeys(height.tiled(min(lines, height.length)) for lines in (1, 2, 4, 8))
    widths = dict.fromkeys(width.tiled(n + 1) for n in range(min(_WIDEST_LINE, width.length)))
    for run, lines, line in itertools.product(runs, heights, widths):
        window = SlidingWindow(problem, arch, depth, lines, line, run)
        if window.registers <= _MOST_REGISTERS:
            yield window
