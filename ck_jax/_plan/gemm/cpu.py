"""Plans the CPU's GEMM, `cpu/gemm.h`. It covers every problem, and is fast for a few rows."""

from collections.abc import Iterator
from dataclasses import replace

from ck_jax._fusion.dtypes import CPP_TYPES, bits
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.assemble import assemble
from ck_jax._plan.gemm.members import Members, factor_members, scale_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.launch import Launch, Plan
from ck_jax._plan.sizes import ceil_div, typical

_TILE_ROWS = 16
_MOST_COLUMNS = 512  # of a task. Four times as many gained a tenth at most, and leave few tasks
_GRANULE = 16  # a tile's width is a multiple of it
_TRANSPOSED_COLUMNS = 32

_MOST_FAST_ROWS = 32
_FEWEST_WEIGHTS = 2**20


def cpu_plans(problem: GemmProblem, arch: Architecture) -> Iterator[Plan]:
    """One plan, whose source holds no size of the matrices. It never splits K."""
    tile_n = _tile_columns(problem)
    members = factor_members(problem, any_shape=True) | scale_members(problem)
    members |= Members(
        arguments={"tile_n": tile_n},
        constants={"tile_m": _TILE_ROWS, "most_columns": _MOST_COLUMNS},
        types={
            "AFactor": _factor_type(problem, problem.a),
            "BFactor": _factor_type(problem, problem.b[0]),
        },
    )
    tasks = problem.batch_count * ceil_div(problem.m, _TILE_ROWS) * ceil_div(problem.n, tile_n)

    def main_loop(epilogue: Members) -> Launch:
        return (epilogue | members).launch(
            "gemm_cpu", "cpu/gemm.h", "gemm_task", grid=(tasks,), block=1
        )

    plan = assemble(problem, arch, main_loop, rows_per_sum=_TILE_ROWS, any_shape=True)
    yield replace(plan, slower_than_xla=_why_slower(problem))


def _tile_columns(problem: GemmProblem) -> int:
    if problem.spec.transpose_b:
        return _TRANSPOSED_COLUMNS
    # An even number of equal tiles, so that two threads finish together.
    n = typical(problem.n)
    tiles = 2 * ceil_div(n, 2 * _MOST_COLUMNS)
    return int(_GRANULE * ceil_div(n, tiles * _GRANULE))


def _factor_type(problem: GemmProblem, matrix: Matrix) -> str:
    """The type through which a value passes on its way to the accumulate type."""
    multiply = problem.spec.multiply
    may_round = multiply != "float8" and matrix.dtype != multiply and bits(matrix.dtype) >= 16
    return CPP_TYPES[multiply if may_round else problem.spec.accumulate]


def _why_slower(problem: GemmProblem) -> str | None:
    if typical(problem.m) > _MOST_FAST_ROWS:
        return f"on the CPU, XLA's GEMM is faster for more than {_MOST_FAST_ROWS} rows"
    if typical(problem.k * problem.n) < _FEWEST_WEIGHTS:
        return "on the CPU, so small a GEMM would not repay compiling a kernel"
    return None
