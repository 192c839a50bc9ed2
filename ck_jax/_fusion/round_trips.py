"""Removes casts that undo each other, so that a kernel stores no copy of what it reads.

The gradient of a residual connection is the cotangent, widened and rounded back.
"""

from dataclasses import replace

import jax.numpy as jnp

from ck_jax._fusion.trace import Function, Step, Traced, Value, needed


def without_round_trips(traced: Traced) -> Traced:
    """The same function, in which a result that equals an earlier value is that value."""
    function = traced.function
    narrow: dict[Value, Value] = {}  # what each exactly widened value came from
    same: dict[Value, Value] = {}
    for step in function.steps:
        if step.name == "convert_element_type":
            (source,), (result,) = step.inputs, step.outputs
            if source in narrow and narrow[source].aval == result.aval:
                same[result] = narrow[source]
            elif _widens(step):
                narrow[result] = source
    outputs = [same.get(value, value) for value in function.outputs]
    shorter = Function(function.inputs, needed(function.steps, outputs), outputs)
    return replace(traced, function=shorter)


def _widens(step: Step) -> bool:
    before, after = step.inputs[0].aval.dtype, step.outputs[0].aval.dtype
    is_float = jnp.issubdtype(before, jnp.floating)
    return is_float and after in (jnp.float32, jnp.float64) and before.itemsize <= after.itemsize
