"""Plans the three passes of a convolution whose groups have few channels, `kernels/conv/patch`.

An implicit GEMM fetches a pixel once for each tap, in runs of a group's channels. Where those are
short, as in an RGB stem or in ResNeXt, it is better to keep a patch of the image on chip.
"""

from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.hopper import hopper_gemms
from ck_jax._plan.conv.patch_tiling import PatchTiling, WindowTiling, group_shape, tilings
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.conv.stencil import (
    PARTIAL_SUMS_TILE,
    pixel_tile,
    stencil_members,
    stencils,
    tile_count,
    with_constant_rows,
)
from ck_jax._plan.gemm.assemble import assemble
from ck_jax._plan.gemm.members import factor_members
from ck_jax._plan.gemm.units import matrix_unit
from ck_jax._plan.launch import Launch, Plan, definition
from ck_jax._plan.members import Members, dynamic_bytes
from ck_jax._plan.sizes import minimum, typical
from ck_jax._programs.dtypes import bits

_FEW_CHANNELS = 8  # at most, where there is one group
_SMALL_GROUP = 32  # and where there are several
_SECTOR_BYTES = 32


def patch_plans(problem: ConvProblem, arch: Architecture) -> Iterator[Plan]:
    """Yields nothing unless the groups are small, and a patch and its weights fit on chip."""
    geometry = problem.geometry
    is_small = geometry.channels <= (_FEW_CHANNELS if geometry.groups == 1 else _SMALL_GROUP)
    is_float = problem.gemm.spec.multiply in ("bfloat16", "float16", "float32")
    if not (is_small and is_float and (axes := stencils(problem))):
        return
    # On an H200, 128x7x7x1024 in 32 groups takes 38 us here, and 21 as an implicit GEMM.
    is_wide = min(group_shape(problem)) >= _SMALL_GROUP and problem.kind != "weight_gradient"
    if is_wide and arch.family == "hopper" and hopper_gemms(problem):
        return
    unit = matrix_unit(problem.gemm, arch, any_shape=True)
    if best := min(tilings(problem, arch, unit, axes), key=lambda t: t.time, default=None):
        for resident in sorted({best.resident, max(best.resident - 1, 1), 1}, reverse=True):
            plan = patch_plan(best, resident)
            yield replace(
                plan, slower_than_xla=_why_xla_is_faster(best), unless_it_spills=resident > 1
            )


def _why_xla_is_faster(tiling: PatchTiling) -> str | None:
    problem, columns = tiling.problem, group_shape(tiling.problem)[1]
    channels, element = problem.geometry.channels, bits(tiling.unit.a) // 8
    # On an H200, in 32 groups of bfloat16: 128x14x14x512 takes 36 us to cuDNN's 37, and
    # 128x7x7x1024 takes 38 to its 25. But cuDNN copies groups apart unless their size is a power
    # of two: 128x14x14x768 takes 59 us to its 664.
    is_copied = element == 2 and channels.bit_count() > 1 and problem.kind == "forward"
    if channels * element > _SECTOR_BYTES and not is_copied:
        return "the vendor's library is faster on groups of this size"
    is_narrow = problem.features < 4 or tiling.columns < min(columns, 8)
    if problem.geometry.groups > 1:
        is_narrow |= channels % 4 != 0 or tiling.groups * channels * element < _SECTOR_BYTES
    if is_narrow or tiling.unit.kind == "multiply_add":
        return "these channels and this precision leave the matrix units all but idle"
    return None


def patch_plan(tiling: PatchTiling, resident: int) -> Plan:
    """Returns the plan for one tiling. Its registers let `resident` blocks share a core."""
    problem, arch, gemm = tiling.problem, tiling.arch, tiling.problem.gemm
    # A block takes many tiles, since it first lays out its weights, or at last stores its sums.
    room = arch.cores * resident // (tiling.slices * typical(gemm.batch_count))
    parts = minimum(tile_count(problem, tiling.axes), max(room, 1))
    members = factor_members(gemm) | stencil_members(problem, tiling.axes)
    members |= Members(
        arguments={"parts": parts},
        constants={
            "threads": tiling.threads,
            "group_columns": group_shape(problem)[1],
            "block_groups": tiling.groups,
            "block_columns": tiling.columns,
            "bands": tiling.bands,
            "shared_bytes": tiling.shared_bytes,
            **tiling.constants,
        },
        types={"Unit": tiling.unit.cpp_type},
        nested="".join(
            f"{definition(name, {}, layout._asdict(), {}, '')};\n"
            for name, layout in tiling.layouts.items()
        ),
    )
    is_weight_gradient = problem.kind == "weight_gradient"

    def main_loop(epilogue: Members, _: object) -> Launch:
        return with_constant_rows(epilogue | members).launch(
            f"conv_patch_{problem.kind}_{tiling.windows}x{tiling.groups * tiling.columns}",
            f"kernels/conv/patch/{'weight_gradient' if is_weight_gradient else 'kernel'}.h",
            f"conv::patch_{'weight_gradient' if is_weight_gradient else 'convolution'}",
            grid=(gemm.batch_count * parts * tiling.slices,),
            block=tiling.threads,
            blocks_per_core=resident,
            shared_bytes=dynamic_bytes(arch, tiling.shared_bytes),
        )

    if not isinstance(tiling, WindowTiling):
        return assemble(gemm, arch, main_loop, PARTIAL_SUMS_TILE, splits=parts)
    rows = parts * tiling.waves * tiling.rows_at_once
    return assemble(gemm, arch, main_loop, pixel_tile(gemm, rows))
