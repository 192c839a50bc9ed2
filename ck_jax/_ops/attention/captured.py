"""The gradients of the arrays that a score function closes over.

The function's tangent is linear in theirs, so its program shows at which operands they enter, and
with which slopes. A pass over the scores sums slope times cotangent for each such operand, and JAX
takes it from there to the arrays.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._fusion.program import Builder, Node, Program, Result
from ck_jax._fusion.region import NoKernelError
from ck_jax._fusion.trace import Function, closed_trace, dependents
from ck_jax._ops.attention.programs import fused
from ck_jax._plan.attention.spec import GIVEN
from ck_jax._rules.autodiff import Arrays, of_active

# Runs a "captured" pass with this score program and its operands. For a table's gradient it also
# gets the table's last two sizes, and the axis along which it is gathered.
Pass: TypeAlias = Callable[[Program, Arrays, tuple[Any, int] | None], Arrays]


def gradients(
    score: Function,
    leaves: Arrays,
    active: Sequence[bool],
    run: Pass,
    varying: Callable[[jax.Array], jax.Array],
) -> Arrays:
    """The cotangents of the `active` leaves of `score`. `varying` types an array as a result.

    Raises `NoKernelError` if no pass gives them.
    """
    moving, count = list(itertools.compress(leaves, active)), len(leaves)
    moved = dependents(score, itertools.compress(score.inputs[1:], active))
    if any(s.name == "custom_vjp_call" and moved.intersection(s.inputs) for s in score.steps):
        raise NoKernelError("an array that score closes over passes through a custom_vjp")

    def with_tangent(scaled: jax.Array, _: jax.Array, *arrays: jax.Array) -> Arrays:
        fixed = of_active(lambda *xs: score.arrays(scaled, *xs)[0], arrays[:count], active)
        return jax.jvp(fixed, [*itertools.compress(arrays, active)], [*arrays[count:]])

    linear = fused(with_tangent, score.inputs[0].aval, GIVEN["score"], [*leaves, *moving])
    loading = closed_trace(linear.operands, *leaves, *moving)
    reached = dependents(loading, loading.inputs[count:])
    is_tangent = [value in reached for value in loading.outputs]
    operands = linear.operands(*leaves, *moving)
    tangents = {
        k: x for k, x in enumerate(operands, GIVEN["score"]) if is_tangent[k - GIVEN["score"]]
    }
    found = dict(_of_operands(linear.program, operands, tangents, run))

    def tangent_operands(*arrays: jax.Array) -> Arrays:
        return [
            varying(x) for x in itertools.compress(linear.operands(*leaves, *arrays), is_tangent)
        ]

    primals, pull = jax.vjp(tangent_operands, *moving)
    return pull([_summed_like(found[k], x) for k, x in zip(tangents, primals, strict=True)])


def _of_operands(
    program: Program, operands: Arrays, tangents: dict[int, jax.Array], run: Pass
) -> Iterator[tuple[int, jax.Array]]:
    """Yields each tangent operand's cotangent, which may yet lack some sums."""
    terms, wide = _Terms(program, set(tangents)), program.inputs[0]

    def run_for(results: Sequence[Result], table: tuple[Any, int] | None = None) -> Arrays:
        whole = replace(program, nodes=tuple(terms.nodes))
        own, kept = whole.pruned([program.results[0], *results], GIVEN["score"])
        return run(own, [operands[k - GIVEN["score"]] for k in kept[GIVEN["score"] :]], table)

    passes: dict[tuple[int, ...], dict[int, Result]] = {}
    readers = {node.operand: node for node in program.nodes}
    for k, x in tangents.items():
        node, term = readers[k], Result(terms.of(k), wide)
        if node.op == "gather":
            same = _steady_axes(program, node.args[0], operands)
            index = Result(node.args[0], program.nodes[node.args[0]].dtype, collapsed=same)
            yield k, run_for([term, index], (x.shape[-2:], node.pair[1]))[0]
            continue
        lacking = tuple(axis for axis in range(-4, 0) if x.shape[axis] == 1)
        # A pass keeps an entry for each query or each key of each head, unless the array has both.
        summed = (max(lacking),) if {-2, -1} & {*lacking} else lacking
        dtype = x.dtype.name if summed == lacking else wide
        passes.setdefault(summed, {})[k] = replace(
            term, dtype=dtype, collapsed=summed, summed=summed
        )
    for results in passes.values():
        yield from zip(results, run_for(list(results.values())), strict=True)


def _steady_axes(program: Program, root: int, operands: Arrays) -> tuple[int, ...]:
    """The axes of the scores along which a node has one value."""
    varying: set[Any] = set()
    for node in (program.nodes[i] for i in program.ancestors([root])):
        if (k := node.operand) is None:
            varying.update([node.param] * (node.op == "index"))
        elif k < GIVEN["score"]:
            return ()
        else:
            sizes = enumerate(operands[k - GIVEN["score"]].shape, -4)
            varying.update(a for a, n in sizes if n != 1 and a != program.gathered.get(k))
    return tuple(axis for axis in range(-4, 0) if axis not in varying)


def _summed_like(total: jax.Array, x: jax.Array) -> jax.Array:
    axes = [axis for axis in range(x.ndim) if x.shape[axis] == 1]
    return conformed(total.sum(axes, keepdims=True).astype(x.dtype), x)


def conformed(cotangent: jax.Array, x: Any) -> jax.Array:
    """The cotangent, sharded like `x`."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(cotangent, sharding) if sharding.mesh.explicit_axes else cotangent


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
