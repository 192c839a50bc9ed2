"""Puts a main loop into a whole plan, with the launches that finish split and reduced results."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.epilogue import epilogue_members
from ck_jax._plan.gemm.groups import row_tiles
from ck_jax._plan.gemm.members import shape_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix, dense_matrix
from ck_jax._plan.gemm.split_k import clear_launch, finish_blocks, finish_launch, part_store_members
from ck_jax._plan.gemm.views import operand_views
from ck_jax._plan.gemm.window_members import row_map_members
from ck_jax._plan.launch import Buffer, Launch, Plan
from ck_jax._plan.members import Members
from ck_jax._plan.rows.partials import add_exponentials, reduce_partials
from ck_jax._plan.sizes import Size, ceil_div, product


class StoreTile(NamedTuple):
    """The part of the product that a kernel's epilogue has at hand at once."""

    rows: int  # that one partial result of a reduction covers
    columns: int  # likewise
    holds_partners: bool = True  # all the columns that the epilogue reads together
    parts: int = 1  # how many such tiles lie above one another in a tile of the scheduler
    row_parts: Size | None = None  # the partial results over rows, if not one for each `rows`


def block_tile(
    problem: GemmProblem, arch: Architecture, tile_m: int, tile_n: int, run: int
) -> StoreTile:
    """Describes `kernels/gemm/tile_store.h`, whose threads take `run` columns each."""
    return StoreTile(tile_m, min(tile_n, arch.wave_size * run), problem.holds_partners(tile_n))


def assemble(
    problem: GemmProblem,
    arch: Architecture,
    main_loop: Callable[[Members, Sequence[Matrix]], Launch],
    tile: StoreTile,
    *,
    splits: Size = 1,
    before: Sequence[Launch] = (),
    scratch: Sequence[Buffer] = (),
    any_shape: bool = False,
) -> Plan:
    """Returns the whole plan around the launch that `main_loop` makes.

    `main_loop` is given the members that `Epilogue<Problem>` needs, and the matrices that it
    stores. Each split of K has its own copy of those, after that of the split before.

    With `splits` over 1, or a tile that lacks some partners, that epilogue only stores the
    accumulators, and a further launch adds them up and runs the real one. A reduced result is
    stored in partial results, which a last launch reduces. The launches in `before` come first,
    and `scratch` holds the buffers that the planner has already allocated.
    """
    scratch = list(scratch)

    def allocate(shape: Sequence[Size], dtype: str) -> Buffer:
        scratch.append(Buffer(problem.first_scratch + len(scratch), tuple(shape), dtype))
        return scratch[-1]

    is_fused = splits == 1 and tile.holds_partners
    atomic = splits != 1 and not problem.spec.deterministic
    copies = 1 if atomic else splits
    finish = finish_blocks(problem, arch, copies)
    if not is_fused:
        tile = StoreTile(finish.tile_m, finish.tile_n)

    program = problem.spec.epilogue
    stored, reduced_axes = list(problem.results), {}
    unfinished: dict[tuple[Any, ...], list[tuple[Buffer, Buffer]]] = defaultdict(list)
    exponentials: list[tuple[Buffer, Buffer, Buffer]] = []  # partial sums, their peaks, the result
    for i, result in enumerate(program.results):
        if result.summed:
            reduced_axes[i] = problem.reduced_axis(i)
            if reduced_axes[i] == -1:
                sizes = (*problem.batch, problem.m, ceil_div(problem.n, tile.columns))
            elif tile.row_parts is not None:
                sizes = (*problem.batch, tile.row_parts, problem.n)
            elif is_fused and problem.spec.ragged == "m":
                rows = row_tiles(problem, tile.rows * tile.parts) * tile.parts
                sizes = (*problem.batch, rows, problem.n)
            else:
                sizes = (*problem.batch, ceil_div(problem.m, tile.rows), problem.n)
            wide = "float64" if program.nodes[result.node].dtype == "float64" else "float32"
            partials = allocate(sizes, wide)
            buffer = stored[i].buffer
            if (peak := program.peak_of(result)) is None:
                unfinished[result.reducer, sizes, buffer.shape].append((partials, buffer))
            else:
                exponentials.append((partials, stored[program.buffers.index(peak)].buffer, buffer))
            stored[i] = dense_matrix(partials)
    reductions: list[Launch] = []
    for (reducer, *_), pairs in unfinished.items():
        rest = reduce_partials(pairs, reducer, arch, problem.first_scratch + len(scratch))
        scratch += rest.scratch
        reductions += rest.launches
    for buffers in exponentials:
        rest = add_exponentials(*buffers, arch, problem.first_scratch + len(scratch))
        scratch += rest.scratch
        reductions += rest.launches
    shape = shape_members(problem)
    unsplit = Members(constants={"atomic": False, "split_stride": 0})
    epilogue = shape | unsplit | row_map_members(problem)
    operands = operand_views(problem)
    epilogue |= epilogue_members(program, operands, stored, reduced_axes, any_shape=any_shape)

    if is_fused:
        launches = [main_loop(epilogue, stored)]
    else:
        extent = (*problem.batch, problem.m, problem.n)
        count = problem.spec.accumulators
        buffer = allocate((count, copies, *extent), problem.spec.accumulate)
        first = dense_matrix(replace(buffer, shape=extent))
        parts = [replace(first, offset=product(extent) * copies * i) for i in range(count)]
        split_stride = 0 if atomic else product(extent)
        launches = [
            *([clear_launch(buffer, arch)] if atomic else []),
            main_loop(shape | part_store_members(problem, parts, split_stride, atomic), parts),
            finish_launch(problem, arch, finish, epilogue, parts, copies, split_stride),
        ]
    return Plan((*before, *launches, *reductions), tuple(scratch), problem.aliases)
