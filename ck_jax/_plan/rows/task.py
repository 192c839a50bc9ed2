"""A program with the buffers that it reads and writes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from ck_jax._plan.launch import Buffer
from ck_jax._plan.rows.moments import Arithmetic
from ck_jax._plan.rows.views import Axes, Join, View, spanned
from ck_jax._plan.sizes import Size, product, typical
from ck_jax._programs.index_map import IndexMap
from ck_jax._programs.program import REDUCTIONS, Builder, Node, Program, Result


def counted_axes(node: Node) -> tuple[int, ...]:
    """The axes over which an "index" or an "inside" counts positions; none for other nodes."""
    if isinstance(node.param, IndexMap):
        return node.param.axes
    return (node.param,) if node.op == "index" and isinstance(node.param, int) else ()


@dataclass(frozen=True)
class Task:
    """A program over a space of `shape`. A buffer broadcasts along its axes of size 1."""

    program: Program
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    shape: tuple[Size, ...]  # of the space
    finishing: bool = False  # it merges another launch's partial results, which are few and cached
    rereads: bool = False  # an earlier launch has just read its operands

    @cached_property
    def axes(self) -> Axes:
        return spanned(self.shape)

    def size(self, axes: Iterable[int]) -> Size:
        return product(self.shape[axis] for axis in axes)

    @property
    def elements(self) -> int:
        """How many elements the space is likely to have."""
        return typical(self.size(self.axes))

    @cached_property
    def ops(self) -> set[str]:
        return {node.op for node in self.program.nodes}

    @property
    def has_views(self) -> bool:
        return any(isinstance(buffer, View | Join) for buffer in (*self.operands, *self.results))

    @cached_property
    def is_indirect(self) -> bool:
        """Whether it computes with positions: in its program, or to reach a buffer."""
        return self.has_views or any(map(counted_axes, self.program.nodes))

    @cached_property
    def reductions(self) -> list[int]:
        return [i for i, node in enumerate(self.program.nodes) if node.op in REDUCTIONS]

    @property
    def row(self) -> Axes:
        """The axes over which all its reductions run; none if it has none."""
        axes = self.program.nodes[self.reductions[0]].param if self.reductions else ()
        assert isinstance(axes, tuple)
        return axes

    @cached_property
    def blocks(self) -> list[int]:
        """The lengths of the runs of the last axis that a thread's vector must not straddle."""
        lengths = [node.param for node in self.program.nodes if node.op == "block_max"]
        steps = [result.step for result in self.program.results if result.step != 1]
        return [length for length in (*lengths, *steps) if isinstance(length, int)]

    @cached_property
    def varies(self) -> list[frozenset[int]]:
        """For each node, the axes along which its value varies."""
        varies: list[frozenset[int]] = []
        for node in self.program.nodes:
            axes = frozenset[int]().union(*(varies[arg] for arg in node.args))
            axes |= frozenset(counted_axes(node)).intersection(self.axes)
            if node.operand is not None:
                axes |= frozenset(spanned(self.operands[node.operand].shape))
            varies.append(axes.difference(self.row) if node.op in REDUCTIONS else axes)
        return varies

    def operands_of(self, nodes: Iterable[int]) -> list[Buffer]:
        """The operands that `nodes` depend on."""
        read = (self.program.nodes[i].operand for i in self.program.ancestors(nodes))
        return [self.operands[k] for k in read if k is not None]


class TaskBuilder:
    """Builds a task from new nodes and from parts of another."""

    def __init__(self) -> None:
        self._builder = Builder()
        self._operands: dict[Buffer, int] = {}
        self._results: list[tuple[Result, Buffer]] = []

    def arithmetic(self, dtype: str, axes: Axes) -> Arithmetic:
        return Arithmetic(self._builder, dtype, axes)

    def add(self, node: Node) -> int:
        return self._builder.add(node)

    def node(self, index: int) -> Node:
        return self._builder.nodes[index]

    def operand(self, index: int) -> Buffer:
        """The buffer that node `index` reads."""
        return next(buffer for buffer, node in self._operands.items() if node == index)

    def load(self, buffer: Buffer) -> int:
        if buffer not in self._operands:
            self._operands[buffer] = self._builder.input(buffer.dtype)
        return self._operands[buffer]

    def load_as(self, dtype: str, buffer: Buffer) -> int:
        node = self.load(buffer)
        return node if dtype == buffer.dtype else self.add(Node("convert", dtype, (node,)))

    def copy(self, task: Task, root: int, known: dict[int, int]) -> int:
        """Node `root` of `task`. `known` maps its nodes to those that stand for them, and grows."""
        for index in task.program.ancestors([root], known):
            node = task.program.nodes[index]
            args = tuple(known[arg] for arg in node.args)
            if node.operand is None:
                known[index] = self.add(replace(node, args=args))
            elif node.op == "input":
                known[index] = self.load(task.operands[node.operand])
            else:
                known[index] = self._builder.gather(node.dtype, (), args[0], node.pair[1])
                self._operands[task.operands[node.operand]] = known[index]
        return known[root]

    def store(self, result: Result, buffer: Buffer) -> None:
        self._results.append((result, buffer))

    def finish(
        self, shape: tuple[Size, ...], *, finishing: bool = False, rereads: bool = False
    ) -> Task:
        results = [result for result, _ in self._results]
        program, kept = self._builder.finish(results).pruned(results)
        operands = list(self._operands)
        buffers = tuple(buffer for _, buffer in self._results)
        return Task(program, tuple(operands[k] for k in kept), buffers, shape, finishing, rereads)
