"""Turns one configuration of Hopper's GEMM into a plan: its kernel's `Problem` and grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.assemble import StoreTile, assemble
from ck_jax._plan.gemm.groups import group_table, row_tiles
from ck_jax._plan.gemm.hopper_dequantizing import (
    DequantizingTiling,
    loop_members,
)
from ck_jax._plan.gemm.hopper_groups import (
    factor_map_members,
    sliding_from_above,
)
from ck_jax._plan.gemm.hopper_operands import (
    Factor,
    Repacker,
    factors,
    matrix_number,
    tensor_map,
)
from ck_jax._plan.gemm.hopper_search import resident_clusters
from ck_jax._plan.gemm.hopper_staging import CHUNK_ROWS, loaded_views
from ck_jax._plan.gemm.hopper_tiling import (
    LONG_EPILOGUE,
    STAGE_DEPTH_BYTES,
    WARPGROUP_WARPS,
    Configuration,
    epilogue_length,
)
from ck_jax._plan.gemm.hopper_windows import kernel_padding, window_tma_members
from ck_jax._plan.gemm.members import scale_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.gemm.views import MatrixView
from ck_jax._plan.launch import Launch, Plan
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import ceil_div, divides, minimum
from ck_jax._programs.dtypes import bits


def configured_plan(problem: GemmProblem, arch: Architecture, config: Configuration) -> Plan:
    """Returns the whole plan, with the launches that first copy factors which TMA cannot read."""
    repacker = Repacker(problem)
    tiling, staging = config.tiling, config.staging
    a, b = factors(problem)
    a, scales = repacker.readable(a), _scale_members(problem)
    blocks = [block for block in (problem.spec.a_scale_block, problem.spec.b_scale_block) if block]
    depth = 8 * STAGE_DEPTH_BYTES // bits(a.dtype)
    span = 2 if blocks and math.gcd(*blocks) % (2 * depth) == 0 else 1
    parts = config.splits * config.cluster_k
    multiple = max(span, tiling.round_steps)
    steps = multiple * ceil_div(problem.k, multiple * depth * parts)
    if isinstance(tiling, DequantizingTiling):
        b = replace(b, is_dequantized=True)
        scales |= loop_members(problem, tiling, steps if parts > 1 else None)
        header, template = "kernels/gemm/hopper/dequantizing/kernel.h", "hopper::dequantizing_gemm"
    else:
        padding = kernel_padding(problem, arch, config)
        b = repacker.padded(b, padding) if padding else repacker.readable(b)
        header, template = "kernels/gemm/hopper/kernel.h", "hopper::gemm"
    shared_bytes = config.shared_bytes_for(staging, config.stages)
    length = epilogue_length(problem) if config.runs_epilogue else 0

    height = tiling.tile_m * config.cluster_m
    table = group_table(problem, arch, height, problem.first_scratch + len(repacker.scratch))
    rows = row_tiles(problem, height)
    columns = ceil_div(problem.n, config.tile_n * config.cluster_n)
    units = rows * columns * problem.batch_count * config.splits
    resident = max(resident_clusters(arch, config.cluster), 1)
    persistent = config.cluster_k == 1 and not (isinstance(units, int) and units <= resident)
    schedule = Members(
        arguments={
            "k": problem.k,
            "units": units,
            "unit_rows": rows,
            "unit_columns": columns,
            "band_rows": minimum(rows, config.band_rows),
            "splits": config.splits,
            "steps": steps,
        },
        constants={
            "tile_m": tiling.tile_m,
            "tile_n": config.tile_n,
            "consumers": tiling.consumers,
            "ping_pong": tiling.ping_pong,
            "stages": config.stages,
            "cluster_m": config.cluster_m,
            "cluster_n": config.cluster_n,
            "cluster_k": config.cluster_k,
            "promotion_steps": span,
            "persistent": persistent,
            "overlaps_last_rows": config.overlaps_last_rows(problem),
            "is_split": config.splits > 1,
            "chunk_columns": staging.columns,
            "reduces_part_of_a_chunk": problem.has_sums and not divides(staging.columns, problem.n),
            "operand_slots": staging.operand_slots,
            "result_slots": staging.result_slots,
            "borrowing_results": _mask(staging.borrowers),
            "table_repeats": staging.table_repeats,
            "unrolled_chunks": config.unrolled_chunks(length),
            "is_long_epilogue": length >= LONG_EPILOGUE,
            "shared_bytes": shared_bytes,
        },
    )
    grid = (rows * columns * config.cluster, problem.batch_count * config.splits)
    members = (
        schedule
        | scales
        | table.members
        | _factor_members(problem, a, b, config)
        | _staged_members("operand", loaded_views(problem), staging.operand_sizes, config)
    )

    def main_loop(epilogue: Members, stored: Sequence[Matrix]) -> Launch:
        views = [MatrixView(i, f"result{i}", matrix) for i, matrix in enumerate(stored)]
        slides = problem.spec.ragged == "m"
        results = _staged_members("result", views, staging.result_sizes, config, slides)
        return (epilogue | members | results).launch(
            f"{problem.name}_hopper_{tiling.name}",
            header,
            template,
            grid=(minimum(units, resident) * config.cluster,) if persistent else grid,
            block=(tiling.consumers + 1) * WARPGROUP_WARPS * arch.wave_size,
            shared_bytes=shared_bytes,
            cluster=config.cluster,
            overlaps=True,
        )

    return assemble(
        problem,
        arch,
        main_loop,
        StoreTile(tiling.rows, config.tile_n, config.runs_epilogue, height // tiling.rows),
        splits=config.splits,
        before=(*repacker.launches, *table.launches),
        scratch=(*repacker.scratch, *table.scratch),
    )


def _scale_members(problem: GemmProblem) -> Members:
    """The scales, and if there are any, the constants that say how they are stored."""
    spec, members = problem.spec, scale_members(problem)
    if not problem.is_scaled:
        return members
    layout = {"transpose_a": spec.transpose_a, "transpose_b": spec.transpose_b}
    return members | Members(constants={**layout, "scale_columns": spec.b_scale_columns})


def _factor_members(problem: GemmProblem, a: Factor, b: Factor, config: Configuration) -> Members:
    if problem.windowing:
        return window_tma_members(problem, a, b, config)
    left = factor_map_members(problem, "a", a, config.tiling.loaded_rows, sharers=config.cluster_n)
    return left | factor_map_members(problem, "b", b, config.tile_n, sharers=config.cluster_m)


def _staged_members(
    role: str,
    views: Sequence[MatrixView],
    sizes: Sequence[int],
    config: Configuration,
    slides: bool = False,
) -> Members:
    """The maps of those of the epilogue's operands, or results, that TMA moves."""
    matrices = [view.matrix for view in views]
    staged = [i for i, size in enumerate(sizes) if size]
    copied = [i for i in staged if role in config.staging.boxed_roles and matrices[i].is_aligned]
    # Without boxes, the lanes fetch the operands ahead of need, as TMA would.
    ahead = staged if role == "operand" else copied
    columns, splits = config.staging.columns, config.splits
    maps = {
        f"{role}{i}_map": tensor_map(matrices[i], CHUNK_ROWS, columns * sizes[i], copies=splits)
        for i in copied
    }
    names = {i: f"{role}{i}_map" for i in copied}
    numbers = {
        i: f"int({matrix_number(matrices[i], f'{views[i].name}_layer()', is_split=splits > 1)})"
        for i in copied
    }
    if slides:
        maps = {name: sliding_from_above(tensor) for name, tensor in maps.items()}
        numbers = {i: f"{number} * int(m)" for i, number in numbers.items()}
    return Members(
        arguments=maps,
        constants={f"staged_{role}s": _mask(staged), f"copied_{role}s": _mask(ahead)},
        code=_by_position(f"auto& {role}_map(Index<I>)", names)
        + _by_position(f"auto {role}_matrix(Index<I>, u32 batch, u32 split)", numbers),
    )


def _mask(positions: Sequence[int]) -> int:
    return sum(1 << position for position in positions)


def _by_position(signature: str, values: Mapping[int, str]) -> str:
    cases = "".join(f"  if constexpr (I == {i}) return {value};\n" for i, value in values.items())
    return f"template <int I>\nCK_DEVICE {signature} const {{\n{cases}}}\n"
