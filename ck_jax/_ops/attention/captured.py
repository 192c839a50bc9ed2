"""The gradients of the arrays that a score function closes over.

The function's tangent is linear in theirs, so its program shows at which operands they enter, and
with which slopes. A pass over the scores sums slope times cotangent for each such operand, and JAX
takes it from there to the arrays.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._ops.attention import tables
from ck_jax._ops.attention.operation import Attention, TableGradient
from ck_jax._ops.attention.programs import fused
from ck_jax._plan.attention.spec import GIVEN, AttentionSpec
from ck_jax._programs.function import Function, dependents
from ck_jax._programs.program import Builder, Node, Program, Result
from ck_jax._programs.region import NoKernelError
from ck_jax._programs.shards import sharded_like, varying_like
from ck_jax._programs.trace import closed_trace
from ck_jax._rules.autodiff import Arrays, of_active


class Passes(Protocol):
    """The backward passes of one call."""

    @property
    def spec(self) -> AttentionSpec: ...

    @property
    def unit(self) -> jax.Array | None:
        """What each head's cotangents have been divided by."""

    def run(self, operation: Attention, operands: Arrays) -> Arrays:
        """Runs a pass, given the operands of its score program."""


def gradients(score: Function, leaves: Arrays, active: Sequence[bool], passes: Passes) -> Arrays:
    """The cotangents of the `active` leaves of `score`. May raise `NoKernelError`."""
    scores, unit = score.inputs[0].aval, passes.unit
    learnt, count = list(itertools.compress(leaves, active)), len(leaves)
    fixed = [*leaves] if unit is None else [*leaves, unit]
    moved = dependents(score, itertools.compress(score.inputs[1:], active))
    if any(s.name == "custom_vjp_call" and moved.intersection(s.inputs) for s in score.steps):
        raise NoKernelError("an array that score closes over passes through a custom_vjp")

    def with_tangent(scaled: jax.Array, _: jax.Array, *arrays: jax.Array) -> Arrays:
        fn = of_active(lambda *xs: score.arrays(scaled, *xs)[0], arrays[:count], active)
        y, tangent = jax.jvp(fn, [*itertools.compress(arrays, active)], [*arrays[len(fixed) :]])
        return y, tangent if unit is None else tangent * arrays[count]

    linear = fused(with_tangent, scores, GIVEN["score"], [*fixed, *learnt])
    loading = closed_trace(linear.operands, *fixed, *learnt)
    reached = dependents(loading, loading.inputs[len(fixed) :])
    is_tangent = [value in reached for value in loading.outputs]
    operands = linear.operands(*fixed, *learnt)
    tangents = {
        k: x for k, x in enumerate(operands, GIVEN["score"]) if is_tangent[k - GIVEN["score"]]
    }
    found = dict(_of_operands(linear.program, operands, tangents, passes, scores.shape[-2]))

    def tangent_operands(*arrays: jax.Array) -> Arrays:
        return [
            varying_like(x, scores)
            for x in itertools.compress(linear.operands(*fixed, *arrays), is_tangent)
        ]

    primals, pull = jax.vjp(tangent_operands, *learnt)
    return pull([_summed_like(found[k], x) for k, x in zip(tangents, primals, strict=True)])


def _of_operands(
    program: Program, operands: Arrays, tangents: dict[int, jax.Array], passes: Passes, queries: Any
) -> Iterator[tuple[int, jax.Array]]:
    """Yields each tangent operand's cotangent, which may yet lack some sums."""
    terms, wide = _Terms(program, set(tangents)), program.inputs[0]

    def run(results: Sequence[Result], make: Any = Attention, **options: Any) -> Arrays:
        whole = replace(program, nodes=tuple(terms.nodes))
        own, kept = whole.pruned([program.results[0], *results], GIVEN["score"])
        spec = replace(passes.spec, kind="captured", score=own, **options)
        return passes.run(
            make(spec), [operands[k - GIVEN["score"]] for k in kept[GIVEN["score"] :]]
        )

    def summed(k: int, axes: tuple[int, ...], dtype: str = wide) -> Result:
        return Result(terms.of(k), dtype, collapsed=axes, summed=axes)

    def of_table(k: int, index: int, axis: int) -> jax.Array:
        shape, steady = tangents[k].shape, tables.steady_axes(program, index, operands)
        if axis == -1 and tables.follows_diagonals(program, index, operands):
            (sums,) = run([summed(k, tuple(a for a in steady if a < -2))], by_diagonal=True)
            return tables.from_diagonals(sums, queries, shape[-1], program, index, operands)
        results = summed(k, ()), Result(index, program.nodes[index].dtype, collapsed=steady)
        return run(results, partial(TableGradient, table=shape[-2:], axis=axis))[0]

    alike: dict[tuple[int, ...], dict[int, Result]] = {}
    readers = {node.operand: node for node in program.nodes}
    for k, x in tangents.items():
        if readers[k].op == "gather":
            yield k, of_table(k, readers[k].args[0], readers[k].pair[1])
            continue
        lacking = tuple(axis for axis in range(-4, 0) if x.shape[axis] == 1)
        # A pass keeps an entry for each query or each key of each head, unless the array has both.
        axes = (max(lacking),) if {-2, -1} & {*lacking} else lacking
        alike.setdefault(axes, {})[k] = summed(k, axes, x.dtype.name if axes == lacking else wide)
    for results in alike.values():
        yield from zip(results, run(list(results.values())), strict=True)


def _summed_like(total: jax.Array, x: jax.Array) -> jax.Array:
    axes = [axis for axis in range(x.ndim) if x.shape[axis] == 1]
    return sharded_like(total.sum(axes, keepdims=True).astype(x.dtype), x)


class _Terms(Builder):
    """Adds nodes to a program whose second result is linear in the `tangents` operands."""

    def __init__(self, program: Program, tangents: set[int]) -> None:
        super().__init__()
        self._program, self._tangents = program, tangents
        for node in program.nodes:
            self.add(node)

    def of(self, operand: int) -> int:
        """The node for the score's cotangent times its slope by that operand."""
        program = self._program
        slopes: dict[int, int | None] = {}  # of the linear nodes. None is exactly 0, even times inf
        for i, node in enumerate(program.nodes):
            if node.operand in self._tangents:
                slopes[i] = self._number(1, node.dtype) if node.operand == operand else None
            elif slopes.keys() & set(node.args):
                slopes[i] = self._linear(node, slopes)
        wide = program.inputs[0]
        slope = slopes.get(program.results[1].node)
        if slope is None:
            return self._number(0, wide)
        return self.add(Node("mul", wide, (self.add(Node("input", wide, param=1)), slope)))

    def _linear(self, node: Node, slopes: dict[int, int | None]) -> int | None:
        if all(slopes[arg] is None for arg in node.args if arg in slopes):
            return None
        zero = self._number(0, node.dtype)
        args = (slopes.get(arg, arg) for arg in node.args)
        return self.add(replace(node, args=tuple(zero if arg is None else arg for arg in args)))

    def _number(self, value: int, dtype: str) -> int:
        return self.add(Node("constant", dtype, param=np.array(value, jnp.dtype(dtype)).tobytes()))
