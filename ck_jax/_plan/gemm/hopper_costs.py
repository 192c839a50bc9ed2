"""A model of the time of Hopper's GEMM kernel, in microseconds.

It is fitted to bfloat16 products of random data, on an H100 SXM and an H200. Over 220 shapes of up
to about 100 us its error is 10%, and its first choice is 3% behind the best one on average.
"""

import math
from collections.abc import Callable

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.groups import used_groups
from ck_jax._plan.gemm.hopper_tiling import (
    STAGE_DEPTH_BYTES,
    Configuration,
    Division,
    WarpgroupTiling,
    depth_bytes,
    epilogue_length,
)
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.sizes import ceil_div, product, typical
from ck_jax._programs.dtypes import bits

LAUNCH = 2.1
_MEMORY_RATE = 2.9e6  # bytes in a microsecond

# For one element of a tile: a stage's products, its store, and one instruction of its epilogue.
_PRODUCTS = 0.6 / (128 * 256)
_STORE = 0.63 / (128 * 256)
_INSTRUCTION = 0.76e-3 / 128
_FETCH = 0.4 / (128 * 128)  # of one byte of an operand, where the lanes must do that
_IDLE_GAIN = 0.14  # idle multiprocessors speed up the others
_TILE = 0.3  # to fill and drain the products' pipeline, which ping-pong hides

# A stage's loads are limited by the L2, by one block's share of it, by TMA's rate of requests, and
# by their latency.
_CACHE_RATE = 17.6e6
_BLOCK_RATE = 177e3
_REQUEST = 0.25e-3  # for a row of a box that is one aligned cache line
_LATENCY = 0.34

# In a long run the chip is limited by its power, and the L2 is slower.
_SUSTAINED = 100.0
_SUSTAINED_CACHE_RATE = 9.5e6

_CLUSTER_START = 0.28
_CLUSTER_RATE = 38e3  # of the partial sums that a cluster's blocks exchange
_FINISH, _EACH_SPLIT = 0.9, 0.076  # of the launch that adds splits
_CACHE_BYTES = 40e6


class CostModel:
    """The times of one problem on one chip."""

    def __init__(self, problem: GemmProblem, arch: Architecture) -> None:
        self.problem, self.arch = problem, arch
        m, n, batch = map(typical, (problem.m, problem.n, problem.batch_count))
        self._depth_bytes = depth_bytes(problem)
        lines = m + n * problem.spec.accumulators * used_groups(problem)
        self._factor_bytes = batch * lines * self._depth_bytes
        if problem.windowing:
            a, b = (typical(product(matrix.buffer.shape)) for matrix in (problem.a, *problem.b))
            read = min(a, batch * m * typical(problem.k))  # a stride may pass over pixels
            self._factor_bytes = (read + b) * bits(problem.a.dtype) // 8
        whole = batch // problem.windowing.phases if problem.windowing else batch
        self._epilogue_bytes = sum(
            whole * typical(product(matrix.buffer.shape[-2:])) * bits(matrix.dtype) // 8
            for matrix in (*problem.operands, *problem.results)
        )
        self.moved_bytes = self._factor_bytes + self._epilogue_bytes
        self._is_sustained = least_time(problem, arch) > _SUSTAINED
        self._epilogue_length = epilogue_length(problem)

    def time(self, config: Configuration) -> float:
        """The time of the main launch, and of the one that adds its splits."""
        step_time = self._sustained_step_time if self._is_sustained else self._step_time
        staged = sum(config.staging.operand_sizes) / config.staging.table_repeats
        return self._time(config, lambda busy: step_time(config, busy), staged, config.cluster)

    def lower_bound(self, division: Division) -> float:
        """Less than the time of any configuration of `division`, and much quicker to find.

        It leaves out the epilogue's operands, and the loads that a cluster may share.
        """
        tiling, cores = division.tiling, self.arch.cores
        products = tiling.tile_m * tiling.width * _PRODUCTS

        def step_time(busy: int) -> float:
            if self._is_sustained:
                loads = 0.85 * _sustained_loads(tiling.stage_bytes, busy)
                return max(1.1 * products * _sustained_idle_factor(busy, cores), loads)
            return smooth_max(
                products * _idle_factor(busy, cores), tiling.stage_bytes / _BLOCK_RATE
            )

        return 0.999 * self._time(division, step_time, 0, division.cluster_k)  # for rounding

    def unfused_time(self) -> float:
        """The time of cuBLAS at its best, storing float32, and of a pass for the epilogue."""
        problem = self.problem
        accumulators = 4 * typical(problem.batch_count * problem.m * problem.n)
        multiplying = smooth_max(least_time(problem, self.arch), self._factor_bytes / _MEMORY_RATE)
        # The pass reads them. Writing them costs time too, once they outgrow their share of the L2.
        rest = accumulators + max(accumulators - _CACHE_BYTES / 2, 0) + self._epilogue_bytes
        return 2.5 * LAUNCH + multiplying + rest / _MEMORY_RATE

    def _time(
        self, division: Division, step_time: Callable[[int], float], staged: float, cluster: int
    ) -> float:
        """`step_time` takes the busy cores. The epilogue stages `staged` bytes of each element."""
        tiling, splits, cluster_k = division.tiling, division.splits, division.cluster_k
        blocks = tiling.tiles(self.problem) * splits * cluster_k
        steps = ceil_div(self._depth_bytes, STAGE_DEPTH_BYTES * splits * cluster_k)
        elements = tiling.tile_m * division.tile_n / cluster_k
        arithmetic = elements * _INSTRUCTION * self._epilogue_length * division.runs_epilogue
        stores = elements * _STORE * (1 + staged)
        stores *= 1.5 if self._is_sustained else 1.9 if division.tile_n % 64 else 1

        fetches = elements * _FETCH * staged * self.problem.moves_rows

        def wave(busy: int) -> float:
            loop = steps * step_time(busy) + fetches
            if not tiling.ping_pong:
                return _TILE + loop + stores + arithmetic
            # Products hide the stores, but little of the arithmetic, which slows them down.
            return max(loop, stores) + max(0.85 * arithmetic - 4 * elements * _INSTRUCTION, 0)

        full, last = divmod(blocks - 1, self.arch.cores)
        waves = (full and full * wave(self.arch.cores)) + wave(last + 1)
        waves += tiling.ping_pong * (_TILE + stores + arithmetic)
        total = LAUNCH + smooth_max(waves, self.moved_bytes / _MEMORY_RATE)
        tile_bytes = 4 * tiling.tile_m * tiling.width
        total += _CLUSTER_START * (cluster > 1)
        total += tile_bytes / _CLUSTER_RATE * (cluster_k > 1)
        if not division.runs_epilogue:
            trips = 1 if blocks * tile_bytes <= _CACHE_BYTES else 3  # they are written, then read
            total += _FINISH + _EACH_SPLIT * splits + trips * blocks * tile_bytes / _MEMORY_RATE
        return total

    def _step_time(self, config: Configuration, busy: int) -> float:
        """A stage waits for its products or for its loads."""
        problem, cores, tiling = self.problem, self.arch.cores, config.tiling
        m, n, down, across = (
            typical(problem.m),
            typical(problem.n),
            config.cluster_m,
            config.cluster_n,
        )
        products = tiling.tile_m * tiling.width * _PRODUCTS
        products *= 1.03 if tiling.sums <= 64 else 1  # too few products for each barrier
        products *= 1.02 if tiling.tile_m > 192 else 1
        products *= _halo_factor(tiling)
        # In one wave, blocks that wait for each other should share the factor that takes longer.
        shares_smaller = (down - across) * (m - n) > 0
        products *= 1.06 if shares_smaller and tiling.tiles(problem) <= cores else 1
        products *= _idle_factor(busy, cores)

        # TMA is slow on boxes whose rows are half a line, and slower still at making zeros.
        has_half_lines = bool(config.tile_n % 64) and not problem.spec.transpose_b
        a, b = _misalignment(problem.a), _misalignment(problem.b[0])
        zeros = -n % math.gcd(config.tile_n, 64)
        zeros += 0 if config.overlaps_last_rows(problem) else -m % 64
        requests = tiling.loaded_rows * (1 + 4.3 * a) / across + 3.8 * zeros
        requests += tiling.width * ((5.2 if has_half_lines else 1) + 4.3 * b) / down
        lines = tiling.loaded_rows * (1 + 2.3 * a) / across**0.67
        lines += tiling.width * (1 + 2.3 * b) * (1.6 if has_half_lines else 1) / down**0.67

        # Blocks that split K crowd into a part of the chip; and large factors miss the L2.
        delay = 1 + 0.11 * math.log2(config.cluster_k)
        delay *= 1 + 0.1 * min(self._factor_bytes / 150e6, 1)
        return smooth_max(
            products,
            delay * requests * _REQUEST,
            delay * lines * STAGE_DEPTH_BYTES * busy / _CACHE_RATE,
            tiling.stage_bytes / _BLOCK_RATE,
            _LATENCY / (config.stages - 1),
        )

    def _sustained_step_time(self, config: Configuration, busy: int) -> float:
        """The same in a long run, where tiles under 128 x 256 are bound by the L2."""
        tiling = config.tiling
        products = 1.1 * tiling.tile_m * tiling.width * _PRODUCTS
        products *= _sustained_idle_factor(busy, self.arch.cores)
        products *= _halo_factor(tiling)

        has_half_lines = tiling.width % 64 and not self.problem.spec.transpose_b
        is_shared = config.cluster_m * config.cluster_n > 1
        loads = _sustained_loads(tiling.stage_bytes, busy)
        loads *= (0.85 if is_shared else 1) * (1.1 if has_half_lines else 1)
        misses = 0.07 if config.band_rows == 1 else 0.13
        loads *= 1 + misses * min(self._factor_bytes / 150e6, 1)

        # Each of these costs 3 to 4% even where the products take longer than the loads.
        shares_smaller = config.cluster_m > 1 and tiling.loaded_rows > tiling.width
        is_hindered = has_half_lines or shares_smaller or config.stages < 4
        return max(products, loads) * (1.035 if is_hindered else 1)


def least_time(problem: GemmProblem, arch: Architecture) -> float:
    """The time of the products alone, with nothing lost to edges, waves or launches."""
    elements = typical(problem.batch_count * problem.m * problem.n) * problem.spec.accumulators
    return 1.1 * elements * depth_bytes(problem) / STAGE_DEPTH_BYTES * _PRODUCTS / arch.cores


def _halo_factor(tiling: WarpgroupTiling) -> float:
    """A halo leaves the L2 so little to do that shared memory limits a small tile's products."""
    if not tiling.halo:
        return 1
    # In rows of 128 bytes, for each 64 rows of the tile: what `wgmma` reads and what TMA writes.
    traffic = 64 + tiling.width + (tiling.loaded_rows + tiling.width) * 64 / tiling.tile_m
    return float(max(traffic / (2 * tiling.width), 1) ** 0.6)


def _idle_factor(busy: int, cores: int) -> float:
    return 1 - _IDLE_GAIN * (1 - busy / cores)


def _sustained_idle_factor(busy: int, cores: int) -> float:
    return 1 - 2 * _IDLE_GAIN * min(1 - busy / cores, 0.7)


def _sustained_loads(stage_bytes: int, busy: int) -> float:
    return stage_bytes * max(busy, 86) / _SUSTAINED_CACHE_RATE


def _misalignment(matrix: Matrix) -> float:
    """From 0 if its rows begin at cache lines, as those of a copy do, to 1 if not at sectors."""
    pitch = typical(matrix.row_stride) * bits(matrix.dtype) // 8
    return 0 if pitch % 128 == 0 or not matrix.is_aligned else 0.37 if pitch % 32 == 0 else 1


def smooth_max(*limits: float) -> float:
    """The time under several limits that overlap only in part."""
    return float(sum([limit**3 for limit in limits]) ** (1 / 3))
