"""Ranks the configurations of Hopper's GEMM kernel by a model of their time, in microseconds."""

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.hopper_tiling import (
    STAGE_DEPTH_BYTES,
    Configuration,
    Tiling,
    configure,
    depth_bytes,
)
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.sizes import ceil_div, typical

TILINGS = (
    *(Tiling(64, width) for width in (256, 224, 192, 160, 128, 96, 64)),
    *(Tiling(128, width) for width in (160, 128)),
    *(Tiling(64, width, consumers=3) for width in (192, 128)),
    *(Tiling(128, width, ping_pong=True) for width in (192, 128)),
    *(Tiling(64, width, ping_pong=True) for width in (128, 64)),
)

# Fitted on an H100 SXM to bfloat16 products of random data. The first three are for one element of
# a tile: a stage's products, its store, and one instruction of its epilogue.
_PRODUCTS = 0.66 / (128 * 256)
_STORE = 1.0 / (128 * 256)
_INSTRUCTION = 0.6e-3 / 128
_IDLE_GAIN = 0.3  # the chip is limited by power, so idle multiprocessors speed up the others
LAUNCH = 2.0
_CACHE_BYTES = 40e6
# Bytes in a microsecond: from memory, from the L2 to all blocks, and to one.
_MEMORY_RATE = 2.9e6
_CACHE_RATE = 9.5e6
_BLOCK_RATE = 110e3


def ranked_configurations(problem: GemmProblem, arch: Architecture) -> list[Configuration]:
    """Those that can run `problem`, fastest first."""
    candidates = [
        config
        for tiling in tilings(problem)
        for splits in _splits(problem, arch, tiling)
        if (config := configure(problem, arch, tiling, splits))
    ]
    return sorted(candidates, key=lambda config: time(problem, arch, config))


def least_time(problem: GemmProblem, arch: Architecture) -> float:
    """That of the products alone, with nothing lost to edges, waves or launches."""
    elements = typical(problem.batch_count * problem.m * problem.n) * problem.spec.accumulators
    return elements * depth_bytes(problem) / STAGE_DEPTH_BYTES * _PRODUCTS / arch.cores


def is_near_peak(problem: GemmProblem, arch: Architecture, estimate: float) -> bool:
    """Whether a plan that takes so long loses so little that no other kernel can gain much."""
    return least_time(problem, arch) >= 0.925 * (estimate + 2 * LAUNCH)


def tilings(problem: GemmProblem) -> list[Tiling]:
    """fp8 needs registers for a stage's own sums, and another warpgroup to multiply meanwhile."""
    if problem.spec.multiply != "float8":
        return list(TILINGS)
    return [t for t in TILINGS if not t.ping_pong and t.spare_registers >= t.width // 2 + 32]


def _steps(problem: GemmProblem) -> int:
    return ceil_div(depth_bytes(problem), STAGE_DEPTH_BYTES)


def _tiles(problem: GemmProblem, tiling: Tiling) -> int:
    down = ceil_div(typical(problem.m), tiling.tile_m)
    across = ceil_div(typical(problem.n) * problem.spec.accumulators, tiling.width)
    return typical(problem.batch_count) * down * across


def _splits(problem: GemmProblem, arch: Architecture, tiling: Tiling) -> list[int]:
    """No split, and those that come closest to filling one to four waves."""
    if problem.spec.split_k:
        return [min(problem.spec.split_k, _steps(problem))]
    filling = {waves * arch.cores // _tiles(problem, tiling) for waves in range(1, 5)}
    return [1, *sorted(splits for splits in filling if 1 < splits <= _steps(problem) // 4)]


def time(problem: GemmProblem, arch: Architecture, config: Configuration) -> float:
    tiling, splits = config.tiling, config.splits
    tiles = _tiles(problem, tiling) * splits
    steps = ceil_div(_steps(problem), splits)
    elements = tiling.tile_m * config.tile_n
    arithmetic = elements * _INSTRUCTION * config.epilogue_length
    stores = elements * _STORE * (1 + sum(config.staging.operand_sizes))

    def wave(busy: int) -> float:
        loop = steps * _step_time(problem, arch, config, busy)
        if not tiling.ping_pong:
            return loop + stores + arithmetic
        # Products hide the stores, but little of the arithmetic, which slows them down.
        return max(loop, stores) + max(0.85 * arithmetic - 4 * elements * _INSTRUCTION, 0)

    full, last = divmod(tiles - 1, arch.cores)
    total = full * wave(arch.cores) + wave(last + 1) + tiling.ping_pong * (stores + arithmetic)
    total = max(total, _factor_bytes(problem) / _MEMORY_RATE + 0.1 * total)
    if splits > 1:
        partial_bytes = 4 * tiles * tiling.tile_m * tiling.width
        trips = 1.4 if partial_bytes <= _CACHE_BYTES else 3.0  # they are written, then read
        total += LAUNCH + trips * partial_bytes / _MEMORY_RATE
    return total


def _step_time(problem: GemmProblem, arch: Architecture, config: Configuration, busy: int) -> float:
    """A stage waits for its products or its loads. Tiles under 128 x 256 are bound by the L2."""
    tiling = config.tiling
    products = tiling.tile_m * tiling.width * _PRODUCTS
    products *= 1 - _IDLE_GAIN * min(1 - busy / arch.cores, 0.7)

    loads = tiling.stage_bytes * max(busy / _CACHE_RATE, 1 / _BLOCK_RATE)
    loads *= 0.85 if config.cluster > 1 else 1
    misses = 0.07 if config.band_rows == 1 else 0.13
    loads *= 1 + misses * min(_factor_bytes(problem) / 150e6, 1)
    has_half_lines = tiling.width % 64 and not problem.spec.transpose_b
    loads *= 1.1 if has_half_lines else 1

    # Each of these cost 3 to 4% even where the products take longer than the loads.
    shares_smaller = config.cluster_m > 1 and tiling.tile_m > tiling.width
    is_hindered = has_half_lines or shares_smaller or config.stages < 4
    return max(products, loads) * (1.035 if is_hindered else 1)


def _factor_bytes(problem: GemmProblem) -> int:
    sides = typical(problem.m) + typical(problem.n) * problem.spec.accumulators
    return typical(problem.batch_count) * sides * depth_bytes(problem)
