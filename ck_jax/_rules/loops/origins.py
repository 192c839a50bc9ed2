"""Follows arrays through slices and reshapes, as long as they are contiguous parts of another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

# Once all derivatives have been taken, these primitives only run their body.
CALLS = ("jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2")

# These primitives keep their operand's elements in order, unless they cast or repeat them.
RELABELS = (
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("convert_element_type", "copy", "name", "pvary", "stop_gradient"),
)


class DynamicAxis(NamedTuple):
    """An axis along which a slice starts at an index, which is clamped to at most `last`."""

    last: int
    stride: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Origin:
    """An array starts in `stack` at the element `offset`, plus each index times its stride."""

    stack: Any
    indices: tuple[Any, ...] = ()
    axes: tuple[DynamicAxis, ...] = field(default=(), metadata={"static": True})
    offset: int = field(default=0, metadata={"static": True})

    def is_part(self, x: Any) -> bool:
        """Returns whether `x`, whose origin this is, is less than the whole stack."""
        return x is not self.stack and x.size != self.stack.size

    def layer(self, size: int) -> Any:
        """Returns the position of the array among the stack's layers of `size` elements each.

        The reader must clamp it to the number of layers. It is None if the array is no such layer.
        """
        distances = self.stack.size, self.offset, *(axis.stride for axis in self.axes)
        if not size or any(distance % size for distance in distances):
            return None
        if self.axes == (DynamicAxis(self.stack.size // size - 1, size),):
            return self.indices[0]  # any arithmetic would cost a launch
        layer: Any = np.int32(self.offset // size)
        for index, (last, stride) in zip(self.indices, self.axes, strict=True):
            clamped = jnp.clip(index, 0, min(last, jnp.iinfo(index.dtype).max))
            layer += clamped.astype(jnp.int32) * (stride // size)
        return layer


def result_origin(eqn: JaxprEqn, origin: Origin, operands: Sequence[Any]) -> Origin | None:
    """Returns the origin of the result of `eqn`, if it has one, given that of its first operand."""
    name = eqn.primitive.name
    if name in RELABELS:
        return origin if _keeps_order(eqn) else None
    if name == "dynamic_slice":
        return _sliced(origin, eqn, operands[1:])
    if name == "slice" and set(eqn.params["strides"] or ()) <= {1}:
        return _sliced(origin, eqn, eqn.params["start_indices"])
    return None


def _keeps_order(eqn: JaxprEqn) -> bool:
    source: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    if (source.size, source.dtype) != (result.size, result.dtype):
        return False
    key = "permutation" if eqn.primitive.name == "transpose" else "dimensions"
    order = eqn.params.get(key) or ()
    moved = [axis for axis in order if source.shape[axis] != 1]
    targets = list(eqn.params.get("broadcast_dimensions", ()))
    return moved == sorted(moved) and targets == sorted(targets)


def _sliced(origin: Origin, eqn: JaxprEqn, starts: Sequence[Any]) -> Origin | None:
    source: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    if not all(isinstance(size, int) for size in (*source.shape, *result.shape)):
        return None
    for axis, (whole, size) in enumerate(zip(source.shape, result.shape, strict=True)):
        if size == whole:
            continue
        if math.prod(result.shape[:axis]) != 1:  # the slice has gaps
            return None
        start, last, stride = starts[axis], whole - size, math.prod(source.shape[axis + 1 :])
        if isinstance(start, jax.core.Tracer):
            axes = (*origin.axes, DynamicAxis(last, stride))
            origin = replace(origin, indices=(*origin.indices, start), axes=axes)
        elif jax.export.is_symbolic_dim(start):
            return None
        else:
            origin = replace(origin, offset=origin.offset + min(max(int(start), 0), last) * stride)
    return origin
