"""A gather as a kernel runs it: one index into the table's leading dimensions, taken together.

The table's last dimensions stay axes of the space where they can, so that `bias[expert_of_row]`
costs one index for each row, and is then read in vectors.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence

import jax.numpy as jnp
from jax import lax

from ck_jax._programs import access
from ck_jax._programs.access import Access
from ck_jax._programs.coordinates import View
from ck_jax._programs.function import Step, Value
from ck_jax._programs.nodes import Nodes
from ck_jax._programs.program import Node
from ck_jax._programs.region import Frame, NoKernelError
from ck_jax._programs.shards import entries
from ck_jax._programs.space import Layout, Parts
from ck_jax._programs.steps import IDENTITIES


def stored_table(table: Value, makers: Mapping[Value, Step]) -> tuple[Value, list[str]]:
    """The array that a kernel reads for `table`, and the types to which it then casts, in order."""
    dtypes: list[str] = []
    while table in makers and makers[table].name in (*IDENTITIES, "convert_element_type"):
        dtypes.insert(0, table.dtype)
        (table,) = makers[table].inputs
    return table, dtypes


def look_up(
    nodes: Nodes,
    step: Step,
    view: View,
    views: Collection[View],
    components: Sequence[int],
    makers: Mapping[Value, Step],
) -> int:
    """The node for a TAKE step in `view`, given the nodes of its indices' components.

    `views` are all those in which the step is needed, which may share a read.
    """
    table, dtypes = stored_table(step.inputs[0], makers)
    if table in makers:
        raise NoKernelError("the table is computed in the kernel")
    params, numbers = step.eqn.params, step.eqn.params["dimension_numbers"]
    if any(entries(table.aval)[dim] for dim in numbers.start_index_map):
        raise NoKernelError("each device has only a part of the table")
    starts = dict(zip(numbers.start_index_map, components, strict=True))
    lasts = [n - size for n, size in zip(table.shape, params["slice_sizes"], strict=True)]
    layout = _offsets(step, view)

    leading = max((dim + 1 for dim, last in enumerate(lasts) if last), default=0)
    while not (row := _rows(step, views, leading, nodes.frame).get(view)):
        leading += 1
    digits = []
    for dim in range(leading):
        digit = nodes.position(layout[dim])
        if dim in starts:
            start = starts[dim]
            is_clamped_by_gather = leading == 1 and not layout[dim]
            if not (is_clamped_by_gather and jnp.can_cast(nodes.dtype(start), jnp.int32)):
                start = _clamped(nodes, start, lasts[dim])
            start = nodes.cast(start, "int32")
            digit = nodes.add(Node("add", "int32", (digit, start))) if layout[dim] else start
        digits.append((digit, table.shape[dim]))
    shape, axis = list(row.arrangement.shape), min(row.axes, default=0) - 1
    shape[axis] = math.prod(table.shape[:leading])
    rows = row._replace(arrangement=row.arrangement._replace(shape=tuple(shape)))
    element = nodes.mapped(table, rows, (nodes.flat_index(digits), axis))
    value = functools.reduce(nodes.cast, dtypes, element)

    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = nodes.constant(params["fill_value"], nodes.dtype(value))
        for dim, start in starts.items():
            is_valid = nodes.add(Node("eq", "bool", (start, _clamped(nodes, start, lasts[dim]))))
            value = nodes.add(Node("select_n", nodes.dtype(value), (is_valid, fill, value)))
    return value


def _offsets(step: Step, view: View) -> Layout:
    """For each dimension of the table, the parts over which the output runs along it."""
    numbers = step.eqn.params["dimension_numbers"]
    batch = [group for dim, group in enumerate(view.layout) if dim not in numbers.offset_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    known: dict[int, Parts] = {dim: batch[of_indices] for dim, of_indices in pairs}
    known |= dict.fromkeys(numbers.collapsed_slice_dims, ())
    offsets = (view.layout[dim] for dim in numbers.offset_dims)
    dims = range(len(step.inputs[0].shape))
    return tuple(known[dim] if dim in known else next(offsets) for dim in dims)


def _rows(step: Step, views: Collection[View], leading: int, frame: Frame) -> dict[View, Access]:
    """How to read the table past its `leading` dimensions, where that leaves the index an axis."""
    rows = tuple(view._replace(layout=_offsets(step, view)[leading:]) for view in views)
    try:
        reads = zip(views, access.reads(rows, frame), strict=True)
    except NoKernelError:
        return {}
    first = -2 if frame.is_gemm else -len(frame.space.shape)
    return {
        view: row
        for view, row in reads
        if row and not row.arrangement.order and min(row.axes, default=0) > first
    }


def _clamped(nodes: Nodes, index: int, last: int) -> int:
    """The index, clamped in its own type."""
    last = min(last, int(jnp.iinfo(nodes.dtype(index)).max))
    return nodes.integer("minimum", nodes.integer("maximum", index, 0), last)
