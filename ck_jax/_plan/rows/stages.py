"""Cuts a sweep's program into stages: passes over a row, each of which ends in reductions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np

from ck_jax._plan.rows import moments, reuse
from ck_jax._plan.rows.indexing import Indexing
from ck_jax._plan.rows.moments import Arithmetic
from ck_jax._plan.rows.sweep import Sweep
from ck_jax._plan.rows.task import counted_axes
from ck_jax._plan.rows.views import Access, Vectors, positions
from ck_jax._programs.dtypes import bits
from ck_jax._programs.index_map import IndexMap
from ck_jax._programs.program import MOMENTS, Builder, Node, Program, Result

MERGED = ("sum", "max", "min", "block_max")  # the reductions that kernels merge across threads
_CARRIED_BYTES = 2**18  # of a CPU task's stack
# A later stage computes a value again if that takes no more operations than this, which is more
# than the backward of a usual activation repeats.
_MOST_REPEATED = 64
ANY_WIDTH = _CARRIED_BYTES // 4  # room for a float32 row, or a batch, whatever the width


class Scope(IntEnum):
    """How often a value changes, and so how often it is computed."""

    ROW = 0
    VECTOR = 1
    ELEMENT = 2


def _scope_of(access: Access) -> Scope:
    return {"uniform": Scope.ROW, "same_element": Scope.VECTOR}.get(access.kind, Scope.ELEMENT)


@dataclass(frozen=True)
class Stages:
    """Stages of scalar steps, each ended by reductions across the row."""

    program: Program
    output_nodes: list[int]
    stage: list[int]  # the first in which each node is known
    scope: list[Scope]
    on_cpu: bool
    room: int  # for how many elements a thread can carry a value from stage to stage, if any
    positions: dict[int, str]  # for each "index" and "inside", the function that gives its position
    # The nodes of which a vector's first element settles the others: positions that count up from
    # it, and gathers that load one vector.
    by_vector: set[int]

    @cached_property
    def reductions(self) -> list[int]:
        return [i for i, node in enumerate(self.program.nodes) if node.op in MERGED]

    @property
    def count(self) -> int:
        return max(self.stage) + 1

    def roots(self, stage: int) -> list[int]:
        """The nodes that `stage` stores or reduces."""
        stored = [node for node in self.output_nodes if self.stage[node] == stage]
        ending = (i for i in self.reductions if self.stage[i] == stage + 1)
        return stored + [self.program.nodes[i].args[0] for i in ending]

    @cached_property
    def at_hand(self) -> list[int]:
        """The nodes that no loop over elements computes."""
        return [i for i, scope in enumerate(self.scope) if scope != Scope.ELEMENT]

    @cached_property
    def carried(self) -> dict[int, range]:
        """The nodes that later stages read rather than compute, and the stages that they span."""
        roots = [self.roots(stage) for stage in range(self.count)]
        kept = reuse.worth_keeping(self.program, roots, self.at_hand, _MOST_REPEATED)
        arrays = set(reuse.shared_arrays(self.program, kept).values())
        size = self.room * sum(bits(self.program.nodes[i].dtype) for i in arrays) // 8
        return kept if 0 < size <= _CARRIED_BYTES else self._carried_sum

    @cached_property
    def _carried_sum(self) -> dict[int, range]:
        """On a CPU, a sum of operands that a layer norm's stages would each have to form again."""
        if not self.on_cpu or not self.reductions or self.room > ANY_WIDTH:
            return {}
        nodes = self.program.nodes
        (x,) = nodes[self.reductions[0]].args
        terms = [i for i in self.program.ancestors([x], self.at_hand) if nodes[i].op == "input"]
        stages = [s for s in range(self.count) if x in self.needed(self.roots(s), [])]
        is_worth = len(terms) > 1 and len(stages) > 2 and nodes[x].dtype == "float32"
        return {x: range(stages[0], stages[-1] + 1)} if is_worth else {}

    @property
    def carries_sum(self) -> bool:
        """Whether `_carried_sum`, which may be empty, is all that passes from stage to stage."""
        return self.carried == self._carried_sum

    def carried_into(self, stage: int) -> list[int]:
        return [i for i, span in self.carried.items() if stage in span[1:]]

    def needed(self, roots: Sequence[int], known: Iterable[int]) -> list[int]:
        """The nodes that vary along the row, and that `roots` need if the `known` are given."""
        inner = self.program.ancestors(roots, [*self.reductions, *known])
        needed = {*roots, *inner, *(arg for i in inner for arg in self.program.nodes[i].args)}
        return sorted(i for i in needed if self.scope[i] != Scope.ROW)

    def nodes_of(self, stage: int) -> list[int]:
        """What `stage` needs for its columns. It computes nearly all anew, to save registers."""
        return self.needed(self.roots(stage), self.carried_into(stage))

    @cached_property
    def row_constants(self) -> dict[int, int]:
        """The bits of the constants that are used once for each row, such as eps and 1 / N.

        As arguments they cost nothing, and one kernel then serves all their values.
        """
        nodes = self.program.nodes
        inner = {arg for i, node in enumerate(nodes) if self.scope[i] for arg in node.args}
        return {
            i: int(np.frombuffer(node.param, f"int{bits(node.dtype)}")[0])
            for i, node in enumerate(nodes)
            if node.op == "constant" and isinstance(node.param, bytes)
            if node.dtype in ("float32", "float64") and i not in inner
        }

    @property
    def holds_one_row(self) -> bool:
        """Whether something is kept from stage to stage for each of a row's elements or blocks."""
        return not self.carries_sum or any(self.scope[i] != Scope.ROW for i in self.reductions)


def _reduce_across(math: Arithmetic, op: str, x: int, most_columns: int) -> int:
    """A reduction or an output's `op` across the columns, in terms of those that kernels merge."""
    if op == "count":
        return math("count")
    if op == "mean":
        return math("div", math.reduce("sum", x), math("count"))
    if op in MERGED:
        return math.reduce(op, x)
    names = MOMENTS if op in MOMENTS else moments.Part._fields
    return moments.of_columns(math, x, most_columns)[names.index(op)]


def _kernel_program(sweep: Sweep, most_columns: int) -> Program:
    """The program with a result for each output, and only the reductions that kernels merge."""
    task, builder = sweep.task, Builder()
    known: dict[int, int] = {}

    def reduce(op: str, x: int) -> int:
        math = Arithmetic(builder, task.program.nodes[x].dtype)
        return _reduce_across(math, op, known[x], most_columns)

    for index in task.program.ancestors(output.node for output in sweep.outputs):
        node = task.program.nodes[index]
        if node.op == "input":
            known[index] = builder.input(node.dtype)
        elif node.op == "gather":
            known[index] = builder.gather(node.dtype, (), known[node.args[0]], node.pair[1])
        elif index in task.reductions:
            known[index] = reduce(node.op, node.args[0])
        else:
            known[index] = builder.add(replace(node, args=tuple(known[a] for a in node.args)))
    stored = [
        reduce(output.op, output.node) if sweep.way(output) == "across" else known[output.node]
        for output in sweep.outputs
    ]
    whole = builder.finish(Result(node, builder.nodes[node].dtype) for node in stored)
    return whole.pruned(whole.results, fixed=len(whole.inputs))[0]  # of moments that go unused


def _source_access(sweep: Sweep, node: Node, vector: int) -> Access:
    """How a vector lies in the operand that `node` reads, or among the positions that it counts."""
    space = sweep.task.shape
    if node.operand is not None:
        return sweep.access(sweep.operands[node.operand], vector)
    access = sweep.access(positions(space, counted_axes(node)), vector)
    if access.kind == "contiguous" and isinstance(node.param, IndexMap):
        is_steady = Vectors(space, sweep.columns, vector).are_steady(node.param)
        return Access("same_element") if is_steady else access
    return access


def stages_of(
    indexing: Indexing, vector: int, most_columns: int, room: int, on_cpu: bool
) -> Stages:
    """The stages of a sweep, none of whose reductions covers more than `most_columns`."""
    program = _kernel_program(indexing.sweep, most_columns)
    stage: list[int] = []
    scope: list[Scope] = []
    functions, by_vector = {}, set()
    for i, node in enumerate(program.nodes):
        stage.append(max((stage[arg] for arg in node.args), default=0) + (node.op in MERGED))
        scope.append(max((scope[arg] for arg in node.args), default=Scope.ROW))
        if axes := counted_axes(node):
            functions[i] = indexing.position(axes)
        if node.op in MERGED:
            scope[i] = Scope.VECTOR if node.op == "block_max" else Scope.ROW
        elif axes or node.operand is not None:
            access = _source_access(indexing.sweep, node, vector)
            is_whole = access.kind in ("contiguous", "picked") and scope[i] != Scope.ELEMENT
            if is_whole and node.op != "input":
                by_vector.add(i)
            scope[i] = max(scope[i], _scope_of(access))
    output_nodes = [result.node for result in program.results]
    return Stages(program, output_nodes, stage, scope, on_cpu, room, functions, by_vector)
