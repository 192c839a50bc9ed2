"""Replaces a row's mean and variance by the markers for moments.

Kernels take both in one pass over memory, and their backward needs one round of sums. Only an exact
match is replaced: the same array, axes and count, and no `stop_gradient` on the way.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._programs import dtypes, markers, shards, steps
from ck_jax._programs.function import Function, Step, Value, size_in_bits
from ck_jax._programs.space import Parts, Space, joined, parts_of, regroup
from ck_jax._recognize.editor import FLOATS, Editor, is_float_cast, operand_parts

_FOLDED: dict[str, Callable[..., Any]] = {
    "convert_element_type": operator.pos,
    "pvary": operator.pos,
    "sub": operator.sub,
    "gt": operator.gt,
}


def factors(value: Value, editor: Editor) -> list[Value]:
    """Returns the two values of one shape whose product is `value`, or none."""
    step = editor.maker(value)
    if step is None or not step.inputs:
        return []
    first, last = step.inputs[0], step.inputs[-1]
    if is_float_cast(step):
        return factors(first, editor)
    is_square = step.name == "square" or (step.name == "pow" and scalar(last, editor) == 2)
    if is_square or (step.name == "integer_pow" and step.eqn.params["y"] == 2):
        return [first, first] if first.shape == value.shape else []
    return [first, last] if step.name == "mul" and first.shape == last.shape else []


def scalar(value: Value, editor: Editor) -> float | None:
    """Returns the number that `value` is, if it follows from literals as a count does."""
    if value.shape or value.dtype not in (*FLOATS, "int32", "int64", "bool"):
        return None
    number, step = value.constant, editor.maker(value)
    if step and step.name in _FOLDED:
        operands = [scalar(operand, editor) for operand in step.inputs]
        number = None if None in operands else _FOLDED[step.name](*operands)
    if number is None or isinstance(number, jax.Array):
        return None
    return float(np.asarray(number).astype(value.aval.dtype))


def unwidened(value: Value, editor: Editor) -> Value:
    """Returns the same elements in the same order, before any reshape and widening cast."""
    while (step := editor.maker(value)) and (steps.is_reshape(step) or _widens(step)):
        value = step.inputs[0]
    return value


def _widens(step: Step) -> bool:
    if not is_float_cast(step):
        return False
    before, after = step.inputs[0], step.outputs[0]
    return before.dtype == after.dtype or size_in_bits(before) < size_in_bits(after)


def with_moments(
    function: Function, x: Value, total: Value, space: Space
) -> tuple[Function, list[Value]]:
    """Returns the function with the moments of `x`, and those, if `total` goes into its variance.

    `total` is a sum of squares over the rows of `space`.
    """
    editor = Editor(function)
    matcher = _Matcher(editor, x, total, space)
    candidates = [step for step in function.steps if matcher.is_per_row(step)]
    ways = {step: way for step in candidates if (way := matcher.from_moments(step))}
    types = {value.dtype for value in (x, *(step.outputs[0] for step in ways))}
    would_narrow = "float64" in types and total.dtype != "float64"
    if would_narrow or all(way is _as_mean for way in ways.values()):
        return function, []
    first, wide = next(iter(ways)), dtypes.accumulate_type(total.dtype)
    rows = editor.add(first, lambda x: shards.reshape(x.astype(wide), space.shape), x)
    mean = editor.add(first, lambda x: markers.keep(markers.rounded_mean(x, space.row)), rows)
    variance = editor.add(first, lambda *xs: markers.keep(_variance(space.row, *xs)), rows, mean)
    for step, way in ways.items():
        editor.replace(step, way, mean, variance)
    return editor.edited(), [mean, variance]


@dataclass(frozen=True)
class _Matcher:
    """Finds the steps that compute the mean or the variance of the rows of `x`."""

    editor: Editor
    x: Value
    total: Value
    space: Space

    @cached_property
    def rows(self) -> Parts:
        return self.space.uncut(set(self.space.axes).difference(self.space.row))

    def is_per_row(self, step: Step) -> bool:
        return len(step.outputs) == 1 and regroup(self.rows, step.outputs[0].shape) is not None

    def from_moments(self, step: Step) -> Callable[[jax.Array, jax.Array], jax.Array] | None:
        """Returns the step's result as a function of the mean and the variance, if it is one."""
        result = step.outputs[0]
        if step.name in ("div", "mul") and self._is_mean(result, self.rows):
            return _as_mean
        if result is self.total and self._is_centred_square(step.inputs[0]):
            return lambda _, variance: variance * float(self.space.size(self.space.row))
        return _as_variance if self._is_variance(result) else None

    def _is_variance(self, value: Value) -> bool:
        """Whether `value` is the biased variance, maybe behind a guard that changes nothing."""
        step = self.editor.maker(value)
        if step is None:
            return False
        if step.name == "max":
            others = [v for v in step.inputs if scalar(v, self.editor) != 0]
            return len(others) == 1 and self._is_variance(others[0])
        if step.name == "select_n":  # `jnp.var` gives NaN unless its count is positive
            choice, *cases = step.inputs
            is_second = len(cases) == 2 and scalar(choice, self.editor) == 1
            return is_second and self._is_variance(cases[1])
        if step.name == "sub":
            return self._is_one_pass_variance(step)
        squares = self._averaged(value, self.rows)
        return squares is not None and self._is_centred_square(squares)

    def _is_centred_square(self, value: Value) -> bool:
        both = factors(value, self.editor)
        return bool(both) and all(map(self._is_centred, both))

    def _is_one_pass_variance(self, step: Step) -> bool:
        """Whether the subtraction is `mean(x * x) - mean(x) ** 2`."""
        squares = self._averaged(step.inputs[0], self.rows)
        elements = factors(squares, self.editor) if squares else []
        means = factors(step.inputs[1], self.editor)
        return (
            bool(elements and means)
            and all(map(self._is_x, elements))
            and all(self._is_mean(value, self.rows) for value in means)
        )

    def _is_x(self, value: Value) -> bool:
        return unwidened(value, self.editor) is self.x

    def _is_centred(self, value: Value) -> bool:
        step = self.editor.maker(unwidened(value, self.editor))
        if step is None or step.name != "sub" or not self._is_x(step.inputs[0]):
            return False
        parts = operand_parts(step, step.inputs[1], self.space.uncut(self.space.axes))
        return self._is_mean(step.inputs[1], parts)

    def _is_mean(self, value: Value, parts: Parts | None) -> bool:
        terms = self._averaged(value, parts)
        return terms is not None and self._is_x(terms)

    def _averaged(self, value: Value, parts: Parts | None) -> Value | None:
        """Returns the array whose rows' means `value` holds, each at its own row of `parts`."""
        weight = 1.0
        while (step := self.editor.maker(value)) and parts is not None:
            if step.name == "reduce_sum":
                error = abs(weight * self.space.size(self.space.row) - 1)
                is_mean = error <= jnp.finfo(dtypes.accumulate_type(self.total.dtype)).eps / 2
                return step.inputs[0] if is_mean and self._sums_rows(step, parts) else None
            numbers = [scalar(v, self.editor) for v in step.inputs]
            if step.name == "div" and numbers[1]:
                value, weight = step.inputs[0], weight / numbers[1]
            elif step.name == "mul" and numbers.count(None) == 1:
                value = step.inputs[numbers.index(None)]
                weight *= numbers[0] or numbers[1] or 0
            elif steps.is_reshape(step) or steps.is_broadcast(step) or is_float_cast(step):
                value = step.inputs[0]
            else:
                return None
            parts = operand_parts(step, value, parts)
        return None

    def _sums_rows(self, step: Step, parts: Parts) -> bool:
        layout = regroup(self.space.uncut(self.space.axes), step.inputs[0].shape)
        if layout is None or not dtypes.is_float(step.outputs[0].dtype):
            return False
        left = parts_of(g for dim, g in enumerate(layout) if dim not in step.eqn.params["axes"])
        return joined(left) == joined(parts) == self.rows


def _as_mean(mean: jax.Array, variance: jax.Array) -> jax.Array:
    return mean


def _as_variance(mean: jax.Array, variance: jax.Array) -> jax.Array:
    return variance


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _variance(row: tuple[int, ...], x: jax.Array, mean: jax.Array) -> jax.Array:
    return markers.variance(x, mean, markers.mean_residual(x, mean, row), row)


@_variance.defjvp
def _(row: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Centres `x` as the original does, so that the backward needs no residual of the mean."""
    (x, mean), t = primals, tangents[0]
    slope = 2 / markers.row_size(x, row)
    return _variance(row, x, mean), ((x - mean) * t).sum(row, keepdims=True) * slope
