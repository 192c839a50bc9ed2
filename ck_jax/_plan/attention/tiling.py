"""The tilings of the portable attention kernels, ranked by what fits the registers.

A *line* is one query or one key. A block owns some lines of one side, and walks over the other's
in tiles.
"""

import itertools
from dataclasses import dataclass

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.gemm.units import Unit
from ck_jax._plan.sizes import round_up
from ck_jax._programs.dtypes import bits

WAVES = 4

_MOST_TRIES = 3
_REGISTERS = 250  # of a lane. CDNA has twice as many, but then only one wave on each SIMD
_ADDRESS_REGISTERS = 52  # and all else that is not counted
_WHOLE_DEPTH_REGISTERS = 52  # for RDNA 3's right operands, of which each lane holds all of k
_FUNCTION_REGISTERS = 8  # for each array that a function reads


@dataclass(frozen=True)
class Footprint:
    """What one kernel keeps in registers for each line that it owns."""

    own: tuple[int, ...]  # the widths of its left operands
    sums: tuple[int, ...]  # and of its accumulators
    tiles: int  # of scores, at once
    owns_keys: bool = False  # and walks over queries, rather than the reverse


@dataclass(frozen=True)
class LineTiling:
    """How many lines a block owns, and how many of the other side it takes at once."""

    bands: int  # of a unit's rows, for each wave
    lines: int  # of a tile in shared memory
    stages: int
    holds_own: bool  # or else a wave reads its own lines again for each tile

    def own_lines(self, unit: Unit) -> int:
        return WAVES * self.bands * unit.rows


def tilings(
    problem: AttentionProblem, footprint: Footprint, unit: Unit, arch: Architecture
) -> list[LineTiling]:
    """The best few that should fit the registers, and then the one that needs the fewest.

    There is none if no tile fits shared memory.
    """
    length = problem.n if footprint.owns_keys else problem.m
    is_plain = unit.kind == "multiply_add"
    most_rows = min(16 if is_plain else 32, 2 * (length - 1) // WAVES)
    bands = [n for n in (4, 2) if n * unit.rows <= most_rows]
    most_lines = 32 if is_plain or unit.k_per_lane == 1 else 64  # their loops unroll to long code
    # Leave room for a second block, whose products hide this one's softmax.
    room = arch.shared_bytes // (1 if arch.vendor == "nvidia" else 2)
    found = []
    for holds_own, count, lines in itertools.product((True, False), (*bands, 1), (64, 32, 16)):
        stage = stage_bytes(problem, footprint, lines)
        is_too_short = lines < unit.depth or (lines < 32 and count > 1 and not is_plain)
        if not is_too_short and lines <= most_lines and stage <= arch.shared_bytes:
            found.append(LineTiling(count, lines, 2 if 2 * stage <= room else 1, holds_own))
    fitting = [x for x in found[:-1] if _registers(problem, footprint, unit, arch, x) <= _REGISTERS]
    return fitting[:_MOST_TRIES] + found[-1:]


def stage_bytes(problem: AttentionProblem, footprint: Footprint, lines: int) -> int:
    """As `kernels/attention/tiled/stream.h` lays a stage out."""
    size = bits(problem.q.dtype) // 8
    widths = (_padded(width) * size for width in (problem.head_dim, problem.value_dim))
    statistics = 3 * bits(problem.accumulate) // 8 if footprint.owns_keys else 0
    return lines * (sum(n if n == 64 else round_up(n, 128) for n in widths) + statistics)


def _padded(width: int) -> int:
    return round_up(width, 32)


def _registers(
    problem: AttentionProblem,
    footprint: Footprint,
    unit: Unit,
    arch: Architecture,
    tiling: LineTiling,
) -> float:
    rows, narrow, wide = tiling.bands * unit.rows, bits(unit.a) / 32, bits(problem.accumulate) / 32
    copies = arch.wave_size * unit.k_per_lane / (unit.rows * unit.depth)  # of a left operand
    own = sum(map(_padded, footprint.own)) * narrow * max(copies, 1) * tiling.holds_own
    sums = (sum(map(_padded, footprint.sums)) + footprint.tiles * tiling.lines) * wide
    # A backward rounds one tile beside the others.
    sums += (footprint.tiles - 1) * tiling.lines * narrow
    is_async = arch.vendor == "nvidia" and tiling.stages > 1 and problem.k.is_aligned
    in_flight = 0 if is_async else stage_bytes(problem, footprint, tiling.lines) / 4 / WAVES
    arrays = sum(map(len, problem.captured.values()))
    others = _ADDRESS_REGISTERS + _FUNCTION_REGISTERS * min(arrays, 6)
    others += _WHOLE_DEPTH_REGISTERS * (unit.kind == "wmma" and unit.k_per_lane == unit.depth)
    return (rows * (own + sums) + in_flight) / arch.wave_size + others
