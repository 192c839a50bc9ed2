"""Plans the table of a grouped GEMM's work, which `kernels/gemm/groups.h` writes on the device."""

from dataclasses import replace
from typing import NamedTuple

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.members import Members, matrix_members
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.launch import Buffer, Launch, Pointer
from ck_jax._plan.sizes import Size, ceil_div, minimum, product, typical

_SPAN_WORDS = 4  # of a `GroupSpan`
_LONGEST_AXIS = 2**31 - 1024  # spans count in 32 bits


class GroupTable(NamedTuple):
    """Holds what a plan gains if its problem has groups."""

    launches: tuple[Launch, ...] = ()  # before the main loop
    scratch: tuple[Buffer, ...] = ()
    members: Members = Members()  # of the main loop: `ragged` and `group_table`


def row_tiles(problem: GemmProblem, tile_m: int) -> Size:
    """Counts the rows of tiles to schedule. With groups along M, that is the most there can be.

    Each group may end in a partial tile, and so may the rows after the last.
    """
    if problem.spec.ragged != "m":
        return ceil_div(problem.m, tile_m)
    return minimum((problem.m + (problem.groups + 1) * (tile_m - 1)) // tile_m, problem.m)


def group_table(problem: GemmProblem, arch: Architecture, tile_m: int, index: int) -> GroupTable:
    """Plans the table for tiles of `tile_m` rows, in the scratch buffer with this `index`."""
    if problem.group_sizes is None:
        return GroupTable()
    cuts_rows = problem.spec.ragged == "m"
    extent = problem.m if cuts_rows else problem.k
    if typical(extent) > _LONGEST_AXIS:
        raise UnsupportedError("A grouped GEMM has a kernel only for fewer than 2^31 rows.")
    outer = (*problem.batch[:-1], 1)
    slots = row_tiles(problem, tile_m) if cuts_rows else problem.groups
    table = Buffer(index, (*outer[:-1], slots, _SPAN_WORDS), "int32")
    is_cpu = arch.vendor == "cpu"
    threads = 1 if is_cpu else arch.wave_size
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
    return GroupTable((launch,), (table,), Members({"group_table": Pointer(table)}, code=axis))
