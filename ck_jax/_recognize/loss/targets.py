"""Recognizes what meets the logits: labels, as a gather or a one-hot, and a number for each row."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._ops.loss.pointwise import separated
from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value, ancestors, free_values


class Source(NamedTuple):
    """A value before any broadcasts, and for each of its axes the axis that it becomes."""

    value: Value
    dims: tuple[int, ...]

    def spread(self, shape: Sequence[int], x: jax.Array) -> jax.Array:
        """Returns the value's array `x`, broadcast to `shape`."""
        return lax.broadcast_in_dim(x, shape, self.dims)


def _source(value: Value, makers: Mapping[Value, Step]) -> Source:
    step = makers.get(value)
    if step is None or not (steps.is_broadcast(step) or step.name == "pvary"):
        return Source(value, tuple(range(len(value.shape))))
    source, dims = _source(step.inputs[0], makers)
    placed = step.eqn.params.get("broadcast_dimensions", range(len(value.shape)))
    return Source(source, tuple(placed[dim] for dim in dims))


def row_constant(value: Value, makers: Mapping[Value, Step]) -> Source | None:
    """Returns the source of `value`, if that is the same for all classes of a row."""
    source = _source(value, makers)
    spans_classes = source.dims[-1:] == (len(value.shape) - 1,) and source.value.shape[-1] != 1
    return None if spans_classes else source


def is_zero(value: Value, makers: Mapping[Value, Step]) -> bool:
    value = _source(value, makers).value
    if (step := makers.get(value)) and step.name == "convert_element_type":
        return is_zero(step.inputs[0], makers)
    return value.constant is not None and not value.shape and bool(value.constant == 0)


def _is_position(value: Value, axis: int, size: int, makers: Mapping[Value, Step]) -> bool:
    """Whether `value` is the position along `axis`, in a type that holds `size` of them."""
    source, dims = _source(value, makers)
    step = makers.get(source)
    if step is None or step.name != "iota" or not jnp.issubdtype(source.aval.dtype, jnp.integer):
        return False
    own = step.eqn.params["dimension"]
    fits = size - 1 <= jnp.iinfo(source.dtype).max
    return fits and (dims[own], source.shape[own]) == (axis, size)


def one_hot_target(
    function: Function, target: Value, makers: Mapping[Value, Step]
) -> tuple[Function, Function, Source] | None:
    """Returns the target as a function of `class == label`, that for its leaves, and the labels."""
    if not target.shape:
        return None
    axis, classes = len(target.shape) - 1, target.shape[-1]
    body = ancestors(function.steps, [target])
    for step in (s for s in body if s.name == "eq" and s.outputs[0].shape == target.shape):
        for positions, labels in (step.inputs, step.inputs[::-1]):
            source = row_constant(labels, makers)
            if source is None or not _is_position(positions, axis, classes, makers):
                continue
            parts = separated(Function((), body, [target]), step.outputs[0])
            if parts and all(leaf.shape[-1:] in ((), (1,)) for leaf in parts[1].outputs):
                return parts[0].function, parts[1], source
    return None


def gathered_labels(gather: Step, makers: Mapping[Value, Step]) -> Value | None:
    """Returns the labels, in the order of the tokens, if the gather takes a class from each row."""
    (logits, indices), params = gather.inputs, gather.eqn.params
    numbers, tokens = params["dimension_numbers"], logits.shape[:-1]
    spanned = [axis for axis, size in enumerate(tokens) if size != 1]
    if set(params["slice_sizes"]) != {1} or math.prod(indices.shape[:-1]) != math.prod(tokens):
        return None
    if [*numbers.start_index_map] == [len(tokens)]:
        pairs = sorted(
            zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        )
        return indices if [axis for _, axis in pairs if axis in spanned] == spanned else None
    joined = makers.get(indices)
    if [*numbers.start_index_map] != [*range(len(logits.shape))] or not joined:
        return None
    if joined.name != "concatenate" or len(joined.inputs) != len(logits.shape):
        return None
    *rows, labels = joined.inputs
    body = ancestors(dict.fromkeys(makers.values()), rows)
    if free_values(body, rows) or any(step.eqn.effects for step in body):
        return None
    with jax.ensure_compile_time_eval():
        given = np.reshape(Function((), body, rows)(), (len(rows), *tokens))
    return labels if np.array_equal(given, np.indices(tokens)) else None
