"""The flat, hashable form of a fused function.

A program computes over a *space*, the broadcast shape of its operands, which all have the space's
rank. It counts axes from the end, and holds the sizes only of those that an index map covers. So it
stays valid when `vmap` adds a leading axis or sharding shrinks another one.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ck_jax._programs.index_map import IndexMap, Maps
from ck_jax._programs.permutations import Permutation

# Reductions over the axes in `param`. Their results broadcast back over those axes.
# Each of the moments takes the values, and then the moments before it; see markers.py.
MOMENTS = ("rounded_mean", "mean_residual", "variance")
REDUCTIONS = frozenset({"sum", "max", "min", "mean", *MOMENTS})


@dataclass(frozen=True)
class Node:
    """One value of a program.

    op            param
    "input"       the operand's position
    "constant"    the value's bytes
    a reduction   its axes
    "block_max"   a length: the maximum over each such run of the last axis, at all its elements
    "index"       an axis: the position along it, as an int32
    "inside"      an index map: whether the position is inside it
    "partner"     a shift and a period: a GEMM's accumulator, that many columns on, in a cycle
                  within each period
    "gather"      an operand's position and one of its axes, along which the node's argument is the
                  index. That is clamped to the axis. Nothing else reads the operand
    any other     whatever `elementwise.py` says
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    param: int | bytes | tuple[int, ...] | IndexMap | None = None

    @property
    def operand(self) -> int | None:
        """The position of the operand that the node reads, if it reads one."""
        if self.op == "gather" and isinstance(self.param, tuple):
            return self.param[0]
        return self.param if self.op == "input" and isinstance(self.param, int) else None

    def reading(self, operand: int) -> "Node":
        """The same "input" or "gather", of the operand at another position."""
        is_gather = isinstance(self.param, tuple)
        return replace(self, param=(operand, self.pair[1]) if is_gather else operand)

    @property
    def pair(self) -> tuple[int, int]:
        """The `param` of a "partner" or a "gather"."""
        assert isinstance(self.param, tuple)
        first, second = self.param
        return first, second


@dataclass(frozen=True)
class Result:
    """A node to store. The last cast is left to the store, which rounds whole vectors at once."""

    node: int
    dtype: str
    saturate: bool = False  # cast as `saturate_cast` does, not as `astype`
    collapsed: tuple[int, ...] = ()  # the axes along which the stored array has size 1
    summed: tuple[int, ...] = ()  # those of them to sum over, before the cast
    step: int = 1  # store only every `step`-th element of the last axis
    maps: Maps = ()  # where it goes; nothing is stored outside them
    shares: bool = False  # it fills another part of the buffer of the result before it
    reducer: str = "sum"  # what is taken over the `summed` axes, as in reducers.py
    permutation: Permutation | None = None  # of a GEMM's last two axes, after the maps

    def within(self, trailing: int | None) -> "Result":
        """The result, collapsed and summed along only that many last axes; None stands for all."""

        def kept(axes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(axis for axis in axes if trailing is None or axis >= -trailing)

        return replace(self, collapsed=kept(self.collapsed), summed=kept(self.summed))


@dataclass(frozen=True)
class Program:
    """Nodes in dependency order, over operands of the dtypes in `inputs`."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    results: tuple[Result, ...]
    maps: tuple[Maps, ...] = ()  # of each operand, if any has some; outside, it has no set value

    def maps_of(self, operand: int) -> Maps:
        return self.maps[operand] if self.maps else ()

    @property
    def gathered(self) -> dict[int, int]:
        """For each operand that is gathered from, the axis along which."""
        return dict(node.pair for node in self.nodes if node.op == "gather")

    @property
    def all_maps(self) -> list[IndexMap]:
        tested = (node.param for node in self.nodes if isinstance(node.param, IndexMap))
        return [*itertools.chain(tested, *self.maps, *(result.maps for result in self.results))]

    @property
    def mapped_axes(self) -> dict[int, int]:
        """The size of each axis that an index map covers."""
        return {axis: n for m in self.all_maps for axis, n in zip(m.axes, m.shape, strict=True)}

    @property
    def permuted_axes(self) -> set[int]:
        return {axis for r in self.results if r.permutation for axis in r.permutation.axes}

    @property
    def whole_axes(self) -> set[int]:
        """The axes along which the program tells positions apart, so that none may be merged."""
        counted = {n.param for n in self.nodes if n.op == "index" and isinstance(n.param, int)}
        return counted.union(self.mapped_axes, self.permuted_axes, [-1] * (self.period(-1) > 1))

    def period(self, axis: int) -> int:
        """Devices may share the axis only in multiples of this, so that each has whole heads."""
        cycles = (node.pair[1] for node in self.nodes if node.op == "partner" and axis == -1)
        return math.lcm(*cycles, *(m.period for m in self.all_maps if axis in m.axes))

    def on_shard(self, space: Sequence[Any]) -> "Program":
        """The program for a device whose part of the space has this shape."""
        if all(space[axis] == size for axis, size in self.mapped_axes.items()):
            return self

        def resized(maps: Maps) -> Maps:
            sizes = [math.prod(space[axis] for axis in m.axes) for m in maps]
            return tuple(
                m if n == m.extent else m.resized(n) for m, n in zip(maps, sizes, strict=True)
            )

        nodes = (
            replace(node, param=resized((node.param,))[0])
            if isinstance(node.param, IndexMap)
            else node
            for node in self.nodes
        )
        results = (replace(result, maps=resized(result.maps)) for result in self.results)
        return Program(self.inputs, tuple(nodes), tuple(results), tuple(map(resized, self.maps)))

    def reading_in_place_of(self, op: str) -> tuple["Program", list[Node]]:
        """The program with one more operand for each node of kind `op`, and those nodes."""
        stored = [node for node in self.nodes if node.op == op]
        reads = {n: Node("input", n.dtype, param=k) for k, n in enumerate(stored, len(self.inputs))}
        program = Program(
            (*self.inputs, *(node.dtype for node in stored)),
            tuple(reads.get(node, node) for node in self.nodes),
            self.results,
            self.maps and self.maps + ((),) * len(stored),
        )
        return program, stored

    @property
    def buffers(self) -> list[int]:
        """For each result, the position of its buffer among those that the program fills."""
        return [n - 1 for n in itertools.accumulate(int(not r.shares) for r in self.results)]

    def peak_of(self, result: Result) -> int | None:
        """For a "sum_exp", the position of the buffer of the maximum to which it refers."""
        if result.reducer != "sum_exp":
            return None
        return self.buffers[self.results.index(replace(result, reducer="max"))]

    def lacks_peaks(self, used: Sequence[bool]) -> bool:
        """Whether one of the `used` buffers refers to a maximum that is not among them."""
        peaks = (
            self.peak_of(r) for r, k in zip(self.results, self.buffers, strict=True) if used[k]
        )
        return any(peak is not None and not used[peak] for peak in peaks)

    def __repr__(self) -> str:
        return f"Program({' '.join(n.op for n in self.nodes if n.args)})"

    def ancestors(self, roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """The nodes to compute, in order, to get `roots` when those in `known` are at hand."""
        needed, known = set(roots), set(known)
        for index in reversed(range(len(self.nodes))):
            if index in needed and index not in known:
                needed.update(self.nodes[index].args)
        return sorted(needed - known)

    def pruned(self, results: Sequence[Result], fixed: int = 0) -> tuple["Program", list[int]]:
        """The program that gives only `results`, and the positions of the operands it keeps.

        The first `fixed` operands stay even if nothing reads them.
        """
        live = self.ancestors(result.node for result in results)
        read = {self.nodes[i].operand for i in live}
        kept = [k for k in range(len(self.inputs)) if k < fixed or k in read]
        maps = _unless_empty(map(self.maps_of, kept))
        if len(live) == len(self.nodes) and len(kept) == len(self.inputs):
            return Program(self.inputs, self.nodes, tuple(results), maps), kept
        renumbered = {old: new for new, old in enumerate(live)}
        nodes = []
        for node in (self.nodes[i] for i in live):
            if node.operand is not None:
                node = node.reading(kept.index(node.operand))
            nodes.append(replace(node, args=tuple(renumbered[a] for a in node.args)))
        stored = tuple(replace(result, node=renumbered[result.node]) for result in results)
        return Program(tuple(self.inputs[k] for k in kept), tuple(nodes), stored, maps), kept


class Builder:
    """Collects nodes, giving equal ones one index."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[str] = []
        self.maps: list[Maps] = []
        self._indices: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def input(self, dtype: str, maps: Maps = ()) -> int:
        return self.add(Node("input", dtype, param=self._operand(dtype, maps)))

    def gather(self, dtype: str, maps: Maps, index: int, axis: int) -> int:
        return self.add(Node("gather", dtype, (index,), (self._operand(dtype, maps), axis)))

    def _operand(self, dtype: str, maps: Maps) -> int:
        self.inputs.append(dtype)
        self.maps.append(maps)
        return len(self.inputs) - 1

    def finish(self, results: Iterable[Result]) -> Program:
        maps = _unless_empty(self.maps)
        return Program(tuple(self.inputs), tuple(self.nodes), tuple(results), maps)


def _unless_empty(maps: Iterable[Maps]) -> tuple[Maps, ...]:
    listed = tuple(maps)
    return listed if any(listed) else ()


def identity(dtype: str, count: int = 1) -> Program:
    """The program that stores each of its `count` operands unchanged."""
    builder = Builder()
    return builder.finish([Result(builder.input(dtype), dtype) for _ in range(count)])
