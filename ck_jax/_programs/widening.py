"""Rewrites around the casts that widen an op's arguments, which would otherwise cost a copy."""

from collections.abc import Collection
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._programs import dtypes, steps
from ck_jax._programs.function import Function, Step, Value, needed, renamed
from ck_jax._programs.trace import splice


def without_round_trips(function: Function) -> Function:
    """The same function, in which a value that was widened and rounded back is read as it was.

    The gradient of a residual connection is such a value, and so is a bare product's cotangent.
    """
    narrow: dict[Value, Value] = {}  # what each exactly widened value came from
    same: dict[Value, Value] = {}
    extended = []
    for step in function.steps:
        extended.append(step)
        if (steps.keeps_order(step) or step.name == "transpose") and step.inputs[0] in narrow:
            extended.append(_on_narrow(step, narrow[step.inputs[0]]))
            narrow[step.outputs[0]] = extended[-1].outputs[0]
        elif step.name == "convert_element_type":
            (source,), (result,) = step.inputs, step.outputs
            if source in narrow and narrow[source].aval == result.aval:
                same[result] = same.get(narrow[source], narrow[source])
            elif _widens(step):
                narrow[result] = source
    outputs = [same.get(value, value) for value in function.outputs]
    kept = renamed((step for step in extended if same.keys().isdisjoint(step.outputs)), same)
    return Function(function.inputs, needed(kept, outputs), outputs)


def reshaping_first(function: Function, arguments: Collection[Value]) -> Function:
    """The same function, in which these arguments are reshaped before they are widened.

    A reshape that a kernel cannot follow is free in XLA, but a cast ahead of it is not.
    """
    narrow = set(arguments)
    casts: dict[Value, Step] = {}  # by their results
    reordered = []
    for step in function.steps:
        if steps.is_reshape(step) and step.inputs[0] in casts and not steps.can_sink(step):
            cast = casts[step.inputs[0]]
            reordered.append(_on_narrow(step, cast.inputs[0]))
            (reshaped,) = reordered[-1].outputs
            narrow.add(reshaped)
            step = Step(cast.eqn, [reshaped], step.outputs)
        if _widens(step) and step.inputs[0] in narrow and not step.eqn.params.get("sharding"):
            casts[step.outputs[0]] = step
        reordered.append(step)
    return replace(function, steps=needed(reordered, function.outputs))


def with_wide_scatters(function: Function) -> Function:
    """The same function, in which the gradient of a 16-bit table is summed in float32.

    In its own type, a sum of ones would stop at 256 or 2048.
    """

    def widened(step: Step) -> list[Step]:
        if step.name != "scatter-add" or step.outputs[0].dtype not in dtypes.HALVES:
            return [step]
        params = step.eqn.params
        options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}

        def add(table: jax.Array, indices: jax.Array, terms: jax.Array) -> list[jax.Array]:
            wide = table.astype(jnp.float32), indices, terms.astype(jnp.float32)
            total = lax.scatter_add(*wide, params["dimension_numbers"], **options)
            return [total.astype(table.dtype)]

        return splice(add, step.inputs, step.outputs)[0]

    return replace(function, steps=[new for step in function.steps for new in widened(step)])


def _on_narrow(move: Step, source: Value) -> Step:
    """The step `move`, on the value from which its input was widened."""
    return Step(move.eqn, [source], [Value(move.outputs[0].aval.update(dtype=source.aval.dtype))])


def _widens(step: Step) -> bool:
    if step.name != "convert_element_type":
        return False
    before, after = step.inputs[0].aval.dtype, step.outputs[0].aval.dtype
    is_wide = step.outputs[0].dtype in ("float32", "float64")
    return is_wide and jnp.issubdtype(before, jnp.floating) and before.itemsize <= after.itemsize
