"""Turns functions over the scores into the flat programs that attention's kernels evaluate.

Such a function's first inputs exist only inside a kernel. Whatever it computes for each query or
each key alone is left to XLA, once, so a kernel keeps only the work on pairs of them.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax._programs import moves, steps
from ck_jax._programs.flatten import flatten
from ck_jax._programs.function import Function, Step, Value, dependents, free_values, needed
from ck_jax._programs.interpret import positions
from ck_jax._programs.program import Node, Program, Result
from ck_jax._programs.region import NoKernelError
from ck_jax._programs.sorter import Transposition
from ck_jax._programs.space import Space
from ck_jax._programs.split import split
from ck_jax._programs.trace import closed_trace
from ck_jax._rules.autodiff import Arrays


@dataclass(frozen=True, eq=False)
class Fused:
    """A program, and the way from its function's other inputs to the operands that it loads."""

    program: Program
    operands: Callable[..., list[jax.Array]]


def hoisted(
    function: Function, given: int, *, everything: bool = False
) -> tuple[Function, Function]:
    """Cuts a function into XLA's part and a kernel's.

    The kernel's takes the first `given` inputs, and the results of XLA's. With `everything`, it has
    only broadcasts, and the steps that depend on those inputs.
    """
    own, others = function.inputs[:given], function.inputs[given:]
    derived = dependents(function, own)
    pairwise = _pairwise(function.steps, own[0].shape[-2:])
    if everything:
        pairwise = {step for step in pairwise if steps.is_free(step) and not steps.is_reshape(step)}
    inside = [s for s in function.steps if s in pairwise or not derived.isdisjoint(s.inputs)]
    inner = needed(inside, function.outputs)
    leaves = [value for value in free_values(inner, function.outputs) if value not in own]
    outer = needed([step for step in function.steps if derived.isdisjoint(step.inputs)], leaves)
    return Function(others, outer, leaves), Function([*own, *leaves], inner, function.outputs)


def _pairwise(body: Sequence[Step], lengths: Sequence[Any]) -> set[Step]:
    """The steps that fuse and span both lengths, and those that need only positions along them."""
    indices = {step.inputs[1] for step in body if step.name == "gather"}
    counted: set[Value] = set()
    chosen = set()
    for step in body:
        is_lookup = step.name == "gather" or (
            step.name in moves.JOINS and step.outputs[0] in indices
        )
        if not (is_lookup or step.name in ("iota", "transpose") or steps.can_sink(step)):
            continue
        shape = step.outputs[0].shape
        only_counts = all(
            v in counted or (v.constant is not None and not v.shape) for v in step.inputs
        )
        if only_counts and set(shape) <= {1, *lengths}:
            counted.update(step.outputs)
        if step.outputs[0] in counted or Counter(lengths) <= Counter(shape):
            chosen.add(step)
    return chosen


def fused(fn: Callable[..., Arrays], scores: Any, given: int, others: Sequence[Any]) -> Fused:
    """The program of `fn`, which takes `given` arrays of the type `scores`, and then `others`.

    Its results must broadcast to the scores. Raises `NoKernelError` if there is no such program.
    """

    def marked(*args: jax.Array) -> list[jax.Array]:
        # The selection makes each result the kernel's own, even one that ignores the scores.
        results = fn(*args[:given], *args[given + 1 :])
        return [jnp.where(args[given], y, y) for y in results]

    marker = scores.update(dtype=jnp.dtype(bool))
    function = closed_trace(marked, *[scores] * given, marker, *others)
    try:
        return _flattened(*hoisted(function, given + 1), given)
    except NoKernelError:
        return _flattened(*hoisted(function, given + 1, everything=True), given)


def _flattened(outer: Function, inner: Function, given: int) -> Fused:
    own, leaves = inner.inputs[: given + 1], inner.inputs[given + 1 :]
    derived, shape = dependents(inner, own), own[0].shape
    inner = moves.spelled_out(inner, lambda s: s.name == "transpose" and s.inputs[0] not in derived)
    parts = split(inner, Space(shape), len(own), produced=True)
    region = parts.region.function
    if parts.after or list(region.outputs) != list(inner.outputs):
        causes = [reason for reason in parts.obstacles if not isinstance(reason, Transposition)]
        raise NoKernelError((*causes, *parts.obstacles, "it moves scores to other places")[0])
    flat = flatten(parts.region, len(own))
    whole = flat.program
    if whole.all_maps or whole.permuted_axes or any(node.op == "partner" for node in whole.nodes):
        raise NoKernelError("slices and joins do not fuse, nor arrays over a part of an axis")

    # Devices may share the batch and the heads, so positions along those are loaded.
    batch_positions = [n for n in whole.nodes if n.op == "index" and n.param not in (-2, -1)]
    reads = {
        n: Node("input", n.dtype, param=k) for k, n in enumerate(batch_positions, len(whole.inputs))
    }
    whole = replace(
        whole,
        inputs=(*whole.inputs, *(node.dtype for node in reads)),
        nodes=tuple(reads.get(node, node) for node in whole.nodes),
    )
    selected = (whole.nodes[whole.results[k].node] for k in flat.positions)
    program, kept = whole.pruned([Result(node.args[1], node.dtype) for node in selected], given)
    before = Function(leaves, parts.before, region.inputs[len(own) :])

    def operands(*others: jax.Array) -> list[jax.Array]:
        loaded = flat.operands(before(*outer(*others)))
        loaded += (positions(node.param, shape) for node in batch_positions)
        return [loaded[k - len(own)] for k in kept[given:]]

    return Fused(program, operands)
