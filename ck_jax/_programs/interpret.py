"""A flat program in plain JAX, for the platforms and problems that have no kernel."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._programs import casts, elementwise, mapping, markers
from ck_jax._programs.index_map import IndexMap, Level, Maps
from ck_jax._programs.program import MOMENTS, REDUCTIONS, Node, Program, Result
from ck_jax._programs.reducers import REDUCERS, sum_exp
from ck_jax._programs.shards import meshes_of


def space_of(
    program: Program, shapes: Sequence[Sequence[Any]], row: Mapping[int, Any]
) -> list[Any]:
    """The shape of the space, from those of the operands and the sizes of the axes in `row`."""
    spans = [list(shape) for shape in shapes]
    for operand, span in enumerate(spans):
        for m in program.maps_of(operand):
            for axis in m.axes:  # a device's share of a divided buffer tells its share of the axis
                span[axis] = span[axis] * m.extent // m.size if m.is_divided else 1
    for operand, axis in program.gathered.items():
        spans[operand][axis] = 1
    known = {**program.mapped_axes, **row}
    return [
        next((n for n in sizes if n != 1), known.get(axis, 1))
        for axis, sizes in enumerate(zip(*spans, strict=True), -len(spans[0]))
    ]


def positions(axis: Any, space: Sequence[Any]) -> jax.Array:
    """The value of an "index" node."""
    shape = [n if own == axis else 1 for own, n in enumerate(space, -len(space))]
    return lax.broadcasted_iota(jnp.int32, shape, len(space) + axis)


def interpret(
    program: Program,
    *operands: jax.Array,
    row: Mapping[int, Any] = {},
    reduce: Callable[..., jax.Array] | None = None,
) -> list[jax.Array]:
    """The program's results. `row` has the reduced axes' sizes, which no operand need span.

    `reduce(node, *args)` computes the reductions, if they are to run across devices.
    """
    shape = space_of(program, [x.shape for x in operands], row)
    program = program.on_shard(shape)
    whole = _Evaluator(program, operands, shape, row, reduce or _reduce)
    buffers: list[jax.Array] = []
    for result in program.results:
        if heads := _heads_of(result, program, shape[-1]):
            y = _ByHeads(program, operands, shape, row, _reduce, heads).stored(result)
        else:
            y = _store(result, whole.value(result.node), shape)
        buffers.append(mapping.store(y, result.maps, buffers.pop() if result.shares else None))
    firsts = (result.permutation for result in program.results if not result.shares)
    return [turn.apply(y) if turn else y for y, turn in zip(buffers, firsts, strict=True)]


@dataclass
class _Evaluator:
    """Computes a program's nodes on whole arrays, each at most once."""

    program: Program
    operands: Sequence[jax.Array]
    shape: list[Any]
    row: Mapping[int, Any]
    reduce: Callable[..., jax.Array]

    def __post_init__(self) -> None:
        self._values: dict[int, jax.Array] = {}

    def value(self, root: int) -> jax.Array:
        for index in self.program.ancestors([root], known=self._values):
            node = self.program.nodes[index]
            self._values[index] = self._computed(node, *(self._values[arg] for arg in node.args))
        return self._values[root]

    def _computed(self, node: Node, *args: jax.Array) -> jax.Array:
        rank = len(self.shape)
        if node.operand is not None:
            maps = self.program.maps_of(node.operand)
            x = self._leaf(mapping.load(self.operands[node.operand], maps), maps)
            return _gather(x, args[0], rank + node.pair[1]) if args else x
        if node.op == "index":
            return self._leaf(positions(node.param, self.shape))
        if isinstance(node.param, IndexMap):
            return self._leaf(mapping.inside(node.param, rank), (node.param,))
        if node.op == "partner":
            return partner(args[0], *node.pair)
        if node.op == "constant":
            assert isinstance(node.param, bytes)
            return self._leaf(jnp.full([1] * rank, np.frombuffer(node.param, node.dtype)[0]))
        if node.op in REDUCTIONS or node.op == "block_max":
            whole = [self.row.get(axis, args[0].shape[axis]) for axis in range(-rank, 0)]
            return self.reduce(node, jnp.broadcast_to(args[0], whole), *args[1:])
        return elementwise.evaluate(node, *args)

    def _leaf(self, x: jax.Array, maps: Maps = ()) -> jax.Array:
        return x


@dataclass
class _ByHeads(_Evaluator):
    """Computes only some heads, which get an axis of their own, as in the user's function.

    On whole rows, with the tables repeated, XLA's CPU code for a rotation took three times as long.
    """

    heads: range  # the first column of each

    def stored(self, result: Result) -> jax.Array:
        *lead, width = self.shape
        start, stop, period = self.heads.start, self.heads.stop, self.heads.step
        y = _store(result, self.value(result.node), [*lead, len(self.heads), period])
        padding = [(0, 0)] * len(lead) + [(start, width - stop)]
        return jnp.pad(y.reshape(*lead, stop - start), padding)

    def _leaf(self, x: jax.Array, maps: Maps = ()) -> jax.Array:
        if x.shape[-1] == 1:
            return x[..., None]
        start, stop, period = self.heads.start, self.heads.stop, self.heads.step
        if maps and maps[-1].axes == (-1,):
            table = maps[-1].table()[start:stop].reshape(-1, period)
            stop = start + period if (table == table[0]).all() else stop
        return x[..., start:stop].reshape(*x.shape[:-1], (stop - start) // period, period)


def _heads_of(result: Result, program: Program, width: Any) -> range | None:
    """For a result of a GEMM that combines the columns of each head: the heads that it takes."""
    cycles = [node.pair[1] for node in program.nodes if node.op == "partner"]
    if not cycles or result.summed or -1 in program.gathered.values():
        return None
    tables = (m.levels[0] for m in program.all_maps if m.axes == (-1,) and len(m.levels) > 1)
    period = math.lcm(*cycles, *(level.period for level in tables if not level.stride))
    if width % period:
        return None
    level = next((m.levels[0] for m in result.maps if m.axes == (-1,)), Level(0, width, 1, 1))
    return range(level.start - level.start % period, level.stop + -level.stop % period, period)


def partner(x: jax.Array, shift: int, period: int) -> jax.Array:
    """`x`, rolled back by `shift` columns within each `period`."""
    *lead, width = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(lead) + [(0, -width % period)])
    rolled = jnp.roll(padded.reshape(*lead, padded.shape[-1] // period, period), -shift, -1)
    return rolled.reshape(padded.shape)[..., :width]


def _gather(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(x, jnp.clip(index, 0, x.shape[axis] - 1), axis, mode="clip")


def _reduce(node: Node, x: jax.Array, *others: jax.Array) -> jax.Array:
    if isinstance(node.param, int):
        return markers.block_max(x, node.param)
    axes = node.param
    assert isinstance(axes, tuple)
    if node.op in ("mean", *MOMENTS):
        return getattr(markers, node.op)(x, *others, axes)
    if node.op == "sum":
        return x.sum(axes, keepdims=True)
    if node.op == "max":
        return x.max(axes, keepdims=True, initial=-jnp.inf)
    return x.min(axes, keepdims=True, initial=jnp.inf)


def _store(result: Result, y: jax.Array, shape: list[Any]) -> jax.Array:
    if result.summed and result.reducer == "sum_exp":
        y = sum_exp(y, result.summed, keepdims=True)
    elif result.summed and y.size and meshes_of([y])[0].size > 1:
        y = REDUCERS[result.reducer].along(y, result.summed)
    elif result.summed:
        y = _reduce(Node(result.reducer, y.dtype.name, param=result.summed), y)
    y = (casts.saturate if result.saturate else casts.convert)(y, jnp.dtype(result.dtype))
    axes = range(-len(shape), 0)
    y = jnp.broadcast_to(y, [1 if axis in result.collapsed else shape[axis] for axis in axes])
    return y if result.step == 1 else y[..., :: result.step]
