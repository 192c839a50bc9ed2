"""Describes everything about a GEMM call but its shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from ck_jax._plan.conv.windows import Windows
from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.program import Program

T = TypeVar("T")

ONE_BLOCK = 2**30  # the block of a scale that all of K shares
SCALE_STEP = 32  # a sum changes its scale only after a multiple of this many values of K


def cut(size: Any, leading: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the sizes of the axes that merge into one of `size`, given all but the last."""
    return (*leading, size // math.prod(leading))


def unmerged(shape: Sequence[Any], merged: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """Returns the shape of a batch of matrices, with its rows and its columns each `cut` apart."""
    return (*shape[:-2], *cut(shape[-2], merged[0]), *cut(shape[-1], merged[1]))


def exceeds_float16(multiply: str, scale: str) -> bool:
    """Whether `multiply` is float16, and scales of this type may take values out of its range."""
    return multiply == "float16" and scale != "float16"


class Routing(NamedTuple, Generic[T]):
    """Holds the int32 arrays that say which rows of a grouped GEMM belong to which group."""

    group_sizes: T  # (..., E, 1, 1)
    rows: T | None = None  # (..., 1, R, 1): for each grouped row, the stored row that it copies
    slots: T | None = None  # (..., 1, T, copies): for each stored row, where its copies are
    positions: T | None = None  # (..., 1, R, 1): of a device's rows among all

    @property
    def given(self) -> list[T]:
        return [x for x in self if x is not None]  # type: ignore[misc]


@dataclass(frozen=True)
class Operands(Generic[T]):
    """Holds a call's operands by role, in the order in which they are passed."""

    a: T
    b: tuple[T, ...]  # two for a pair
    a_scale: T | None
    b_scales: tuple[T, ...]  # none, or one for each `b`
    b_zero_points: tuple[T, ...]  # likewise
    b_group_indices: tuple[T, ...]  # likewise
    routing: Routing[T] | None
    epilogue: tuple[T, ...]

    @property
    def right(self) -> tuple[tuple[T, ...], ...]:
        """Gives `b`, and those of its scales, zero points and group indices that the call has."""
        roles = self.b, self.b_scales, self.b_zero_points, self.b_group_indices
        return tuple(role for role in roles if role)

    def scaling(self, index: int) -> list[T]:
        """Returns the scales, zero points and group index that the `b` at `index` has."""
        return [role[index] for role in self.right[1:]]


class Merged(NamedTuple):
    """Holds the sizes of the axes that an einsum has merged into M, N and K, but for the last.

    XLA's partitioner gets those axes apart again, so that it can shard any of them. They are given
    only on Auto mesh axes.
    """

    m: tuple[Any, ...] = ()
    n: tuple[Any, ...] = ()
    k: tuple[Any, ...] = ()


@dataclass(frozen=True)
class GemmSpec:
    """Describes `epilogue(a @ b, *operands)`. All arrays have the results' rank, 2 or more.

    A batch axis of size 1 broadcasts, in any operand. The epilogue's operands may also have size 1
    along M and N. A scale is laid out and transposed like its matrix: it has one entry for each
    block of K, and for each row of `a` or each block of columns of `b`. The last block may be
    ragged, and a single entry broadcasts. The scales of `a` are float32.
    """

    # Both matrices are cast to this type first: a float of 16 bits or more, or "int8". "float8"
    # stands for two fp8 matrices of any kinds, which are multiplied exactly.
    multiply: str

    # Its first inputs are the accumulators, in float32; float64 for float64; int32 for "int8" with
    # no scales. It has no reductions, but a result may be reduced over M or N, and any others.
    epilogue: Program

    transpose_a: bool = False  # `a` is stored (K, M)
    transpose_b: bool = False  # `b` is stored (N, K)

    # Two accumulators come from a "pair" of matrices alike in shape and type, or from the
    # "halves" of one along N, in which case the results have half of its columns.
    gating: Literal["pair", "halves"] | None = None

    tf32: bool = False  # float32 may be rounded to 10 bits of fraction before it is multiplied
    a_scale_block: int = 0  # values of K that share a scale, a multiple of 32; 0 for no scales
    b_scale_block: int = 0  # likewise, but any number if `scales_first`
    b_scale_columns: int = 1  # columns of `b` that share a scale

    # `b` stands for `(b - zero point) * scale`. Zero points have the shape of the scales. Unless
    # `scales_first`, both are integers of 8 bits at most, whose types keep them within 256.
    has_zero_points: bool = False

    # Along this axis, an int32 vector names the scale of each line of `b`, and both blocks are 1.
    # It is laid out like `b`, with size 1 along the other axis. Its entries are clamped.
    group_index: Literal["k", "n"] | None = None

    # Each value of `b` is dequantized in float32 and rounded to `multiply`, a float of 16 bits or
    # more, so its scale may change at any k. Otherwise a kernel may do that, or scale each
    # block's sum, which is exact. So may one that sorts K by a group index.
    scales_first: bool = False

    in_place: tuple[int, int] | None = None  # an epilogue operand, and the result to overwrite it
    split_k: int | None = None  # None leaves it to the planner
    deterministic: bool = True

    # The last batch axis counts groups, each of which takes a run of the "m" or the "k" axis.
    # Along M, only `b` has that batch axis, and rows after the last group have accumulators of 0.
    # Along K, only the results have it, and both matrices are stored with K first.
    ragged: Literal["m", "k"] | None = None
    gathers: Literal["a", "b"] | None = None  # whose rows the routing picks, clamped

    # A call with any of these is rewritten before it is planned. If it `scatters`, each row of its
    # accumulator is the sum of the grouped rows that a row of `Routing.slots` lists.
    scatters: bool = False
    has_slots: bool = False
    has_positions: bool = False

    # The planners see neither of these. The first is the type in which devices add their partial
    # products, if it is narrower than the accumulator's. The second counts the last batch axes
    # that are contracted along with K; both matrices are then stored with K first.
    sum_dtype: str | None = None
    contracted_batch: int = 0
    merged: Merged = Merged()  # noqa: RUF009

    # Makes it a pass of a convolution, which says what the factors' last two axes are. Such a
    # product has no gating and no scales.
    windows: Windows | None = None

    @property
    def accumulators(self) -> int:
        return 2 if self.gating else 1

    @property
    def scales_sums(self) -> bool:
        """Whether a factor has scales along K, and is not rounded after them."""
        return bool(self.a_scale_block or (self.b_scale_block and not self.scales_first))

    @property
    def accumulate(self) -> str:
        return self.epilogue.inputs[0]

    @property
    def a_k_axis(self) -> int:
        return -2 if self.transpose_a else -1

    @property
    def b_k_axis(self) -> int:
        return -1 if self.transpose_b else -2

    @property
    def b_n_axis(self) -> int:
        return -2 if self.transpose_b else -1

    @property
    def merged_axes(self) -> list[tuple[tuple[Any, ...], ...]]:
        """Gives `merged` for the rows and the columns of `a`, of `b` and of the accumulators."""
        m, n, k = self.merged
        a, b = (k, m) if self.transpose_a else (m, k), (n, k) if self.transpose_b else (k, n)
        return [a, b, (m, n)]

    @property
    def factor_count(self) -> int:
        """Counts the matrices, scales and routing, which come before the epilogue's operands."""
        matrices = 2 if self.gating == "pair" else 1
        left = 1 + bool(self.a_scale_block)
        return left + matrices * (1 + sum(self._scaling)) + self._routing.count(True)

    @property
    def b_blocks(self) -> tuple[int, int]:
        """Gives the rows and the columns of `b`, as it is stored, that share a scale."""
        k, n = self.b_scale_block, self.b_scale_columns
        return (n, k) if self.transpose_b else (k, n)

    @property
    def sum_blocks(self) -> tuple[int, ...]:
        """Gives the blocks of K whose scales a kernel may apply to their sums."""
        blocks = self.a_scale_block, 0 if self.scales_first else self.b_scale_block
        return tuple(filter(None, blocks))

    @property
    def b_indexed_axis(self) -> int:
        """Gives the axis of `b`, as it is stored, along which a group index runs."""
        return self.b_k_axis if self.group_index == "k" else self.b_n_axis

    @property
    def _scaling(self) -> tuple[bool, bool, bool]:
        return bool(self.b_scale_block), self.has_zero_points, bool(self.group_index)

    @property
    def _routing(self) -> Routing[bool]:
        has_rows = bool(self.gathers or self.scatters)
        return Routing(bool(self.ragged), has_rows, self.has_slots, self.has_positions)

    @property
    def on_left(self) -> tuple[bool, ...]:
        """Says of each matrix and scale whether it is `a` or the scale of `a`."""
        roles = self.by_role(range(self.factor_count))
        return tuple(k in (roles.a, roles.a_scale) for k in range(self.factor_count))

    def may_round_b(self, scale: str) -> bool:
        """Says whether `b`, whose scales have this type, may become a matrix of 16 bits first."""
        fits = self.scales_first or not exceeds_float16(self.multiply, scale)
        return fits and self.multiply in HALVES and not self.a_scale_block

    def without_b_scales(self) -> "GemmSpec":
        """Returns the same product, on a `b` that has been dequantized."""
        blocks = replace(self, b_scale_block=0, b_scale_columns=1)
        return replace(blocks, has_zero_points=False, group_index=None, scales_first=False)

    def accumulator_shape(self, shapes: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        """Returns the shape of each accumulator, from those of a call's operands."""
        a, b = self.windows.as_matrices(*shapes[:2]) if self.windows else shapes[:2]
        outer = range(len(a) - 2 - self.contracted_batch)
        batch = [next((shape[axis] for shape in shapes if shape[axis] != 1), 1) for axis in outer]
        m, n = a[-1 if self.transpose_a else -2], b[-2 if self.transpose_b else -1]
        if self.ragged == "m" and (routing := self.by_role(shapes).routing):
            batch[-1], picks = 1, routing.slots if self.scatters else routing.rows
            m = picks[-2] if picks else m
        return (*batch, *[1] * self.contracted_batch, m, n // 2 if self.gating == "halves" else n)

    def by_role(self, operands: Sequence[T]) -> Operands[T]:
        """Sorts a call's operands: a, b, [second b], and the rest as in `Operands`."""
        rest = iter(operands)
        a = next(rest)
        b = tuple(next(rest) for _ in range(2 if self.gating == "pair" else 1))
        a_scale = next(rest) if self.a_scale_block else None
        scales, zeros, indices = (tuple(next(rest) for _ in b if has) for has in self._scaling)
        routing: Any = self.ragged and Routing(*(next(rest) if x else None for x in self._routing))
        return Operands(a, b, a_scale, scales, zeros, indices, routing, tuple(rest))
