"""Describes the operands and results of a GEMM's epilogue: matrices, perhaps behind index maps.

`kernels/gemm/mapped.h` is the other side of this interface.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ck_jax._plan.gemm.members import matrix_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.members import Members
from ck_jax._programs import emit
from ck_jax._programs.index_map import IndexMap, Maps
from ck_jax._programs.program import Program

_RUNS = (16, 8, 4, 2, 1)  # the columns that a thread may take at once
_STEADY_RUNS = (256, 128, 64, 32, *_RUNS)  # and those of a tile, or of a part of one


@dataclass(frozen=True)
class MatrixView:
    """A matrix, and the maps from the product's rows and columns to its own."""

    position: int  # among the program's inputs, or its results
    name: str  # of the method of `struct Problem` that gives the matrix
    matrix: Matrix
    rows: IndexMap | None = None
    columns: IndexMap | None = None
    gathered_axis: int | None = None  # along which the epilogue computes the index

    @property
    def is_mapped(self) -> bool:
        return bool(self.rows or self.columns or self.gathered_axis)

    @property
    def accessor(self) -> tuple[str, str]:
        """The type, and the method of `struct Problem`, that give the matrix with its maps."""
        method = f"mapped_{self.name}" if self.is_mapped else self.name
        return method.title().replace("_", ""), method

    @property
    def is_two_dimensional(self) -> bool:
        by_row = self.matrix.rows != 1 or bool(self.rows) or self.gathered_axis == -2
        return by_row and self.varies_by_column

    @property
    def varies_by_column(self) -> bool:
        return self.matrix.columns != 1 or bool(self.columns)

    @property
    def repeat(self) -> int:
        """How many adjacent columns share an element."""
        return _run_and_repeat(self.columns)[1] if self.columns else 1

    def has_boxes(self, rows: int, columns: int) -> bool:
        """Whether each aligned box of this size in the product is one in the matrix, or outside."""
        sides = ((self.rows, rows, 1), (self.columns, columns, self.repeat))
        return not self.gathered_axis and all(_has_runs(m, *run) for m, *run in sides if m)


def operand_views(problem: GemmProblem) -> list[MatrixView]:
    program, first = problem.spec.epilogue, problem.spec.accumulators
    return [
        MatrixView(
            k, f"operand{k - first}", matrix, *_by_axis(program.maps_of(k)), program.gathered.get(k)
        )
        for k, matrix in enumerate(problem.operands, first)
    ]


def result_views(program: Program, matrices: Sequence[Matrix]) -> list[MatrixView]:
    return [
        MatrixView(i, f"result{i}", matrix, *_by_axis(result.maps))
        for i, (result, matrix) in enumerate(zip(program.results, matrices, strict=True))
    ]


def loaded_operands(program: Program, operands: Sequence[MatrixView]) -> list[MatrixView]:
    """Returns the operands that are read in runs of columns, before the fused function is called.

    That function looks up the others itself, since its index may differ at every column.
    """
    if not any(view.gathered_axis for view in operands):
        return list(operands)
    views = {view.position: view for view in operands}
    by_column: set[int] = set()
    for i, node in enumerate(program.nodes):
        if node.operand is not None:
            view = views.get(node.operand)
            varies = view is None or (view.varies_by_column and view.gathered_axis != -1)
        else:
            axes = node.param.axes if isinstance(node.param, IndexMap) else (node.param,)
            varies = node.op in ("index", "inside") and -1 in axes
        if varies or by_column.intersection(node.args):
            by_column.add(i)

    def is_loaded(i: int) -> bool:
        node = program.nodes[i]
        return node.op == "input" or (node.pair[1] == -2 and node.args[0] not in by_column)

    loaded = {i for i, n in enumerate(program.nodes) if n.operand in views and is_loaded(i)}
    computed = program.ancestors((result.node for result in program.results), known=loaded)
    used = {r.node for r in program.results}.union(*(program.nodes[i].args for i in computed))
    positions = {program.nodes[i].operand for i in loaded & used}
    return [view for view in operands if view.position in positions]


def view_members(view: MatrixView, *, gathers_rows: bool = False, **options: bool) -> Members:
    """The type and the method that `accessor` names. `options` are those of `matrix_members`."""
    stored = view.name.title()
    members = matrix_members(view.name, stored, [view.matrix], **options)
    if not view.is_mapped:
        return members
    maps = []
    for side, index_map in (("Rows", view.rows), ("Columns", view.columns)):
        maps.append(stored + side if index_map else "Unmapped")
        members |= Members(nested=_map_type(maps[-1], index_map) if index_map else "")
    if gathers_rows:
        maps[0] = f"GatheredRows<Problem, {view.position}>"
    alias, method = view.accessor
    value = f"{{{view.name}(batch), {{{'this, batch' * gathers_rows}}}}}"
    return members | Members(
        types={alias: f"Mapped<{stored}, {', '.join(maps)}>"},
        code=f"CK_DEVICE {alias} {method}(i64 batch) const {{ return {value}; }}\n",
    )


def inside(index_map: IndexMap, position: str) -> str:
    """Returns the C++ for whether `position`, which is not past the edge, is inside the map."""
    return emit.inside(index_map, _rounded(index_map, position))


def _rounded(index_map: IndexMap, position: str) -> str:
    """Rounds `position` down to the start of a run that is all inside the map or all outside.

    Neighbours then share one test.
    """
    return f"(u32({position}) & ~{_steady_run(index_map) - 1}u)"


def _by_axis(maps: Maps) -> tuple[IndexMap | None, IndexMap | None]:
    found = {index_map.axes: index_map for index_map in maps}
    return found.get((-2,)), found.get((-1,))


def _map_type(name: str, index_map: IndexMap) -> str:
    run, repeat = _run_and_repeat(index_map)
    is_inside = f"{_rounded(index_map, 'p')} < {index_map.extent}u && {inside(index_map, 'p')}"
    return (
        f"struct {name} {{\n"
        f"  static constexpr int run = {run}, repeat = {repeat};\n"
        f"  static CK_DEVICE bool inside(i64 p) {{ return {is_inside}; }}\n"
        f"  static CK_DEVICE i64 index(i64 p) {{ return {emit.index(index_map, 'p')}; }}\n"
        "};\n"
    )


@functools.lru_cache(maxsize=256)
def _has_runs(index_map: IndexMap, length: int, repeat: int) -> bool:
    """Whether each aligned run of `length` positions is outside, or reads one aligned vector.

    It must take that vector's elements in order, each `repeat` times.
    """
    return index_map.pattern(length) == (
        length // repeat,
        tuple(i // repeat for i in range(length)),
    )


@functools.lru_cache(maxsize=256)
def _steady_run(index_map: IndexMap) -> int:
    return next(n for n in _STEADY_RUNS if index_map.extent % n == 0 and index_map.is_steady(n))


@functools.lru_cache(maxsize=256)
def _run_and_repeat(index_map: IndexMap) -> tuple[int, int]:
    """The longest run that one access serves, and how many positions share each element of it."""
    ways = ((run, repeat) for run in _RUNS for repeat in _RUNS if repeat <= run)
    return next(way for way in ways if _has_runs(index_map, *way))
