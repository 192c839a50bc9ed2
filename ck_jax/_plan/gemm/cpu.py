"""Plans the CPU's GEMM, `cpu/gemm.h`. It covers every problem, and is fast for a few rows.

Speedups here are over XLA, on two Zen 3 cores.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.assemble import StoreTile, assemble
from ck_jax._plan.gemm.groups import group_table, row_tiles, rows_per_matrix
from ck_jax._plan.gemm.members import factor_members, scale_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix, partners
from ck_jax._plan.launch import Launch, Plan
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import ceil_div, product, typical
from ck_jax._programs.dtypes import CPP_TYPES, bits

_TILE_ROWS = 16
_GRANULE = 16  # a tile's width is a multiple of it
_TRANSPOSED_COLUMNS = 64
# Memory delivers long pieces of rows faster: at half this width, 8 rows or fewer take 1.3 to 1.4
# times as long. More rows lose only a seventh, and have more use for tasks.
_MOST_COLUMNS = 1024
_MOST_STREAMED_ROWS = 8

# Against 2048 x 2048 weights, 32 rows run at 1.3 to 3.2x, 64 at 1 to 1.5x and 128 at 0.85 to 1.4x.
_MOST_ROWS = 32
_MOST_INT8_ROWS = 2  # where `a` is int8 too. With `b` transposed, 4 rows run at 0.95x
# Half as many save about 0.1 ms a call, which would not repay a compile.
_FEWEST_WEIGHTS = 2**19
_FEWEST_WEIGHTS_PER_ROW = 2**17  # XLA keeps up while they stay in the cache: 1x at 32 x 2**20
_SHORTEST_SIDE = 256  # of the weights: 1 to 4.9x, but down to 0.75x at 64 and 0.2x at 10
# With groups, XLA's side copies the weights and pads the rows. From this many products on, it
# takes 1.2 to 17 times our CPU time, for 1 to 32 groups of 1 to 2048 rows and a K of 10 or more.
_FEWEST_PRODUCTS = 2**22

_TOO_SMALL = "on the CPU, so small a GEMM would not repay compiling a kernel"


def cpu_plans(problem: GemmProblem, arch: Architecture) -> Iterator[Plan]:
    """One plan, whose source holds no size of the matrices. It never splits K."""
    tile_n = _in_whole_periods(problem, _tile_columns(problem))
    members = factor_members(problem, any_shape=True) | scale_members(problem)
    table = group_table(problem, arch, _TILE_ROWS, problem.first_scratch)
    members |= table.members | Members(
        arguments={"tile_n": tile_n},
        constants={"tile_m": _TILE_ROWS, "most_columns": _MOST_COLUMNS},
        types={
            "AFactor": _factor_type(problem, problem.a),
            "BFactor": _factor_type(problem, problem.b[0], problem.spec.scales_first),
        },
    )
    tasks = problem.batch_count * row_tiles(problem, _TILE_ROWS) * ceil_div(problem.n, tile_n)

    def main_loop(epilogue: Members, _: object) -> Launch:
        return (epilogue | members).launch(
            "gemm_cpu", "cpu/gemm.h", "gemm_task", grid=(tasks,), block=1
        )

    tile = StoreTile(_TILE_ROWS, tile_n, problem.holds_partners(tile_n))
    plan = assemble(
        problem, arch, main_loop, tile, before=table.launches, scratch=table.scratch, any_shape=True
    )
    yield replace(plan, slower_than_xla=_why_xla_is_faster(problem))


def _tile_columns(problem: GemmProblem) -> int:
    if problem.spec.transpose_b:
        return _TRANSPOSED_COLUMNS
    n = typical(problem.n)
    streams = rows_per_matrix(problem) <= _MOST_STREAMED_ROWS and n > 2 * _MOST_COLUMNS
    widest = _MOST_COLUMNS if streams else _MOST_COLUMNS // 2
    # An even number of equal tiles, so that two threads finish together.
    tiles = 2 * ceil_div(n, 2 * widest)
    return int(_GRANULE * ceil_div(n, tiles * _GRANULE))


def _in_whole_periods(problem: GemmProblem, tile_n: int) -> int:
    """Widens a tile so that it holds each column's `Partner`, if there is room."""
    unit = math.lcm(_GRANULE, *(p.period for p in partners(problem.spec.epilogue).values()))
    return min(ceil_div(tile_n, unit), _MOST_COLUMNS // unit) * unit or tile_n


def _factor_type(problem: GemmProblem, matrix: Matrix, is_dequantized: bool = False) -> str:
    """The type through which a value passes on its way to the accumulate type."""
    multiply = problem.spec.multiply
    is_wide = multiply != "float8" and matrix.dtype != multiply and bits(matrix.dtype) >= 16
    may_round = is_wide or is_dequantized
    return CPP_TYPES[multiply if may_round else problem.spec.accumulate]


def _why_xla_is_faster(problem: GemmProblem) -> str | None:
    b, k, n = problem.b[0], typical(problem.k), typical(problem.n)
    if problem.spec.ragged:
        m = typical(problem.m)
        weights = typical(problem.groups) * n * (m if problem.spec.ragged == "k" else k)
        return _TOO_SMALL if m * k * n < _FEWEST_PRODUCTS and weights < _FEWEST_WEIGHTS else None
    sharing = (size for size, step in zip(problem.batch, b.batch_strides, strict=True) if step == 0)
    rows = typical(problem.m * product(sharing))
    most_rows = _MOST_INT8_ROWS if problem.spec.accumulate == "int32" else _MOST_ROWS
    if rows > most_rows:
        return f"on the CPU, XLA's GEMM is as fast or faster for more than {most_rows} rows"
    if k * n < max(_FEWEST_WEIGHTS, rows * _FEWEST_WEIGHTS_PER_ROW):
        return _TOO_SMALL
    if min(k, n) < _SHORTEST_SIDE:
        return f"on the CPU, XLA's GEMM is faster where K or N is below {_SHORTEST_SIDE}"
    if rows == 1 and b.dtype == problem.spec.accumulate and not problem.is_scaled:  # 0.8 to 1.2x
        return f"on the CPU, XLA multiplies one row by {b.dtype} as fast as memory delivers it"
    return None
