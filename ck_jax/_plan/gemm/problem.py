"""What GEMM planners receive: a call's buffers as batches of strided matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ck_jax._errors import UnsupportedError
from ck_jax._plan.gemm.spec import SCALE_STEP, GemmSpec, Operands
from ck_jax._plan.gemm.windowing import Windowing
from ck_jax._plan.launch import Buffer
from ck_jax._plan.sizes import Size, product, typical
from ck_jax._programs.dtypes import HALVES, bits
from ck_jax._programs.program import Program

_MANY_ROWS = 256  # in float32, they repay XLA's writing out the scaled matrices

# Bias + exact GELU in tf32 at 32768xKx3072, on an H100's portable kernel: 398 us to XLA's 517 at
# K = 256, but 925 to 781 at K = 768. With the bias alone, XLA won at every K from 128 on.
_SHORT_K = 256
_STEPS_THAT_LIBRARIES_FUSE = 2
_LARGE_RESULT = 2**18  # elements; a pass over fewer costs no more than its launch


@dataclass(frozen=True)
class Matrix:
    """A batch of row-major matrices, as stored. Strides and offsets count elements."""

    buffer: Buffer  # reshaped to (*batch axes, rows, row stride)
    rows: Size
    columns: Size
    row_stride: Size
    batch_strides: tuple[Size, ...]  # one for each batch axis of the problem; 0 broadcasts
    offset: Size = 0  # of a part of the buffer, such as the second of two halves

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @cached_property
    def alignment(self) -> int:
        """The elements of the longest aligned vector, up to 16 bytes, that divides every row."""
        if isinstance(self.columns, int) and isinstance(self.row_stride, int):
            # Offsets and batch strides are multiples of that too.
            return math.gcd(128 // bits(self.dtype), self.columns, self.row_stride)
        return 1

    @cached_property
    def is_aligned(self) -> bool:
        """Whether it can be read 16 bytes at a time."""
        return self.alignment * bits(self.dtype) == 128


class Partner(NamedTuple):
    """An accumulator that the epilogue also reads `shift` columns on, within each `period`."""

    accumulator: int
    shift: int
    period: int


def partners(program: Program) -> dict[int, Partner]:
    """Returns the program's partners by their nodes."""
    nodes = program.nodes
    return {
        i: Partner(nodes[node.args[0]].operand or 0, *node.pair)
        for i, node in enumerate(nodes)
        if node.op == "partner"
    }


@dataclass(frozen=True)
class GemmProblem:
    """A GEMM with its axes simplified. Packed halves appear as a pair, in one buffer."""

    spec: GemmSpec
    batch: tuple[Size, ...]  # at least one axis; a kernel's batch index runs over their product
    m: Size
    n: Size  # of each accumulator
    k: Size
    a: Matrix  # (M, K), or (K, M) if `spec.transpose_a`
    b: tuple[Matrix, ...]  # one for each accumulator: (K, N), or (N, K) if `spec.transpose_b`
    a_scale: Matrix | None
    b_scales: tuple[Matrix, ...]  # none, or one for each accumulator
    operands: tuple[Matrix, ...]  # the epilogue's; one row or one column broadcasts
    results: tuple[Matrix, ...]
    aliases: tuple[tuple[int, int], ...]  # for `Plan.aliases`
    first_scratch: int  # the index of the first scratch buffer

    # `batch` is the results'. So with groups along M, its last size is 1, and the last batch stride
    # of `b` and its scales leads from group to group.
    group_sizes: Matrix | None = field(default=None, repr=False)
    gathered_rows: Matrix | None = field(default=None, repr=False)  # (M, 1) or (K, 1)
    windowing: Windowing | None = field(default=None, repr=False)  # of a convolution's `a`

    # Of each there are none, or one for each accumulator. Like scales, they keep their own types.
    b_zero_points: tuple[Matrix, ...] = field(default=(), repr=False)
    b_group_indices: tuple[Matrix, ...] = field(default=(), repr=False)

    @property
    def groups(self) -> Size:
        return self.group_sizes.buffer.shape[-3] if self.group_sizes else 1

    @property
    def name(self) -> str:
        """The start of the name of its main kernel."""
        return f"conv_{self.windowing.kind}" if self.windowing else "gemm"

    @property
    def moves_rows(self) -> bool:
        """Whether a row of the product is stored at another row of the results."""
        return bool(self.windowing and self.windowing.moves_rows)

    @cached_property
    def batch_count(self) -> Size:
        return product(self.batch)

    @property
    def is_scaled(self) -> bool:
        return bool(self.a_scale or self.b_scales)

    @cached_property
    def quantized_forms(self) -> frozenset[str]:
        """The ways in which it differs from signed values with float32 scales along K."""
        spec, types = self.spec, {self.a.dtype, self.b[0].dtype}
        has = {
            "unsigned": bool(types & {"uint4", "uint8"}),
            "float4": "float4_e2m1fn" in types,
            "narrow scales": any(scale.dtype != "float32" for scale in self.b_scales),
            "zero points": spec.has_zero_points,
            "2-D blocks": spec.b_scale_columns != 1,
            "scales first": spec.scales_first,
            "group index": bool(spec.group_index),
        }
        return frozenset(name for name in has if has[name])

    @property
    def gains_by_scaling(self) -> bool:
        """Whether XLA would lose by writing out scaled matrices in float32.

        Many float32 rows repay that, since they are multiplied in float32 either way.
        """
        repays = self.spec.multiply == "float32" and typical(self.m) > _MANY_ROWS
        return self.is_scaled and not repays

    @cached_property
    def has_sums(self) -> bool:
        return any(result.summed for result in self.spec.epilogue.results)

    def reduced_axis(self, result: int) -> int:
        """The axis, -2 or -1, over which tiles reduce a result. A further launch does the rest."""
        is_over_columns = self.spec.epilogue.results[result].summed == (-1,)
        return -1 if is_over_columns or self.results[result].rows != 1 else -2

    def holds_partners(self, tile_n: int) -> bool:
        """Whether tiles of this width hold all the accumulators that their epilogues read."""
        return all(tile_n % p.period == 0 for p in partners(self.spec.epilogue).values())

    @property
    def epilogue_steps(self) -> int:
        """Counts the epilogue's operations, other than casts and comparisons."""
        nodes = self.spec.epilogue.nodes
        return sum(bool(n.args) and n.op != "convert" and n.dtype != "bool" for n in nodes)

    @property
    def has_short_k(self) -> bool:
        return typical(self.k) <= _SHORT_K

    @property
    def is_bound_by_epilogue(self) -> bool:
        """Whether a pass for the epilogue would outweigh what a faster main loop gains."""
        is_heavy = self.epilogue_steps > _STEPS_THAT_LIBRARIES_FUSE or bool(self.spec.gating)
        is_large = typical(self.batch_count * self.m * self.n) >= _LARGE_RESULT
        return is_heavy and is_large and self.has_short_k

    @property
    def is_plain(self) -> bool:
        """Whether one of cuBLAS's fast kernels does all of it."""
        program, multiply = self.spec.epilogue, self.spec.multiply
        return (
            len(program.nodes) == len(program.results) == 1
            and not (self.has_sums or self.is_scaled or program.whole_axes or self.spec.ragged)
            and multiply in HALVES
            and all(matrix.dtype == multiply for matrix in (self.a, *self.b))
            and all(matrix.is_aligned for matrix in (self.a, *self.b, *self.results))
        )


def gemm_problem(
    spec: GemmSpec, operands: Sequence[Buffer], results: Sequence[Buffer]
) -> GemmProblem:
    """Describes a call. Raises `UnsupportedError` for what no GEMM kernel can store or scale."""
    results = [results[k] for k in spec.epilogue.buffers]  # some may share one
    _check_supported(spec, operands, results)
    buffers = _merge_axes(spec, [*operands, *results])
    roles = spec.by_role([dense_matrix(buffer) for buffer in buffers[: len(operands)]])
    if spec.gating == "halves":
        roles = _as_pair(spec, roles)
    a, b = roles.a, roles.b
    m, k = (a.columns, a.rows) if spec.transpose_a else (a.rows, a.columns)
    batch = [_extent(buffers, axis) for axis in range(len(buffers[0].shape) - 2)]
    sizes, rows, *_ = roles.routing or (None, None)
    if spec.ragged == "m":
        batch[-1], m = 1, rows.rows if rows else m
    elif rows:
        k = rows.rows
    aliases: tuple[tuple[int, int], ...] = ()
    if spec.in_place:
        operand, result = spec.in_place
        index = roles.epilogue[operand].buffer.index
        # Under `vmap` the operand may be shared by a batch of results.
        if _broadcast_axes(operands[index]) == _broadcast_axes(results[result]):
            aliases = ((index, spec.epilogue.buffers[result]),)
    return GemmProblem(
        spec=spec,
        batch=tuple(batch),
        m=m,
        n=b[0].rows if spec.transpose_b else b[0].columns,
        k=k,
        a=a,
        b=b,
        a_scale=roles.a_scale,
        b_scales=roles.b_scales,
        operands=roles.epilogue,
        results=tuple(dense_matrix(buffer) for buffer in buffers[len(operands) :]),
        aliases=aliases,
        first_scratch=results[-1].index + 1,
        group_sizes=sizes,
        gathered_rows=rows,
        b_zero_points=roles.b_zero_points,
        b_group_indices=roles.b_group_indices,
    )


def _check_supported(spec: GemmSpec, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
    if any(block % SCALE_STEP for block in spec.sum_blocks):
        raise UnsupportedError("A GEMM fuses scales along K only for multiples of 32 values.")
    if spec.ragged == "k" and (spec.a_scale_block or spec.b_scale_block):
        raise UnsupportedError("A GEMM cannot fuse scales along a K that groups divide.")
    if any(buffer.dtype == "int4" for buffer in (*spec.by_role(operands).epilogue, *results)):
        raise UnsupportedError("A GEMM's epilogue can neither read nor store int4.")
    m = operands[0].shape[-1 if spec.transpose_a else -2]
    for result in spec.epilogue.results:
        if result.step != 1 or set(result.collapsed) != set(result.summed):
            raise UnsupportedError("A GEMM's epilogue stores only whole results and sums.")
        if result.summed and max(result.summed) < -2 and m != 1:
            raise UnsupportedError("A GEMM's epilogue reduces only over rows or columns.")


def _broadcast_axes(buffer: Buffer) -> list[bool]:
    return [size == 1 for size in buffer.shape]


def _extent(buffers: Sequence[Buffer], axis: int) -> Size:
    """The size to which the buffers broadcast along `axis`."""
    return next((buffer.shape[axis] for buffer in buffers if buffer.shape[axis] != 1), 1)


def _merge_axes(spec: GemmSpec, buffers: list[Buffer]) -> list[Buffer]:
    """Folds batch axes into M and into each other where all buffers agree. One always remains."""
    weights = spec.by_role(buffers)
    right = {buffer.index for role in weights.right for buffer in role}

    def merged(buffer: Buffer, axis: int) -> Buffer:
        shape = buffer.shape
        return replace(
            buffer, shape=(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
        )

    def agree(some: Sequence[Buffer], axis: int) -> bool:
        if _extent(some, axis) == 1 or _extent(some, axis + 1) == 1:
            return True
        return all((buffer.shape[axis] == 1) == (buffer.shape[axis + 1] == 1) for buffer in some)

    # The epilogue counts its positions along these axes, so they stay as they are.
    counted = min(spec.epilogue.whole_axes, default=-1)
    if counted < -2 or spec.ragged:
        return buffers
    for axis in reversed(range(len(buffers[0].shape) - 3)):
        if agree(buffers, axis):
            buffers = [merged(buffer, axis) for buffer in buffers]

    # The rows of these, like those of `b`, are not the product's.
    gathered = (k for k, axis in spec.epilogue.gathered.items() if axis == -2)
    right |= {weights.epilogue[k - spec.accumulators].index for k in gathered}
    while (axis := len(buffers[0].shape) - 3) >= 0:
        left = [buffer for buffer in buffers if buffer.index not in right]
        only_left = all(buffers[index].shape[axis] == 1 for index in right)
        in_a = buffers[0].shape[axis] != 1 and not spec.transpose_a
        # A reduction over rows that keeps this axis could not keep it as part of M.
        kept_by_sum = any(
            result.summed not in ((), (-1,)) and buffer.shape[axis] != 1
            for result, buffer in zip(spec.epilogue.results[::-1], buffers[::-1], strict=False)
        )
        if not (only_left and in_a and agree(left, axis)) or kept_by_sum or counted == -2:
            return buffers
        buffers = [merged(buffer, axis) for buffer in buffers]
    return [replace(buffer, shape=(1, *buffer.shape)) for buffer in buffers]


def dense_matrix(buffer: Buffer) -> Matrix:
    """Describes a whole buffer, whose batch axes of size 1 broadcast."""
    *batch, rows, columns = shape = buffer.shape
    strides = tuple(0 if size == 1 else product(shape[i + 1 :]) for i, size in enumerate(batch))
    return Matrix(buffer, rows, columns, columns, strides)


def _as_pair(spec: GemmSpec, roles: Operands[Matrix]) -> Operands[Matrix]:
    """Returns the operands with `b` and its scales cut into their halves along N."""

    def split(role: tuple[Matrix, ...], is_shared: bool = False) -> tuple[Matrix, ...]:
        return role * 2 if is_shared or not role else _halves(role[0], spec.transpose_b)

    b = split(roles.b)
    if typical(b[0].rows if spec.transpose_b else b[0].columns) % spec.b_scale_columns:
        raise UnsupportedError("A GEMM cannot fuse scales whose block lies in both halves of N.")
    return replace(
        roles,
        b=b,
        b_scales=split(roles.b_scales, spec.group_index == "n"),
        b_zero_points=split(roles.b_zero_points, spec.group_index == "n"),
        b_group_indices=split(roles.b_group_indices),
    )


def _halves(matrix: Matrix, transposed: bool) -> tuple[Matrix, Matrix]:
    if (matrix.rows if transposed else matrix.columns) == 1:  # a scale that all columns share
        return matrix, matrix
    if transposed:
        first = replace(matrix, rows=matrix.rows // 2)
        return first, replace(first, offset=first.rows * first.row_stride)
    first = replace(matrix, columns=matrix.columns // 2)
    return first, replace(first, offset=first.columns)
