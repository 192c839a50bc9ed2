"""The forms that Hopper's GEMM kernel can take, and how one is fitted to a problem."""

import functools
from dataclasses import dataclass

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.groups import busy_row_tiles, rows_per_matrix, tile_depth
from ck_jax._plan.gemm.hopper_staging import Staging, loaded_views, stagings
from ck_jax._plan.gemm.problem import GemmProblem, partners
from ck_jax._plan.sizes import ceil_div, typical
from ck_jax._programs.dtypes import HALVES, bits
from ck_jax._programs.idioms import shortened
from ck_jax._programs.program import Program

# As in kernels/gemm/hopper/.
STAGE_DEPTH_BYTES = 128  # of K, in one stage of the ring
WARPGROUP_WARPS = 4
_SLAB_ROWS = 64
_BARRIER_BYTES = 8
_MAILBOX_BYTES = 16
_ALIGNMENT = 1024

_MOST_STAGES = 16
_ENOUGH_STAGES = 4  # a fifth gained nothing at 128 x 192, and wider chunks did
_REGISTERS_FOR_TABLES = 64  # beside the sums, where the lanes read them

# In instructions. Exact GELU, 22 for each of 192 elements, ran up to 5% faster unrolled than
# rolled, and its derivative, at 35, ran 12% slower. GELU by tanh with its slope, at 26, ran
# 3% faster.
_LONGEST_UNROLLED = 5000
LONG_EPILOGUE = 16
_LOOKUP = 16  # of one element in a table: to clamp, address and load it
_INSTRUCTIONS = {
    **dict.fromkeys(("exp", "logistic"), 6),
    **dict.fromkeys(("tanh", "expm1", "log", "log1p", "erf", "erfc"), 15),
    **dict.fromkeys(("sin", "cos", "tan", "sinh", "cosh", "atan", "atan2", "pow", "rem"), 60),
}

# With a B that stays in the L2, tiles go row by row: 468 us against 486 for SwiGLU at
# 32768 x 1024 x 2816. Otherwise bands of rows make the tiles in flight a square.
_RESIDENT_BYTES = 16 << 20
_BAND_HEIGHT = 2048

# With so many splits of K, tiles so large ran 2 to 5% faster alone than in clusters of two.
_LONE_SPLITS = 4
_LONE_TILE = 128 * 192
_LONE_WIDTH = 64  # of a convolution's tile: 131 us alone, and 139 in pairs, at 256x56x56x64

# Groups of this many rows repay clusters that share B, which leave more rows idle: 2.6 ms against
# 3.0 at 8 x 2048 x 4096 x 14336. Bands of this height took 5% less than taller ones, which span
# more groups.
_TALL_GROUP = 1024

_TALL_ROWS = 2**18  # as many as a batch of images has pixels


@dataclass(frozen=True)
class WarpgroupTiling:
    """How a block's warpgroups cover its tile."""

    rows: int  # of one warpgroup: a multiple of 64
    width: int  # its columns, over all accumulators
    consumers: int = 2  # warpgroups
    ping_pong: bool = False  # each has its own tile; otherwise they lie above one another
    gathers: bool = False  # the whole producer warpgroup copies rows
    sharing_taps: int = 1  # steps of a convolution that one load of A serves
    halo: int = 0  # the further rows that it then brings

    @functools.cached_property
    def tile_m(self) -> int:
        return self.rows * (1 if self.ping_pong else self.consumers)

    @property
    def name(self) -> str:
        traits = "_ping_pong" * self.ping_pong + "_halo" * (self.halo > 0)
        return f"{self.tile_m}x{self.width}{traits}"

    @property
    def warps(self) -> int:
        """The number of warps that multiply one tile."""
        return WARPGROUP_WARPS * (1 if self.ping_pong else self.consumers)

    @property
    def sums(self) -> int:
        """The number of accumulator registers in one thread."""
        return self.rows * self.width // 128

    @property
    def has_busy_producer(self) -> bool:
        return self.gathers

    @property
    def round_steps(self) -> int:
        """The steps of a tile, and the stages of the ring, are multiples of this."""
        return 1

    @property
    def spare_registers(self) -> int:
        return (160 if self.consumers == 3 else 224 if self.has_busy_producer else 240) - self.sums

    @functools.cached_property
    def stage_bytes(self) -> int:
        """What a step loads, on average."""
        return (self.loaded_rows + self.width) * STAGE_DEPTH_BYTES

    @property
    def loaded_rows(self) -> int:
        return (self.tile_m + self.halo) // self.sharing_taps

    def loop_bytes(self, stages: int) -> int:
        """As in kernels/gemm/hopper/ring.h."""
        lists = ceil_div(stages + self.sharing_taps - 1, self.sharing_taps)
        return (lists * (self.tile_m + self.halo) + stages * self.width) * STAGE_DEPTH_BYTES

    def loop_barriers(self, stages: int) -> int:
        return 2 * stages

    def grid(self, problem: GemmProblem) -> tuple[int, int]:
        """How many tiles cover one product, down and across."""
        columns = typical(problem.n) * problem.spec.accumulators
        return busy_row_tiles(problem, self.tile_m), ceil_div(columns, self.width)

    def tiles(self, problem: GemmProblem) -> int:
        down, across = self.grid(problem)
        return typical(problem.batch_count) * down * across


@dataclass(frozen=True)
class Division:
    """How a problem's work is divided among blocks."""

    tiling: WarpgroupTiling
    tile_n: int  # a tile's columns in each accumulator
    splits: int  # of K, whose sums a further launch adds
    cluster_k: int  # blocks that split K, and add their sums through shared memory
    runs_epilogue: bool  # otherwise it stores its accumulators, for a finishing launch

    def shared_bytes_for(self, staging: Staging, stages: int) -> int:
        """The size of `SharedLayout` in kernels/gemm/hopper/kernel.h."""
        warps = self.tiling.consumers * WARPGROUP_WARPS
        barriers = self.tiling.loop_barriers(stages) + self.tiling.consumers
        barriers += warps * staging.operand_slots
        total = self.tiling.loop_bytes(stages) + barriers * _BARRIER_BYTES + _MAILBOX_BYTES
        total += warps * staging.bytes_per_warp(self.tile_n)
        return ceil_div(total, _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Configuration(Division):
    """A division, with its use of shared memory and the order of its tiles."""

    staging: Staging
    stages: int
    cluster_m: int
    cluster_n: int
    band_rows: int  # of clusters' tiles

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k

    def overlaps_last_rows(self, problem: GemmProblem) -> bool:
        """Whether the last tile moves up to end with M, so that TMA has no zeros to make.

        Some rows are then stored twice, which must give the same bits and be read by no one.
        """
        spec, rows = problem.spec, self.tiling.tile_m
        is_ragged = isinstance(problem.m, int) and problem.m > rows and problem.m % 64 != 0
        repeats = spec.deterministic and self.cluster_k == 1
        stays = spec.transpose_a or -2 in spec.epilogue.mapped_axes  # a map's boxes are aligned
        return (
            is_ragged
            and repeats
            and not (stays or spec.ragged or problem.aliases or problem.has_sums)
        )

    def unrolled_chunks(self, epilogue_length: int) -> int:
        """All, or as many as must give up their registers before a loop takes the rest."""
        tiling, columns = self.tiling, self.staging.columns
        accumulators = tiling.width // self.tile_n
        if epilogue_length * tiling.sums // accumulators <= _LONGEST_UNROLLED:
            return tiling.rows // _SLAB_ROWS * self.tile_n // columns
        return ceil_div(64, columns * accumulators) if tiling.spare_registers < 64 else 0


def divide(
    problem: GemmProblem, tiling: WarpgroupTiling, splits: int = 1, cluster_k: int = 1
) -> Division:
    tile_n = tiling.width // problem.spec.accumulators
    runs_epilogue = splits == 1 and _lanes_hold_partners(problem, tile_n)
    return Division(tiling, tile_n, splits, cluster_k, runs_epilogue)


def configure(problem: GemmProblem, arch: Architecture, division: Division) -> Configuration | None:
    """Divides shared memory between the ring and the epilogue. None if they do not fit."""
    tiling, fitting = division.tiling, []
    enough = max(_ENOUGH_STAGES, 2 * tiling.round_steps)
    for staging in stagings(problem, division.tile_n, division.runs_epilogue):
        excess = max(division.shared_bytes_for(staging, _MOST_STAGES) - arch.shared_bytes, 0)
        stages = _MOST_STAGES - ceil_div(excess, tiling.stage_bytes)
        while stages > 2 and division.shared_bytes_for(staging, stages) > arch.shared_bytes:
            stages -= 1
        stages -= stages % tiling.round_steps
        spills = staging.lanes_read_tables and tiling.spare_registers < _REGISTERS_FOR_TABLES
        if stages > 2 and _holds_partial_sums(division, stages) and not spills:
            fitting.append((staging, stages))
            if stages >= enough and not staging.lanes_read_tables:
                break
    if not fitting:
        return None
    # Rotary tables at 128 x 256: 151 us by TMA with three stages, and 158 by the lanes with four.
    staging, stages = max(fitting, key=lambda x: (not x[0].lanes_read_tables, min(x[1], enough)))
    cluster_m, cluster_n, band_rows = _tile_order(problem, division)
    return Configuration(
        **vars(division),
        staging=staging,
        stages=stages,
        cluster_m=cluster_m,
        cluster_n=cluster_n,
        band_rows=band_rows,
    )


def _lanes_hold_partners(problem: GemmProblem, tile_n: int) -> bool:
    """A lane holds two adjacent columns of every eight."""
    return problem.holds_partners(tile_n) and all(
        p.period == 2 or p.period % 8 == p.shift % 8 == 0
        for p in partners(problem.spec.epilogue).values()
    )


def _holds_partial_sums(division: Division, stages: int) -> bool:
    """Whether the ring has room for what a block receives in kernels/gemm/hopper/cluster_sum.h."""
    tiling, blocks = division.tiling, division.cluster_k
    messages = ceil_div(tiling.warps, blocks) * (blocks - 1)
    warp_bytes = 4 * tiling.tile_m * tiling.width // tiling.warps
    return blocks <= tiling.warps and messages * warp_bytes <= stages * tiling.stage_bytes


def depth_bytes(problem: GemmProblem) -> int:
    """The bytes of one row of A, as a tile multiplies it."""
    multiply = problem.spec.multiply
    return tile_depth(problem) * (1 if multiply == "float8" else bits(multiply) // 8)


def is_tall(problem: GemmProblem) -> bool:
    """Whether it has as many rows as a batch of images has pixels, and a short K."""
    is_dense = problem.spec.multiply in HALVES and not (problem.is_scaled or problem.spec.ragged)
    return is_dense and typical(problem.m) >= _TALL_ROWS and problem.has_short_k


def _tile_order(problem: GemmProblem, division: Division) -> tuple[int, int, int]:
    """The blocks of a cluster along M and N, and the rows of a band."""
    if division.cluster_k > 1:
        return 1, 1, 1
    tile_m, width = division.tiling.tile_m, division.tiling.width
    m, n, accumulators = typical(problem.m), typical(problem.n), problem.spec.accumulators
    down, across = division.tiling.grid(problem)
    # Two blocks load the operand that they share only once, so it should be the larger one, or the
    # one that comes from memory and has few other readers. Neither may be left without a tile.
    prefers_a = tile_m > width or across <= 4 < down
    is_narrow = width <= _LONE_WIDTH and (across == 1 or division.tiling.halo)
    is_narrow = is_narrow and bool(problem.windowing or is_tall(problem))
    if is_narrow or (division.splits >= _LONE_SPLITS and tile_m * width >= _LONE_TILE):
        cluster_m, cluster_n = 1, 1
    elif division.tiling.halo:  # a list of pixels is one box, which blocks cannot share out
        cluster_m, cluster_n = 1 + (down > 1), 1
    elif across % 2 == 0 and (prefers_a or down % 2):
        cluster_m, cluster_n = 1, 2
    else:
        cluster_m, cluster_n = 2 - down % 2, 1
    if problem.spec.ragged:
        cluster_m, cluster_n = _cluster_for_groups(problem, down, across)
    is_resident = n * accumulators * depth_bytes(problem) <= _RESIDENT_BYTES and m > n
    height = _TALL_GROUP if problem.spec.ragged == "m" else _BAND_HEIGHT
    return cluster_m, cluster_n, 1 if is_resident else height // (tile_m * cluster_m)


def _cluster_for_groups(problem: GemmProblem, down: int, across: int) -> tuple[int, int]:
    """Gathered rows are not multicast, and a cluster's tiles must be in one group."""
    spec = problem.spec
    shares_b = rows_per_matrix(problem) >= _TALL_GROUP if spec.ragged == "m" else down % 2 == 0
    if shares_b and spec.gathers != "b":
        return 2, 1
    return 1, 2 if across % 2 == 0 and spec.gathers != "a" else 1


def epilogue_length(problem: GemmProblem) -> int:
    """Roughly the epilogue's instructions for each element."""
    gathered = set(problem.spec.epilogue.gathered)
    lookups = gathered and gathered.difference(view.position for view in loaded_views(problem))
    return _length(problem.spec.epilogue) + len(lookups) * _LOOKUP


@functools.lru_cache(maxsize=16)
def _length(epilogue: Program) -> int:
    program = shortened(epilogue)
    nodes = [program.nodes[i] for i in program.ancestors(r.node for r in program.results)]
    operations = sum(
        _INSTRUCTIONS.get(node.op, 1) for node in nodes if node.args and node.op != "partner"
    )
    stores = (4 if r.reducer == "sum_exp" else 2 if r.summed else 1 for r in program.results)
    return operations + sum(stores)
