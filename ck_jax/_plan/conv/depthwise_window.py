"""The shapes that a thread's window can take in a depthwise convolution, and what each costs.

`kernels/conv/depthwise/window.h` explains the terms. Times count the instructions that one thread
could issue meanwhile, for each output.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ck_jax._fusion.dtypes import bits
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.conv.stencil import Stencil
from ck_jax._plan.gemm.problem import Matrix
from ck_jax._plan.sizes import ceil_div, typical

_REGISTER_FILE = 65536
_MOST_REGISTERS = 240
_OTHER_REGISTERS = 32  # for addresses, bounds and the epilogue's arithmetic
_WIDEST_LINE = 8
_INSTRUCTIONS_PER_BYTE = 7  # an H200 issues 30 of them for each 4.2 bytes that it streams
_BYTES_IN_FLIGHT = 24 * 1024  # that a multiprocessor needs for that


@dataclass(frozen=True)
class Window:
    problem: ConvProblem
    depth: Stencil
    height: Stencil  # its tile is one turn's
    width: Stencil
    run: int
    lookahead: int = 0

    @property
    def step(self) -> int:
        return self.height.tile

    @property
    def vectors(self) -> int:
        """The runs of a pixel's channels."""
        return self.problem.geometry.groups // self.run

    @property
    def _outputs(self) -> int:
        """The pixels that a turn finishes."""
        return self.depth.tile * self.step * self.width.tile

    @property
    def _inputs(self) -> int:
        """The pixels that it reads."""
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
    def resident_threads(self) -> int:
        """Those of a multiprocessor, whose four quarters each hold whole waves of 32."""
        return min(_REGISTER_FILE // (ceil_div(self.registers, 8) * 8) // 128, 8) * 128

    @cached_property
    def time(self) -> float:
        gemm, (read, written) = self.problem.gemm, self._streamed
        axes = (self.depth, self.height, self.width)
        taps = math.prod(axis.taps / axis.up for axis in axes)
        if self.problem.kind == "weight_gradient":
            each = taps + 1 + self.height.lag / self.step
        else:
            each = taps + 1 + 3 * gemm.epilogue_steps
        accesses = self._inputs + self._outputs * len(read + written)
        control = 20 + 3 * (self.height.lag + self.step)
        turn = self.run * (self._outputs * each + self._inputs) + 2 * accesses + control
        # Lanes beyond the edge take their time too, and so do lines in the last turn.
        covered = math.prod(axis.tiles * axis.tile / axis.length for axis in axes)
        computing = turn * covered / (self.run * self._outputs)

        scale = math.prod(axis.down / axis.up for axis in axes)
        bytes_read = scale * self._run_bytes(gemm.a) + sum(map(self._run_bytes, read))
        in_flight = bytes_read * self._outputs * self.resident_threads
        moved = (bytes_read + sum(map(self._run_bytes, written))) / self.run
        waiting = moved * _INSTRUCTIONS_PER_BYTE * max(_BYTES_IN_FLIGHT / in_flight, 1) ** 0.5
        # Few waves hide neither each other's waits nor their own.
        return math.hypot(computing, waiting) * (1 + 64 / self.resident_threads)


def windows(problem: ConvProblem, axes: Sequence[Stencil]) -> Iterator[Window]:
    """Yields those that fit in a thread's registers."""
    depth, height, width = axes
    gemm = problem.gemm
    alignment = math.gcd(typical(gemm.n), gemm.a.alignment)
    runs = [run for run in (1, 2, 4, 8) if alignment % run == 0]
    heights = dict.fromkeys(height.tiled(min(lines, height.length)) for lines in (1, 2, 4, 8))
    widths = dict.fromkeys(width.tiled(n + 1) for n in range(min(_WIDEST_LINE, width.length)))
    for run, lines, line in itertools.product(runs, heights, widths):
        window = Window(problem, depth, lines, line, run)
        if window.registers <= _MOST_REGISTERS:
            yield window
