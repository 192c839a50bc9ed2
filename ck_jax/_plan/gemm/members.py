"""Generates the members of `struct Problem` through which GEMM kernels reach their matrices.

`kernels/gemm/matrix.h` is the other side of this interface.
"""

from collections.abc import Sequence

from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.launch import Argument, Pointer
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import minimum, product
from ck_jax._programs.dtypes import CPP_TYPES, STORED_TYPES


def shape_members(problem: GemmProblem) -> Members:
    """`m`, `n`, `batch_size0`... and `Accumulator`, which all the other members need."""
    sizes = {f"batch_size{axis}": size for axis, size in enumerate(problem.batch)}
    return Members(
        arguments={"m": problem.m, "n": problem.n, **sizes},
        constants={"accumulators": problem.spec.accumulators},
        types={"Accumulator": CPP_TYPES[problem.spec.accumulate]},
    )


def factor_members(problem: GemmProblem, *, any_shape: bool = False) -> Members:
    """`k`, the layouts, and the matrices `a(batch)` and `b(batch, accumulator)`.

    With `any_shape`, here and below, the source holds nothing that depends on a size.
    """
    layout = {"transpose_a": problem.spec.transpose_a, "transpose_b": problem.spec.transpose_b}
    return (
        Members(arguments={"k": problem.k}, constants=layout)
        | matrix_members("a", "A", [problem.a], any_shape=any_shape)
        | matrix_members("b", "B", problem.b, any_shape=any_shape, grouped=_has_group_axis(problem))
        | _gather_members(problem)
    )


def _gather_members(problem: GemmProblem) -> Members:
    """If a factor is `gathered`: which one, its `row_numbers(batch)` and its `last_row`."""
    if problem.gathered_rows is None:
        return Members()
    stored = problem.a if problem.spec.gathers == "a" else problem.b[0]
    side = f"static constexpr char gathered = '{problem.spec.gathers}';\n"
    members = Members({"last_row": minimum(stored.rows, 2**31) - 1}, code=side)
    return members | matrix_members("row_numbers", "RowNumbers", [problem.gathered_rows])


def scale_members(problem: GemmProblem) -> Members:
    """The block lengths, and where they are not 0, `a_scale(batch)` and `b_scale(batch, which)`.

    Only a problem that has `quantized_forms` gets `form_members` too. Tuning results know a plan by
    its source, so the others' sources say nothing of features that they lack.
    """
    spec = problem.spec
    members = Members(
        constants={"a_scale_block": spec.a_scale_block, "b_scale_block": spec.b_scale_block}
    )
    if problem.a_scale:
        members |= matrix_members("a_scale", "AScale", [problem.a_scale], broadcasts=True)
    if problem.b_scales:
        members |= _table_members(problem, "b_scale", "BScale", problem.b_scales)
    return members | form_members(problem) if problem.quantized_forms else members


def form_members(problem: GemmProblem) -> Members:
    """How `b` is quantized, in the spec's words: `Form` in `kernels/gemm/scaling.h`.

    Where they exist, it has `b_zero_point(batch, which)` and likewise `b_index`.
    """
    spec = problem.spec
    members = Members(
        constants={
            "b_scale_columns": spec.b_scale_columns,
            "has_zero_points": spec.has_zero_points,
            "scales_first": spec.scales_first,
            "group_index": ord(spec.group_index) if spec.group_index else 0,
        }
    )
    if spec.has_zero_points:
        members |= _table_members(problem, "b_zero_point", "BZeroPoint", problem.b_zero_points)
    elif problem.b_scales:
        members |= Members(types={"BZeroPoint": "BScale"})
    if spec.group_index:
        scales = problem.b_scales[0]
        blocks = scales.rows if spec.b_indexed_axis == -2 else scales.columns
        members |= _table_members(problem, "b_index", "BIndex", problem.b_group_indices)
        members |= Members({"b_last_block": minimum(blocks, 2**31) - 1})
    return members


def _table_members(
    problem: GemmProblem, name: str, alias: str, tables: Sequence[Matrix]
) -> Members:
    return matrix_members(name, alias, tables, broadcasts=True, grouped=_has_group_axis(problem))


def _has_group_axis(problem: GemmProblem) -> bool:
    return problem.spec.ragged == "m"


def matrix_members(
    name: str,
    alias: str,
    matrices: Sequence[Matrix],
    *,
    writable: bool = False,
    broadcasts: bool = False,
    any_shape: bool = False,
    grouped: bool = False,
) -> Members:
    """The type `alias`, and the method `name(batch, which = 0)` that gives one of `matrices`.

    If they are `grouped`, it also takes the group: the position along their last batch axis.
    """
    first, last = matrices[0], matrices[-1]
    arguments: dict[str, Argument] = {
        f"{name}_data": Pointer(first.buffer, writable),
        f"{name}_row_stride": first.row_stride,
        **{f"{name}_stride{axis}": stride for axis, stride in enumerate(first.batch_strides)},
    }
    rank = len(first.batch_strides)
    data = f"{name}_data"
    offset = " + ".join(
        f"{batch_coordinate(axis, rank)} * {name}_stride{axis}" for axis in range(rank)
    )
    offset += f" + group * {name}_stride{rank - 1}" * grouped
    if len(matrices) == 2:
        arguments |= {f"{name}_second": Pointer(last.buffer), f"{name}_offset": last.offset}
        data = f"which ? {name}_second : {data}"
        offset += f" + which * {name}_offset"
    elif first.offset != 0:
        arguments[f"{name}_offset"] = first.offset
        offset += f" + {name}_offset"
    layers = layer_members(name, matrices)
    if layers.arguments:
        arguments[f"{name}_layer_stride"] = product(first.buffer.shape)
        offset += f" + {name}_layer(which) * {name}_layer_stride"

    element = f"{'' if writable else 'const '}{STORED_TYPES[first.dtype]}"
    alignment = 0 if any_shape else min(matrix.alignment for matrix in matrices)
    varies = [not broadcasts or size != 1 for size in (first.rows, first.columns)]
    return layers | Members(
        arguments=arguments,
        types={alias: f"Matrix<{element}, {alignment}, {', '.join(map(str, varies)).lower()}>"},
        code=(
            f"CK_DEVICE {alias} {name}(i64 batch, int which = 0{', int group = 0' * grouped}) "
            "const {\n"
            f"  return {{{data}, {offset}, {name}_row_stride}};\n}}\n"
        ),
    )


def layer_members(name: str, matrices: Sequence[Matrix]) -> Members:
    """The method `name_layer(which = 0)`, if any of `matrices` is a layer of a stack.

    It reads which layer that is from device memory, so it must follow `await_previous_kernel`.
    """
    stacks = [matrix.buffer.stack for matrix in matrices]
    if not any(stacks):
        return Members()
    arguments: dict[str, Argument] = {}
    layers = []
    for i, stack in enumerate(dict.fromkeys(stacks)):
        layers.append(f"layer_at({name}_choice{i}, {name}_layers{i})" if stack else "0")
        if stack:
            arguments[f"{name}_choice{i}"] = Pointer(stack.choice)
            arguments[f"{name}_layers{i}"] = stack.layers
    layer = layers[0] if len(layers) == 1 else f"which ? {layers[1]} : {layers[0]}"
    code = f"CK_DEVICE i64 {name}_layer(int which = 0) const {{ return {layer}; }}\n"
    return Members(arguments, code=code)


def batch_coordinate(axis: int, rank: int) -> str:
    """Returns the C++ for the position along `axis` of the flat index `batch`."""
    inner = "".join(f" / batch_size{later}" for later in range(axis + 1, rank))
    return f"batch{inner}" + (f" % batch_size{axis}" if axis else "")
