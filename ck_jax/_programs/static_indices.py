"""Finds the gathers, scatters and dynamic slices whose indices are static, and form a slice.

JAX spells `x.at[..., ::2].set(y)` and its derivative with them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ck_jax._programs.function import Step, Value

# For each dimension of an array, the indices that a step takes, or None for all of them.
Ranges: TypeAlias = list[range | None]

_MOST_INDICES = 2**18


def _broadcast(x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Any, **_: Any) -> Any:
    added = [dim for dim in range(len(shape)) if dim not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, added), shape)


# All that `jax.numpy` does to a static index.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "add": np.add,
    "mul": lambda x, y, **_: x * y,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "convert_element_type": lambda x, **_: x,
    "pvary": lambda x, **_: x,
}


def _evaluated(value: Value, makers: Mapping[Value, Step]) -> np.ndarray | None:
    size, step = value.aval.size, makers.get(value)
    if value.dtype not in ("bool", "int32", "int64") or not isinstance(size, int):
        return None
    if step is None:
        return (
            np.asarray(value.constant) if value.constant is not None and not value.shape else None
        )
    if step.name not in _IN_NUMPY or size > _MOST_INDICES:
        return None
    args = [_evaluated(x, makers) for x in step.inputs]
    if any(x is None for x in args):
        return None
    return np.asarray(_IN_NUMPY[step.name](*args, **step.eqn.params)).astype(value.dtype)


def sliced_ranges(step: Step, makers: Mapping[Value, Step]) -> Ranges | None:
    """The slice of its first input that the step reads or updates, if it is a static one."""
    params, ranges = step.eqn.params, None
    if step.name == "dynamic_slice":
        ranges = _windows(step.inputs[1:], step.outputs[0].shape, makers)
    elif step.name == "dynamic_update_slice":
        ranges = _windows(step.inputs[2:], step.inputs[1].shape, makers)
    elif step.name == "gather":
        ranges = _indexed(step, step.outputs[0].shape, params["dimension_numbers"], makers)
    elif step.name in ("scatter", "scatter-add", "scatter-mul"):
        ranges = _indexed(step, step.inputs[2].shape, params["dimension_numbers"], makers)
    if ranges is None:
        return None
    taken: Ranges = []
    for (start, stride, count), size in zip(ranges, step.inputs[0].shape, strict=True):
        if (start, stride, count) == (0, 1, size):
            taken.append(None)
        elif isinstance(size, int) and isinstance(count, int):
            if not (stride > 0 and 0 <= start <= start + stride * (count - 1) < size):
                return None  # JAX would clamp, fill or drop
            taken.append(range(start, start + stride * count, stride))
        else:
            return None
    return taken


def _windows(
    starts: Sequence[Value], shape: Sequence[Any], makers: Mapping[Value, Step]
) -> list[tuple[int, int, Any]] | None:
    known = [start for x in starts if (start := _evaluated(x, makers)) is not None]
    if len(known) != len(shape):
        return None
    return [(int(start), 1, size) for start, size in zip(known, shape, strict=True)]


def _indexed(
    step: Step, shape: Sequence[Any], numbers: Any, makers: Mapping[Value, Step]
) -> list[tuple[int, int, Any]] | None:
    """The start, stride and count along each dimension, where the elements have `shape`."""
    window_dims, collapsed, indexed, batching, _ = numbers
    indices = _evaluated(step.inputs[1], makers)
    if indices is None or batching or not indices.size or indices.ndim > 2:
        return None
    sizes = (shape[dim] for dim in window_dims)
    dims = range(len(step.inputs[0].shape))
    starts = dict(zip(indexed, indices.reshape(-1, len(indexed))[0].tolist(), strict=True))
    ranges = [(starts.get(dim, 0), 1, 1 if dim in collapsed else next(sizes)) for dim in dims]
    if indices.size == len(indexed):
        return ranges
    # Evenly spaced indices, along a dimension that stays in its place.
    dim, strides = indexed[0], set(np.diff(indices[:, 0]).tolist())
    place = sum(earlier not in collapsed for earlier in range(dim))
    if len(indexed) > 1 or len(strides) > 1 or dim not in collapsed or place in window_dims:
        return None
    ranges[dim] = (starts[dim], strides.pop(), len(indices))
    return ranges
