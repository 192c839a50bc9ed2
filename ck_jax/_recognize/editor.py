"""Looks up what makes each value of a function, and replaces single steps of it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from ck_jax._programs import shards, steps
from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.function import Function, Step, Value, makers_of, needed
from ck_jax._programs.space import Parts, is_ordered, parts_of, regroup
from ck_jax._programs.trace import splice

FLOATS = (*HALVES, "float32", "float64")

# Steps that mean the same without roundings. A comparison would have to see its operands rounded.
_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "select_n", "square", "integer_pow"}
    | {"tanh", "logistic", "erf", "sqrt", "rsqrt", "convert_element_type", "copy", "stop_gradient"}
)


class Editor:
    """Collects replacements, which must come in the order of the function's steps."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.readers = Counter(v for step in function.steps for v in set(step.inputs))
        self._makers = makers_of(function.steps)
        self._added: dict[Step, list[Step]] = {}
        self._replaced: set[Step] = set()

    def maker(self, value: Value) -> Step | None:
        """Returns the step that makes `value`, or None for an input or a 16-bit result.

        All readers must see such a result as it is stored, so no pattern may look behind it.
        """
        is_stored_rounded = value.dtype in HALVES and value in self.function.outputs
        return None if is_stored_rounded else self._makers.get(value)

    def maker_to_repeat(self, value: Value) -> Step | None:
        """As `maker`, for a caller that will compute `value` again, and wider.

        So it is None for a 16-bit value with other readers, which would see it rounded.
        """
        return None if value.dtype in HALVES and self.readers[value] > 1 else self.maker(value)

    def add(self, before: Step, fn: Callable[..., jax.Array], *inputs: Value) -> Value:
        """Returns `fn` of `inputs`, computed just ahead of the step `before`."""
        return self._splice(before, fn, inputs, ())

    def replace(self, step: Step, fn: Callable[..., jax.Array], *inputs: Value) -> None:
        """Computes the step's result as `fn` of `inputs`, in its own shape, type and sharding."""
        aval = step.outputs[0].aval

        def conformed(*args: jax.Array) -> jax.Array:
            y = shards.reshape(fn(*args).astype(aval.dtype), aval.shape)
            if aval.weak_type:
                cast = lax.convert_element_type_p
                y = cast.bind(y, new_dtype=aval.dtype, weak_type=True, sharding=None)
            return shards.resharded(y, shards.entries(aval))

        self._splice(step, conformed, inputs, step.outputs)
        self._replaced.add(step)

    def _splice(self, at: Step, fn: Callable[..., jax.Array], inputs: Any, outputs: Any) -> Value:
        def located(*args: jax.Array) -> list[jax.Array]:
            with at.source():
                return [fn(*args)]

        new, (result,) = splice(located, inputs, outputs)
        self._added.setdefault(at, []).extend(new)
        return result

    def edited(self) -> Function:
        body = []
        for step in self.function.steps:
            body += [*self._added.get(step, ()), *[step] * (step not in self._replaced)]
        return replace(self.function, steps=needed(body, self.function.outputs))


def is_elementwise(step: Step) -> bool:
    return steps.is_reshape(step) or steps.can_sink(step)


def is_arithmetic(step: Step) -> bool:
    return step.name in _ARITHMETIC and step.outputs[0].dtype in FLOATS


def is_float_cast(step: Step) -> bool:
    is_cast = step.name == "convert_element_type" and not step.eqn.params.get("sharding")
    return is_cast and all(value.dtype in FLOATS for value in (*step.inputs, *step.outputs))


def operand_parts(step: Step, operand: Value, parts: Parts) -> Parts | None:
    """Returns the parts of a space over which an operand runs, if the result runs over `parts`.

    The step is a reshape, a broadcast or pointwise. None means that no whole parts describe it.
    """
    if steps.is_reshape(step):
        return parts
    layout = regroup(parts, step.outputs[0].shape)
    if layout is None:
        return None
    dims = step.eqn.params.get("broadcast_dimensions", range(len(operand.shape)))
    own = parts_of(layout[dim] for dim, n in zip(dims, operand.shape, strict=True) if n != 1)
    return own if is_ordered(own) else None
