"""Puts a main loop into a whole plan, with the launches that finish split and reduced results."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.epilogue import epilogue_members
from ck_jax._plan.gemm.groups import row_tiles
from ck_jax._plan.gemm.members import matrix_members, shape_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix, dense_matrix
from ck_jax._plan.gemm.views import operand_views
from ck_jax._plan.gemm.window_members import row_map_members
from ck_jax._plan.launch import Buffer, Launch, Plan, Pointer
from ck_jax._plan.members import Members
from ck_jax._plan.rows.select import add_exponentials, reduce_partials
from ck_jax._plan.sizes import Size, ceil_div, minimum, product, typical
from ck_jax._programs.dtypes import CPP_TYPES
from ck_jax._programs.program import identity

MOST_SPLITS = 65535  # the longest second axis of a grid

_THREADS = 256
_FINISH_COLUMNS = 128  # at most, of a block that adds up the splits
_FINISH_RUN = 4  # columns of one of its threads
_MOST_UNROLLED = 16  # splits whose sums that thread requests all at once
_FEWEST_TURNS = 4  # splits that it takes, at least
_MOST_TEAMS = 16
_CPU_FINISH_TILE = (16, 512)


class StoreTile(NamedTuple):
    """The part of the product that a kernel's epilogue has at hand at once."""

    rows: int  # that one partial result of a reduction covers
    columns: int  # likewise
    holds_partners: bool = True
    parts: int = 1  # of these that lie above one another in a tile of the scheduler
    row_parts: Size | None = None  # the partial results over rows, if not one for each `rows`


def block_tile(
    problem: GemmProblem, arch: Architecture, tile_m: int, tile_n: int, run: int
) -> StoreTile:
    """Returns that of `kernels/gemm/tile_store.h`, whose threads take `run` columns each."""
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
    """The plan around `main_loop`, which is given the members that `Epilogue<Problem>` needs, and
    the matrices that it stores. A split's follow those of the split before.

    With `splits` over 1, or a tile that lacks some partners, that epilogue only stores the
    accumulators, and a further launch adds them up and runs the real one. A reduced result is
    stored in partial results, which a last launch reduces. `before` and `scratch` are the
    planner's own.
    """
    scratch = list(scratch)

    def allocate(shape: Sequence[Size], dtype: str) -> Buffer:
        scratch.append(Buffer(problem.first_scratch + len(scratch), tuple(shape), dtype))
        return scratch[-1]

    is_fused = splits == 1 and tile.holds_partners
    atomic = splits != 1 and not problem.spec.deterministic
    copies = 1 if atomic else splits
    finish = _finish_blocks(problem, arch, copies)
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
    epilogue = shape | _unsplit() | row_map_members(problem)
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
            *([_clear(buffer, arch)] if atomic else []),
            main_loop(shape | _store_parts(problem, parts, split_stride, atomic), parts),
            _finish(problem, arch, finish, epilogue, parts, copies, split_stride),
        ]
    return Plan((*before, *launches, *reductions), tuple(scratch), problem.aliases)


def _unsplit() -> Members:
    return Members(constants={"atomic": False, "split_stride": 0})


def _store_parts(
    problem: GemmProblem, parts: Sequence[Matrix], split_stride: Size, atomic: bool
) -> Members:
    program = identity(problem.spec.accumulate, len(parts))
    split = Members(arguments={"split_stride": split_stride}, constants={"atomic": atomic})
    return split | epilogue_members(program, (), parts)


def _clear(buffer: Buffer, arch: Architecture) -> Launch:
    count = product(buffer.shape)
    members = Members(arguments={"data": Pointer(buffer, writable=True), "count": count})
    blocks = minimum(ceil_div(count, _THREADS), 8 * arch.cores)
    members |= Members(
        constants={"threads": _THREADS}, types={"Accumulator": CPP_TYPES[buffer.dtype]}
    )
    return members.launch(
        "gemm_clear", "kernels/gemm/split_k.h", "clear_parts", grid=(blocks,), block=_THREADS
    )


@dataclass(frozen=True)
class _FinishBlocks:
    """Those of the launch that adds up the splits. `kernels/gemm/split_k.h` explains teams."""

    tile_m: int
    tile_n: int
    teams: int = 1

    @classmethod
    def in_teams(cls, teams: int) -> "_FinishBlocks":
        elements = _THREADS // teams * _FINISH_RUN
        tile_n = min(elements, _FINISH_COLUMNS)
        return cls(elements // tile_n, tile_n, teams)

    def count(self, problem: GemmProblem) -> Size:
        tiles = ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n)
        return tiles * problem.batch_count


def _finish_blocks(problem: GemmProblem, arch: Architecture, copies: Size) -> _FinishBlocks:
    """Forms as many teams as have enough splits to add, while the chip has room for the blocks."""
    if arch.vendor == "cpu":
        return _FinishBlocks(*_CPU_FINISH_TILE)
    teams = 1
    while (
        teams < _MOST_TEAMS
        and typical(copies) > teams * _FEWEST_TURNS
        and typical(_FinishBlocks.in_teams(2 * teams).count(problem)) <= 2 * arch.cores
    ):
        teams *= 2
    return _FinishBlocks.in_teams(teams)


def _finish(
    problem: GemmProblem,
    arch: Architecture,
    finish: _FinishBlocks,
    epilogue: Members,
    parts: Sequence[Matrix],
    copies: Size,
    stride: Size,
) -> Launch:
    members = epilogue | matrix_members("part", "Part", parts)
    tile, grid = {"tile_m": finish.tile_m, "tile_n": finish.tile_n}, (finish.count(problem),)
    if arch.vendor == "cpu":
        members |= Members(constants=tile)
        return members.launch("gemm_finish", "cpu/gemm.h", "finish_task", grid=grid, block=1)
    if isinstance(copies, int) and copies <= _MOST_UNROLLED * finish.teams:
        members |= Members(constants={"copies": copies})
    else:
        members |= Members(arguments={"copies": copies})
    members |= Members(
        arguments={"copy_stride": stride},
        constants={"threads": _THREADS, **tile, "store_run": _FINISH_RUN},
    )
    return members.launch(
        "gemm_finish",
        "kernels/gemm/split_k.h",
        "finish_parts",
        grid=grid,
        block=_THREADS,
        overlaps=True,
    )
