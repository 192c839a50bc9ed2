"""Keeps the rows that have no expert out of the gradients of what an activation closes over.

Those rows have accumulators of 0 and cotangents of 0. If the activation's slope at 0 is not finite,
their product is NaN, and a sum over all rows would take it in.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._programs.dtypes import is_float
from ck_jax._programs.function import Step, dependents
from ck_jax._programs.trace import trace


def activated(
    activation: Callable[..., Any],
    products: Sequence[jax.Array],
    has_expert: jax.Array,
    first_row: Callable[[], Sequence[jax.Array]],
) -> Any:
    """Returns `activation(*products)` in the rows that have an expert, which come first.

    If it closes over anything that may have a gradient, it sees `first_row()` in the other rows.
    Their slopes are then finite, unless the true gradient is not.
    """
    traced = trace(activation, *products)
    function, count = traced.function, len(products)
    captured = zip(function.inputs[count:], traced.captured, strict=True)
    parameters = [v for v, x in captured if isinstance(x, jax.core.Tracer) and is_float(v.dtype)]
    if not parameters:
        return jax.tree.unflatten(traced.tree, traced(*products))

    stand_ins = zip(products, lax.stop_gradient(first_row()), strict=True)
    products = [jnp.where(has_expert[:, None], y, row) for y, row in stand_ins]
    of_rows = dependents(function, function.inputs[:count])
    shared = dependents(function, parameters) - of_rows
    has_any = has_expert[:1].any()

    def meeting(step: Step, *args: Any) -> Sequence[Any]:
        """Runs a step in which rows meet parameters. No gradient passes if no row has an expert."""
        operands = zip(step.inputs, args, strict=True)
        return step(*(_frozen_unless(has_any, x) if v in shared else x for v, x in operands))

    steps = (step for step in function.steps if not of_rows.isdisjoint(step.inputs))
    meetings = {step: partial(meeting, step) for step in steps}
    results = function(*products, *traced.captured, replacing=meetings)
    return jax.tree.unflatten(traced.tree, results)


def _frozen_unless(condition: jax.Array, x: jax.Array) -> jax.Array:
    own, wanted = (jax.typeof(y).manual_axis_type.varying for y in (x, condition))
    # Under `shard_map`, the step was traced for this type of operand.
    return jnp.where(condition, x, lax.stop_gradient(x)) if wanted <= own else x
