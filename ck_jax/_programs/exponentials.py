"""Lets a GEMM's store take the sum in a log-sum-exp, which as written waits for a row's maximum.

`sum(exp(x - m))`, where `m` follows from `max(x)`, becomes `sum_exp(x) * exp(max(x) - m)`. A tile
takes `sum_exp` about its own maximum, and the factor is exactly 1 if `m` is the maximum itself.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._programs import markers, steps
from ck_jax._programs.function import Function, Step, Value, dependents, makers_of, needed
from ck_jax._programs.sorter import closing_reductions
from ck_jax._programs.trace import splice

_WIDE = ("float32", "float64")


def with_running_peaks(function: Function) -> Function:
    """Returns the function with such sums rewritten, where their maxima then only give results."""
    for total in function.steps:
        if found := total.name == "reduce_sum" and _shifted_exponent(total, function):
            exponent, peak, shift = found
            rescaled = partial(_rescaled, total)
            new, _ = splice(rescaled, [exponent, peak.outputs[0], shift], total.outputs)
            body = [
                inner for step in function.steps for inner in (new if step is total else [step])
            ]
            edited = replace(function, steps=needed(body, function.outputs))
            function = edited if peak in closing_reductions(edited) else function
    return function


def _shifted_exponent(total: Step, function: Function) -> tuple[Value, Step, Value] | None:
    """Returns `x`, the step that takes its maximum, and `m`, if `total` is such a sum."""
    makers, axes = makers_of(function.steps), total.eqn.params["axes"]
    power = makers.get(total.inputs[0])
    difference = makers.get(power.inputs[0]) if power and power.name == "exp" else None
    if not difference or difference.name != "sub" or total.outputs[0].dtype not in _WIDE:
        return None
    x, shift = difference.inputs
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    spread = makers.get(shift)
    if spread and steps.is_broadcast(spread) and spread.inputs[0].shape == kept:
        shift = spread.inputs[0]
    if shift.shape != kept or x.shape != total.inputs[0].shape or kept == x.shape:
        return None
    for step in function.steps:
        is_peak = step.name == "reduce_max" and sorted(step.eqn.params["axes"]) == sorted(axes)
        is_of_x = is_peak and _source(step.inputs[0], makers) is _source(x, makers)
        if is_of_x and shift in dependents(function, step.outputs):
            return x, step, shift
    return None


def _source(value: Value, makers: Mapping[Value, Step]) -> Value:
    step = makers.get(value)
    return _source(step.inputs[0], makers) if step and step.name in steps.IDENTITIES else value


def _rescaled(total: Step, x: jax.Array, peak: jax.Array, shift: jax.Array) -> list[jax.Array]:
    axes = total.eqn.params["axes"]
    with total.source():
        about_peak = lax.squeeze(markers.sum_exp(x, tuple(axis - x.ndim for axis in axes)), axes)
        distance = lax.stop_gradient(peak) - lax.squeeze(shift, axes)
        return [about_peak * jnp.exp(distance)]
