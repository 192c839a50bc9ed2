"""Plans the table of a grouped GEMM's work, which `kernels/gemm/groups.h` writes on the device."""

from dataclasses import replace

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.members import matrix_members
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.launch import Argument, Buffer, Pointer
from ck_jax._plan.members import Members, Prepass
from ck_jax._plan.sizes import LONGEST_INT32_AXIS, Size, ceil_div, minimum, product, typical

_SPAN_WORDS = 4  # of a `GroupSpan`
_THREADS = 256  # each further group that a thread must take adds 0.35 us on an H200


def row_tiles(problem: GemmProblem, tile_m: int) -> Size:
    """Counts the rows of tiles to schedule. With groups along M, that is the most there can be.

    Each group may end in a partial tile, and so may the rows after the last.
    """
    if problem.spec.ragged != "m":
        return ceil_div(problem.m, tile_m)
    return minimum((problem.m + (problem.groups + 1) * (tile_m - 1)) // tile_m, problem.m)


def used_groups(problem: GemmProblem) -> int:
    """Estimates how many groups along M have rows, if those choose at random. Otherwise 1."""
    if problem.spec.ragged != "m":
        return 1
    groups = typical(problem.groups)
    return max(round(groups * (1 - (1 - 1 / groups) ** typical(problem.m))), 1)


def rows_per_matrix(problem: GemmProblem) -> int:
    """Estimates how many rows are multiplied by one matrix."""
    return int(ceil_div(typical(problem.m), used_groups(problem)))


def busy_row_tiles(problem: GemmProblem, tile_m: int) -> int:
    """Estimates how many of the `row_tiles` have rows. A group's last is half full, on average."""
    m, used = typical(problem.m), used_groups(problem)
    return int(max(ceil_div(m + (used - 1) * (tile_m // 2), tile_m), used))


def tile_depth(problem: GemmProblem) -> int:
    """Estimates how much of K a tile sums."""
    groups = problem.groups if problem.spec.ragged == "k" else 1
    return typical(ceil_div(problem.k, groups))


def group_table(problem: GemmProblem, arch: Architecture, tile_m: int, index: int) -> Prepass:
    """Plans the table for tiles of `tile_m` rows, in the scratch buffer with this `index`.

    The main loop gets the members `ragged`, `group_table` and `table_rows`; none without groups.
    """
    if problem.group_sizes is None:
        return Prepass()
    cuts_rows = problem.spec.ragged == "m"
    extent = problem.m if cuts_rows else problem.k
    if typical(extent) > LONGEST_INT32_AXIS:
        raise UnsupportedError("A grouped GEMM has a kernel only for fewer than 2^31 rows.")
    outer = (*problem.batch[:-1], 1)
    slots = row_tiles(problem, tile_m) if cuts_rows else problem.groups
    table = Buffer(index, (*outer[:-1], slots, _SPAN_WORDS), "int32")
    is_cpu = arch.vendor == "cpu"
    threads = 1 if is_cpu else _THREADS
    members = matrix_members("sizes", "Sizes", [problem.group_sizes]) | Members(
        arguments={
            "table": Pointer(table, writable=True),
            "groups": problem.groups,
            "extent": extent,
            "slots": slots,
            **{f"batch_size{axis}": size for axis, size in enumerate(outer)},
        },
        constants={"threads": threads, "tile_m": tile_m * cuts_rows},
    )
    launch = members.launch(
        "gemm_groups",
        "kernels/gemm/groups.h",
        "tabulate_groups",
        grid=(product(outer),),
        block=threads,
        overlaps=not is_cpu,
    )
    if is_cpu:
        launch = replace(launch, source=f'#include "cpu/kernel.h"\n{launch.source}')
    axis = f"static constexpr Ragged ragged = Ragged::{problem.spec.ragged};\n"
    arguments: dict[str, Argument] = {"group_table": Pointer(table), "table_rows": slots}
    return Prepass((launch,), (table,), Members(arguments, code=axis))
