"""Describes matrices to Hopper's TMA, and first copies those that it cannot read."""

import math
from dataclasses import dataclass, field, replace

from ck_jax._plan.gemm.hopper_tiling import STAGE_DEPTH_BYTES
from ck_jax._plan.gemm.members import layer_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix, dense_matrix
from ck_jax._plan.launch import Buffer, Launch, Pointer, TensorMap
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import Size, ceil_div, product, round_up, typical
from ck_jax._programs.dtypes import CPP_TYPES, STORED_TYPES, bits

# As in kernels/gemm/hopper/repack.h.
_THREADS = 256
_TRANSPOSED_BREADTH = 8
_TRANSPOSED_STACK = 4


@dataclass(frozen=True)
class Factor:
    """Holds A or B as the main loop reads it. A gated B has two matrices."""

    matrices: tuple[Matrix, ...]
    k_major: bool  # K runs along the stored rows
    is_dequantized: bool = False  # in registers, so that a stage holds as much of K as 16 bits fill

    @property
    def dtype(self) -> str:
        return self.matrices[0].dtype


def factors(problem: GemmProblem) -> tuple[Factor, Factor]:
    """Returns A and B as they are stored."""
    spec = problem.spec
    return Factor((problem.a,), not spec.transpose_a), Factor(problem.b, spec.transpose_b)


def needs_copies(problem: GemmProblem) -> bool:
    """Returns whether a factor must be repacked before TMA and `wgmma` can read it."""
    return any(Repacker(problem).readable(factor) is not factor for factor in factors(problem))


@dataclass
class Repacker:
    """Collects the launches and the scratch that make a problem's factors readable."""

    problem: GemmProblem
    launches: list[Launch] = field(default_factory=list)
    scratch: list[Buffer] = field(default_factory=list)

    def readable(self, factor: Factor) -> Factor:
        """Returns `factor` if the main loop can read it, and otherwise a copy that it can."""
        multiply = self.problem.spec.multiply
        dtype = factor.dtype if multiply == "float8" else multiply
        transposes = bits(dtype) == 8 and not factor.k_major
        if dtype == factor.dtype and not transposes and all(m.is_aligned for m in factor.matrices):
            return factor
        copies = tuple(self._copy(matrix, dtype, transposes) for matrix in factor.matrices)
        return Factor(copies, factor.k_major or transposes)

    def padded(self, factor: Factor, count: int) -> Factor:
        """Returns a copy with `count` more columns, which hold any values."""
        (matrix,) = factor.matrices
        width = matrix.columns + count
        copy = self._copy(matrix, self.problem.spec.multiply, False, pitch=width)
        return replace(factor, matrices=(replace(copy, columns=width),))

    def gathered(self, matrix: Matrix, numbers: Matrix) -> Matrix:
        """Returns a copy of the rows with these `numbers`, in the type that is multiplied."""
        return self._copy(matrix, self.problem.spec.multiply, False, numbers)

    def _copy(
        self,
        matrix: Matrix,
        dtype: str,
        transposes: bool,
        numbers: Matrix | None = None,
        pitch: Size = 0,
    ) -> Matrix:
        *batch, stored_rows, _ = matrix.buffer.shape
        rows, columns = (numbers or matrix).rows, matrix.columns
        new_rows, new_columns = (columns, rows) if transposes else (rows, columns)
        # Rows of whole cache lines cost the main loop the fewest requests.
        line, vector = 1024 // bits(dtype), 128 // bits(dtype)
        unit = vector if isinstance(new_columns, int) and new_columns < line else line
        pitch = pitch or round_up(new_columns, unit)
        index = self.problem.first_scratch + len(self.scratch)
        self.scratch.append(Buffer(index, (*batch, new_rows, pitch), dtype))

        if transposes:
            breadth = _TRANSPOSED_BREADTH
            down = ceil_div(rows, vector * _TRANSPOSED_STACK) * _TRANSPOSED_STACK
        else:
            breadth, down = vector, rows
        members = Members(
            arguments={
                "from": Pointer(matrix.buffer),
                "to": Pointer(self.scratch[-1], writable=True),
                "matrices": product(batch),
                "rows": rows,
                "columns": columns,
                "offset": matrix.offset,
                "matrix_stride": stored_rows * matrix.row_stride,
                "row_stride": matrix.row_stride,
                "pitch": pitch,
            },
            constants={
                "threads": _THREADS,
                "transposes": transposes,
                "width": math.gcd(matrix.alignment, breadth),
            },
            types={"From": STORED_TYPES[matrix.dtype], "To": CPP_TYPES[dtype]},
        )
        if numbers:
            members |= Members({"row_numbers": Pointer(numbers.buffer), "stored_rows": matrix.rows})
        members |= layer_members("from", [matrix])
        layer = "from_layer()" if matrix.buffer.stack else "0"
        members |= Members(code=f"CK_DEVICE i64 layer() const {{ return {layer}; }}\n")
        patches = product(batch) * down * ceil_div(columns, breadth)
        self.launches.append(
            members.launch(
                "gemm_repack",
                "kernels/gemm/hopper/repack.h",
                "hopper::repack",
                grid=(ceil_div(patches, _THREADS),),
                block=_THREADS,
            )
        )
        return replace(dense_matrix(self.scratch[-1]), columns=new_columns)


def tma_members(
    name: str, factor: Factor, extent: int, *, sharers: int, has_pitch: bool = False
) -> Members:
    """Returns the tensor maps `name_map(which, batch)`, for tiles of `extent` values of M or N.

    Each of the `sharers` blocks that need the same tile loads a part of it for all. With a
    pitch, each matrix of the batch takes `name_pitch` places along the tensor's third axis.
    """
    width = bits(factor.dtype)
    depth = 8 * STAGE_DEPTH_BYTES // (16 if factor.is_dequantized else width)
    # A box's rows have 128 bytes at most. Small boxes also let the kernel skip a tile's overhang.
    if factor.is_dequantized:
        box = extent if factor.k_major else min(extent, 8 * 128 // width)
    else:
        is_whole = factor.k_major and typical(factor.matrices[0].rows) % extent == 0
        box = extent if is_whole else math.gcd(extent, 64)
    rows, columns = (box, depth) if factor.k_major else (depth, box)
    row_bytes = columns * width // 8
    maps = [tensor_map(matrix, rows // sharers, row_bytes) for matrix in factor.matrices]
    tensors = {f"{name}_tensor{which}": tensor for which, tensor in enumerate(maps)}
    alias = f"{name.upper()}Map"
    scale = f" * int({name}_pitch)" * has_pitch
    numbers = [matrix_number(x, f"{name}_layer({i})") for i, x in enumerate(factor.matrices)]
    methods = (
        f"CK_DEVICE {alias} {name}_map(Index<{which}>, u32 batch) const "
        f"{{ return {{{tensor}, int({number}){scale}}}; }}\n"
        for which, (tensor, number) in enumerate(zip(tensors, numbers, strict=True))
    )
    return layer_members(name, factor.matrices) | Members(
        arguments=tensors,
        constants={f"{name}_box": box},
        types={
            name.upper(): STORED_TYPES[factor.dtype],
            alias: f"hopper::BoxMap<{str(factor.k_major).lower()}>",
        },
        code="".join(methods),
    )


def tensor_map(matrix: Matrix, box_rows: int, row_bytes: int, *, copies: int = 1) -> TensorMap:
    """Returns a tensor map whose swizzled boxes have `box_rows` rows of `row_bytes`.

    Its third axis runs over the matrices of the batch, in each layer or in each of `copies`.
    """
    if bits(matrix.dtype) == 4:
        matrix = _as_bytes(matrix)
    size = max(bits(matrix.dtype) // 8, 1)
    *batch, stored_rows, _ = matrix.buffer.shape
    pitch = matrix.row_stride * size
    # A convolution's groups lie side by side.
    step = matrix.batch_strides[-1] * size if batch[-1] != 1 else stored_rows * pitch
    return TensorMap(
        matrix.buffer,
        element_bytes=size,
        sizes=(matrix.columns, matrix.rows, matrix.buffer.layers * copies * product(batch)),
        byte_strides=(pitch, step),
        box=(row_bytes // size, box_rows, 1),
        swizzle_bytes=row_bytes,
        byte_offset=matrix.offset * size,
    )


def _as_bytes(matrix: Matrix) -> Matrix:
    """Returns an aligned 4-bit matrix with its lengths in bytes."""
    return replace(
        matrix,
        columns=matrix.columns // 2,
        row_stride=matrix.row_stride // 2,
        batch_strides=tuple(stride // 2 for stride in matrix.batch_strides),
        offset=matrix.offset // 2,
    )


def matrix_number(matrix: Matrix, layer: str, *, is_split: bool = False) -> str:
    """Returns the C++ for TMA's third coordinate: the matrix that serves the index `batch`.

    `layer` is the C++ for its layer, if its buffer is a stack. If the matrix `is_split`, its buffer
    holds the whole batch for each index `split`.
    """
    sizes = matrix.buffer.shape[:-2]
    if is_split:
        return "batch + split" + "".join(f" * u32(batch_size{axis})" for axis in range(len(sizes)))
    number = "0"
    for axis in (axis for axis, size in enumerate(sizes) if size != 1):
        inner = "".join(f" / u32(batch_size{later})" for later in range(axis + 1, len(sizes)))
        extent = f"u32(batch_size{axis})"
        number = f"({number}) * {extent} + batch{inner} % {extent}" if axis else f"batch{inner}"
    if matrix.buffer.stack:
        extents = "".join(f" * u32(batch_size{axis})" for axis, n in enumerate(sizes) if n != 1)
        number += f" + u32({layer}){extents}"
    return number
