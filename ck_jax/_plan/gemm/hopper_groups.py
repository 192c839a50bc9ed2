"""Describes a grouped GEMM's matrices to Hopper's kernel.

`kernels/gemm/hopper/group_maps.h` is the other side of this interface.
"""

from dataclasses import replace

from ck_jax._plan.gemm.groups import rows_per_matrix
from ck_jax._plan.gemm.hopper_operands import Factor, Repacker, tma_members
from ck_jax._plan.gemm.members import matrix_members
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.launch import Plan, TensorMap
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import LONGEST_INT32_AXIS, Size, product, typical
from ck_jax._programs.dtypes import CPP_TYPES, HALVES, bits

# A row is gathered again for each column of tiles. With 16384 rows of 4096 and 28672 columns, that
# took 6.6 ms on an H200, and 5.6 ms from a copy. At 2048 columns it cost nothing.
_WIDE = 8192
_FEWEST_ROWS = 256  # for each matrix. With fewer, the time is that of the weights


def covers_groups(problem: GemmProblem) -> bool:
    """Returns whether the kernel can take the problem's groups, if it has any."""
    spec = problem.spec
    if not spec.ragged:
        return True
    matrices = (problem.a, *problem.b, *problem.results)
    # A sliding tensor counts all its rows in 32 bits, and a gather the 16-byte runs of a matrix.
    is_small = all(
        typical(x.buffer.layers * product(x.buffer.shape[:-1])) < LONGEST_INT32_AXIS
        and typical(product(x.buffer.shape[-2:])) < 2**34
        for x in matrices
    )
    if spec.ragged == "k":
        return is_small and spec.multiply in HALVES
    # A group's tiles begin at any row, and an index map has boxes only at aligned ones.
    keeps_rows = all(x.buffer.shape[-2] in (1, problem.m) for x in problem.results)
    return is_small and keeps_rows and -2 not in spec.epilogue.mapped_axes


def gather_first_if_faster(problem: GemmProblem) -> tuple[Repacker, GemmProblem] | None:
    """As `gather_first`, but only where a copy beats gathering in the main loop."""
    width = problem.m if problem.spec.gathers == "b" else problem.n * problem.spec.accumulators
    pays = typical(width) >= _WIDE and rows_per_matrix(problem) >= _FEWEST_ROWS
    return gather_first(problem) if pays else None


def can_gather_first(problem: GemmProblem) -> bool:
    numbers = problem.gathered_rows
    is_one_list = numbers and not numbers.buffer.stack and product(problem.batch[:-1]) == 1
    return bool(is_one_list) and problem.spec.multiply in HALVES


def gather_first(problem: GemmProblem) -> tuple[Repacker, GemmProblem] | None:
    """Returns the launch that copies the gathered rows, and the problem that is then left."""
    spec, numbers = problem.spec, problem.gathered_rows
    if not numbers or not can_gather_first(problem):
        return None
    repacker = Repacker(problem)
    copy = repacker.gathered(problem.a if spec.gathers == "a" else problem.b[0], numbers)
    return repacker, replace(
        problem,
        spec=replace(spec, gathers=None),
        a=copy if spec.gathers == "a" else problem.a,
        b=(copy,) if spec.gathers == "b" else problem.b,
        gathered_rows=None,
        first_scratch=problem.first_scratch + 1,
    )


def preceded_by(copy: Repacker, plan: Plan) -> Plan:
    launches, scratch = (*copy.launches, *plan.launches), (*copy.scratch, *plan.scratch)
    return replace(plan, launches=launches, scratch=scratch)


def factor_map_members(
    problem: GemmProblem, name: str, factor: Factor, extent: int, *, sharers: int
) -> Members:
    """Returns the maps by which a factor is loaded: by TMA, in any groups, or by a gather."""
    spec, dense = problem.spec, tma_members(name, factor, extent, sharers=sharers)
    alias, k_major = f"{name.upper()}Map", str(factor.k_major).lower()
    tensors = {key: x for key, x in dense.arguments.items() if isinstance(x, TensorMap)}
    if spec.gathers == name:
        return replace(dense, arguments={}, code="") | _gather_members(
            problem, name, factor, extent
        )
    if spec.ragged == "k":
        ((key, tensor),) = tensors.items()
        arguments = {
            key: sliding(tensor, tensor.sizes[1]),
            f"{name}_pitch": factor.matrices[0].buffer.shape[-2],
        }
        map_type = "hopper::SlidingBoxMap"
    elif spec.ragged and name == "b":
        arguments = {"b_pitch": problem.groups}
        map_type = f"hopper::GroupedBoxMap<{k_major}>"
    else:
        return dense
    return tma_members(name, factor, extent, sharers=sharers, has_pitch=True) | Members(
        arguments, types={alias: map_type}
    )


def sliding(tensor: TensorMap, height: Size) -> TensorMap:
    """Returns a tensor of `height` rows, whose third axis moves it down over the same matrices."""
    (columns, _, matrices), (pitch, matrix_bytes) = tensor.sizes, tensor.byte_strides
    places = matrices * (matrix_bytes // pitch) + 1
    return replace(tensor, sizes=(columns, height, places), byte_strides=(pitch, pitch))


def sliding_from_above(tensor: TensorMap) -> TensorMap:
    """Returns a `sliding` tensor that is a box high, and starts just above the first row.

    Its address lies before the buffer. TMA allows that for stores, but a load may fault.
    """
    height = tensor.box[1]
    offset = tensor.byte_offset - height * tensor.byte_strides[0]
    return replace(sliding(tensor, height), byte_offset=offset)


def _gather_members(problem: GemmProblem, name: str, factor: Factor, extent: int) -> Members:
    assert problem.gathered_rows
    (matrix,), alias = factor.matrices, f"{name.upper()}Map"
    options = f"{str(factor.k_major).lower()}, {extent}, {str(name == 'a').lower()}"
    own = Members(
        arguments={
            "gather_runs": matrix.row_stride * bits(matrix.dtype) // 128,
            "gather_rows": matrix.rows,
            "gather_columns": matrix.columns,
        },
        types={alias: f"hopper::GatherMap<{CPP_TYPES[matrix.dtype]}, {options}>"},
        code=(
            f"CK_DEVICE {alias} {name}_map(Index<0>, u32 batch) const {{\n"
            "  const auto from = source(batch);\n"
            "  const auto rows = picks(batch);\n"
            "  return {from.address(from.offset), rows.address(rows.offset), u32(gather_runs),\n"
            "          int(gather_rows), int(gather_columns)};\n}\n"
        ),
    )
    picks = matrix_members("picks", "Picks", [problem.gathered_rows])
    return matrix_members("source", "Source", [matrix]) | picks | own
