"""Plans the GEMM for a few rows, `kernels/gemm/streaming/kernel.h`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.assemble import assemble, block_tile
from ck_jax._plan.gemm.groups import group_table, row_tiles, rows_per_matrix
from ck_jax._plan.gemm.hopper_dequantizing import can_dequantize
from ck_jax._plan.gemm.members import factor_members, scale_members
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.streaming_costs import estimated_time
from ck_jax._plan.gemm.streaming_layout import STORE_RUN, Layout, Step, Stream
from ck_jax._plan.gemm.units import Unit
from ck_jax._plan.launch import Launch, Plan
from ck_jax._plan.members import Members, dynamic_bytes
from ck_jax._plan.sizes import ceil_div, divides, typical
from ck_jax._programs.dtypes import CPP_TYPES, bits

_MOST_ROWS = 64
# Rows of a group, where Hopper's own kernel must first widen all experts: with 192 rows of int4 for
# each of 128, that takes 782 us on an H200, and this one 660.
_MOST_ON_NARROW_EXPERTS = 192
_LARGE_MATRIX = 2**22  # 16x1024x1024 in int4 takes 2.9 us on an H200, and 3.6 in Hopper's own
_MOST_DEPTH = 2**30  # the kernel counts K in 32 bits
_CANDIDATES = 4  # plans for the tuner to race


def streaming_plans(problem: GemmProblem, arch: Architecture) -> Iterator[Plan]:
    """The best few layouts, for a problem that this kernel serves best."""
    stream = Stream.of(problem, arch)
    if not _is_possible(stream) or rows_per_matrix(problem) > _most_rows(stream):
        return
    reason = _why_xla_is_faster(stream)
    for layout in _candidates(stream):
        yield replace(streaming_plan(stream, layout), slower_than_xla=reason, unless_it_spills=True)


def streaming_plan(stream: Stream, layout: Layout) -> Plan:
    """The plan for one layout."""
    problem, arch, step = stream.problem, stream.arch, layout.step
    columns, threads = stream.width(step, layout.strips), layout.waves * arch.wave_size
    tiles_m, tiles_n = row_tiles(problem, step.tile_m), ceil_div(problem.n, columns)
    shared_bytes = stream.shared_bytes(layout)

    members = factor_members(problem)
    # Widening 4 bits is short of registers and instructions, and a constant stride saves both.
    if stream.weight_bits == 4:
        members = members.compiled_in(["b_row_stride"])
    members |= scale_members(problem)
    table = stream.sorting or group_table(problem, arch, step.tile_m, problem.first_scratch)
    members |= table.members
    # A division before the first load would be felt in a kernel of a few microseconds.
    members |= Members(constants={"tiles_m": 1}) if tiles_m == 1 else Members({"tiles_m": tiles_m})
    members |= Members(
        arguments={"tiles_n": tiles_n},
        types={"Unit": _transposed(stream.unit)},
        constants={
            "threads": threads,
            "tile_m": step.tile_m,
            "tile_n": columns // layout.cluster,
            "lane_columns": step.lane_columns,
            "k_run": step.k_run,
            "step_depth": step.depth,
            "strips": layout.strips,
            "waves_k": layout.waves_k,
            "cluster": layout.cluster,
            "splits": layout.splits,
            "batched": problem.batch_count != 1,
            "ragged_n": not divides(step.lane_columns, problem.n),
            "ragged_k": not divides(step.depth, problem.k),
            "promotes": stream.promotes,
            "slab_rows": stream.slab_rows(layout),
            "store_run": STORE_RUN,
            "shared_bytes": shared_bytes,
        },
    )

    if step.reads_ahead:
        members |= Members(constants={"ring_stages": step.ring_stages})

    def main_loop(epilogue: Members, _: object) -> Launch:
        return (epilogue | members).launch(
            f"gemm_streaming_{step.tile_m}x{columns}",
            "kernels/gemm/streaming/kernel.h",
            "streaming_gemm",
            grid=(problem.batch_count * tiles_m * tiles_n * layout.cluster, layout.splits),
            block=threads,
            blocks_per_core=layout.blocks_per_core,
            shared_bytes=dynamic_bytes(arch, shared_bytes),
            cluster=layout.cluster,
            overlaps=bool(table.launches),
        )

    tile = block_tile(problem, arch, step.tile_m, columns // layout.cluster, STORE_RUN)
    return assemble(
        problem,
        arch,
        main_loop,
        tile,
        splits=layout.splits,
        before=table.launches,
        scratch=table.scratch,
    )


def _is_possible(stream: Stream) -> bool:
    problem = stream.problem
    # On RDNA 3 each lane would convert 16 values of fp8 in software for every product, and spill.
    has_fp8 = any(matrix.dtype.startswith("float8") for matrix in (problem.a, problem.b[0]))
    return (
        stream.unit.kind not in ("dpp", "multiply_add")
        and stream.unit.a != "float64"
        and not (has_fp8 and stream.arch.family == "rdna3")
        and not problem.spec.transpose_a
        and typical(problem.k) < _MOST_DEPTH
    )


def _most_rows(stream: Stream) -> int:
    """Returns the most rows for one matrix at which this kernel is the fastest.

    Hopper's own kernel wins from 33 rows on, if it can read `b` as it is stored.
    """
    b, spec = stream.problem.b[0], stream.problem.spec
    is_as_stored = b.dtype == stream.unit.b and b.is_aligned and not stream.problem.is_scaled
    is_readable = bits(b.dtype) == 16 or (bits(b.dtype) == 8 and spec.transpose_b)
    if stream.arch.family != "hopper" or stream.sorting:
        return _MOST_ROWS
    # On an H200 at 4096x14336, 24 rows of int4 take 19.6 us to its 16, and 64 of block-scaled fp8
    # 64 us, where it takes 19 for 128.
    has_tiled_scales = spec.multiply == "float8" and spec.b_scale_columns % 8 == 0
    if has_tiled_scales and is_readable and b.is_aligned:
        return 16
    if can_dequantize(stream.problem):
        # 8 rows take 12 us to its 13, and 16 rows 13.8. In shorter blocks it would round weights.
        loses_nothing = spec.scales_first or spec.b_scale_block % 128 == 0
        is_large = typical(stream.problem.k * stream.problem.n) >= _LARGE_MATRIX
        return 8 if loses_nothing and is_large else 16
    if not (is_as_stored and is_readable):
        return _MOST_ON_NARROW_EXPERTS if spec.ragged and bits(b.dtype) <= 8 else _MOST_ROWS
    # On an H200, 128 experts of 16 rows take 311 us to its 303, and of 32 rows 395 to 305.
    if spec.ragged:
        return 16
    # A batch fills the chip with its tiles: 108 us to 114 for 320 products of 32x1728x256.
    return 16 if typical(stream.problem.batch_count) >= 32 else 32


def _why_xla_is_faster(stream: Stream) -> str | None:
    problem = stream.problem
    b, is_bare = problem.b[0], len(problem.spec.epilogue.nodes) == 1
    if problem.is_scaled or problem.spec.gating or problem.spec.ragged:
        return None
    widens_bytes = bits(b.dtype) == 8 and b.dtype != stream.unit.b
    # On the H100: 41 us to XLA's 38 at 64x4096x14336 in int8, but 27 to 33 at 32 rows.
    if widens_bytes and typical(problem.m) > 32:
        return "XLA is faster on 8-bit weights for more than 32 rows"
    # 151 us to 118 at 3x15616x13862.
    if widens_bytes and b.alignment < 4:
        return "XLA is faster on 8-bit weights whose rows are no multiple of 4 long"
    # 38 us to 35 at 4x768x50257.
    if is_bare and b.alignment == 1 and b.dtype == stream.unit.b:
        return "XLA is faster on weights whose rows have an odd length, with nothing to fuse"
    # 345 us to 332 at 16x4096x128256.
    if problem.is_plain and typical(problem.n) > 2**16:
        return "XLA is faster on so many columns, with nothing to fuse"
    # 2.4 us to 1.6 for 472 products of 16x24x24.
    if problem.is_plain and typical(problem.k) < 64:
        return "XLA is faster on so short a K, with nothing to fuse"
    return None


def _candidates(stream: Stream) -> list[Layout]:
    """The best layout for each of the best steps, and then the next best of all.

    Layouts with one step need the same registers, so the first ones stand in if a kernel spills.
    """
    ranked = sorted(stream.layouts(), key=partial(estimated_time, stream))
    by_step: dict[Step, Layout] = {}
    for layout in ranked:
        by_step.setdefault(layout.step, layout)
    return list(dict.fromkeys([*list(by_step.values())[:_CANDIDATES], *ranked[:_CANDIDATES]]))


def _transposed(unit: Unit) -> str:
    """The unit's type with `b` as its first operand."""
    a, b = CPP_TYPES[unit.a], CPP_TYPES[unit.b]
    return unit.cpp_type.replace(f"<{a}, {b}", f"<{b}, {a}")
