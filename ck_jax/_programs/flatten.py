"""From a region to a flat program. Broadcasts, reshapes and slices move down to the operands."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from ck_jax._programs import access, buffers, dtypes, elementwise, moves, steps
from ck_jax._programs.coordinates import View, is_plain
from ck_jax._programs.demand import Demand, demand_of
from ck_jax._programs.function import Step, Value, makers_of
from ck_jax._programs.index_map import IndexMap
from ck_jax._programs.lookups import look_up
from ck_jax._programs.nodes import Loader, Nodes
from ck_jax._programs.program import Node, Program, Result
from ck_jax._programs.region import Exit, NoKernelError, Region
from ck_jax._programs.shards import reshape
from ck_jax._programs.space import axes_of, is_ordered, joined, ordered, parts_of

_CASTS = ("convert", "round_for_good", "saturate")


@dataclass(frozen=True, eq=False)
class Flat:
    """A region's program, and the way from the region's arrays to the program's and back."""

    program: Program
    region: Region
    loaders: Sequence[Loader]  # of the operands that are not produced
    positions: Sequence[int]  # of each of the region's outputs among the program's buffers
    unpackers: Sequence[Callable[[jax.Array], jax.Array]]  # from each of those to its elements

    def operands(self, leaves: Sequence[Any]) -> list[jax.Array]:
        """The program's operands, from the region's inputs. Both omit any produced ones."""
        inputs = self.region.function.inputs
        env = dict(zip(inputs[len(inputs) - len(leaves) :], leaves, strict=True))
        return [load(env) for load in self.loaders]

    def outputs(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        """The region's outputs in their shapes and dtypes; the caller restores their sharding."""
        stored = zip(self.region.function.outputs, self.positions, self.unpackers, strict=True)
        return [
            dtypes.as_array(reshape(unpack(results[position]), value.shape), value.dtype)
            for value, position, unpack in stored
        ]


class _Flattener(Nodes):
    def __init__(self, region: Region, demand: Demand) -> None:
        super().__init__(region.frame)
        self.region = region
        self.wanted, self.reads = demand.wanted, demand.reads
        self.makers = makers_of(demand.body)
        self.nodes: dict[tuple[Value, View], int] = {}

    def accumulator(self, value: Value) -> None:
        own = self.operand(value.dtype, self.space.parts, None)
        for view in self.wanted[value]:
            is_own = joined(parts_of(view.layout)) == self.space.parts
            cycle = None if is_own else access.partner(view, self.frame)
            node = self.add(Node("partner", value.dtype, (own,), cycle)) if cycle else own
            self.nodes[value, view] = node

    def load(self, value: Value) -> None:
        """Gives a node to each view of an input or a constant."""
        if not value.shape and not isinstance(value.constant, jax.Array | None):
            constant = self.constant(value.constant, value.dtype)
            self.nodes.update(((value, view), constant) for view in self.wanted[value])
            return
        mapped = tuple(view for view in self.wanted[value] if not self._is_read_whole(view))
        accesses = dict(zip(mapped, access.reads(mapped, self.frame), strict=True))
        for view in self.wanted[value]:
            if view not in accesses:
                self.nodes[value, view] = self.whole(value, parts_of(view.layout))
            elif own := accesses[view]:
                self.nodes[value, view] = self.mapped(value, own)
            else:
                self.nodes[value, view] = self.constant(0, value.dtype)

    def _is_read_whole(self, view: View) -> bool:
        """Whether the operand spans whole axes, once XLA has transposed it, or repeated it.

        A short one is repeated: that costs next to nothing, and then it needs no map.
        """
        parts = parts_of(view.layout)
        if not is_plain(parts) or not is_ordered(ordered(parts)):
            return False
        if not self.space.gaps(parts):
            is_copy = not access.is_in_place(view, self.frame, is_stored=False)
            is_vector = self.space.is_short(parts) and axes_of(parts) != self.space.axes
            return is_ordered(parts) or is_vector or is_copy
        if self.space.is_short(parts) and not view.windows:
            return True
        try:
            access.reads((view,), self.frame)
        except NoKernelError:
            return True
        return False

    def read(self, value: Value, view: View) -> int:
        if (value, view) not in self.nodes:
            self.load(value)
        return self.nodes[value, view]

    def compute(self, step: Step, view: View) -> int:
        views, dtype = self.reads[step, view], step.outputs[0].dtype
        read = [(x, own) for x, own in zip(step.inputs, views, strict=True) if own is not None]
        args = tuple(itertools.starmap(self.read, read))
        if steps.only_arranges(step) or step.name == moves.CUT:
            return args[0]
        if step.name == moves.JOIN:
            given = iter(args)
            return self.join(step, view, [None if own is None else next(given) for own in views])
        if step.name == moves.POSITION:
            return self.cast(self.position(view.layout[step.eqn.params["dim"]]), dtype)
        if step.name == moves.TAKE:
            return look_up(self, step, view, self.wanted[step.outputs[0]], args, self.makers)
        if step.name in steps.REDUCTIONS:
            axes = axes_of(steps.reduced_parts(step, read[0][1].layout))
            return self.reduce(steps.REDUCTIONS[step.name], args, axes, dtype)
        if step.name == "ck_block_max":
            return self.add(Node("block_max", dtype, args, step.eqn.params["block"]))
        translation = elementwise.translate(step.eqn)
        assert translation is not None
        op, param = translation
        return (
            self.cast(args[0], dtype) if op == "convert" else self.add(Node(op, dtype, args, param))
        )

    def join(self, step: Step, view: View, pieces: Sequence[int | None]) -> int:
        """At each position, the piece that lies there. None stands for one that is not needed."""
        dim, starts, stride = (step.eqn.params[key] for key in ("dim", "starts", "stride"))
        if len(pieces) > len(starts):  # a pad or an update: its array, or else the filling
            edges = [view.within(dim, starts[0], stride, step.inputs[0].shape[dim])]
        else:  # one of the earlier pieces, or else this one
            edges = [view.within(dim, 0, 1, start) for start in starts[1:]]
        chosen = pieces[0]
        for edge, piece in zip(edges, pieces[1:], strict=True):
            if piece is None:
                continue
            inside = chosen is not None and access.membership(edge, view, self.frame)
            if chosen is not None and isinstance(inside, IndexMap):
                test = self.add(Node("inside", "bool", param=inside), along=inside.axes)
                chosen = self.select(test, piece, chosen)
            elif not inside:
                chosen = piece
        return self.constant(0, step.outputs[0].dtype) if chosen is None else chosen

    def reduce(self, op: str, args: tuple[int, ...], axes: tuple[int, ...], dtype: str) -> int:
        if not axes:  # the distance from the mean is then 0, or NaN if the value is not finite
            is_distance = op in ("mean_residual", "variance")
            return self.add(Node("sub", dtype, args[:2])) if is_distance else args[0]
        wide = dtypes.accumulate_type(dtype)
        args = tuple(self.cast(arg, wide) for arg in args)
        return self.cast(self.add(Node(op, wide, args, axes), without=axes), dtype)

    def store(self, value: Value, way: Exit) -> tuple[tuple[Result, ...], Callable[..., Any]]:
        """The results that fill the value's buffer, and the way from that to its elements."""
        if not way.views:
            return (self.result(value, way),), lambda y: buffers.unpacked(y, way, self.space)
        stores = access.stores(way.views, self.frame)
        first = stores[0][1]
        absent = tuple(axis for axis in self.space.axes if axis not in first.axes)
        if absent not in ((), self.space.proper(self.space.row)):
            raise NoKernelError("a result lacks some of the op's axes")
        results: list[Result] = []
        for view, store in stores:
            result = self._rounded(self.nodes[value, view], value.dtype != "int4", absent)
            result = replace(result, maps=store.maps, permutation=store.permutation)
            results.append(replace(result, shares=bool(results)))
        return tuple(results), first.arrangement.from_kernel

    def result(self, value: Value, way: Exit) -> Result:
        node = self.nodes[way.source, View(self.region.placed[way.source])]
        spanned = axes_of(parts_of(way.layout) + way.partly_summed)
        row = self.space.proper(self.space.row)
        collapsed = row if set(row).isdisjoint(spanned) else ()
        if way.is_sum:
            node, summed = self._summand(node, way)
            dtype = self.builder.nodes[node].dtype if way.partly_summed else value.dtype
            collapsed = tuple(sorted({*collapsed, *way.summed}))
            return Result(node, dtype, False, collapsed, summed, reducer=way.reducer)
        # Two int4 values share a byte, which two rows or two threads must not.
        is_widened = value.dtype == "int4" and (
            -1 not in spanned or way.step != 1 or self.space.shape[-1] % 8
        )
        return replace(self._rounded(node, not is_widened, collapsed), step=way.step)

    def _rounded(self, node: int, keeps_type: bool, collapsed: tuple[int, ...]) -> Result:
        """The node as a result, whose store does any last cast. An int4 may be stored as int8."""
        last = self.builder.nodes[node]
        if keeps_type and last.op in _CASTS:
            return Result(last.args[0], last.dtype, last.op == "saturate", collapsed)
        return Result(node, last.dtype if keeps_type else "int8", False, collapsed)

    def _summand(self, node: int, way: Exit) -> tuple[int, tuple[int, ...]]:
        """Reduces only where the value varies: the kernel may not know the other axes' sizes."""
        wide = dtypes.accumulate_type(self.builder.nodes[node].dtype)
        node = self.cast(node, wide)
        summed = tuple(axis for axis in way.summed if axis in self.varies[node])
        if summed != way.summed and way.reducer == "sum":
            factor = self.number(self.space.size(set(way.summed).difference(summed)), wide)
            node = self.add(Node("mul", wide, (node, factor)))
        return node, summed


def flatten(region: Region, produced: int = 0, demand: Demand | None = None) -> Flat:
    """The program of `region`. Its first `produced` inputs are the region's own first ones.

    A caller that has worked out the region's `demand` may pass that on.
    """
    demand = demand or demand_of(region)
    flattener = _Flattener(region, demand)
    for value in region.function.inputs[:produced]:
        flattener.accumulator(value)
    for value in region.function.inputs[produced:]:
        flattener.load(value)
    for step in demand.body:
        for view in flattener.wanted[step.outputs[0]]:
            flattener.nodes[step.outputs[0], view] = flattener.compute(step, view)

    stores = list(map(flattener.store, region.function.outputs, region.exits))
    exponentials = (first for (first, *_), _ in stores if first.reducer == "sum_exp")
    peaks = [(replace(result, reducer="max"),) for result in exponentials]
    distinct = list(dict.fromkeys([*peaks, *(results for results, _ in stores)]))
    whole = flattener.builder.finish(itertools.chain(*distinct))
    if not whole.inputs:
        raise NoKernelError("no result depends on an array")
    program, _ = whole.pruned(whole.results, fixed=len(whole.inputs))
    positions = [distinct.index(results) for results, _ in stores]
    return Flat(program, region, flattener.loaders, positions, [unpack for _, unpack in stores])
