"""A sweep's program in the kernel's own terms, and the C++ function that takes a row through it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from ck_jax._programs import emit
from ck_jax._programs.dtypes import HALVES, bits
from ck_jax._programs.index_map import IndexMap
from ck_jax._programs.program import MOMENTS, Builder, Node, Program, Result

_MERGED = ("sum", "max", "min", "block_max")
_CARRIED_BYTES = 2**18  # of a CPU task's stack
# The operations that a value may take and still be computed again. For a later stage, more than a
# usual activation's backward repeats; for a later loop of the stage, more than normalizing takes.
_REPEATED_BY_STAGES, _REPEATED_BY_LOOPS = 64, 12
_ANY_WIDTH = _CARRIED_BYTES // 4  # room for a float32 row, or a batch, whatever the width
_MOST_UNROLLED = 8  # stages and long functions; unrolled, each takes twice as long to compile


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
        return [i for i, node in enumerate(self.program.nodes) if node.op in _MERGED]

    @property
    def count(self) -> int:
        return max(self.stage) + 1

    def _roots(self, stage: int) -> list[int]:
        stored = [node for node in self.output_nodes if self.stage[node] == stage]
        ending = (i for i in self.reductions if self.stage[i] == stage + 1)
        return stored + [self.program.nodes[i].args[0] for i in ending]

    @cached_property
    def _at_hand(self) -> list[int]:
        """The nodes that no loop over elements computes."""
        return [i for i, scope in enumerate(self.scope) if scope != Scope.ELEMENT]

    @cached_property
    def _carried(self) -> dict[int, range]:
        """The nodes that later stages read rather than compute, and the stages that they span."""
        roots = [self._roots(stage) for stage in range(self.count)]
        kept = reuse.worth_keeping(self.program, roots, self._at_hand, _REPEATED_BY_STAGES)
        arrays = set(reuse.shared_arrays(self.program, kept).values())
        size = self.room * sum(bits(self.program.nodes[i].dtype) for i in arrays) // 8
        return kept if 0 < size <= _CARRIED_BYTES else self._carried_sum

    @cached_property
    def _carried_sum(self) -> dict[int, range]:
        """On a CPU, a sum of operands that a layer norm's stages would each have to form again."""
        if not self.on_cpu or not self.reductions or self.room > _ANY_WIDTH:
            return {}
        nodes = self.program.nodes
        (x,) = nodes[self.reductions[0]].args
        terms = [i for i in self.program.ancestors([x], self._at_hand) if nodes[i].op == "input"]
        stages = [s for s in range(self.count) if x in self._needed(self._roots(s), [])]
        is_worth = len(terms) > 1 and len(stages) > 2 and nodes[x].dtype == "float32"
        return {x: range(stages[0], stages[-1] + 1)} if is_worth else {}

    @property
    def _carries_sum(self) -> bool:
        return self._carried == self._carried_sum

    @cached_property
    def _arrays(self) -> dict[int, int]:
        return reuse.shared_arrays(self.program, self._carried)

    def _carried_into(self, stage: int) -> list[int]:
        return [i for i, span in self._carried.items() if stage in span[1:]]

    def _needed(self, roots: Sequence[int], known: Iterable[int]) -> list[int]:
        inner = self.program.ancestors(roots, [*self.reductions, *known])
        needed = {*roots, *inner, *(arg for i in inner for arg in self.program.nodes[i].args)}
        return sorted(i for i in needed if self.scope[i] != Scope.ROW)

    def nodes_of(self, stage: int) -> list[int]:
        """What `stage` needs for its columns. It computes nearly all anew, to save registers."""
        return self._needed(self._roots(stage), self._carried_into(stage))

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

    def _widened_operand(self, node: Node) -> object:
        """The position of the 16-bit operand that `node` widens, which a CPU does as it loads."""
        if not self.on_cpu or (node.op, node.dtype) != ("convert", "float32"):
            return None
        source = self.program.nodes[node.args[0]]
        is_half = source.op == "input" and source.dtype in HALVES
        return source.param if is_half and self.scope[node.args[0]] == Scope.ELEMENT else None

    def _is_round_trip(self, node: Node) -> bool:
        """Whether `node` widens a float32 that was cast to 16 bits. A CPU does both in one step."""
        if not self.on_cpu or (node.op, node.dtype) != ("convert", "float32"):
            return False
        cast = self.program.nodes[node.args[0]]
        narrows = cast.op in ("convert", "round_for_good") and cast.dtype in HALVES
        return narrows and self.program.nodes[cast.args[0]].dtype == "float32"

    def _definitions(self, indices: Iterable[int], scope: Scope) -> Iterator[str]:
        nodes, defined = self.program.nodes, [i for i in indices if self.scope[i] == scope]
        place = (", r" if self.on_cpu else "", ", slot", ", slot, i")[scope]
        for i in defined:
            node, kind = nodes[i], emit.value_type(nodes[i].dtype)
            if node.op == "input":
                value = f"row.input(Index<{node.param!r}>{{}}{place})"
            elif node.op == "gather" and i in self.by_vector:
                value = f"row.input(Index<{node.operand}>{{}}{place})"
            elif node.op == "gather":
                value = f"row.element(Index<{node.operand}>{{}}, v{node.args[0]}{place})"
            elif i in self.positions:
                value = f"{self.positions[i]}(row.site({place.removeprefix(', ')}))"
                value = f"first{i} + i" if i in self.by_vector else value
                value = (
                    emit.inside(node.param, value) if isinstance(node.param, IndexMap) else value
                )
            elif (operand := self._widened_operand(node)) is not None:
                value = f"row.widened(Index<{operand!r}>{{}}, slot, i)"
            elif self._is_round_trip(node) and node.args[0] in defined:
                cast = nodes[node.args[0]]
                value = f"cpu::rounded_as<{emit.value_type(cast.dtype)}>(v{cast.args[0]})"
            elif i in self.reductions:
                value = f"row.reduced(Index<{self.reductions.index(i)}>{{}}{place})"
            elif node.op == "count":
                value = f"static_cast<{kind}>(row.count())"
            elif i in self.row_constants:
                value = f"bit_cast<{kind}>(static_cast<i{bits(node.dtype)}>(constant{i}))"
            else:
                names = [f"v{arg}" for arg in node.args]
                value = emit.expression(node, names, [nodes[arg].dtype for arg in node.args])
            yield f"{'  ' * (scope + 1)}const {kind} v{i} = {value};"

    def _vector_steps(self, stage: int) -> Iterator[str]:
        """What `stage` does once for each vector, before its loops over the elements."""
        needed = self.nodes_of(stage)
        yield from self._definitions(needed, Scope.VECTOR)
        for i in sorted(self.by_vector.intersection(needed).difference(self._carried_into(stage))):
            if (node := self.program.nodes[i]).op == "gather":
                yield f"    row.look_up(Index<{node.operand}>{{}}, v{node.args[0]}, slot);"
            else:
                yield f"    const i32 first{i} = {self.positions[i]}(row.site(slot));"

    @cached_property
    def _each(self) -> str:
        """The member of `Row` that loops over a vector's elements."""
        functions = sum(node.op in reuse.POLYNOMIALS for node in self.program.nodes)
        return "each_rolled" if self.on_cpu and self.count + functions > _MOST_UNROLLED else "each"

    def _loop(
        self, roots: Sequence[int], known: Mapping[int, str], ending: Iterable[str]
    ) -> list[str]:
        """A loop over a vector's elements that computes `roots`. It reads the `known` nodes."""
        needed = self._needed(roots, known)
        return [
            f"    row.{self._each}({'slot, ' * self.on_cpu}[&](int i) {{",
            *(f"      const auto v{i} = {known[i]};" for i in needed if i in known),
            *self._definitions((i for i in needed if i not in known), Scope.ELEMENT),
            *(f"      {line}" for line in ending),
            "    });",
        ]

    def _loops(self, stage: int) -> Iterator[str]:
        nodes = self.program.nodes
        places = {i: f"carried{array}[row.position(slot, i)]" for i, array in self._arrays.items()}
        known = {i: places[i] for i in self._carried_into(stage)}
        leaving = [i for i, span in self._carried.items() if span.start == stage]
        roots = [*self._roots(stage), *leaving]
        # A CPU overlaps a loop's turns only if they are short, so a long function gets its own:
        # 13% faster in the backward of a SiLU. So does a gather, which may not be vectorised.
        apart = [
            i
            for i in self.nodes_of(stage)
            if self.on_cpu and nodes[i].op in (*reuse.POLYNOMIALS, "gather")
            if i not in self.by_vector
            if self.scope[i] == Scope.ELEMENT and i not in known
        ]
        loops = [*(nodes[i].args for i in apart), roots]
        at_hand = [*self._at_hand, *known, *apart]
        kept = reuse.worth_keeping(self.program, loops, at_hand, _REPEATED_BY_LOOPS)
        for loop, function in enumerate(apart):
            stored = [function, *(i for i, span in kept.items() if span.start == loop)]
            yield from (f"    {emit.value_type(nodes[i].dtype)} all{i}[vector];" for i in stored)
            stores = [f"all{i}[i] = v{i};" for i in stored]
            yield from self._loop(stored, known, stores)
            known |= {i: f"all{i}[i]" for i in stored}
        ending = [f"{places[i]} = v{i};" for i in leaving]
        ending += [
            f"row.reduce(Index<{k}>{{}}, slot, i, v{nodes[i].args[0]});"
            for k, i in enumerate(self.reductions)
            if self.stage[i] == stage + 1
        ]
        ending += [
            f"row.output(Index<{k}>{{}}, slot, i, v{i});"
            for k, i in enumerate(self.output_nodes)
            if self.stage[i] == stage
        ]
        yield from self._loop(roots, known, ending)

    @cached_property
    def _batched(self) -> set[int]:
        """The values of which a CPU keeps one for each row of a batch."""
        varying: set[int] = set()
        for i, node in enumerate(self.program.nodes):
            is_source = node.operand is not None or i in self.positions or node.op in _MERGED
            if is_source or not varying.isdisjoint(node.args):
                varying.add(i)
        return {i for i in varying if self.on_cpu and self.scope[i] == Scope.ROW}

    @property
    def holds_one_row(self) -> bool:
        """Whether something is kept from stage to stage for each of a row's elements or blocks."""
        return not self._carries_sum or any(self.scope[i] != Scope.ROW for i in self.reductions)

    def _from_batch(self, indices: Iterable[int], row: str) -> list[str]:
        read = sorted(self._batched.intersection(indices))
        return [f"    const auto v{i} = batch{i}[{row}];" for i in read]

    def _row_steps(self, stage: int) -> Iterator[str]:
        """Defines the values for the whole row that are first known in `stage`."""
        nodes = self.program.nodes
        known = [i for i, first in enumerate(self.stage) if first == stage]
        yield from self._definitions((i for i in known if i not in self._batched), Scope.ROW)
        if batched := [i for i in known if i in self._batched]:
            yield from (f"  {emit.value_type(nodes[i].dtype)} batch{i}[batch];" for i in batched)
            yield "  row.each_row([&](int r) {"
            yield from self._from_batch({a for i in batched for a in nodes[i].args} - {*known}, "r")
            yield from (f"  {line}" for line in self._definitions(batched, Scope.ROW))
            yield from (f"    batch{i}[r] = v{i};" for i in batched)
            yield "  });"

    def function(self) -> list[str]:
        lines = ["template <class Row>", "CK_DEVICE void compute(Row& row) const {"]
        for array in sorted(set(self._arrays.values())):
            kind = emit.value_type(self.program.nodes[array].dtype)
            lines.append(
                f"  {kind} carried{array}[{_ANY_WIDTH if self._carries_sum else self.room}];"
            )
        for stage in range(self.count):
            lines += self._row_steps(stage)
            lines.append(f"  row.stage(Index<{stage}>{{}}, [&](auto slot) {{")
            read = (arg for i in self.nodes_of(stage) for arg in self.program.nodes[i].args)
            lines += self._from_batch([*read, *self._roots(stage)], "slot.row")
            lines += self._vector_steps(stage)
            lines += [*self._loops(stage), "  });"]
        return [*lines, "}"]


def _reduce_across(math: Arithmetic, op: str, x: int, most_columns: int) -> int:
    """A reduction or an output's `op` across the columns, in terms of those that kernels merge."""
    if op == "count":
        return math("count")
    if op == "mean":
        return math("div", math.reduce("sum", x), math("count"))
    if op in _MERGED:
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
        stage.append(max((stage[arg] for arg in node.args), default=0) + (node.op in _MERGED))
        scope.append(max((scope[arg] for arg in node.args), default=Scope.ROW))
        if axes := counted_axes(node):
            functions[i] = indexing.position(axes)
        if node.op in _MERGED:
            scope[i] = Scope.VECTOR if node.op == "block_max" else Scope.ROW
        elif axes or node.operand is not None:
            access = _source_access(indexing.sweep, node, vector)
            is_whole = access.kind in ("contiguous", "picked") and scope[i] != Scope.ELEMENT
            if is_whole and node.op != "input":
                by_vector.add(i)
            scope[i] = max(scope[i], _scope_of(access))
    output_nodes = [result.node for result in program.results]
    return Stages(program, output_nodes, stage, scope, on_cpu, room, functions, by_vector)
