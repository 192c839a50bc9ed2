"""A program over rows as an operation: its signature, its plain JAX reference and its plans."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._plan.rows.select import rows_plans
from ck_jax._plan.rows.task import Task
from ck_jax._programs import dtypes
from ck_jax._programs.index_map import Maps, mapped_shape
from ck_jax._programs.interpret import interpret, partner, positions, space_of
from ck_jax._programs.program import Node, Program, Result
from ck_jax._programs.reducers import REDUCERS, sum_exp
from ck_jax._rules.operation import Combine, Labels, Operation, ResultType, Run, Shape, Signature


@dataclass(frozen=True)
class Elementwise(Operation):
    name = "elementwise"

    program: Program
    row: tuple[tuple[int, Any], ...] = ()  # each reduced axis and its size
    merged: tuple[tuple[int, Shape], ...] = ()  # the items of `Signature.merged`
    is_row_divisible: bool = False

    def _space(self, shapes: Sequence[Shape]) -> list[Any]:
        return space_of(self.program, shapes, dict(self.row))

    def signature(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Signature:
        space = self._space(shapes)
        axes = range(-len(space), 0)
        row, program = frozenset(dict(self.row)), self.program.on_shard(space)
        heads = self._heads(space, shapes)
        whole = {*program.permuted_axes, *(axis for axis, count in heads.items() if count == 1)}
        whole.update(() if self.is_row_divisible else row)

        def labels(shape: Shape, maps: Maps, gathered: int | None = None) -> Labels:
            own = {*whole, gathered, *(a for m in maps if not m.is_divided for a in m.axes)}
            return tuple(None if axis in own or shape[axis] == 1 else axis for axis in axes)

        results = []
        for result in (r for r in program.results if not r.shares):
            *lead, last = (1 if axis in result.collapsed else space[axis] for axis in axes)
            shape = mapped_shape((*lead, (last + result.step - 1) // result.step), result.maps)
            own, summed = labels(shape, result.maps), frozenset(result.summed)
            reduction = summed, result.reducer, program.peak_of(result)
            results.append(ResultType(shape, result.dtype, own, *reduction))
        gathered = program.gathered
        operands = (labels(x, program.maps_of(k), gathered.get(k)) for k, x in enumerate(shapes))
        return Signature((*operands,), (*results,), heads, dict(self.merged), row, (*axes,))

    def _heads(self, space: Sequence[Any], shapes: Sequence[Shape]) -> dict[Any, int]:
        """For each axis that is sliced or joined, how many parts are treated alike, or else 1.

        Devices may each take some of those, if an operand's shard tells how many.
        """
        program, heads = self.program, {}
        for axis in {*program.mapped_axes, *[-1] * (program.period(-1) > 1)}:
            period = program.period(axis)
            is_told = any(
                shape[axis] != 1
                and program.gathered.get(k) != axis
                and all(m.is_divided for m in program.maps_of(k) if axis in m.axes)
                for k, shape in enumerate(shapes)
            )
            repeats = period > 1 and space[axis] % period == 0 and axis not in dict(self.row)
            heads[axis] = space[axis] // period if repeats and is_told else 1
        return heads

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return interpret(self.program, *operands, row=dict(self.row))

    def inner_types(self) -> set[str]:
        return {node.dtype for node in self.program.nodes}

    def with_divisible_rows(self) -> Operation:
        has_blocks = any(node.op == "block_max" for node in self.program.nodes)
        return replace(self, is_row_divisible=not has_blocks)

    def across_devices(
        self, tiles: Mapping[Any, int], combine: Combine, *operands: jax.Array
    ) -> list[jax.Array]:
        """A mean is held as one float, so that no more is sent than for `jnp.var`."""
        row = dict(self.row)

        def reduce(node: Node, x: jax.Array, *moments: jax.Array) -> jax.Array:
            assert isinstance(node.param, tuple)
            if node.op in REDUCERS:
                return combine(x, node.op, node.param)
            if node.op == "mean_residual":
                return jnp.zeros_like(moments[0])
            terms = jnp.square(x - moments[0]) if node.op == "variance" else x
            return combine(terms, "sum", node.param) / math.prod(row[a] for a in node.param)

        return interpret(self.program, *operands, row={**row, **tiles}, reduce=reduce)

    def plans(
        self, operands: Sequence[Buffer], results: Sequence[Buffer], arch: Architecture
    ) -> Iterator[Plan]:
        if self.program.permuted_axes:
            raise UnsupportedError("only a GEMM itself transposes its result, not its finish")
        if self.expansion():
            raise UnsupportedError("XLA takes a part of this epilogue, away from its GEMM's tiles")
        shape = tuple(self._space([buffer.shape for buffer in operands]))
        stored = tuple(results[k] for k in self.program.buffers)
        task = Task(self.program.on_shard(shape), tuple(operands), stored, shape)
        return rows_plans(self.name, task, arch)

    def counts_positions(self) -> bool:
        return any(node.op == "index" for node in self.program.nodes)

    def reading_positions(self, operands: Sequence[jax.Array]) -> tuple[Operation, list[jax.Array]]:
        program, nodes = self.program.reading_in_place_of("index")
        space = self._space([x.shape for x in operands])
        vectors = [positions(node.param, space) for node in nodes]
        return replace(self, program=program), [*operands, *vectors]

    def expansion(self) -> Callable[[Run, Sequence[jax.Array]], list[jax.Array]] | None:
        """For an epilogue that runs apart from its GEMM, as on a mesh, XLA does what needs a tile.

        It rolls the product, and it takes a sum of exponentials from the stored terms.
        """
        if any(r.summed and r.reducer == "sum_exp" for r in self.program.results):
            return self._with_stored_exponents
        program, partners = self.program.reading_in_place_of("partner")

        def rolled(run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
            arrays = []
            for node in partners:
                _, (source,) = program.pruned([Result(node.args[0], node.dtype)])
                arrays.append(partner(operands[source], *node.pair).astype(node.dtype))
            return run(replace(self, program=program), [*operands, *arrays])

        return rolled if partners else None

    def _with_stored_exponents(self, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
        program = self.program
        axes = {
            k: r.summed
            for r, k in zip(program.results, program.buffers, strict=True)
            if r.reducer == "sum_exp"
        }
        terms = (
            replace(r.within(0), reducer="sum") if r.reducer == "sum_exp" else r
            for r in program.results
        )
        stored = run(replace(self, program=replace(program, results=(*terms,))), operands)
        return [
            sum_exp(y, axes[k], keepdims=True) if k in axes else y for k, y in enumerate(stored)
        ]

    def without_copies(
        self, results: Sequence[jax.Array], operands: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """The call's results, with the operand itself for each that only repeats one.

        A lone `return_input` does that. The kernel then stores no copy.
        """
        program, arrays = self.program, list(results)
        for result, buffer in zip(program.results, program.buffers, strict=True):
            node = program.nodes[result.node]
            if node.op == "convert" and node.dtype == dtypes.accumulate_type(result.dtype):
                node = program.nodes[node.args[0]]
            if node.operand is None or node.args or not dtypes.is_float(node.dtype):
                continue
            x, y = operands[node.operand], results[buffer]
            is_moved = result.maps or program.maps_of(node.operand)
            is_alike = (x.shape, x.dtype) == (y.shape, y.dtype)
            if is_alike and not (is_moved or result.saturate or result.summed):
                arrays[buffer] = x
        return arrays

    def keeping(self, used: Sequence[bool]) -> tuple[Operation, Sequence[int]] | None:
        is_stored = (used[k] for k in self.program.buffers)
        program, kept = self.program.pruned([*itertools.compress(self.program.results, is_stored)])
        smaller = replace(self, program=program)
        if not kept or (smaller.counts_positions() and len(kept) < len(self.program.inputs)):
            return None  # only the operands tell the sizes of the axes
        return smaller, kept

    def with_wide_sums(self, trailing: int | None = None) -> Operation:
        results = tuple(
            replace(
                result.within(trailing),
                dtype=dtypes.accumulate_type(result.dtype) if result.summed else result.dtype,
            )
            for result in self.program.results
        )
        return replace(self, program=replace(self.program, results=results))


@dataclass(frozen=True)
class Norm(Elementwise):
    """The same, under the name that profiles and jaxprs should show for rows that are reduced."""

    name = "norm"
