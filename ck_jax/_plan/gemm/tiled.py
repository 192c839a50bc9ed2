"""Plans the portable tiled GEMM, `kernels/gemm/tiled/kernel.h`, which covers every problem."""

from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.assemble import assemble, block_tile
from ck_jax._plan.gemm.dequantizing import dequantizes, with_exact_scales_first
from ck_jax._plan.gemm.groups import group_table, row_tiles
from ck_jax._plan.gemm.members import factor_members, scale_members
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.tiling import (
    GENERAL_TILE,
    WaveTiling,
    has_32_bit_offsets,
    ranked_tilings,
    stage_bytes,
    wave_tiling,
)
from ck_jax._plan.gemm.units import Unit, matrix_unit
from ck_jax._plan.gemm.window_members import window_integer, window_members
from ck_jax._plan.launch import MOST_BLOCKS_YZ, Launch, Plan
from ck_jax._plan.members import Members, dynamic_bytes
from ck_jax._plan.sizes import ceil_div, typical
from ck_jax._programs.dtypes import bits


def tiled_plans(problem: GemmProblem, arch: Architecture) -> Iterator[Plan]:
    """The tilings that suit the shape, best first, then one whose source serves any shape."""
    problem = with_exact_scales_first(problem, arch)
    unit = matrix_unit(problem, arch)
    for ranked, splits in ranked_tilings(problem, unit, arch):
        yield tiled_plan(problem, arch, unit, ranked, splits)

    unit = matrix_unit(problem, arch, any_shape=True)
    general = wave_tiling(problem, unit, arch, GENERAL_TILE, any_shape=True)
    assert general, "The general tile suits every unit."
    yield tiled_plan(problem, arch, unit, general, problem.spec.split_k or 1, any_shape=True)


def tiled_plan(
    problem: GemmProblem,
    arch: Architecture,
    unit: Unit,
    tiling: WaveTiling,
    splits: int = 1,
    *,
    any_shape: bool = False,
) -> Plan:
    """The plan for one choice of unit, tiling and number of splits."""
    spec = problem.spec
    threads = tiling.waves_m * tiling.waves_n * arch.wave_size
    split_depth = ceil_div(ceil_div(problem.k, tiling.k), min(splits, MOST_BLOCKS_YZ)) * tiling.k
    # Whole tiles may cover K in fewer splits than were asked for.
    used_splits = ceil_div(problem.k, split_depth)

    stage = stage_bytes(problem, unit, tiling.m, tiling.n, tiling.k, tiling.promotion_span)
    ring_bytes = tiling.stages * stage
    slab_stride = _slab_stride(tiling.n, spec.accumulate, unit)
    slab_row_bytes = spec.accumulators * slab_stride * bits(spec.accumulate) // 8
    slab_rows = tiling.waves_m * unit.rows
    while tiling.m % (2 * slab_rows) == 0 and 2 * slab_rows * slab_row_bytes <= ring_bytes:
        slab_rows *= 2
    store_run = max(_store_run(problem, splits, any_shape), tiling.n // threads)
    sum_bytes = 8 * threads * store_run if problem.has_sums else 0
    shared_bytes = max(ring_bytes, slab_rows * slab_row_bytes, sum_bytes)

    tile_offset = "u32" if has_32_bit_offsets(problem, arch) and not any_shape else "i64"
    members = factor_members(problem, any_shape=any_shape) | scale_members(problem)
    if problem.windowing:
        members |= window_members(problem, window_integer(problem))
        members |= Members(
            constants={"tiles_within_taps": problem.windowing.channels % tiling.k == 0}
        )
    table = group_table(problem, arch, tiling.m, problem.first_scratch)
    members |= table.members | Members({"splits": used_splits} if spec.ragged == "k" else {})
    # A chiplet that took a range of tiles could get only idle ones, or all of a large group.
    chiplets = 1 if spec.ragged else arch.chiplets
    members |= Members(
        arguments={"split_depth": split_depth},
        types={"Unit": unit.cpp_type, "TileOffset": tile_offset},
        constants={
            "threads": threads,
            "waves_m": tiling.waves_m,
            "tile_m": tiling.m,
            "tile_n": tiling.n,
            "tile_k": tiling.k,
            "stages": tiling.stages,
            "async_a": tiling.async_a,
            "async_b": tiling.async_b,
            "pack": _pack(unit, tiling),
            "promotion_span": tiling.promotion_span,
            "slab_rows": slab_rows,
            "slab_stride": slab_stride,
            "store_run": store_run,
            "shared_bytes": shared_bytes,
            "chiplets": chiplets,
        },
    )
    tiles = problem.batch_count * row_tiles(problem, tiling.m) * ceil_div(problem.n, tiling.n)

    def main_loop(epilogue: Members, _: object) -> Launch:
        return (epilogue | members).launch(
            f"{problem.name}_{unit.kind}_{tiling.m}x{tiling.n}x{tiling.k}",
            "kernels/gemm/tiled/kernel.h",
            "tiled_gemm<StepOrder::interleaved>" if tiling.is_interleaved else "tiled_gemm",
            grid=(tiles, used_splits),
            block=threads,
            blocks_per_core=tiling.blocks_per_core,
            shared_bytes=dynamic_bytes(arch, shared_bytes),
            overlaps=bool(spec.ragged),
        )

    plan = assemble(
        problem,
        arch,
        main_loop,
        block_tile(problem, arch, tiling.m, tiling.n, store_run),
        splits=used_splits if splits > 1 else 1,
        before=table.launches,
        scratch=table.scratch,
        any_shape=any_shape,
    )
    verdict = _why_xla_is_faster(problem)
    may_spill = tiling.is_interleaved or (dequantizes(spec) and not any_shape)
    return replace(plan, slower_than_xla=verdict, unless_it_spills=may_spill)


def _why_xla_is_faster(problem: GemmProblem) -> str | None:
    """The kernel must win back, by saving a pass, what it loses to the vendor's library."""
    # With groups it took 23% to 95% of the time of XLA's padded form, on an H200.
    if problem.spec.ragged or problem.gains_by_scaling or problem.is_bound_by_epilogue:
        return None
    return "on these operands, the vendor's library gains more than fusion saves"


def _pack(unit: Unit, tiling: WaveTiling) -> int:
    """How many instructions' fragments a lane reads from shared memory at once."""
    if unit.kind == "multiply_add" or (unit.kind == "mma_sync" and unit.a != "float64"):
        return 1
    fill = 128 // (unit.k_per_lane * bits(unit.a))
    return max(min(fill, (tiling.promotion_span or tiling.k) // unit.depth), 1)


def _slab_stride(columns: int, dtype: str, unit: Unit) -> int:
    """A row of `Slab` with its gaps, padded so that successive rows start in other banks."""
    chunk = 128 // bits(dtype)
    # On NVIDIA four lanes fill 8 values of a row; elsewhere one lane fills a chunk at most.
    shift = 8 if unit.kind == "mma_sync" else chunk
    used = columns + columns // 8
    return used + (shift - used) % (2 * shift)


def _store_run(problem: GemmProblem, splits: int, any_shape: bool) -> int:
    """The columns of a thread in the epilogue: 16 bytes of the narrowest result, if rows allow."""
    dtypes = [problem.spec.accumulate] if splits > 1 else [r.dtype for r in problem.results]
    run = min(128 // min(map(bits, dtypes)), 8)
    return run if any_shape else min(run, typical(problem.n) & -typical(problem.n))
