"""Generates the members of `struct Problem` that all attention kernels share.

`kernels/attention/scores.h` is the other side of this interface. Each program becomes a nested
struct, made once for a head, which holds its operands and evaluates runs of one row.
"""

from collections.abc import Mapping, Sequence

from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.attention.spec import GIVEN
from ck_jax._plan.gemm.members import matrix_members
from ck_jax._plan.gemm.problem import Matrix
from ck_jax._plan.members import Members
from ck_jax._programs.dtypes import CPP_TYPES
from ck_jax._programs.emit import expression, value_type
from ck_jax._programs.idioms import shortened
from ck_jax._programs.program import Node, Program

_RESULTS = {
    "forward": ("out", "maximum", "log_sum"),
    "backward": ("d_q", "d_k", "d_v"),
    "captured": (),
}


def attention_members(problem: AttentionProblem, tanh: str | None = None) -> Members:
    """All that `Scores<Problem>` needs, and a method `name(batch)` for each matrix.

    They are `q`, `k`, `v`, those of `Saved` but `out`, and the results: `out`, `maximum` and
    `log_sum`, or `d_q`, `d_k` and `d_v`. Their types are `Q`, `LogSum`, `DOut` and so on.
    `tanh` names a C++ function to take the place of the score function's float32 one.
    """
    spec = problem.spec
    members = score_shape_members(problem) | Members(
        arguments={"scale": spec.scale, "dropout_scale": spec.dropout_scale},
        constants={"head_dim": problem.head_dim, "value_dim": problem.value_dim},
        types={"Element": CPP_TYPES[problem.q.dtype]},
    )
    read = {"q": problem.q, "k": problem.k, "v": problem.v}
    if problem.saved:
        read |= {name: x for name, x in problem.saved._asdict().items() if name != "out"}
    for name, matrix in read.items():
        members |= matrix_members(name, _alias(name), [matrix])
    for name, matrix in zip(_RESULTS[spec.kind], problem.results, strict=False):
        members |= matrix_members(name, _alias(name), [matrix], writable=True)
    for name in GIVEN:
        members |= function_members(problem, name, tanh if name == "score" else None)
    return members


def score_shape_members(problem: AttentionProblem) -> Members:
    """`m`, `n`, `group`, `batch_size0`..., `is_causal` and `Accumulator`."""
    sizes = {f"batch_size{axis}": size for axis, size in enumerate(problem.batch[:-1])}
    last = {f"batch_size{len(sizes)}": problem.group, "group": problem.group}
    return Members(
        arguments={"m": problem.m, "n": problem.n, **sizes},
        constants={**last, "is_causal": problem.spec.is_causal},
        types={"Accumulator": CPP_TYPES[problem.accumulate]},
    )


def function_members(problem: AttentionProblem, name: str, tanh: str | None = None) -> Members:
    """`has_name`, the struct `Name`, and the method `name(batch)` that makes one."""
    program, alias = problem.spec.programs.get(name), _alias(name)
    members = Members(constants={f"has_{name}": program is not None})
    if program is None:
        return members | Members(
            code=f"struct {alias} {{}};\nCK_DEVICE {alias} {name}(i64) const {{ return {{}}; }}\n"
        )
    fields, values = ["int m, n;"], ["int(m)", "int(n)"]
    operands = dict(enumerate(problem.captured[name], GIVEN[name]))
    for k, matrix in operands.items():
        method = f"{name}_operand{k}"
        members |= matrix_members(method, _alias(method), [matrix], broadcasts=True)
        if _is_scalar(matrix):
            fields.append(f"{value_type(matrix.dtype)} operand{k};")
            values.append(f"read_run<1>({method}(batch), 0, 0)[0]")
        else:
            fields.append(f"{_alias(method)} operand{k};")
            values.append(f"{method}(batch)")
    body = [*fields, *_for_run(shortened(program), GIVEN[name], operands, tanh)]
    made = f"CK_DEVICE {alias} {name}(i64 batch) const {{ return {{{', '.join(values)}}}; }}"
    lines = [f"struct {alias} {{", *_indented(body), "};", made]
    return members | Members(code="".join(f"{line}\n" for line in lines))


def _for_run(
    program: Program, given: int, operands: Mapping[int, Matrix], tanh: str | None
) -> list[str]:
    """The method that calls `use(i, results...)` for N columns of one row."""
    needed = program.ancestors(result.node for result in program.results)
    read = (program.nodes[i].param for i in needed if program.nodes[i].op == "input")
    runs = [
        f"const auto in{k} = read_captured<N>(operand{k}, row, first, m, n);"
        for k in read
        if k in operands and isinstance(k, int) and not _is_scalar(operands[k])
    ]
    steps = ["const int column = first + i;"]
    for i in needed:
        node = program.nodes[i]
        is_replaced = tanh and (node.op, node.dtype) == ("tanh", "float32")
        value = f"{tanh}(v{node.args[0]})" if is_replaced else _value(node, program, operands)
        steps.append(f"const {value_type(node.dtype)} v{i} = {value};")
    steps.append(f"use(i, {', '.join(f'v{result.node}' for result in program.results)});")
    inputs = "".join(
        f"const Vec<{value_type(program.inputs[k])}, N>& in{k}, " for k in range(given)
    )
    return [
        "template <int N, class Use>",
        f"CK_DEVICE void for_run(int row, int first, {inputs}const Use& use) const {{",
        *_indented([*runs, "CK_UNROLL", "for (int i = 0; i < N; ++i) {", *_indented(steps), "}"]),
        "}",
    ]


def _value(node: Node, program: Program, operands: Mapping[int, Matrix]) -> str:
    if (k := node.operand) is None:
        if node.op == "index":
            return "row" if node.param == -2 else "column"
        dtypes = [program.nodes[arg].dtype for arg in node.args]
        return expression(node, [f"v{arg}" for arg in node.args], dtypes)
    if k in operands and _is_scalar(operands[k]):
        return f"operand{k}"
    if node.op == "input":
        return f"in{k}[i]"
    at = {-2: "min(row, m - 1)", -1: "min(column, n - 1)"}
    length = operands[k].rows if node.pair[1] == -2 else operands[k].columns
    at[node.pair[1]] = f"max(min(i64{{v{node.args[0]}}}, i64{{{length - 1}}}), i64{{0}})"
    return f"read_run<1>(operand{k}, {at[-2]}, {at[-1]})[0]"


def _is_scalar(matrix: Matrix) -> bool:
    return matrix.rows == 1 and matrix.columns == 1


def _alias(name: str) -> str:
    return name.title().replace("_", "")


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]
