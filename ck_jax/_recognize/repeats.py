"""Merges equal steps that libraries repeat for each use of a value.

Those are widening casts, reshapes, pads, and the tables of positions that Q and K each make.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._programs import dtypes, steps
from ck_jax._programs.function import Function, Step, Value, dependents, renamed

_MERGED = ("convert_element_type", "reshape", "squeeze", "transpose", "pad")


def without_repeats(function: Function) -> Function:
    """Returns the same function, in which steps that share an input visibly do."""
    first: dict[Any, Value] = {}
    same: dict[Value, Value] = {}
    kept = []
    floats = [x for x in function.inputs if jnp.issubdtype(x.aval.dtype, jnp.inexact)]
    differentiated = dependents(function, floats)
    for step in function.steps:
        (step,) = [step] if same.keys().isdisjoint(step.inputs) else renamed([step], same)
        is_table = differentiated.isdisjoint(step.outputs) and _may_make_a_table(step)
        if is_table or (step.name in _MERGED and not _narrows(step)):
            key = (step.name, *map(_identity, step.inputs), *step.eqn.params.items())
            if first.setdefault(key, step.outputs[0]) is not step.outputs[0]:
                same[step.outputs[0]] = first[key]
                continue
        kept.append(step)
    return replace(function, steps=kept, outputs=[same.get(v, v) for v in function.outputs])


def _may_make_a_table(step: Step) -> bool:
    is_simple = step.name in ("iota", "concatenate") or steps.is_pointwise(step)
    is_simple = is_simple or steps.only_arranges(step)
    return is_simple and step.name != "name" and len(step.outputs) == 1


def _identity(value: Value) -> Any:
    """Each use of a literal is a value of its own."""
    if value.constant is None or value.shape or isinstance(value.constant, jax.Array):
        return value
    return value.aval, np.asarray(value.constant).tobytes()


def _narrows(step: Step) -> bool:
    """Whether the step rounds. Merged, such casts would add their cotangents in the narrow type."""
    (x, *_), (y,) = step.inputs, step.outputs
    if not all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in (x, y)):
        return False
    return x.dtype != y.dtype and dtypes.bits(y.dtype) <= dtypes.bits(x.dtype)
