"""Chooses what a forward saves for its backward.

The backward has the arguments and whatever is marked `keep`, such as a kernel's results and a
norm's statistics. It recomputes all that follows from those.

A product's accumulator exists only inside its kernel. Rounding a copy of it would move the point at
which the derivative is taken, and that can cost any error: across a ReLU's kink, or beyond
float16's range. So the kernel saves the accumulator whole, or else the coefficients of the linear
map, which it computes from unrounded values. Those are *slopes*, which multiply a tangent, and the
masks that select one. Rounding a slope costs only a relative error.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._engine import anchors
from ck_jax._engine.linearize import LinearMap, trace_jvp
from ck_jax._engine.partition import is_product
from ck_jax._engine.parts import unmarked
from ck_jax._internals import zeros_like_aval
from ck_jax._plan.gemm.spec import unmerged
from ck_jax._programs import dtypes, markers, steps
from ck_jax._programs.function import (
    Function,
    Step,
    Value,
    dependents,
    free_values,
    needed,
    size_in_bits,
)
from ck_jax._programs.shards import has_auto_axes
from ck_jax._programs.trace import splice
from ck_jax._rules.operation import leading_units

_SUMS = ("add", "add_any", "sub")
_SCALINGS = ("mul", "div", "neg")


class Linearization(NamedTuple):
    """The residuals of `linear` are the arguments marked in `reads`, then what `forward` adds."""

    forward: Function  # gives the results, then the saved values
    reads: Sequence[bool]
    linear: LinearMap  # gives the tangents of the float results


def linearize(
    function: Function, active: Sequence[bool], bits_to_recompute: int | None = None
) -> Linearization:
    """Returns the derivative of the partitioned `function` by its `active` inputs.

    With `bits_to_recompute`, the backward may run the last product again, which reads so many.
    """
    jvp = trace_jvp(function, active)
    args, tangents = jvp.inputs[: len(active)], jvp.inputs[len(active) :]
    results, pushed = jvp.outputs[: len(function.outputs)], jvp.outputs[len(function.outputs) :]
    linear = dependents(jvp, tangents)
    primal = [step for step in jvp.steps if linear.isdisjoint(step.inputs)]
    folding = _fold(jvp, tangents, linear)

    stored: dict[Value, Value] = {}  # for each saved value, the residual that stands for it
    markers_to_drop = {step for step in jvp.steps if step.name in anchors.MARKERS}
    products = list(filter(is_product, primal))
    for step in primal:
        if is_product(step):
            own = _saved_of_product(step, folding, pushed)
            traffic = 2 * sum(map(size_in_bits, own.values()))  # a store and a load
            if step is products[-1] and bits_to_recompute and bits_to_recompute < traffic:
                # Its epilogue takes the place of the rows kernel that starts at its cotangent.
                exits = [s for s in jvp.steps if s.name == anchors.exit_p.name]
                markers_to_drop.update(exits[-1:])
            else:
                stored |= own
        elif step.name == markers.keep_p.name or step.eqn.effects:
            stored |= {value: value for value in step.outputs}

    body: list[Step] = []
    for step in jvp.steps:
        for inner in unmarked(step) if step in markers_to_drop else [step]:
            if stored.keys().isdisjoint(inner.outputs):
                body += [] if inner.eqn.effects and step in primal else [inner]
            elif (tangent := inner.outputs[0]) in linear:
                factors = folding.bases[tangent], stored[tangent]
                body += splice(_times_slope, factors, [tangent])[0]
    body = needed(body, pushed)
    read = set(free_values(body, pushed))
    saved = {value: residual for value, residual in stored.items() if residual in read}
    reads = [value in read for value in args]

    slopes = _slopes(jvp, folding, {value: r for value, r in saved.items() if value in linear})
    kept, cuts, merges = _unmerged(saved.values(), products)
    outputs, residuals = [*results, *kept], [*itertools.compress(args, reads), *kept]
    return Linearization(
        Function(args, needed([*primal, *slopes, *cuts], outputs), outputs),
        reads,
        LinearMap(Function([*residuals, *tangents], [*merges, *body], pushed), len(residuals)),
    )


def _unmerged(
    saved: Iterable[Value], products: Iterable[Step]
) -> tuple[list[Value], list[Step], list[Step]]:
    """Returns the values as the partitioner sees them on Auto axes, and the steps there and back.

    An einsum's merged axes are apart then, and a weight has no batch axes of size 1. XLA cannot
    cancel reshapes across a `scan`, a `checkpoint` or a `jit`, and might gather the array again.
    """
    shapes: dict[Any, Any] = {}
    for product in products:
        spec = product.eqn.params["spec"]
        arrays = (*product.inputs[:2], product.outputs[0])
        for value, merged in zip(arrays, spec.merged_axes, strict=True):
            units = leading_units(value.shape) if has_auto_axes([value.aval]) else 0
            if units or any(merged):
                shapes[value.shape] = unmerged(value.shape[units:], merged)
    kept, cuts, merges = [], [], []
    for value in saved:
        apart = value
        if value.shape in shapes:
            cut, (apart,) = splice(partial(_reshaped, shapes[value.shape]), [value])
            cuts += cut
            merges += splice(partial(_reshaped, value.shape), [apart], [value])[0]
        kept.append(apart)
    return kept, cuts, merges


def _reshaped(shape: Sequence[Any], x: jax.Array) -> list[jax.Array]:
    return [x.reshape(shape)]


@dataclass
class _Folding:
    """Each tangent as a slope times its base: an input's tangent, or the result of a root step."""

    bases: dict[Value, Value]
    # The product on whose accumulators a primal value depends, or a tangent's slope does.
    owners: dict[Value, Step] = field(default_factory=dict)
    roots: list[Step] = field(default_factory=list)
    # The results of each product's kernel.
    results: dict[Step, list[Value]] = field(default_factory=lambda: defaultdict(list))
    may_cancel: set[Step] = field(default_factory=set)
    # The products with a coefficient that waits for a whole row's maximum, which no tile has.
    waiting: set[Step] = field(default_factory=set)


def _fold(jvp: Function, tangents: Sequence[Value], linear: set[Value]) -> _Folding:
    folding = _Folding({value: value for value in tangents})
    owners = folding.owners
    for step in jvp.steps:
        given = [value for value in step.inputs if value in linear]
        owner = next((owners[value] for value in step.inputs if value in owners), None)
        bases = {folding.bases[value] for value in given}
        is_sum = step.name in _SUMS and len(given) == 2
        if owner and steps.REDUCTIONS.get(step.name) == "sum_exp":
            folding.waiting.add(owner)
        if not given and step.name == markers.keep_p.name and owner:
            folding.results[owner] += step.outputs
        elif not given and (owner := step if is_product(step) else owner):
            owners.update(dict.fromkeys(step.outputs, owner))
        elif (is_sum and len(bases) == 1) or (step.name in _SCALINGS and len(given) == 1):
            folding.bases[step.outputs[0]] = bases.pop()
            owners.update({step.outputs[0]: owner} if owner else {})
        elif given:
            folding.bases.update((value, value) for value in step.outputs)
            folding.roots.append(step)
    folding.may_cancel = _may_cancel(jvp, tangents, folding)
    return folding


def _may_cancel(jvp: Function, tangents: Sequence[Value], folding: _Folding) -> set[Step]:
    """Returns the products in whose kernels a tangent reaches a sum by ways of unlike slopes."""
    readers = Counter(value for step in jvp.steps for value in step.inputs)
    sources = {value: {value} for value in tangents}  # the kernel's inputs behind each tangent
    sloped: dict[Value, Step] = {}  # the tangents that a slope has reached, and whose that is
    found = set()
    for step in jvp.steps:
        if not (given := [value for value in step.inputs if value in sources]):
            continue
        owners = (folding.owners.get(value) or sloped.get(value) for value in step.inputs)
        owner, behind = next(filter(None, owners), None), [sources[value] for value in given]
        is_root = all(folding.bases[value] is value for value in step.outputs)
        if owner and is_root and step.name in _SUMS and len(given) == 2 and behind[0] & behind[1]:
            found.add(owner)
        leaves_kernel = is_product(step) or step.name == anchors.exit_p.name
        parts = step.name == "split" and readers[given[0]] == 1  # which share no element
        for value in step.outputs:
            sources[value] = {value} if leaves_kernel or parts else set[Value]().union(*behind)
            sloped.update({value: owner} if owner and not leaves_kernel else {})
    return found


def _saved_of_product(
    product: Step, folding: _Folding, pushed: Sequence[Value]
) -> dict[Value, Value]:
    """Chooses the coefficients if they take less memory than the accumulators.

    On a tie it chooses what is exact, and then what is less work.
    """
    read = [*(value for step in folding.roots for value in step.inputs), *pushed]
    coefficients = [v for v in dict.fromkeys(read) if folding.owners.get(v) is product]
    # Slopes are rounded only as far as the cotangents are, and float16 lacks their range.
    results = [value.dtype for value in folding.results[product]]
    rounds = {product.eqn.params["spec"].multiply, *filter(dtypes.is_float, results)} == {
        "bfloat16"
    }

    def residual(value: Value) -> Value:
        if value not in folding.bases:
            return value
        dtype = (
            jnp.dtype(jnp.bfloat16)
            if rounds and dtypes.bits(value.dtype) > 16
            else value.aval.dtype
        )
        return Value(value.aval.update(dtype=dtype, weak_type=False))

    stored = {value: residual(value) for value in coefficients}
    is_rounded = any(value.dtype != kept.dtype for value, kept in stored.items())
    excess = _bytes(stored.values()) - _bytes(product.outputs)
    is_dearer = excess > 0 or (bool(stored) and product in folding.waiting)
    if is_dearer or (is_rounded and (excess == 0 or product in folding.may_cancel)):
        return {value: value for value in product.outputs}
    return stored


def _bytes(values: Iterable[Value]) -> int:
    """Returns the bytes that the values take for each element of the accumulator."""
    return sum(value.aval.dtype.itemsize for value in values)


def _times_slope(tangent: jax.Array, slope: jax.Array) -> list[jax.Array]:
    return [lax.mul(tangent, slope.astype(tangent.dtype))]


def _slopes(jvp: Function, folding: _Folding, saved: dict[Value, Value]) -> list[Step]:
    """Returns the steps that give the slopes. With a base of 1, a tangent is its own slope."""
    if not saved:
        return []
    scalings = [
        step
        for step in jvp.steps
        if step.outputs
        and folding.bases.get(step.outputs[0], step.outputs[0]) is not step.outputs[0]
    ]
    bases = list(dict.fromkeys(folding.bases[tangent] for tangent in saved))
    ones, _ = splice(lambda: [jnp.ones_like(zeros_like_aval(v.aval)) for v in bases], [], bases)

    def rounded(*slopes: jax.Array) -> list[jax.Array]:
        return [x.astype(v.aval.dtype) for x, v in zip(slopes, saved.values(), strict=True)]

    return [*ones, *needed(scalings, saved), *splice(rounded, [*saved], [*saved.values()])[0]]
