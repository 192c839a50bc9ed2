"""Turns a task's index maps into views, and reads the pieces of a concatenation as one operand.

A program joins values by computing them all and selecting one. Where the pieces take the same
steps, selecting an address instead leaves one load, and one value to keep on chip, for them all.
"""

import functools
from dataclasses import replace

from ck_jax._plan.launch import Buffer
from ck_jax._plan.rows.task import Task, TaskBuilder
from ck_jax._plan.rows.views import Join, Vectors, positions, spanned, view
from ck_jax._programs.index_map import IndexMap
from ck_jax._programs.program import REDUCTIONS, Node

_MOST_STEPS = 64  # from a join back to its operands


def with_views(task: Task) -> Task:
    """The same task, with its maps and gathered axes in its buffers."""
    program, gathered = task.program, task.program.gathered
    operands = (view(b, program.maps_of(k), gathered.get(k)) for k, b in enumerate(task.operands))
    results = (view(b, r.maps) for b, r in zip(task.results, program.results, strict=True))
    task = replace(task, operands=tuple(operands), results=tuple(results))
    if not task.is_indirect:
        return task
    builder, known = TaskBuilder(), dict[int, int]()
    joiner = _Joiner(builder, task)
    for index in range(len(program.nodes)):
        known[index] = joiner.simplified(builder.copy(task, index, known))
    for result, buffer in zip(program.results, task.results, strict=True):
        builder.store(replace(result, node=known[result.node]), buffer)
    return builder.finish(task.shape)


class _Joiner:
    """Moves each selection between pieces back to the operands that they are computed from."""

    def __init__(self, builder: TaskBuilder, task: Task) -> None:
        self._builder, self._task = builder, task
        self._joined = functools.cache(self._join)

    def simplified(self, index: int) -> int:
        """A node for the value of node `index`, with no selection if that can be had."""
        node = self._builder.node(index)
        if node.op != "select_n" or len(node.args) != 3:
            return index
        test = self._builder.node(node.args[0]).param
        if not isinstance(test, IndexMap) or len(test.levels) != 1:
            return index
        joined = self._joined(*node.args, _MOST_STEPS)
        return index if joined is None else joined

    def _join(self, test: int, beyond: int, within: int, steps: int) -> int | None:
        if beyond == within:
            return within
        builder = self._builder
        first, second = builder.node(within), builder.node(beyond)
        if (first.op, first.dtype) != (second.op, second.dtype) or not steps:
            return None
        if first.op in ("constant", "inside"):
            return builder.add(Node("select_n", first.dtype, (test, beyond, within)))
        if first.op == "input":
            index_map = builder.node(test).param
            assert isinstance(index_map, IndexMap)
            return self._load(index_map, builder.operand(within), builder.operand(beyond))
        is_elementwise = first.op not in (*REDUCTIONS, "block_max", "gather")
        if not is_elementwise or (first.param, len(first.args)) != (second.param, len(second.args)):
            return None
        args = []
        for pair in zip(second.args, first.args, strict=True):
            if (arg := self._joined(test, *pair, steps - 1)) is None:
                return None
            args.append(arg)
        return builder.add(replace(first, args=tuple(args)))

    def _load(self, test: IndexMap, within: Buffer, beyond: Buffer) -> int | None:
        """Reads two operands as one, if that keeps the vectors of both."""
        space, pairs = self._task.shape, Vectors(self._task.shape, self._task.axes, 2)
        spans_test = {*spanned(positions(space, test.axes).shape)} <= {*spanned(within.shape)}
        is_alike = within.shape == beyond.shape and pairs.access(within) == pairs.access(beyond)
        if not (spans_test and is_alike):
            return None
        join = Join(-1, within.shape, within.dtype, test=test, within=within, beyond=beyond)
        return self._builder.load(join)
