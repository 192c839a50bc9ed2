"""Ranks the configurations of Hopper's GEMM kernel by a model of their time, in microseconds."""

from ck_jax._fusion.dtypes import bits
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.hopper_tiling import (
    STAGE_DEPTH_BYTES,
    Configuration,
    Tiling,
    configure,
    epilogue_length,
)
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.sizes import ceil_div, typical

# The time of one stage's products while every multiprocessor is busy.
_STEP = {
    Tiling(64, 256): 0.668,
    Tiling(128, 128): 0.674,
    Tiling(64, 192): 0.52,
    Tiling(64, 128): 0.347,
    Tiling(64, 96): 0.31,
    Tiling(64, 64): 0.27,
    Tiling(64, 192, consumers=3): 0.76,
    Tiling(64, 128, consumers=3): 0.51,
    Tiling(128, 192, ping_pong=True): 0.509,
    Tiling(128, 128, ping_pong=True): 0.35,
    Tiling(64, 128, ping_pong=True): 0.235,
    Tiling(64, 64, ping_pong=True): 0.2,
}
_IDLE_GAIN = 0.3  # the chip is limited by power, so idle multiprocessors speed up the others
_STORE = 0.95 / (128 * 256)  # for each element of a tile
_INSTRUCTION = 0.6e-3 / 128  # of the epilogue, for each element
_LAUNCH = 2.5
_MEMORY_BYTES = 2.9e6  # in a microsecond


def ranked_configurations(problem: GemmProblem, arch: Architecture) -> list[Configuration]:
    """Those that can run `problem`, fastest first."""
    candidates = [
        config
        for tiling in _STEP
        if _suits_types(problem, tiling)
        for splits in _splits(problem, arch, tiling)
        if (config := configure(problem, arch, tiling, splits))
    ]
    return sorted(candidates, key=lambda config: _time(problem, arch, config))


def _suits_types(problem: GemmProblem, tiling: Tiling) -> bool:
    """fp8 needs registers for a stage's own sums, and another warpgroup to multiply meanwhile."""
    if problem.spec.multiply != "float8":
        return True
    return not tiling.ping_pong and tiling.spare_registers >= tiling.width // 2 + 32


def _steps(problem: GemmProblem) -> int:
    width = 8 if problem.spec.multiply == "float8" else bits(problem.spec.multiply)
    return ceil_div(typical(problem.k) * width // 8, STAGE_DEPTH_BYTES)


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


def _time(problem: GemmProblem, arch: Architecture, config: Configuration) -> float:
    tiling, splits = config.tiling, config.splits
    tiles = _tiles(problem, tiling) * splits
    waves = ceil_div(tiles, arch.cores)
    pace = 1 - _IDLE_GAIN * min(1 - tiles / (waves * arch.cores), 0.7)
    products = ceil_div(_steps(problem), splits) * _STEP[tiling] * pace
    if config.stages < 4:
        products *= 1.1

    elements = tiling.tile_m * config.tile_n
    arithmetic = elements * _INSTRUCTION * epilogue_length(problem) * (splits == 1)
    stores = elements * _STORE * (1 + sum(config.staging.operand_sizes) / 2)
    if tiling.ping_pong:  # only the last tile's stores are not hidden, and half the warps make them
        time = waves * (max(products, stores) + arithmetic) + stores + arithmetic
    else:
        time = waves * (products + stores + arithmetic)
    if splits > 1:
        partial_bytes = 4 * tiles * tiling.tile_m * tiling.width
        time += _LAUNCH + 2 * partial_bytes / _MEMORY_BYTES
    return time
