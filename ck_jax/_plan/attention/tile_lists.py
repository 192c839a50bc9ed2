"""Plans the lists of the tiles of scores that a mask does not hide entirely.

`kernels/attention/tiles.h` reads them, and `tile_lists.h` makes them.
"""

from dataclasses import replace
from typing import Literal

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.members import function_members, score_shape_members
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.gemm.members import matrix_members
from ck_jax._plan.gemm.problem import dense_matrix
from ck_jax._plan.launch import Buffer
from ck_jax._plan.members import Members, Prepass
from ck_jax._plan.sizes import ceil_div

_HEADER = "kernels/attention/tile_lists.h"
_THREADS = 256


def tile_lists(
    problem: AttentionProblem,
    arch: Architecture,
    listed: Literal["key", "query"],
    own_lines: int,
    listed_lines: int,
    first_scratch: int,
) -> Prepass:
    """Lists the tiles of keys for each `own_lines` queries, or those of queries for so many keys.

    A kernel reads them through `KeyTiles` or `QueryTiles`. With no mask it computes its tiles, and
    nothing is listed. Heads and batch entries that share the mask share the lists.
    """
    if problem.spec.mask is None:
        return Prepass()
    problem = replace(problem, batch=problem.batch_of(problem.captured["mask"]))
    tile_m, tile_n = (own_lines, listed_lines) if listed == "key" else (listed_lines, own_lines)
    down, across = ceil_div(problem.m, tile_m), ceil_div(problem.n, tile_n)
    owners, most = (down, across) if listed == "key" else (across, down)
    kinds = Buffer(first_scratch, (*problem.batch, owners, most), "uint8")
    lists = Buffer(first_scratch + 1, (*problem.batch, owners, 1 + most), "int32")

    common = score_shape_members(problem) | Members(
        arguments={"owners": owners, "most": most},
        constants={"tile_m": tile_m, "tile_n": tile_n, "lists_keys": listed == "key"},
    )
    common |= matrix_members("kinds", "Kinds", [dense_matrix(kinds)], writable=True, any_shape=True)
    classify = common | function_members(problem, "mask") | Members(constants={"threads": _THREADS})
    gather = common | matrix_members(
        "lists", "Lists", [dense_matrix(lists)], writable=True, any_shape=True
    )
    count = problem.batch_count * owners
    launches = (
        classify.launch(
            "attention_classify", _HEADER, "classify_tile", grid=(count * most,), block=_THREADS
        ),
        gather.launch("attention_list", _HEADER, "list_tiles", grid=(count,), block=arch.wave_size),
    )
    name, alias = f"{listed}_lists", f"{listed.title()}Lists"
    members = matrix_members(name, alias, [dense_matrix(lists)], any_shape=True)
    return Prepass(launches, (kinds, lists), members)
