"""Puts a main loop into a whole plan, with the launches that finish split and summed results."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ck_jax._fusion.dtypes import CPP_TYPES
from ck_jax._fusion.program import identity
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.members import Members, epilogue_members, matrix_members, shape_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix, dense_matrix
from ck_jax._plan.launch import Buffer, Launch, Plan, Pointer
from ck_jax._plan.rows import sum_partials
from ck_jax._plan.sizes import Size, ceil_div, minimum, product

MOST_SPLITS = 65535  # the longest second axis of a grid

_THREADS = 256
_FINISH_COLUMNS = 128  # of a block that adds up the splits
_FINISH_ROWS = 8
_MOST_UNROLLED = 16  # splits whose sums it requests all at once


def assemble(
    problem: GemmProblem,
    arch: Architecture,
    main_loop: Callable[[Members, Sequence[Matrix]], Launch],
    *,
    splits: Size = 1,
    rows_per_sum: int = 0,
    before: Sequence[Launch] = (),
    scratch: Sequence[Buffer] = (),
    any_shape: bool = False,
) -> Plan:
    """The plan around `main_loop`, which is given the members that `Epilogue<Problem>` needs, and
    the matrices that it stores. A split's follow those of the split before.

    With `splits` over 1 that epilogue only stores the accumulators, and a further launch adds them
    up and runs the real one. For a summed result the main loop stores one row of partial sums for
    every `rows_per_sum` rows. `before` and `scratch` are the planner's own.
    """
    scratch = list(scratch)

    def allocate(shape: Sequence[Size], dtype: str) -> Buffer:
        scratch.append(Buffer(problem.first_scratch + len(scratch), tuple(shape), dtype))
        return scratch[-1]

    program = problem.spec.epilogue
    stored, sums = list(problem.results), []
    for i, result in enumerate(program.results):
        if result.summed:
            rows = ceil_div(problem.m, rows_per_sum if splits == 1 else _FINISH_ROWS)
            wide = "float64" if program.nodes[result.node].dtype == "float64" else "float32"
            partials = allocate((*problem.batch, rows, problem.n), wide)
            sums.append(sum_partials(partials, stored[i].buffer, arch))
            stored[i] = dense_matrix(partials)
    shape = shape_members(problem)
    epilogue = shape | _unsplit()
    epilogue |= epilogue_members(program, problem.operands, stored, any_shape=any_shape)

    if splits == 1:
        launches = [main_loop(epilogue, stored)]
    else:
        atomic = not problem.spec.deterministic
        copies = 1 if atomic else splits
        extent = (*problem.batch, problem.m, problem.n)
        count = problem.spec.accumulators
        buffer = allocate((count, copies, *extent), problem.spec.accumulate)
        first = dense_matrix(replace(buffer, shape=extent))
        parts = [replace(first, offset=product(extent) * copies * i) for i in range(count)]
        split_stride = 0 if atomic else product(extent)
        launches = [
            *([_clear(buffer, arch)] if atomic else []),
            main_loop(shape | _store_parts(problem, parts, split_stride, atomic), parts),
            _finish(problem, epilogue, parts, copies, split_stride),
        ]
    return Plan((*before, *launches, *sums), tuple(scratch), problem.aliases)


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


def _finish(
    problem: GemmProblem, epilogue: Members, parts: Sequence[Matrix], copies: Size, stride: Size
) -> Launch:
    members = epilogue | matrix_members("part", "Part", parts)
    if isinstance(copies, int) and copies <= _MOST_UNROLLED:
        members |= Members(constants={"copies": copies})
    else:
        members |= Members(arguments={"copies": copies})
    members |= Members(
        arguments={"copy_stride": stride},
        constants={
            "threads": _THREADS,
            "tile_m": _FINISH_ROWS,
            "tile_n": _FINISH_COLUMNS,
            "store_run": _FINISH_ROWS * _FINISH_COLUMNS // _THREADS,
        },
    )
    tiles = ceil_div(problem.m, _FINISH_ROWS) * ceil_div(problem.n, _FINISH_COLUMNS)
    return members.launch(
        "gemm_finish",
        "kernels/gemm/split_k.h",
        "finish_parts",
        grid=(tiles * problem.batch_count,),
        block=_THREADS,
        overlaps=True,
    )
