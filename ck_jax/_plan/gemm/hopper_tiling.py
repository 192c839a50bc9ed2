"""The shapes that Hopper's GEMM kernel can take, and the shared memory that each needs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ck_jax._fusion.dtypes import bits
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.sizes import ceil_div, typical

STAGE_DEPTH_BYTES = 128  # of K, in one stage of the ring
CHUNK_ROWS = 16
WARPGROUP_WARPS = 4
_BARRIER_BYTES = 8
_ALIGNMENT = 1024
_MOST_STAGES = 8
_ENOUGH_STAGES = 4
_BAND_ROWS = 2048
_LONGEST_UNROLLED = 3500  # instructions; compiling them takes about 1.5 s
_INSTRUCTIONS = {"exp": 6, "logistic": 6, "tanh": 12, "erf": 16, "erfc": 16, "log": 12, "pow": 60}


@dataclass(frozen=True)
class Tiling:
    """How a block's warpgroups cover its tile."""

    rows: int  # of one warpgroup: 64 or 128
    width: int  # its columns, over all accumulators
    consumers: int = 2  # warpgroups
    ping_pong: bool = False  # each has its own tile; otherwise they lie above one another

    @property
    def tile_m(self) -> int:
        return self.rows * (1 if self.ping_pong else self.consumers)

    @property
    def sums(self) -> int:
        """Of one thread."""
        return self.rows * self.width // 128

    @property
    def spare_registers(self) -> int:
        return (232 if self.consumers == 2 else 160) - self.sums

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.width) * STAGE_DEPTH_BYTES


@dataclass(frozen=True)
class Staging:
    """How the epilogue's matrices pass through shared memory."""

    operand_sizes: tuple[int, ...]  # bytes of an element of each; 0 where the lanes read it
    result_sizes: tuple[int, ...]
    sums: int  # results that are summed
    columns: int  # of a chunk
    operand_slots: int = 2
    result_slots: int = 2

    def bytes_per_warp(self, tile_n: int) -> int:
        slots = self.operand_slots * sum(self.operand_sizes)
        slots += self.result_slots * sum(self.result_sizes)
        return slots * CHUNK_ROWS * self.columns + self.sums * tile_n * 4


@dataclass(frozen=True)
class Configuration:
    tiling: Tiling
    staging: Staging
    accumulators: int
    stages: int
    cluster_m: int = 1
    cluster_n: int = 1
    splits: int = 1
    band_rows: int = 8  # of clusters' tiles
    unrolls_epilogue: bool = True
    prefetches: bool = True

    @property
    def tile_n(self) -> int:
        return self.tiling.width // self.accumulators

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def shared_bytes(self) -> int:
        """The size of `SharedLayout` in kernels/gemm/hopper/kernel.h."""
        warps = self.tiling.consumers * WARPGROUP_WARPS
        barriers = 2 * self.stages + warps * self.staging.operand_slots + self.tiling.consumers
        total = self.stages * self.tiling.stage_bytes + barriers * _BARRIER_BYTES
        total += warps * self.staging.bytes_per_warp(self.tile_n)
        return -(-total // _ALIGNMENT) * _ALIGNMENT


def configure(
    problem: GemmProblem, arch: Architecture, tiling: Tiling, splits: int
) -> Configuration | None:
    """Divides shared memory between the ring and the epilogue. None if they do not fit."""
    accumulators = problem.spec.accumulators
    tile_n = tiling.width // accumulators
    if tile_n % 32:
        return None
    # A split's epilogue only stores its sums, and a lane's two of them make whole sectors.
    length = epilogue_length(problem) if splits == 1 else 0
    unrolls = length * tiling.sums // accumulators <= _LONGEST_UNROLLED
    # Two blocks that share an operand load it once, unless one of them would be left without a tile.
    tiles_m = ceil_div(typical(problem.m), tiling.tile_m)
    tiles_n = ceil_div(typical(problem.n), tile_n)
    pairs = [(2, 1)] * (tiles_m % 2 == 0) + [(1, 2)] * (tiles_n % 2 == 0)
    cluster = (pairs or [(1, 1)])[-1 if tiling.tile_m > tiling.width else 0]

    fitting = [
        config
        for staging in _stagings(problem, splits)
        for stages in range(_MOST_STAGES, 2, -1)
        for config in [Configuration(tiling, staging, accumulators, stages, *cluster, splits)]
        if tile_n % staging.columns == 0 and config.shared_bytes <= arch.shared_bytes
        # A rolled loop holds a copy of its chunk beside all the sums.
        if unrolls or staging.columns == 32 or tiling.spare_registers >= 96
    ]
    if not fitting:
        return None
    best = max(fitting, key=lambda config: min(config.stages, _ENOUGH_STAGES))
    return replace(
        best, unrolls_epilogue=unrolls, band_rows=_BAND_ROWS // (tiling.tile_m * cluster[0])
    )


def epilogue_length(problem: GemmProblem) -> int:
    """Roughly how many instructions the epilogue takes for each element."""
    program = problem.spec.epilogue
    operations = sum(_INSTRUCTIONS.get(node.op, 1) for node in program.nodes if node.args)
    return operations + sum(2 if result.summed else 1 for result in program.results)


def _stagings(problem: GemmProblem, splits: int) -> Iterator[Staging]:
    """The ways to stage the epilogue's matrices, roomiest first."""
    results = problem.spec.epilogue.results

    def size(matrix: Matrix, is_staged: bool) -> int:
        width = bits(matrix.dtype) // 8
        return (
            width if is_staged and splits == 1 and width <= (4 if matrix.is_aligned else 2) else 0
        )

    operands = tuple(size(m, m.is_aligned and m.rows != 1) for m in problem.operands)
    stored = tuple(size(m, not r.summed) for m, r in zip(problem.results, results, strict=True))
    sums = sum(bool(result.summed) for result in results) if splits == 1 else 0
    if max(operands + stored) <= 2:  # a box's rows have 128 bytes at most
        yield Staging(operands, stored, sums, columns=64)
    yield Staging(operands, stored, sums, columns=32)
    yield Staging(operands, stored, sums, columns=32, result_slots=1)
