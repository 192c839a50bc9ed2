"""Lays out the gradients of the arrays that a score function closes over, such as a bias.

`kernels/attention/tiled/captured.h` computes them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.gemm.members import matrix_members
from ck_jax._plan.gemm.problem import Matrix, dense_matrix
from ck_jax._plan.launch import Buffer, Launch, Pointer, instantiate
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import Size, ceil_div, product
from ck_jax._programs.dtypes import CPP_TYPES

_FOLD_ROWS = 128  # a multiple of both sides of every tile
_THREADS = 128


def gradient_members(matrices: Sequence[Matrix]) -> Members:
    """The number of `gradients`, and the method `gradient(Index<I>{}, batch)`."""
    members = Members(constants={"gradients": len(matrices)})
    for i, matrix in enumerate(matrices):
        members |= matrix_members(f"gradient{i}", f"Gradient{i}", [matrix], writable=True)
        method = f"CK_DEVICE Gradient{i} gradient(Index<{i}>, i64 batch) const"
        members |= Members(code=f"{method} {{ return gradient{i}(batch); }}\n")
    return members


@dataclass(frozen=True)
class Fold:
    """The matrix into which `tiled_score_sums` adds a term for each score.

    Where only the sums of diagonals are wanted, the queries are cut into `count` bands of `rows`.
    Those are added onto each other, each shifted so that its diagonals line up.
    """

    problem: AttentionProblem
    rows: int
    count: int

    @staticmethod
    def of(problem: AttentionProblem) -> "Fold":
        rows = min(problem.m, _FOLD_ROWS) if problem.spec.by_diagonal else problem.m
        return Fold(problem, rows, ceil_div(problem.m, rows))

    @property
    def columns(self) -> int:
        return self.problem.n + (self.count - 1) * self.rows

    @property
    def kept(self) -> tuple[Size, ...]:
        """The problem's batch, with 1 along the axes that are summed."""
        return self.problem.batch_of(self.problem.results)

    @property
    def sharers(self) -> Size:
        """How many heads add to each matrix."""
        return product(n for n, own in zip(self.problem.batch, self.kept, strict=True) if own == 1)

    def matrix(self, result: Matrix) -> Matrix:
        return dense_matrix(replace(result.buffer, shape=(*self.kept, self.rows, self.columns)))

    def members(self, parts: int) -> Members:
        """Its sizes, and `sharer(matrix, i)`: the i-th head that adds to one, counting round."""
        lines = ["i64 batch = 0, stride = 1;"]
        for axis, own in reversed(list(enumerate(self.kept))):
            counter, size = "i" if own == 1 else "matrix", f"u32(batch_size{axis})"
            lines.append(f"batch += {counter} % {size} * stride;")
            lines.append(f"{counter} /= {size}, stride *= {size};")
        body = "".join(f"  {line}\n" for line in (*lines, "return batch;"))
        return Members(
            arguments={
                "fold_rows": self.rows,
                "folds": self.count,
                "sharers": self.sharers,
                "parts": parts,
                "part_stride": product((*self.kept, self.rows, self.columns)),
            },
            code=f"CK_DEVICE i64 sharer(u32 matrix, u32 i) const {{\n{body}}}\n",
        )

    def diagonal_sums(self, parts: Buffer, gradient: Buffer) -> Launch:
        """Returns the launch that sums each diagonal of the folded matrices."""
        entries = product(gradient.shape)
        return instantiate(
            "attention_diagonals",
            "kernels/attention/tiled/captured.h",
            "sum_diagonals",
            arguments={
                "sums": Pointer(parts),
                "gradient": Pointer(gradient, writable=True),
                "parts": parts.shape[0],
                "part_stride": parts.shape[1],
                "rows": self.rows,
                "columns": self.columns,
                "entries": entries,
                "diagonals": gradient.shape[-1],
                "first_column": (self.count - 1) * self.rows - (self.problem.m - 1),
            },
            constants={"threads": _THREADS},
            types={"Accumulator": CPP_TYPES[parts.dtype]},
            grid=(ceil_div(entries, _THREADS),),
            block=_THREADS,
        )
