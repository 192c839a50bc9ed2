"""Rearranges the arithmetic between a norm's statistics and its elements, for a rows kernel.

Libraries repeat a statistic along the channels before they take its root, or divide each element by
it. Here all that depends on the row alone is computed once for it, and kept for the backward. All
else is computed for each element, so that the backward sums over whole rows only.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._programs import dtypes, markers, shards, steps
from ck_jax._programs.function import Function, Step, Value, dependents
from ck_jax._programs.space import Parts, Space, joined, regroup
from ck_jax._recognize.editor import FLOATS, Editor, is_elementwise, is_float_cast, operand_parts
from ck_jax._recognize.moments import scalar

# These mean the same in any float type, and broadcast their operands.
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "max", "min", "stop_gradient"}
_ARITHMETIC |= {"sqrt", "rsqrt", "pow", "integer_pow", "square"}


def applied_by_rows(function: Function, x: Value, sums: Sequence[Value], space: Space) -> Function:
    """Returns the same function. `sums` are reductions of `x` over the rows of `space`."""
    elements = dependents(function, [x], is_elementwise)
    statistics = dependents(function, sums, is_elementwise) - elements
    editor, everything = Editor(function), space.uncut(space.axes)
    builder = _Builder(editor, space, statistics, kept=set(sums))
    for step in filter(_is_arithmetic, function.steps):
        meets = not (statistics.isdisjoint(step.inputs) or elements.isdisjoint(step.inputs))
        fills = meets and regroup(everything, step.outputs[0].shape) is not None
        if fills and (result := builder.result(step, everything, at=step)):
            editor.replace(step, lambda y: y, result)
    return editor.edited()


def _is_arithmetic(step: Step) -> bool:
    if step.name not in _ARITHMETIC or step.eqn.params.get("out_dtype"):
        return False
    return all(value.dtype in FLOATS for value in (*step.inputs, *step.outputs))


class _Builder:
    """Computes values again, with the rank of the space and in at least 32 bits."""

    def __init__(self, editor: Editor, space: Space, statistics: set[Value], kept: set[Value]):
        self._editor, self._space, self._statistics, self._kept = editor, space, statistics, kept
        self._values: dict[tuple[Value, Parts], Value | None] = {}
        self._per_row: set[Value] = set()  # the new values that are statistics of whole rows
        self._radicands: dict[Value, Value] = {}  # of the square roots among those

    def result(self, step: Step, parts: Parts, at: Step) -> Value | None:
        """Returns the result of an arithmetic step that runs over `parts`, if it fits the space."""
        given = [self._value(v, operand_parts(step, v, parts), at) for v in step.inputs]
        operands = [value for value in given if value]
        if len(operands) != len(given):
            return None
        shape = jnp.broadcast_shapes(*(value.shape for value in operands))
        is_per_row = self._is_per_row(shape) and not self._per_row.isdisjoint(operands)
        first, last = operands[0], operands[-1]
        power = scalar(step.inputs[1], self._editor) if step.name == "pow" else None
        if is_per_row and (step.name == "rsqrt" or power == -0.5):
            return self._inverse_root(first, at)
        fn: Callable[..., Sequence[jax.Array]] = step.bind
        if step.name == "div" and last in (self._radicands if is_per_row else self._per_row):
            fn, operands = lambda a, b: [a * b], [first, self._reciprocal(last, at)]
        if not is_per_row:
            operands = [self._spread(value, shape, at) for value in operands]
        result = self._editor.add(at, lambda *xs: fn(*xs)[0], *operands)
        if is_per_row:
            self._per_row.add(result)
            self._radicands.update({result: first} if step.name == "sqrt" or power == 0.5 else {})
        return result

    def _is_per_row(self, shape: Sequence[int]) -> bool:
        return bool(shape) and all(shape[axis] == 1 for axis in self._space.row)

    def _value(self, value: Value, parts: Parts | None, at: Step) -> Value | None:
        if parts is None:
            return None
        key = value, joined(parts)
        if key not in self._values:
            self._values[key] = self._remade(*key, at) or self._reused(*key, at)
        return self._values[key]

    def _remade(self, value: Value, parts: Parts, at: Step) -> Value | None:
        step = self._editor.maker_to_repeat(value)
        if step is None or value not in self._statistics or value in self._kept:
            return None
        if _is_arithmetic(step):
            return self.result(step, parts, at)
        source = step.inputs[0]
        is_same = step.name == "copy" or steps.is_reshape(step) or steps.is_broadcast(step)
        if is_same or (is_float_cast(step) and "float64" not in (source.dtype, value.dtype)):
            return self._value(source, operand_parts(step, source, parts), at)
        return None

    def _reused(self, value: Value, parts: Parts, at: Step) -> Value | None:
        if self._space.gaps(parts):
            return None
        shape, wide = self._space.shape_of(parts), dtypes.accumulate_type(value.dtype)
        is_statistic = value in self._statistics and self._is_per_row(shape)
        shape = shape if value.shape or is_statistic else ()
        result = self._editor.add(at, lambda x: shards.reshape(x, shape).astype(wide), value)
        self._per_row.update([result] * is_statistic)
        self._kept.update([result] * (value in self._kept))
        return result

    def _inverse_root(self, value: Value, at: Step) -> Value:
        root = self._editor.add(
            at, lambda x: markers.as_rsqrt_of(markers.keep(lax.rsqrt(x)), x), value
        )
        self._per_row.add(root)
        self._kept.add(root)
        return root

    def _reciprocal(self, value: Value, at: Step) -> Value:
        if value in self._radicands:
            return self._inverse_root(self._radicands[value], at)
        result = self._editor.add(at, lambda x: 1 / x, value)
        self._per_row.add(result)
        return result

    def _spread(self, value: Value, shape: Sequence[int], at: Step) -> Value:
        """Returns an operand of a step of that `shape`. A statistic widens it to the space."""
        if value not in self._per_row:
            return value
        if value not in self._kept:
            value = self._editor.add(at, markers.keep, value)
        if shape == self._space.shape:
            return value
        return self._editor.add(at, partial(jnp.broadcast_to, shape=self._space.shape), value)
