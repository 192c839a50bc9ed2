"""Collects a region's nodes, and how to get each operand from the region's inputs."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._programs import buffers
from ck_jax._programs.access import Access
from ck_jax._programs.coordinates import Coordinate, Shifted
from ck_jax._programs.dtypes import as_array
from ck_jax._programs.elementwise import OPS
from ck_jax._programs.function import Value
from ck_jax._programs.program import Builder, Node
from ck_jax._programs.region import Frame
from ck_jax._programs.space import Parts, axes_of, joined

# Gives an array, from the arrays that stand for the region's inputs.
Loader: TypeAlias = Callable[[dict[Value, Any]], Any]


def loader_of(value: Value) -> Loader:
    constant = value.constant
    return lambda env: as_array(env[value] if constant is None else constant, value.dtype)


class Nodes:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.space = frame.space
        self.builder = Builder()
        self.loaders: list[Loader] = []
        self.varies: dict[int, frozenset[int]] = {}  # the axes along which each node does
        self._known: dict[Any, int] = {}  # the operands that serve several views
        self._costs: dict[tuple[int, int], int] = {}

    def add(self, node: Node, without: Iterable[int] = (), along: Iterable[int] = ()) -> int:
        index = self.builder.add(node)
        axes = frozenset(self.space.proper(along)).union(*(self.varies[arg] for arg in node.args))
        self.varies[index] = axes.difference(without)
        return index

    def constant(self, value: Any, dtype: str) -> int:
        return self.add(Node("constant", dtype, param=np.asarray(value).astype(dtype).tobytes()))

    def number(self, value: Any, dtype: str) -> int:
        """A constant, or an operand if `value` is a symbolic size."""
        if jax.export.is_symbolic_dim(value):
            return self.operand(dtype, (), lambda _: jnp.asarray(value, dtype))
        return self.constant(value, dtype)

    def dtype(self, node: int) -> str:
        return self.builder.nodes[node].dtype

    def cast(self, node: int, dtype: str) -> int:
        return node if self.dtype(node) == dtype else self.add(Node("convert", dtype, (node,)))

    def select(self, test: int, otherwise: int, chosen: int) -> int:
        """One of two nodes. Steps that they have in common, as Q and K do, follow the selection."""
        first, second = self.builder.nodes[otherwise], self.builder.nodes[chosen]
        if otherwise == chosen:
            return chosen
        if self._selection_cost(otherwise, chosen) < 1:
            args = (self.select(test, *pair) for pair in zip(first.args, second.args, strict=True))
            return self.add(replace(first, args=tuple(args)))
        return self.add(Node("select_n", first.dtype, (test, otherwise, chosen)))

    def _selection_cost(self, first: int, second: int) -> int:
        """The selections that choosing between two nodes takes, less the steps that it saves."""
        nodes = self.builder.nodes
        if first != second and (first, second) not in self._costs:
            a, b = nodes[first], nodes[second]
            kinds = {(n.op, n.dtype, n.param, *(nodes[i].dtype for i in n.args)) for n in (a, b)}
            is_alike = len(kinds) == 1 and a.op in OPS
            inner = sum(map(self._selection_cost, a.args, b.args)) - 1 if is_alike else 1
            self._costs[first, second] = min(inner, 1)
        return self._costs.get((first, second), 0)

    def operand(self, dtype: str, parts: Parts, load: Loader | None) -> int:
        """A new operand that runs over `parts`. With no loader, the kernel produces it."""
        index, space = self.builder.input(dtype), self.space
        self.varies[index] = frozenset(axes_of(parts))
        if load is not None:
            self.loaders.append(lambda env: buffers.to_kernel(load(env), parts, space))
        return index

    def whole(self, value: Value, parts: Parts) -> int:
        """The operand for `value`, where it spans the axes of `parts` with no map."""
        shape = self.space.shape_of(parts)
        is_in_place = joined(parts) == self.space.uncut(axes_of(parts))
        key = (value, shape if is_in_place else parts)
        if key not in self._known:
            self._known[key] = self.operand(value.dtype, parts, loader_of(value))
        return self._known[key]

    def mapped(self, value: Value, access: Access, lookup: tuple[int, int] | None = None) -> int:
        """The operand that reads `value` so. A `lookup` is a gather's index node and axis."""
        is_whole = not (access.maps or lookup or access.arrangement.order)
        key = (value, access.arrangement.shape) if is_whole else (value, access, lookup)
        if key not in self._known:
            if lookup is None:
                index, axes = self.builder.input(value.dtype, access.maps), access.axes
            else:
                index = self.builder.gather(value.dtype, access.maps, *lookup)
                axes = access.axes - {lookup[1]} | self.varies[lookup[0]]
            self.varies[index] = frozenset(self.space.proper(axes))
            self.loaders.append(lambda env: access.arrangement.to_kernel(loader_of(value)(env)))
            self._known[key] = index
        return self._known[key]

    def integer(self, op: str, node: int, number: Any) -> int:
        """`op` of an integer node and a number, unless that changes nothing."""
        if number == {"add": 0, "mul": 1, "div": 1}.get(op):
            return node
        dtype = self.dtype(node)
        return self.add(Node(op, dtype, (node, self.number(number, dtype))))

    def flat_index(self, digits: Iterable[tuple[int, Any]]) -> int:
        """The int32 index in an array, from the index along each dimension and its size."""
        total = None
        for digit, size in digits:
            if total is not None:
                digit = self.add(Node("add", "int32", (self.integer("mul", total, size), digit)))
            total = digit
        return self.constant(0, "int32") if total is None else total

    def position(self, parts: Parts) -> int:
        """The flat index over `parts`, as an int32."""
        digits = []
        for part in joined(parts):
            is_derived = isinstance(part.axis, Coordinate)
            along = self._coordinate(part.axis) if is_derived else self._index(part.axis)
            size = part.axis.size if is_derived else self.space.shape[part.axis]
            digit = self.integer("div", along, size // part.end)
            digit = digit if part.outer == 1 else self.integer("rem", digit, part.size)
            digits.append((digit, part.size))
        return self.flat_index(digits)

    def _coordinate(self, coordinate: Coordinate) -> int:
        position = self.position(coordinate.parts)
        start, stride = coordinate.start, coordinate.stride
        if isinstance(coordinate, Shifted):
            return self.integer("add", self.integer("mul", position, stride), start)
        return self.integer("div", self.integer("add", position, -start), stride)

    def _index(self, axis: int) -> int:
        """The position along an axis. A call learns its size from an operand that spans it."""
        nodes, size = self.builder.nodes, self.space.shape[axis]
        spans = (axis in axes for i, axes in self.varies.items() if nodes[i].op == "input")
        if axis not in self._known and (axis in self.space.row or any(spans)):
            self._known[axis] = self.add(Node("index", "int32", param=axis), along=[axis])
        elif axis not in self._known:
            parts = self.space.uncut([axis])
            self._known[axis] = self.operand("int32", parts, lambda _: lax.iota(jnp.int32, size))
        return self._known[axis]
