"""Generates the members of `struct Problem` that `kernels/gemm/epilogue.h` reads.

The fused function becomes the static method `apply`. It takes the accumulators and the loaded
operands, and then a reference for each result, whose cast is left to the store. One that needs more
becomes `apply_at`, which also takes its position and the accumulators' `Partners`.
"""

from collections.abc import Mapping, Sequence

from ck_jax._plan.gemm import views
from ck_jax._plan.gemm.members import batch_coordinate
from ck_jax._plan.gemm.problem import Matrix, partners
from ck_jax._plan.gemm.views import MatrixView
from ck_jax._plan.members import Members
from ck_jax._programs.dtypes import CPP_TYPES
from ck_jax._programs.emit import expression, value_type
from ck_jax._programs.idioms import shortened
from ck_jax._programs.index_map import IndexMap
from ck_jax._programs.program import Node, Program

_POSITION = {-2: "row", -1: "column"}


def epilogue_members(
    program: Program,
    operands: Sequence[MatrixView],
    results: Sequence[Matrix],
    reduced_axes: Mapping[int, int] = {},
    *,
    any_shape: bool = False,
) -> Members:
    """Returns the members that run `program` on the accumulators, and store it in `results`.

    `reduced_axes` has -2 or -1 for each reduced result, whose matrix holds partial results.
    """
    program = shortened(program)
    loaded = views.loaded_operands(program, operands)
    writer = _Writer(program, operands, rank=len(results[0].batch_strides))
    members = Members()
    for view in operands:
        gathers_rows = view in loaded and bool(view.gathered_axis)
        members |= views.view_members(view, gathers_rows=gathers_rows, broadcasts=True)
        if view.gathered_axis:
            length = view.matrix.rows if view.gathered_axis == -2 else view.matrix.columns
            members |= Members(arguments={f"{view.name}_length": length})
        if gathers_rows:
            members |= Members(code=writer.gathered_row(view.position))
    stored = views.result_views(program, results)
    for view in stored:
        members |= views.view_members(view, writable=True, any_shape=any_shape)

    stores = [_store_type(view, program, reduced_axes.get(view.position)) for view in stored]
    lists = {"Operands": [view.accessor[0] for view in loaded], "Stores": stores}
    if is_positional := _is_positional(program, loaded):
        lists["Partners"] = ["Partner<{}, {}, {}>".format(*p) for p in partners(program).values()]
    by_position = "".join(
        f"CK_DEVICE {view.accessor[0]} {role}(Index<{i}>, i64 batch) const "
        f"{{ return {view.accessor[1]}(batch); }}\n"
        for role, listed in (("operand", loaded), ("result", stored))
        for i, view in enumerate(listed)
    )
    return members | Members(
        types={alias: f"List<{', '.join(items)}>" for alias, items in lists.items()},
        code=by_position + writer.apply(loaded, is_positional),
    )


def _is_positional(program: Program, loaded: Sequence[MatrixView]) -> bool:
    looks_up = set(program.gathered).difference(view.position for view in loaded)
    return bool(looks_up) or any(n.op in ("index", "inside", "partner") for n in program.nodes)


def _store_type(view: MatrixView, program: Program, reduced_axis: int | None) -> str:
    result = program.results[view.position]
    types = f"{view.accessor[0]}, {CPP_TYPES[program.nodes[result.node].dtype]}"
    if reduced_axis is None:
        return f"Store<{types}, StoreKind::{'saturate' if result.saturate else 'convert'}>"
    over = f"Over::{_POSITION[reduced_axis]}s"
    reducer = result.reducer.title().replace("_", "")
    return f"ReducingStore<{types}, rows::{reducer}, {over}>"


class _Writer:
    """Writes methods that compute nodes of a program at `batch`, `row` and `column`."""

    def __init__(self, program: Program, operands: Sequence[MatrixView], rank: int) -> None:
        self.program, self.rank = program, rank
        self.accumulators = len(program.inputs) - len(operands)
        self.views = {view.position: view for view in operands}

    def apply(self, loaded: Sequence[MatrixView], is_positional: bool) -> str:
        nodes, inputs = self.program.nodes, self.program.inputs
        positions = [*range(self.accumulators), *(view.position for view in loaded)]
        given = {i: f"in{n.operand}" for i, n in enumerate(nodes) if n.operand in positions}
        others = partners(self.program)
        given |= {i: f"partner{i}" for i in others}
        parameters = [f"const {value_type(inputs[k])} in{k}" for k in positions]
        parameters[self.accumulators : self.accumulators] = [
            f"const Accumulator partner{i}" for i in others
        ]
        results = [result.node for result in self.program.results]
        parameters += (f"{value_type(nodes[i].dtype)}& out{k}" for k, i in enumerate(results))
        lines, names = self._statements(results, given)
        lines += (f"out{k} = {names[i]};" for k, i in enumerate(results))
        listed = ", ".join(parameters)
        if not is_positional:
            return _method(f"static CK_DEVICE void apply({listed})", lines)
        signature = f"CK_DEVICE void apply_at(i64 batch, i64 row, i64 column, {listed}) const"
        return _method(signature, lines)

    def gathered_row(self, position: int) -> str:
        """The row of an operand that is gathered by an index which all columns share."""
        (node,) = (node for node in self.program.nodes if node.operand == position)
        lines, names = self._statements(node.args, {})
        return _method(
            f"CK_DEVICE i64 gathered_row(Index<{position}>, i64 batch, i64 row) const",
            ["const i64 column = 0;", *lines, f"return {self._clamped(node, names)};"],
        )

    def _statements(
        self, roots: Sequence[int], given: Mapping[int, str]
    ) -> tuple[list[str], dict[int, str]]:
        """Returns the lines that compute `roots`, and the name of each node."""
        lines, names = [], dict(given)
        for i in self.program.ancestors(roots, known=given):
            node = self.program.nodes[i]
            lines.append(f"const {value_type(node.dtype)} v{i} = {self._value(node, names)};")
            names[i] = f"v{i}"
        return lines, names

    def _value(self, node: Node, names: Mapping[int, str]) -> str:
        if node.operand is not None:
            # The epilogue also runs on positions beyond the edge, from which it stores nothing.
            at = {-2: "min(row, m - 1)", -1: "min(column, n - 1)"}
            if node.op == "gather":
                at[node.pair[1]] = self._clamped(node, names)
            return (
                f"read_run<1>({self.views[node.operand].accessor[1]}(batch), {at[-2]}, {at[-1]})[0]"
            )
        if isinstance(node.param, IndexMap):
            return views.inside(node.param, _POSITION[node.param.axes[0]])
        if node.op == "index":
            assert isinstance(node.param, int)
            in_batch = node.param + 2 + self.rank
            return f"i32({_POSITION.get(node.param) or batch_coordinate(in_batch, self.rank)})"
        dtypes = [self.program.nodes[arg].dtype for arg in node.args]
        return expression(node, [names[arg] for arg in node.args], dtypes)

    def _clamped(self, gather: Node, names: Mapping[int, str]) -> str:
        length = f"{self.views[gather.pair[0]].name}_length"
        return f"max(min(i64{{{names[gather.args[0]]}}}, {length} - 1), i64{{0}})"


def _method(signature: str, lines: Sequence[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"{signature} {{\n{body}}}\n"
