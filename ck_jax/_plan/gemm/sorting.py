"""Plans the launch that sorts K by a group index, `kernels/gemm/streaming/sort.h`.

Looking up each row's scales reads five times the weights' own bytes, and took 34 us on an H200
where a product without an index takes 13. In sorted order, the few-rows loop needs no lookup.
"""

from dataclasses import replace

from ck_jax._plan.gemm.members import matrix_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.gemm.spec import SCALE_STEP
from ck_jax._plan.launch import Buffer, Pointer
from ck_jax._plan.members import Members, Prepass
from ck_jax._plan.sizes import round_up, typical
from ck_jax._programs.dtypes import FOUR_BIT_TYPES, SMALL_INTEGERS, bits

_THREADS = (256, 512, 1024)
_MOST_ROWS_EACH = 64  # a thread marks its rows in one word
_GOOD_ROWS_EACH = 16


def can_sort(problem: GemmProblem) -> bool:
    """Whether `b` is stored (K, N) with one group index along K, in types that the sort takes."""
    spec, values = problem.spec, problem.b[0].dtype
    if spec.group_index != "k" or spec.transpose_a or spec.transpose_b or spec.ragged:
        return False
    k, blocks = problem.k, problem.b_scales[0].rows
    zeros = {table.dtype for table in problem.b_zero_points}
    return (
        problem.batch_count == 1
        and not problem.a_scale
        and bits(problem.a.dtype) >= 8
        and values in SMALL_INTEGERS  # no infinity may meet the padding
        and zeros <= {values, *(("int4", "uint4", "int8") if values in FOUR_BIT_TYPES else ())}
        and isinstance(k, int)
        and isinstance(blocks, int)
        and blocks * SCALE_STEP <= k <= _THREADS[-1] * _MOST_ROWS_EACH
        and blocks <= _THREADS[-1]
    )


def sorted_by_index(problem: GemmProblem) -> tuple[GemmProblem, Prepass]:
    """Returns the problem that the main loop sees, which has no index, and the sort before it."""
    spec, k, blocks = problem.spec, typical(problem.k), typical(problem.b_scales[0].rows)
    piece = 2 * SCALE_STEP if k % (2 * SCALE_STEP * blocks) == 0 else SCALE_STEP
    length = (k + blocks * (piece - 1)) // piece * piece
    words = round_up(length + length // piece + 1, 4)  # of an `Order`
    order = Buffer(problem.first_scratch, (spec.accumulators, words), "int32")
    copy = Buffer(order.index + 1, (spec.accumulators, problem.m, length), problem.a.dtype)

    needed = max(blocks, k / _GOOD_ROWS_EACH)
    threads = next((count for count in _THREADS if count >= needed), _THREADS[-1])
    members = matrix_members("a", "A", [problem.a])
    members |= matrix_members("b_index", "BIndex", problem.b_group_indices)
    members |= Members(
        arguments={
            "order": Pointer(order, writable=True),
            "sorted_a": Pointer(copy, writable=True),
            "m": problem.m,
            **{f"batch_size{axis}": size for axis, size in enumerate(problem.batch)},
        },
        constants={
            "threads": threads,
            "k": k,
            "blocks": blocks,
            "piece": piece,
            "order_length": length,
        },
    )
    launch = members.launch(
        "gemm_sort",
        "kernels/gemm/streaming/sort.h",
        "streaming::sort_rows",
        grid=(blocks, spec.accumulators),
        block=threads,
        overlaps=True,
    )
    remainder = replace(
        problem,
        spec=replace(spec, b_scale_block=piece, group_index=None, scales_first=False),
        k=round_up(k, piece),  # the least that the order may hold
        a=Matrix(copy, problem.m, length, length, problem.a.batch_strides),
        b_group_indices=(),
    )
    own = Members({"order": Pointer(order)}, {"order_length": length})
    return remainder, Prepass((launch,), (order, copy), own)
