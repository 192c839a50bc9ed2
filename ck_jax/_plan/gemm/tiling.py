"""The tilings that the portable GEMM can use for a problem, ranked by a short cost model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.dequantizing import dequantizes
from ck_jax._plan.gemm.groups import busy_row_tiles, tile_depth
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.gemm.units import Unit
from ck_jax._plan.sizes import ceil_div, typical
from ck_jax._programs.dtypes import SMALL_INTEGERS, bits

# Rows and columns of a block's accumulators. A pair of accumulators shares the columns.
_TILES = ((128, 128), (128, 64), (64, 128), (64, 64), (32, 128), (16, 128))
# Those of CDNA's interleaved loop. Rows come in small steps, so that some tile fills the chip.
_INTERLEAVED_TILES = (*((rows, 256) for rows in (256, 224, 192, 160, 128)), (256, 128), (128, 128))
GENERAL_TILE = (64, 64)  # of the plan whose source serves any shape

# Costs, in the time of one multiply-add on a matrix unit.
_LOAD_COST = 64  # of one value's way into shared memory
_EPILOGUE_COST = 128  # of one result
_PART_COST = 512  # of storing one partial sum and reading it again
_LAUNCH_COST = 10**7


@dataclass(frozen=True)
class WaveTiling:
    """How the waves of a block of the portable GEMM cover its tile, and how that is loaded."""

    m: int
    n: int  # of each accumulator
    k: int
    waves_m: int
    waves_n: int
    stages: int  # tiles of K in shared memory
    promotion_span: int  # values of K after which the unit's sums join the totals; 0 for never
    async_a: bool = False  # copied to shared memory past the registers
    async_b: bool = False
    blocks_per_core: int = 1  # the registers are capped so that this many fit
    is_interleaved: bool = False  # `StepOrder` in kernels/gemm/tiled/main_loop.h


def ranked_tilings(
    problem: GemmProblem, unit: Unit, arch: Architecture
) -> list[tuple[WaveTiling, int]]:
    """Tilings, each with its number of splits of K, best first."""
    tiles = list(_TILES)
    if _can_interleave(problem, unit, arch):
        tiles += [tile for tile in _INTERLEAVED_TILES if tile not in tiles]
    if unit.kind == "dpp" and unit.rows < 16:
        tiles.append((unit.rows, 4 * unit.columns * problem.spec.accumulators))
    found = [wave_tiling(problem, unit, arch, tile) for tile in tiles]
    options = [
        min(((one, s) for s in _splits(problem, one, arch)), key=lambda o: _cost(problem, arch, *o))
        for one in found
        if one
    ]
    return sorted(options, key=lambda option: _cost(problem, arch, *option))


def wave_tiling(
    problem: GemmProblem,
    unit: Unit,
    arch: Architecture,
    tile: tuple[int, int],
    *,
    any_shape: bool = False,
) -> WaveTiling | None:
    """The way to run a block tile of this size, unless it does not fit the unit or the chip."""
    if tile in _INTERLEAVED_TILES and _can_interleave(problem, unit, arch):
        return _interleaved_tiling(problem, unit, arch, tile)
    spec = problem.spec
    rows, columns = tile[0], tile[1] // spec.accumulators
    may_copy = arch.vendor == "nvidia" and not any_shape
    async_a = may_copy and _can_copy(problem.a, unit.a, not spec.transpose_a)
    async_b = may_copy and _can_copy(problem.b[0], unit.b, spec.transpose_b)
    async_b &= not dequantizes(spec)

    depth = _depth(unit, arch)
    span = 0
    if spec.sum_blocks or unit.drops_low_bits:
        span = math.gcd(depth, *spec.sum_blocks)

    # The fewest waves whose lanes can hold the sums. They hold twice as many where tiles in flight
    # need few registers: int8 weights at 4096^3 then took 441 us on an H100, and otherwise 546.
    b = problem.b[0]
    held_bits = bits(b.dtype) * (2 if span or spec.gating else 1)
    is_light = async_a and (async_b or (b.is_aligned and held_bits <= bits(unit.b)))
    is_light &= not dequantizes(spec)
    capacities = {4: 128 if is_light and unit.kind == "mma_sync" else 64, 8: 64}
    words = tile[0] * tile[1] * bits(spec.accumulate) // 32 * (2 if span else 1) // arch.wave_size
    waves = next((waves for waves, each in capacities.items() if words <= waves * each), 0)
    grid = min(
        _wave_grids(rows, columns, waves, unit),
        key=lambda grid: rows / grid[0] + tile[1] / grid[1],  # what each wave reads
        default=None,
    )
    stage = stage_bytes(problem, unit, rows, columns, depth, span)
    if grid is None or stage > arch.shared_bytes:
        return None

    # Leave room for a second block, whose products hide this one's barriers and epilogue.
    room = arch.shared_bytes // (1 if waves * arch.wave_size > 256 else 2) // stage
    stages = min(max(room, 2), 3) if async_a or async_b else min(max(room, 1), 2)
    if stages * stage > arch.shared_bytes:
        return None
    resident = 2 if unit.kind == "mfma" and waves == 4 else 1
    return WaveTiling(rows, columns, depth, *grid, stages, span, async_a, async_b, resident)


def _interleaved_tiling(
    problem: GemmProblem, unit: Unit, arch: Architecture, tile: tuple[int, int]
) -> WaveTiling:
    """Four waves, one on each SIMD, where each has 256 registers for its sums and 256 more."""
    spec = problem.spec
    direct_a = arch.family == "cdna4" and _can_copy(problem.a, unit.a, not spec.transpose_a)
    direct_b = arch.family == "cdna4" and _can_copy(problem.b[0], unit.b, spec.transpose_b)
    return WaveTiling(
        m=tile[0],
        n=tile[1] // spec.accumulators,
        k=_depth(unit, arch),
        waves_m=2,
        waves_n=2,
        stages=2 if direct_a or direct_b else 1,
        promotion_span=0,
        async_a=direct_a,
        async_b=direct_b,
        blocks_per_core=2 if tile == (128, 128) else 1,
        is_interleaved=True,
    )


def has_32_bit_offsets(problem: GemmProblem, arch: Architecture) -> bool:
    """Whether 32 bits hold the distances within a tile, which has at most 256 rows.

    AMD's buffer loads count them in bytes, and in 31 bits. Gathered rows, and windows, may lie
    anywhere.
    """

    def is_near(side: str, matrix: Matrix) -> bool:
        spans_all = problem.spec.gathers == side or problem.windowing
        reach = matrix.row_stride * (matrix.rows if spans_all else 256)
        unit = ceil_div(bits(matrix.dtype), 8) if arch.vendor == "amd" else 1
        return isinstance(reach, int) and reach * unit < 2**31

    return is_near("a", problem.a) and is_near("b", problem.b[0])


def stage_bytes(problem: GemmProblem, unit: Unit, m: int, n: int, k: int, span: int) -> int:
    """The shared memory for one tile of K."""
    spec = problem.spec
    if spec.transpose_a:
        m = 1 << (m - 1).bit_length()  # `padded_lines` in kernels/gemm/tiled/tile_walk.h
    sides = (m, *[n] * spec.accumulators)
    size = sum(sides) * k * bits(unit.a) // 8
    if spec.sum_blocks:
        size += sum(16 * ceil_div(k // span * side * bits(spec.accumulate), 128) for side in sides)
    return size


def _depth(unit: Unit, arch: Architecture) -> int:
    """The values of K in a tile: a whole cache line of them, as a rule."""
    if unit.kind == "multiply_add":
        return 16  # each value takes an instruction of its own, so the loop is long already
    # Where shared memory is short, two blocks would not fit with their two or three stages each.
    is_short = arch.vendor == "nvidia" and arch.shared_bytes < 128 * 1024
    return (512 if is_short else 1024) // bits(unit.a)


def _can_interleave(problem: GemmProblem, unit: Unit, arch: Architecture) -> bool:
    """The interleaved loop needs buffer loads, and has no registers for float64 or scaled sums."""
    return (
        unit.kind == "mfma"
        and bits(unit.a) <= 32
        and not problem.is_scaled
        and has_32_bit_offsets(problem, arch)
        and _converts_cheaply(problem.a, unit.a)
        and _converts_cheaply(problem.b[0], unit.b)
    )


def _converts_cheaply(matrix: Matrix, dtype: str) -> bool:
    """Whether it is loaded in whole words, and takes few instructions to become `dtype`."""
    is_small_integer = matrix.dtype in SMALL_INTEGERS and bits(dtype) <= 16
    return matrix.is_aligned and (matrix.dtype == dtype or is_small_integer)


def _can_copy(matrix: Matrix, dtype: str, is_k_major: bool) -> bool:
    """Whether tiles can go straight to shared memory. Only 16-bit fragments can be transposed."""
    return matrix.dtype == dtype and matrix.is_aligned and (is_k_major or bits(dtype) == 16)


def _wave_grids(rows: int, columns: int, waves: int, unit: Unit) -> Iterator[tuple[int, int]]:
    # NVIDIA's fragments of B are loaded two at a time.
    strip = unit.columns * (2 if unit.kind == "mma_sync" else 1)
    for waves_m in (1, 2, 4, 8):
        waves_n = waves // waves_m
        if waves_n and rows % (waves_m * unit.rows) == 0 and columns % (waves_n * strip) == 0:
            yield waves_m, waves_n


def _blocks(problem: GemmProblem, tiling: WaveTiling) -> int:
    tiles = busy_row_tiles(problem, tiling.m) * ceil_div(problem.n, tiling.n)
    return typical(problem.batch_count * tiles)


def _splits(problem: GemmProblem, tiling: WaveTiling, arch: Architecture) -> set[int]:
    """The numbers of splits worth costing: none, and enough to give each core one block or two."""
    if problem.spec.split_k:
        return {problem.spec.split_k}
    most = tile_depth(problem) // (4 * tiling.k)
    fills = (resident * arch.cores // _blocks(problem, tiling) for resident in (0, 1, 2))
    return {max(min(fill, most), 1) for fill in fills}


def _cost(problem: GemmProblem, arch: Architecture, tiling: WaveTiling, splits: int) -> float:
    """The time of the busiest core."""
    count = problem.spec.accumulators
    rows, columns = tiling.m, tiling.n * count
    depth = tile_depth(problem) / splits
    # Where one block fills a core, no other's products hide its first loads and its epilogue.
    ends = _EPILOGUE_COST * (2 if tiling.is_interleaved and tiling.blocks_per_core == 1 else 1)
    block = rows * columns * (depth + ends) + _LOAD_COST * (rows + columns) * depth
    # A small block that has a core to itself leaves it idle at every barrier.
    alone = 1 if tiling.is_interleaved or tiling.waves_m * tiling.waves_n == 8 else 1.5
    cost = block * max(ceil_div(_blocks(problem, tiling) * splits, arch.cores), alone)
    if splits > 1:
        parts = typical(problem.batch_count * problem.m * problem.n) * count * splits
        cost += _LAUNCH_COST + _PART_COST * parts / arch.cores
    return cost
