"""What each kind of step does to layouts: the knowledge that splitting and flattening share."""

import itertools
import operator
from collections.abc import Sequence

import jax.numpy as jnp

from ck_jax._programs import dtypes, elementwise, moves
from ck_jax._programs.function import Step, Value
from ck_jax._programs.space import (
    Layout,
    Parts,
    Space,
    is_ordered,
    joined,
    ordered,
    parts_of,
    regroup,
)

IDENTITIES = frozenset({"copy", "stop_gradient", "pvary", "reshard", "name", "ck_keep"})
_ARRANGING = IDENTITIES | {"transpose"}
REDUCTIONS = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "ck_sum_exp": "sum_exp",
    "ck_mean": "mean",
    "ck_rounded_mean": "rounded_mean",
    "ck_mean_residual": "mean_residual",
    "ck_variance": "variance",
}
MAX_BLOCK = 1024  # a block maximum is taken within one thread block


def is_loadable(value: Value) -> bool:
    """Whether a kernel can read it. int4 shares bytes, and is widened by XLA first."""
    return value.dtype in dtypes.CPP_TYPES and value.dtype != "int4"


def is_reshape(step: Step) -> bool:
    if step.name == "reshape":
        return step.eqn.params.get("dimensions") is None  # or it transposes first
    return step.name == "squeeze"


def keeps_order(step: Step) -> bool:
    """Whether the step is a reshape, or only adds axes of size 1."""
    is_expansion = is_broadcast(step) and step.inputs[0].aval.size == step.outputs[0].aval.size
    return is_reshape(step) or is_expansion


def is_pointwise(step: Step) -> bool:
    if step.name not in IDENTITIES and elementwise.translate(step.eqn) is None:
        return False
    return dtypes.CPP_TYPES.keys() >= {value.dtype for value in (*step.inputs, *step.outputs)}


def is_broadcast(step: Step) -> bool:
    if step.name != "broadcast_in_dim":
        return False
    dims = list(step.eqn.params["broadcast_dimensions"])
    return dims == sorted(dims)


def only_arranges(step: Step) -> bool:
    """Whether the step changes a value's layout, and so is no operation in a kernel."""
    return step.name in _ARRANGING or is_reshape(step) or is_broadcast(step)


def has_tangent(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and jnp.issubdtype(value.aval.dtype, jnp.inexact)


def passes_tangents(step: Step) -> bool:
    return step.name != "stop_gradient" and any(map(has_tangent, step.outputs))


def reduced_parts(step: Step, layout: Layout) -> Parts:
    return joined(ordered(parts_of(layout[dim] for dim in step.eqn.params["axes"])))


def can_sink(step: Step) -> bool:
    """Whether the step can be computed element by element, in whatever layout is asked of it."""
    if step.eqn.effects or not all(map(is_loadable, (*step.inputs, *step.outputs))):
        return False
    if step.body is not None:
        return all(map(can_sink, step.body))
    if step.name in moves.KINDS or step.eqn.params.get("sinks"):
        return True
    if is_reshape(step):  # if it only splits dimensions
        before, after = (
            set(itertools.accumulate(value.shape, operator.mul, initial=1))
            for value in (step.inputs[0], step.outputs[0])
        )
        return before <= after
    return is_broadcast(step) or is_pointwise(step)


def is_free(step: Step) -> bool:
    """Whether the step computes nothing, so that leaving it to XLA is no failure."""
    if step.body is not None:
        return all(map(is_free, step.body))
    if step.name == "convert_element_type":  # which may only drop a weak type
        return step.inputs[0].dtype == step.outputs[0].dtype
    return step.name in IDENTITIES or is_reshape(step) or is_broadcast(step)


def layout_after(step: Step, given: Sequence[Layout | None], space: Space) -> Layout | None:
    """The layout of the step's output, from those of its inputs that have one; None if it has none.

    A reduction gets a layout whatever its axes: the caller knows which ones can fuse.
    """
    shape = step.outputs[0].shape
    first = given[0] if given else None
    if is_pointwise(step):
        known = [layout for layout in given if layout]
        choices = [{layout[dim] for layout in known} - {()} for dim in range(len(shape))]
        if any(len(choice) > 1 for choice in choices):
            return None
        layout = space.complete(shape, tuple(next(iter(choice), ()) for choice in choices))
        return _unless_overlapping(layout)
    if is_broadcast(step):
        placed = dict(zip(step.eqn.params["broadcast_dimensions"], first or (), strict=False))
        known_dims = tuple(placed.get(dim, ()) for dim in range(len(shape)))
        return _unless_overlapping(space.complete(shape, known_dims))
    if step.name == moves.TAKE and first is None and given[1] is not None:
        offsets, batch = step.eqn.params["dimension_numbers"].offset_dims, iter(given[1])
        known_dims = tuple(() if dim in offsets else next(batch) for dim in range(len(shape)))
        return _unless_overlapping(space.complete(shape, known_dims))
    if first is None:
        return space.filling(shape) if can_sink(step) else None
    if is_reshape(step):
        return regroup(parts_of(first), shape)
    if step.name == "transpose":
        return tuple(first[dim] for dim in step.eqn.params["permutation"])
    if step.name in REDUCTIONS and dtypes.is_float(step.outputs[0].dtype):
        gone = {dim % len(first) for dim in step.eqn.params["axes"]}
        return regroup(parts_of(g for dim, g in enumerate(first) if dim not in gone), shape)
    if step.name == "ck_block_max" and _blocks_fuse(step.eqn.params["block"], first, space):
        return first
    return None


def _unless_overlapping(layout: Layout | None) -> Layout | None:
    """An array has one element for each index only if its dimensions run over different parts."""
    parts = parts_of(layout or ())
    return layout if is_ordered(parts) or is_ordered(ordered(parts)) else None


def ends_with_last_axis(layout: Layout, space: Space) -> bool:
    """Whether the array's last dimension is the space's."""
    return bool(layout[-1]) and layout[-1] == space.uncut([-1])


def _blocks_fuse(block: int, layout: Layout, space: Space) -> bool:
    """Whether each block lies with a power of two of neighbouring threads."""
    width = space.shape[-1]
    whole_rows = space.row == tuple(range(-len(space.row), 0))
    return (
        ends_with_last_axis(layout, space)
        and whole_rows
        and (space.row == (-1,) or (-1 in space.row and width % block == 0))
        and block <= MAX_BLOCK
        and block.bit_count() == 1
    )
