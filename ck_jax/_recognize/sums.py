"""Merges the sums of a batch norm under `vmap`: over each example, then over the mapped axis."""

from collections.abc import Callable
from functools import partial
from numbers import Integral

import jax
import numpy as np
from jax import lax

from ck_jax._programs.function import Function, Step, Value
from ck_jax._recognize.editor import Editor

_WIDE = ("float32", "float64")


def unstacked(function: Function) -> Function:
    """Returns the same function, with no stack of arrays that are only averaged and taken apart.

    Flax stacks its two moments, so that one `pmean` serves both.
    """
    editor = Editor(function)
    for step in (step for step in function.steps if step.name == "slice"):
        value, divisors = _before_divisions(step.inputs[0], editor.maker)
        total = editor.maker(value)
        if total is None or not _is_sum(total) or tuple(total.eqn.params["axes"]) != (0,):
            continue
        parts, starts = (
            _stacked_along_axis_1(total.inputs[0], editor),
            step.eqn.params["start_indices"],
        )
        if not parts or not all(_is_average(part, editor) for part in parts):
            continue
        if step.outputs[0].shape == (1, *value.shape[1:]) and isinstance(starts[0], Integral):
            own = editor.add(step, partial(lax.reduce_sum, axes=(0,)), parts[int(starts[0])])
            editor.replace(step, _divided, own, *divisors)
    return editor.edited()


def _is_average(value: Value, editor: Editor) -> bool:
    step = editor.maker(_before_divisions(value, editor.maker)[0])
    return step is not None and step.name == "reduce_sum" and value.dtype in _WIDE


def _stacked_along_axis_1(value: Value, editor: Editor) -> list[Value]:
    """Returns the arrays that `value` holds along its axis 1, if it is a stack of them."""
    step, axis = editor.maker(value), 1
    if step and step.name == "transpose":
        is_swap = tuple(step.eqn.params["permutation"]) == (1, 0, *range(2, len(value.shape)))
        step, axis = editor.maker(step.inputs[0]) if is_swap else None, 0
    return step.inputs if step and step.name == "stack" and step.eqn.params["axis"] == axis else []


def merged(function: Function) -> tuple[Function, dict[Value, Step]]:
    """Returns the same function, and for each merged sum the inner step that it stands for."""
    editor, origins = Editor(function), {}
    for outer in filter(_is_sum, function.steps):
        value, divisors = _before_divisions(outer.inputs[0], partial(_sole_maker, editor=editor))
        inner = _sole_maker(value, editor)
        if inner is None or inner.name != "reduce_sum" or value.dtype not in _WIDE:
            continue
        (terms,), summed = inner.inputs, inner.eqn.params["axes"]
        rest = [axis for axis in range(len(terms.shape)) if axis not in summed]
        axes = tuple(sorted([*summed, *(rest[axis] for axis in outer.eqn.params["axes"])]))
        total = editor.add(outer, partial(lax.reduce_sum, axes=axes), terms)
        editor.replace(outer, _divided, total, *divisors)
        origins[total] = inner
    return editor.edited(), origins


def _is_sum(step: Step) -> bool:
    """Whether the step sums over axes of its array. `vmap` turns a `psum` of its own into that."""
    is_sum = step.name in ("reduce_sum", "psum") and len(step.inputs) == 1
    return is_sum and all(isinstance(axis, Integral) for axis in step.eqn.params["axes"])


def _sole_maker(value: Value, editor: Editor) -> Step | None:
    is_sole = editor.readers[value] == 1 and value not in editor.function.outputs
    return editor.maker(value) if is_sole else None


def _before_divisions(
    value: Value, maker: Callable[[Value], Step | None]
) -> tuple[Value, list[Value]]:
    """Returns the array that gives `value` when it is divided by counts, and those counts."""
    divisors = []
    while value.dtype in _WIDE and (step := maker(value)) and _divides_by_count(step):
        value, divisor = step.inputs
        divisors.append(divisor)
    return value, divisors


def _divides_by_count(step: Step) -> bool:
    divisor = step.inputs[1] if step.name == "div" else None
    if divisor is None or divisor.constant is None or divisor.shape:
        return False
    return bool(np.asarray(divisor.constant) >= 1)


def _divided(total: jax.Array, *divisors: jax.Array) -> jax.Array:
    for divisor in divisors:
        total = total / divisor
    return total
