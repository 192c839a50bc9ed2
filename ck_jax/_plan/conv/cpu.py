"""Plans the CPU's convolution, `cpu/conv.h`. It covers every problem, and `auto` never takes it."""

from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.gemm.assemble import StoreTile, assemble
from ck_jax._plan.gemm.members import factor_members
from ck_jax._plan.launch import Launch, Plan
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import ceil_div

_TILE_ROWS, _TILE_COLUMNS = 16, 256


def cpu_conv_plans(problem: ConvProblem, arch: Architecture) -> Iterator[Plan]:
    """One plan, whose source holds no size."""
    gemm, (geometry, sizes) = problem.gemm, problem.geometry.as_arguments()
    members = factor_members(gemm, any_shape=True) | Members(
        arguments={**sizes, "taps": problem.taps, "features": problem.features},
        constants={"tile_m": _TILE_ROWS, "tile_n": _TILE_COLUMNS},
        types={"Int": "i64"},
        code=f"{geometry}\n",
    )
    tasks = gemm.batch_count * ceil_div(gemm.m, _TILE_ROWS) * ceil_div(gemm.n, _TILE_COLUMNS)

    def main_loop(epilogue: Members, _: object) -> Launch:
        return (epilogue | members).launch(
            "conv_cpu", "cpu/conv.h", "conv_task", grid=(tasks,), block=1
        )

    tile = StoreTile(_TILE_ROWS, _TILE_COLUMNS, gemm.holds_partners(_TILE_COLUMNS))
    plan = assemble(gemm, arch, main_loop, tile, any_shape=True)
    yield replace(plan, slower_than_xla="on the CPU, convolutions are left to XLA's own tuned code")
