"""Writes `Problem::compute`, the C++ function that takes a row through its `Stages`.

`kernels/rows/sweep.h`, `interleaved.h` and `cpu/rows.h` each give it their own `Row`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from ck_jax._plan.rows import reuse
from ck_jax._plan.rows.stages import ANY_WIDTH, MERGED, Scope, Stages
from ck_jax._programs import emit
from ck_jax._programs.dtypes import HALVES, bits
from ck_jax._programs.index_map import IndexMap
from ck_jax._programs.program import Node

_MOST_UNROLLED = 8  # stages and long functions; unrolled, each takes twice as long to compile
_MOST_REPEATED = 12  # operations that a later loop of a stage repeats; normalizing takes fewer


def compute_function(stages: Stages) -> list[str]:
    """Returns the lines of `Problem::compute`."""
    return _Writer(stages).function()


class _Writer:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.program = stages, stages.program

    def function(self) -> list[str]:
        lines = ["template <class Row>", "CK_DEVICE void compute(Row& row) const {"]
        length = ANY_WIDTH if self.stages.carries_sum else self.stages.room
        for array in sorted(set(self._arrays.values())):
            kind = emit.value_type(self.program.nodes[array].dtype)
            lines.append(f"  {kind} carried{array}[{length}];")
        for stage in range(self.stages.count):
            lines += self._row_steps(stage)
            lines.append(f"  row.stage(Index<{stage}>{{}}, [&](auto slot) {{")
            read = (arg for i in self.stages.nodes_of(stage) for arg in self.program.nodes[i].args)
            lines += self._from_batch([*read, *self.stages.roots(stage)], "slot.row")
            lines += self._vector_steps(stage)
            lines += [*self._loops(stage), "  });"]
        return [*lines, "}"]

    def _row_steps(self, stage: int) -> Iterator[str]:
        """Defines the values for the whole row that are first known in `stage`."""
        nodes = self.program.nodes
        known = [i for i, first in enumerate(self.stages.stage) if first == stage]
        yield from self._definitions((i for i in known if i not in self._batched), Scope.ROW)
        if batched := [i for i in known if i in self._batched]:
            yield from (f"  {emit.value_type(nodes[i].dtype)} batch{i}[batch];" for i in batched)
            yield "  row.each_row([&](int r) {"
            yield from self._from_batch({a for i in batched for a in nodes[i].args} - {*known}, "r")
            yield from (f"  {line}" for line in self._definitions(batched, Scope.ROW))
            yield from (f"    batch{i}[r] = v{i};" for i in batched)
            yield "  });"

    def _from_batch(self, indices: Iterable[int], row: str) -> list[str]:
        read = sorted(self._batched.intersection(indices))
        return [f"    const auto v{i} = batch{i}[{row}];" for i in read]

    @cached_property
    def _batched(self) -> set[int]:
        """The values of which a CPU keeps one for each row of a batch."""
        varying: set[int] = set()
        for i, node in enumerate(self.program.nodes):
            is_source = node.operand is not None or i in self.stages.positions or node.op in MERGED
            if is_source or not varying.isdisjoint(node.args):
                varying.add(i)
        return {i for i in varying if self.stages.on_cpu and self.stages.scope[i] == Scope.ROW}

    def _vector_steps(self, stage: int) -> Iterator[str]:
        """What `stage` does once for each vector, before its loops over the elements."""
        needed = self.stages.nodes_of(stage)
        yield from self._definitions(needed, Scope.VECTOR)
        computed = set(needed).difference(self.stages.carried_into(stage))
        for i in sorted(computed & self.stages.by_vector):
            if (node := self.program.nodes[i]).op == "gather":
                yield f"    row.look_up(Index<{node.operand}>{{}}, v{node.args[0]}, slot);"
            else:
                yield f"    const i32 first{i} = {self.stages.positions[i]}(row.site(slot));"

    def _loops(self, stage: int) -> Iterator[str]:
        nodes = self.program.nodes
        places = {i: f"carried{array}[row.position(slot, i)]" for i, array in self._arrays.items()}
        known = {i: places[i] for i in self.stages.carried_into(stage)}
        leaving = [i for i, span in self.stages.carried.items() if span.start == stage]
        roots = [*self.stages.roots(stage), *leaving]
        # A CPU overlaps a loop's turns only if they are short, so a long function gets its own:
        # 13% faster in the backward of a SiLU. So does a gather, which may not be vectorised.
        apart = [
            i
            for i in self.stages.nodes_of(stage)
            if self.stages.on_cpu and nodes[i].op in (*reuse.POLYNOMIALS, "gather")
            if i not in self.stages.by_vector
            if self.stages.scope[i] == Scope.ELEMENT and i not in known
        ]
        loops = [*(nodes[i].args for i in apart), roots]
        at_hand = [*self.stages.at_hand, *known, *apart]
        kept = reuse.worth_keeping(self.program, loops, at_hand, _MOST_REPEATED)
        for loop, function in enumerate(apart):
            stored = [function, *(i for i, span in kept.items() if span.start == loop)]
            yield from (f"    {emit.value_type(nodes[i].dtype)} all{i}[vector];" for i in stored)
            stores = [f"all{i}[i] = v{i};" for i in stored]
            yield from self._loop(stored, known, stores)
            known |= {i: f"all{i}[i]" for i in stored}
        ending = [f"{places[i]} = v{i};" for i in leaving]
        ending += [
            f"row.reduce(Index<{k}>{{}}, slot, i, v{nodes[i].args[0]});"
            for k, i in enumerate(self.stages.reductions)
            if self.stages.stage[i] == stage + 1
        ]
        ending += [
            f"row.output(Index<{k}>{{}}, slot, i, v{i});"
            for k, i in enumerate(self.stages.output_nodes)
            if self.stages.stage[i] == stage
        ]
        yield from self._loop(roots, known, ending)

    def _loop(
        self, roots: Sequence[int], known: Mapping[int, str], ending: Iterable[str]
    ) -> list[str]:
        """A loop over a vector's elements that computes `roots`. It reads the `known` nodes."""
        needed = self.stages.needed(roots, known)
        return [
            f"    row.{self._each}({'slot, ' * self.stages.on_cpu}[&](int i) {{",
            *(f"      const auto v{i} = {known[i]};" for i in needed if i in known),
            *self._definitions((i for i in needed if i not in known), Scope.ELEMENT),
            *(f"      {line}" for line in ending),
            "    });",
        ]

    @cached_property
    def _each(self) -> str:
        """The member of `Row` that loops over a vector's elements."""
        functions = sum(node.op in reuse.POLYNOMIALS for node in self.program.nodes)
        is_long = self.stages.count + functions > _MOST_UNROLLED
        return "each_rolled" if self.stages.on_cpu and is_long else "each"

    @cached_property
    def _arrays(self) -> dict[int, int]:
        return reuse.shared_arrays(self.program, self.stages.carried)

    def _definitions(self, indices: Iterable[int], scope: Scope) -> Iterator[str]:
        nodes, defined = self.program.nodes, [i for i in indices if self.stages.scope[i] == scope]
        place = (", r" if self.stages.on_cpu else "", ", slot", ", slot, i")[scope]
        for i in defined:
            node, kind = nodes[i], emit.value_type(nodes[i].dtype)
            if node.op == "input":
                value = f"row.input(Index<{node.param!r}>{{}}{place})"
            elif node.op == "gather" and i in self.stages.by_vector:
                value = f"row.input(Index<{node.operand}>{{}}{place})"
            elif node.op == "gather":
                value = f"row.element(Index<{node.operand}>{{}}, v{node.args[0]}{place})"
            elif i in self.stages.positions:
                value = f"{self.stages.positions[i]}(row.site({place.removeprefix(', ')}))"
                value = f"first{i} + i" if i in self.stages.by_vector else value
                if isinstance(node.param, IndexMap):
                    value = emit.inside(node.param, value)
            elif (operand := self._widened_operand(node)) is not None:
                value = f"row.widened(Index<{operand!r}>{{}}, slot, i)"
            elif self._is_round_trip(node) and node.args[0] in defined:
                cast = nodes[node.args[0]]
                value = f"cpu::rounded_as<{emit.value_type(cast.dtype)}>(v{cast.args[0]})"
            elif i in self.stages.reductions:
                value = f"row.reduced(Index<{self.stages.reductions.index(i)}>{{}}{place})"
            elif node.op == "count":
                value = f"static_cast<{kind}>(row.count())"
            elif i in self.stages.row_constants:
                value = f"bit_cast<{kind}>(static_cast<i{bits(node.dtype)}>(constant{i}))"
            else:
                names = [f"v{arg}" for arg in node.args]
                value = emit.expression(node, names, [nodes[arg].dtype for arg in node.args])
            yield f"{'  ' * (scope + 1)}const {kind} v{i} = {value};"

    def _widened_operand(self, node: Node) -> object:
        """The position of the 16-bit operand that `node` widens, which a CPU does as it loads."""
        if not self.stages.on_cpu or (node.op, node.dtype) != ("convert", "float32"):
            return None
        source = self.program.nodes[node.args[0]]
        is_half = source.op == "input" and source.dtype in HALVES
        varies = self.stages.scope[node.args[0]] == Scope.ELEMENT
        return source.param if is_half and varies else None

    def _is_round_trip(self, node: Node) -> bool:
        """Whether `node` widens a float32 that was cast to 16 bits. A CPU does both in one step."""
        if not self.stages.on_cpu or (node.op, node.dtype) != ("convert", "float32"):
            return False
        cast = self.program.nodes[node.args[0]]
        narrows = cast.op in ("convert", "round_for_good") and cast.dtype in HALVES
        return narrows and self.program.nodes[cast.args[0]].dtype == "float32"
