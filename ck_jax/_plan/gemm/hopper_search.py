"""The configurations of Hopper's GEMM kernel that are worth costing for a problem, best first."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.groups import rows_per_matrix, tile_depth
from ck_jax._plan.gemm.hopper_costs import CostModel
from ck_jax._plan.gemm.hopper_tiling import (
    STAGE_DEPTH_BYTES,
    Configuration,
    Division,
    WarpgroupTiling,
    configure,
    depth_bytes,
    divide,
    is_tall,
)
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.windowing import Windowing
from ck_jax._plan.sizes import ceil_div, typical

Option = TypeVar("Option")
Way = TypeVar("Way")

TILINGS = (
    *(WarpgroupTiling(64, width) for width in (256, 224, 192, 160, 128, 96, 64, 32)),
    *(WarpgroupTiling(128, width) for width in (160, 128)),
    *(WarpgroupTiling(64, width, consumers=3) for width in (192, 128)),
    *(WarpgroupTiling(128, width, ping_pong=True) for width in (192, 128)),
    *(WarpgroupTiling(64, width, ping_pong=True) for width in (256, 192, 128, 96, 64, 32)),
)

# Convolutions often have few features, and so need taller tiles.
TALL_TILINGS = (
    *(WarpgroupTiling(*tile, ping_pong=True) for tile in ((192, 128), (256, 64), (128, 160))),
    *(WarpgroupTiling(*tile, ping_pong=True) for tile in ((256, 96), (256, 32))),
)

_SHARINGS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))  # a cluster's tiles along M and N
_CLUSTER_SPLITS = (2, 3, 4, 8)
_FEWEST_STEPS = 4  # in a split of K


def ranked_configurations(
    costs: CostModel, limit: float = math.inf
) -> Iterator[tuple[float, Configuration]]:
    """Yields each configuration whose time is under `limit`, with that time, fastest first."""
    problem, arch = costs.problem, costs.arch
    divisions = [
        divide(problem, tiling, *parts)
        for tiling in tilings(problem)
        for parts in splits_of_k(problem, arch, tiling)
    ]
    # A second launch brings partners together only if no tile can.
    unsplit = [d for d in divisions if d.splits == 1 and not d.runs_epilogue]
    if unsplit and any(d.runs_epilogue and configure(problem, arch, d) for d in divisions):
        divisions = [d for d in divisions if d.runs_epilogue or d.splits > 1]

    def timed(division: Division) -> Iterator[tuple[float, Configuration]]:
        if config := configure(problem, arch, division):
            for down, across in _sharings(problem, arch, config):
                shared = replace(config, cluster_m=down, cluster_n=across)
                yield costs.time(shared), shared

    return fastest_first(divisions, costs.lower_bound, timed, limit)


def fastest_first(
    options: Sequence[Option],
    lower_bound: Callable[[Option], float],
    timed: Callable[[Option], Iterable[tuple[float, Way]]],
    limit: float = math.inf,
) -> Iterator[tuple[float, Way]]:
    """Sorts the `timed` ways of all options. An option is timed only once its bound is reached."""
    bounds = enumerate(map(lower_bound, options))
    waiting = sorted(((bound, k) for k, bound in bounds if bound < limit), reverse=True)
    known: list[tuple[float, int, int, Way]] = []  # a heap, in which ties keep their order
    while waiting or known:
        if waiting and (not known or waiting[-1][0] <= known[0][0]):
            _, k = waiting.pop()
            for j, (time, way) in enumerate(timed(options[k])):
                if time < limit:
                    heapq.heappush(known, (time, k, j, way))
        else:
            time, _, _, way = heapq.heappop(known)
            yield time, way


def tilings(problem: GemmProblem) -> list[WarpgroupTiling]:
    """Returns the tilings that are worth costing for the problem.

    fp8 and scales need registers for a stage's own sums, and another warpgroup to multiply.
    """
    if problem.windowing:
        return _for_windows(problem.windowing)
    usable = _for_groups(problem) if problem.spec.ragged else _for_shape(problem)
    if problem.spec.multiply != "float8" and not problem.is_scaled:
        return [_for_partners(problem, tiling) for tiling in usable]
    has_column_scales = problem.b_scales and problem.spec.b_scale_columns == 1
    needs = 1 if has_column_scales else 1 / 2  # for each column: a slab's sums, and the scales
    return [t for t in usable if not t.ping_pong and t.spare_registers >= needs * t.width + 32]


def _for_shape(problem: GemmProblem) -> Sequence[WarpgroupTiling]:
    """Returns the tilings for a dense product, without the smallest if it is tall.

    Memory binds such a product, so the model rates all tiles alike, but the smallest lag.
    On an H200, 802816 x 64 x 256 with a residual took 292 us in tiles of 64 x 64, and 231 in
    64 x 128. 802816 x 256 x 64 with column sums took 134 us, and 124 in 128 x 64.
    """
    if not is_tall(problem) or typical(problem.n) <= 32:
        return TILINGS
    larger = (t for t in TILINGS if t.tile_m * t.width > 64 * 96)
    return (WarpgroupTiling(128, 64, ping_pong=True), *larger)


def _for_groups(problem: GemmProblem) -> list[WarpgroupTiling]:
    """Returns the tilings for a grouped product.

    Warpgroups of 64 rows waste the least at a group's end, where they skip their products.
    At 128 groups of 512 x 2048 x 768 on an H200, 128 x 256 took 307 us, and ping-pong 318 to 322.
    A gathering producer takes registers from the consumers, and copies whole cache lines.
    """
    gathers = problem.spec.gathers
    is_short = rows_per_matrix(problem) <= 64 or tile_depth(problem) <= 128
    return [
        replace(t, gathers=bool(gathers))
        for t in TILINGS
        if (t.rows, t.consumers) == (64, 2) and (is_short or not t.ping_pong)
        if gathers != "b" or t.width % 64 == 0
    ]


def _for_windows(windowing: Windowing) -> list[WarpgroupTiling]:
    width, every = windowing.walked[-1], (*TILINGS, *TALL_TILINGS)
    if not windowing.shares_pixels:
        return list(every)
    halo = ceil_div(width.span() - 1, 8) * 8  # a swizzle's pattern has 8 rows
    return [replace(tiling, sharing_taps=width.taps, halo=halo) for tiling in every]


def _for_partners(problem: GemmProblem, tiling: WarpgroupTiling) -> WarpgroupTiling:
    """Turns the large ping-pong tile on its side, if it would otherwise cut heads of 128 in two."""
    is_large = tiling.ping_pong and (tiling.rows, tiling.width) == (128, 192)
    if is_large and not problem.holds_partners(tiling.width // problem.spec.accumulators):
        return replace(tiling, rows=192, width=128)
    return tiling


def resident_clusters(arch: Architecture, size: int) -> int:
    """A cluster lies within one part of the chip, so large ones leave some cores unused."""
    return (arch.cores if size <= 2 else arch.cores * 6 // 7) // size


def splits_of_k(
    problem: GemmProblem, arch: Architecture, tiling: WarpgroupTiling
) -> list[tuple[int, int]]:
    """Splits of K across launches, and within a cluster, that come close to filling waves."""
    steps = ceil_div(depth_bytes(problem), STAGE_DEPTH_BYTES)
    if problem.spec.ragged:
        return [(1, 1)]
    if problem.spec.split_k:
        return [(min(problem.spec.split_k, steps), 1)]
    if tiling.sharing_taps > 1:
        return [(1, 1)]
    tiles = tiling.tiles(problem)
    filling = {waves * arch.cores // tiles for waves in range(1, 5)}
    choices = [(splits, 1) for splits in sorted(filling) if splits > 1]
    # A cluster that splits K is not persistent, and its warps finish their rows apart.
    if isinstance(problem.batch_count, int) and not problem.has_sums:
        choices += [(1, n) for n in _CLUSTER_SPLITS if tiles <= resident_clusters(arch, n)]
    return [(1, 1), *(parts for parts in choices if max(parts) * _FEWEST_STEPS <= steps)]


def _sharings(
    problem: GemmProblem, arch: Architecture, config: Configuration
) -> list[tuple[int, int]]:
    """Returns the cluster shapes to cost, as blocks along M and N.

    Within one wave a cluster may not repay its start, and more than two blocks may share.
    """
    blocks = config.tiling.tiles(problem) * config.splits
    if config.cluster_k * config.splits > 1 or blocks > arch.cores or problem.spec.ragged:
        return [(config.cluster_m, config.cluster_n)]
    rows, columns = config.tiling.grid(problem)
    return [
        (down, across)
        for down, across in _SHARINGS
        if rows % down == columns % across == 0
        and (across == 1 or config.tiling.sharing_taps == 1)
        and blocks <= down * across * resident_clusters(arch, down * across)
    ]
