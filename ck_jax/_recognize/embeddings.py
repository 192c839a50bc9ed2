"""Looks rows up in a float32 table before it casts them, where a model casts the whole table first.

The rows' gradients are then added in float32, straight into the table's. That saves the passes that
clear a 16-bit gradient and widen it.
"""

from functools import partial

import jax

from ck_jax._programs.function import Step, Value, size_in_bits
from ck_jax._programs.trace import splice
from ck_jax._recognize.products import before_rounding
from ck_jax._rules.sharding import spans_devices


def gathered_before_cast(gather: Step, makers: dict[Value, Step]) -> list[Step]:
    """Returns the steps for `gather`. On a mesh it stays, or devices would exchange wider rows."""
    (narrow, indices), (rows,) = gather.inputs, gather.outputs
    table = before_rounding(narrow, makers)
    if table is narrow or size_in_bits(rows) > size_in_bits(narrow) or spans_devices(table.aval):
        return [gather]
    return splice(partial(_look_up, gather), [table, indices], [rows])[0]


def _look_up(gather: Step, table: jax.Array, indices: jax.Array) -> list[jax.Array]:
    with gather.source():
        return [y.astype(gather.outputs[0].aval.dtype) for y in gather.bind(table, indices)]
