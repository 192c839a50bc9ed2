"""Cuts a GEMM in two where its last wave of tiles would leave most of the chip idle.

The bulk fills whole waves. The rest is a problem of its own, which a split of K or smaller tiles
spread over the chip. Splitting K for all the tiles would move many times as many partial sums.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.hopper_costs import LAUNCH, CostModel, least_time
from ck_jax._plan.gemm.hopper_dequantizing import TALLEST_TILE, configurations
from ck_jax._plan.gemm.hopper_dequantizing_costs import DequantizingCosts
from ck_jax._plan.gemm.hopper_operands import needs_copies
from ck_jax._plan.gemm.hopper_search import TILINGS, fastest_first, ranked_configurations, tilings
from ck_jax._plan.gemm.hopper_tiling import Configuration, WarpgroupTiling, configure, divide
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.sizes import ceil_div, typical

# What a cut must save to stand clear of the model's error: a share of the time, and microseconds.
# On an H100, estimated gains of 16 to 75 us came to 7 to 76, and one of 12 was a loss.
_LEAST_SHARE = 0.05
_LEAST_GAIN = 15.0
_LARGEST_TILE = max(tiling.tile_m * tiling.width for tiling in TILINGS)


class Part(NamedTuple):
    problem: GemmProblem
    config: Configuration


class Cut(NamedTuple):
    bulk: Part  # it needs no scratch
    rest: Part
    time: float


class _Region(NamedTuple):
    rows: range
    columns: range


class _Option(NamedTuple):
    tiling: WarpgroupTiling  # of the bulk
    bulk: _Region
    rest: _Region


def cut_into_waves(problem: GemmProblem, arch: Architecture, uncut_time: float) -> Cut | None:
    """Returns the best cut, or None unless it is clearly faster than `uncut_time`."""
    limit = uncut_time - max(_LEAST_SHARE * uncut_time, _LEAST_GAIN)
    least = least_time(problem, arch)
    elements = typical(problem.batch_count * problem.m * problem.n) * problem.spec.accumulators
    is_last_wave_short = _LARGEST_TILE * arch.cores < _LEAST_SHARE * elements
    if least > limit or is_last_wave_short or not _can_cut(problem):
        return None
    if problem.is_scaled or needs_copies(problem):
        return None

    @functools.cache  # many tilings leave the same bulk
    def costs(bulk: _Region) -> CostModel:
        return CostModel(_narrowed_problem(problem, bulk), arch)

    def least_of(rest: _Region) -> float:
        return least * (len(rest.rows) * len(rest.columns) / typical(problem.m * problem.n))

    def lower_bound(option: _Option) -> float:
        division = divide(problem, option.tiling)
        return costs(option.bulk).lower_bound(division) + least_of(option.rest)

    def timed(option: _Option) -> Iterator[tuple[float, tuple[Part, _Option]]]:
        bulk = costs(option.bulk)
        if config := configure(bulk.problem, arch, divide(problem, option.tiling)):
            yield bulk.time(config) + least_of(option.rest), (Part(bulk.problem, config), option)

    if not (best := next(fastest_first([*_options(problem, arch)], lower_bound, timed), None)):
        return None
    _, (bulk, option) = best
    spent = LAUNCH + costs(option.bulk).time(bulk.config)
    rest = _narrowed_problem(problem, option.rest)
    if not (fastest := next(ranked_configurations(CostModel(rest, arch), limit - spent), None)):
        return None
    time, config = fastest
    return Cut(bulk, Part(rest, config), spent + time)


def cut_off_last_rows(problem: GemmProblem, arch: Architecture, uncut_time: float) -> Cut | None:
    """The same for the dequantizing loop, which is best on tall tiles, or on a short M."""
    m, columns = typical(problem.m), range(typical(problem.n))
    height = m // TALLEST_TILE * TALLEST_TILE
    is_readable = problem.a.is_aligned and problem.a.dtype == problem.spec.multiply
    if height in (0, m) or not (is_readable and _can_cut(problem)):
        return None
    parts: list[Part] = []
    time = 0.0
    for rows in (range(height), range(height, m)):
        part = _narrowed_problem(problem, _Region(rows, columns))
        costs = DequantizingCosts(part, arch)
        usable = (config for config in configurations(part, arch) if parts or config.runs_epilogue)
        if not part.a.is_aligned or not (best := min(usable, key=costs.time, default=None)):
            return None
        parts.append(Part(part, best))
        time += costs.time(best)
    return Cut(parts[0], parts[1], time) if time < (1 - _LEAST_SHARE) * uncut_time else None


def _can_cut(problem: GemmProblem) -> bool:
    is_static = all(isinstance(size, int) for size in (*problem.batch, problem.m, problem.n))
    is_whole = problem.spec.split_k or problem.has_sums or problem.spec.ragged
    # A region's rows and columns count from its own corner.
    is_positional = problem.spec.epilogue.whole_axes or problem.spec.epilogue.gathered
    return is_static and not (is_whole or is_positional)


def _options(problem: GemmProblem, arch: Architecture) -> Iterator[_Option]:
    """Yields a bulk and a rest: for each tiling, the most rows or columns that fill whole waves."""
    m, n, batch = map(typical, (problem.m, problem.n, problem.batch_count))
    rows, columns = range(m), range(n)
    for tiling in tilings(problem):
        tile_m, tile_n = tiling.tile_m, tiling.width // problem.spec.accumulators
        down, across = ceil_div(m, tile_m), ceil_div(n, tile_n)
        tiles = batch * down * across // arch.cores * arch.cores
        height, width = tiles // (batch * across) * tile_m, tiles // (batch * down) * tile_n
        if 0 < height < m:
            yield _Option(tiling, _Region(rows[:height], columns), _Region(rows[height:], columns))
        if 0 < width < n:
            yield _Option(tiling, _Region(rows, columns[:width]), _Region(rows, columns[width:]))


def _narrowed_problem(problem: GemmProblem, region: _Region) -> GemmProblem:
    """Returns the problem that gives these rows and columns of the results."""
    spec, (rows, columns) = problem.spec, region

    def within(matrix: Matrix) -> Matrix:
        return _narrowed(_narrowed(matrix, rows, of_rows=True), columns, of_rows=False)

    return replace(
        problem,
        m=len(rows),
        n=len(columns),
        a=_narrowed(problem.a, rows, of_rows=not spec.transpose_a),
        b=tuple(_narrowed(b, columns, of_rows=spec.transpose_b) for b in problem.b),
        operands=tuple(map(within, problem.operands)),
        results=tuple(map(within, problem.results)),
    )


def _narrowed(matrix: Matrix, kept: range, *, of_rows: bool) -> Matrix:
    if (matrix.rows if of_rows else matrix.columns) == 1:  # it broadcasts
        return matrix
    if of_rows:
        return replace(
            matrix, rows=len(kept), offset=matrix.offset + kept.start * matrix.row_stride
        )
    return replace(matrix, columns=len(kept), offset=matrix.offset + kept.start)
