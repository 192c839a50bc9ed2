"""Lays out the gradients of captured arrays for `kernels/attention/tiled/captured.h`."""

from collections.abc import Sequence
from dataclasses import dataclass

from ck_jax._fusion.dtypes import CPP_TYPES
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.gemm.members import Members, matrix_members
from ck_jax._plan.gemm.problem import Matrix, dense_matrix
from ck_jax._plan.launch import Buffer, Launch, Pointer
from ck_jax._plan.sizes import Size, ceil_div, product, typical

_FOLD_ROWS = 128  # a multiple of both sides of every tile
_FEWEST_STEPS = 4  # of a part
_THREADS = 128


@dataclass(frozen=True)
class ScoreSums:
    """What a plan needs around `tiled_score_sums`."""

    members: Members
    grid: tuple[Size, int]
    finish: tuple[Launch, ...]
    scratch: tuple[Buffer, ...]


def gradient_members(matrices: Sequence[Matrix]) -> Members:
    """The number of `gradients`, and the method `gradient(Index<I>{}, batch)`."""
    members = Members(constants={"gradients": len(matrices)})
    for i, matrix in enumerate(matrices):
        members |= matrix_members(f"gradient{i}", f"Gradient{i}", [matrix], writable=True)
        method = f"CK_DEVICE Gradient{i} gradient(Index<{i}>, i64 batch) const"
        members |= Members(code=f"{method} {{ return gradient{i}(batch); }}\n")
    return members


def score_sums(problem: AttentionProblem, tile_m: int, tile_n: int, wanted: int) -> ScoreSums:
    """Divides each tile's sum into parts, until there are about `wanted` blocks."""
    by_diagonal, kept = problem.spec.by_diagonal, problem.batch_of(problem.results)
    rows = min(problem.m, _FOLD_ROWS) if by_diagonal else problem.m
    folds = ceil_div(problem.m, rows)
    columns = problem.n + (folds - 1) * rows
    blocks = product(kept) * ceil_div(rows, tile_m) * ceil_div(columns, tile_n)
    sharers = product(size for size, own in zip(problem.batch, kept, strict=True) if own == 1)
    parts = max(min(wanted // typical(blocks), typical(sharers) * folds // _FEWEST_STEPS), 1)
    layout = {"parts": parts, "part_stride": product((*kept, rows, columns))}

    stored, finish, scratch = list(problem.results), [], []
    for i, result in enumerate(problem.results if by_diagonal or parts > 1 else ()):
        sums = Buffer(problem.first_scratch + i, (parts, *kept, rows, columns), problem.accumulate)
        first_part = dense_matrix(sums)
        stored[i] = Matrix(sums, rows, columns, columns, first_part.batch_strides[1:])
        scratch.append(sums)
        finish.append(_finish(problem, sums, result.buffer, Members(layout), folds))
    members = Members({**layout, "fold_rows": rows, "folds": folds, "sharers": sharers})
    members |= gradient_members(stored) | Members(code=_sharer(kept))
    return ScoreSums(members, (blocks, parts), tuple(finish), tuple(scratch))


def _sharer(kept: Sequence[Size]) -> str:
    """The method that gives the i-th of the heads that add to one matrix, counting round."""
    lines = ["i64 batch = 0, stride = 1;"]
    for axis in reversed(range(len(kept))):
        counter, size = "i" if kept[axis] == 1 else "matrix", f"u32(batch_size{axis})"
        lines.append(
            f"batch += {counter} % {size} * stride, {counter} /= {size}, stride *= {size};"
        )
    body = "".join(f"  {line}\n" for line in (*lines, "return batch;"))
    return f"CK_DEVICE i64 sharer(u32 matrix, u32 i) const {{\n{body}}}\n"


def _finish(
    problem: AttentionProblem, sums: Buffer, gradient: Buffer, layout: Members, folds: int
) -> Launch:
    (rows, columns), entries = sums.shape[-2:], product(gradient.shape)
    members = layout | Members(
        arguments={
            "sums": Pointer(sums),
            "gradient": Pointer(gradient, writable=True),
            "entries": entries,
            "rows": rows,
            "columns": columns,
            "diagonals": gradient.shape[-1],
            "first_diagonal": (folds - 1) * rows - (problem.m - 1),  # its column in the first row
        },
        constants={"threads": _THREADS, "by_diagonal": problem.spec.by_diagonal},
        types={"Accumulator": CPP_TYPES[sums.dtype], "Gradient": CPP_TYPES[gradient.dtype]},
    )
    header, grid = "kernels/attention/tiled/captured.h", (ceil_div(entries, _THREADS),)
    return members.launch(
        "attention_finish", header, "finish_score_sums", grid=grid, block=_THREADS
    )
