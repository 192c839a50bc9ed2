"""A linearization that saves an activation's slopes in place of its accumulators.

A slope shares most of its arithmetic with the activation, and takes no more memory than an
accumulator. The backward's epilogue is then one multiplication.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax._fusion import dtypes, markers, steps
from ck_jax._fusion.linearize import Arrays, Linearization, LinearMap, is_differentiable, linearize
from ck_jax._fusion.trace import Function, Step, Value, needed, trace


def linearize_activation(function: Function, active: Sequence[bool], count: int) -> Linearization:
    """`linearize`, for a function with one result whose first `count` inputs are accumulators."""
    usual = linearize(function, active)
    saved = _saved_types(function, usual, count)
    head, tail = _cut(function, active, count)
    # A steep slope could overflow float16 where the gradient would not.
    fits = 0 < len(head.outputs) <= len(saved) and "float16" not in saved
    if not (fits and _has_slopes(tail, len(head.outputs))):
        return usual
    inner = linearize(head, active)
    if _saved_types(head, inner, count):
        return usual
    result = function.outputs[0].aval

    def forward(*args: jax.Array) -> Arrays:
        y, pull = _vjp(tail, inner.forward(*args), args)
        return [y, *(slope.astype(saved[0]) for slope in pull(jnp.ones_like(y)))]

    def scaled(residuals: Arrays, carriers: Arrays) -> Arrays:
        own, slopes = residuals[: sum(inner.reads)], residuals[sum(inner.reads) :]
        pairs = zip(slopes, inner.linear.function(own, carriers), strict=True)
        first, *rest = ((slope.astype(x.dtype) * x).reshape(result.shape) for slope, x in pairs)
        return [sum(rest, first).astype(result.dtype)]

    return Linearization(forward, inner.reads, LinearMap(scaled, inner.linear.carriers))


def _saved_types(function: Function, parts: Linearization, count: int) -> list[str]:
    """Those of the arrays that the kernel must store for the derivative."""
    values = trace(parts.forward, *(value.aval for value in function.inputs)).function.outputs
    accumulators = itertools.compress(function.inputs[:count], parts.reads)
    return [value.dtype for value in (*accumulators, *values[len(function.outputs) :])]


def _cut(function: Function, active: Sequence[bool], count: int) -> tuple[Function, Function]:
    """The head, which scales the accumulators and takes in the active leaves; and the tail.

    The tail takes the head's results, then the function's inputs, of which it reads no active one.
    """
    moving = _dependents(function, itertools.compress(function.inputs, active))
    leaves = moving - _dependents(function, function.inputs[:count])
    ends = [
        value
        for step in function.steps
        if step.eqn.primitive is markers.keep_p or not leaves.isdisjoint(step.inputs)
        for value in step.outputs
    ]
    early = {step for step in needed(function.steps, ends) if not moving.isdisjoint(step.inputs)}
    late = needed([step for step in function.steps if step not in early], function.outputs)
    made = {value for step in late for value in step.outputs}
    read = dict.fromkeys([*(value for step in late for value in step.inputs), *function.outputs])
    point = [value for value in read if value in moving and value not in made]
    inputs = [Value(value.aval) if value in point else value for value in function.inputs]
    return (
        Function(function.inputs, needed(function.steps, point), point),
        Function([*point, *inputs], late, function.outputs),
    )


def _vjp(tail: Function, point: Arrays, args: Arrays) -> Any:
    return jax.vjp(lambda *xs: tail(*xs, *args)[0], *point)


def _dependents(function: Function, sources: Iterable[Value]) -> set[Value]:
    found = set(sources)
    for step in function.steps:
        if not found.isdisjoint(step.inputs):
            found.update(step.outputs)
    return found


def _has_slopes(tail: Function, count: int) -> bool:
    """Whether the backward only multiplies each element of the cotangent by a factor.

    A custom rule may clip or round it instead, and a selection stops a NaN where a zero would not.
    """

    def pull(cotangent: jax.Array, *args: jax.Array) -> Arrays:
        return _vjp(tail, args[:count], args[count:])[1](cotangent)

    if not all(is_differentiable(value.aval) for value in tail.inputs[:count]):
        return False
    backward = trace(pull, *(value.aval for value in (*tail.outputs, *tail.inputs))).function
    carrying = _dependents(backward, backward.inputs[:1])
    return carrying.issuperset(backward.outputs) and all(
        _only_scales(step, [value in carrying for value in step.inputs])
        for step in backward.steps
        if not carrying.isdisjoint(step.inputs)
    )


def _only_scales(step: Step, carries: list[bool]) -> bool:
    """Whether the step is linear, element by element, in the inputs that carry the cotangent."""
    source = step.inputs[carries.index(True)]
    if [math.prod(value.shape) for value in step.outputs] != [math.prod(source.shape)]:
        return False
    match step.name:
        case "mul":
            return not all(carries)
        case "div":
            return not carries[1]
        case "add" | "add_any" | "sub" | "neg" | "copy" | "reduce_sum":
            return all(carries)
        case "convert_element_type":
            return dtypes.accumulate_type(source.dtype) == step.outputs[0].dtype
    return steps.is_reshape(step) or steps.is_broadcast(step)
