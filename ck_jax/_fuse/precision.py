"""Skips the roundings to 16 bits inside a kernel, where no reader can tell but by more accuracy.

Plain JAX rounds after each step. A kernel would spend more time on that than on the arithmetic.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from ck_jax._engine.parts import Call
from ck_jax._programs.dtypes import HALVES, as_array
from ck_jax._programs.function import Function, Step, Value, dependents

# Steps whose results are elements of their operands, but for the sign and the type.
_COPYING = frozenset(
    {
        *("neg", "abs", "max", "min", "select_n", "stop_gradient", "copy", "convert_element_type"),
        *("reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "split", "concatenate"),
        *("unstack", "stack", "rev"),
    }
)
# Steps that mean the same in any float type. Comparisons are none of them: all readers of a value
# must see the same one, or `c == max(c)` would be false where only one side is rounded.
_ARITHMETIC = _COPYING | {
    *("add", "add_any", "sub", "mul", "div", "integer_pow", "square", "sqrt", "rsqrt", "exp"),
    *("exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos"),
    "reduce_sum",
}


def without_roundings(function: Function, own: Sequence[Value]) -> Function:
    """Returns `function` with what follows from its `own` inputs in float32, as far as may be.

    A value stays rounded, for all its readers, if it is a result or if any step needs it so.
    """
    derived = dependents(function, own)
    wide = {s for s in function.steps if not derived.isdisjoint(s.inputs) and _can_widen(s)}
    rounded = {*function.outputs, *(v for s in function.steps if s not in wide for v in s.inputs)}
    rounded |= _shared_sources(function, rounded)
    variable = dependents(function, function.inputs)

    def widened(step: Step) -> Step:
        dtypes = [v.dtype if v in rounded else _wide_type(v.dtype) for v in step.outputs]
        by_constant = step.name == "div" and step.inputs[1] not in variable
        fn = partial(_in_float32, step, _times_reciprocal if by_constant else step.bind, dtypes)
        return Call(step.eqn, step.inputs, step.outputs, fn=fn)

    return replace(function, steps=[widened(s) if s in wide else s for s in function.steps])


def _shared_sources(function: Function, rounded: set[Value]) -> set[Value]:
    """Returns the values whose elements are seen `rounded` in a copy, and that have other readers.

    Those readers must agree with the copy, or `c - c.reshape(...).max()` could be positive.
    """
    seen = {value for value in rounded if value.dtype in HALVES}
    for step in reversed(function.steps):
        if step.name in _COPYING and not seen.isdisjoint(step.outputs):
            seen.update(step.inputs)
    readers = Counter(value for step in function.steps for value in set(step.inputs))
    shared = {value for value in seen if readers[value] > 1}
    casts = (step for step in function.steps if step.name == "convert_element_type")
    return shared.union(step.outputs[0] for step in casts if step.inputs[0] in shared)


def _can_widen(step: Step) -> bool:
    types = [value.dtype for value in (*step.inputs, *step.outputs)]
    if step.name == "convert_element_type":
        is_plain = set(types) <= {*HALVES, "float32"} and not step.eqn.params.get("sharding")
    else:
        is_plain = step.name in _ARITHMETIC and not step.eqn.params.get("out_dtype")
    return is_plain and not set(types).isdisjoint(HALVES)


def _wide_type(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def _times_reciprocal(x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """Divides by a constant as XLA does, in one instruction where a division takes about ten."""
    return [x * (1 / y)]


def _in_float32(
    step: Step, compute: Callable[..., Sequence[Any]], dtypes: Sequence[str], *args: Any
) -> list[jax.Array]:
    with step.source():
        arrays = [as_array(x, _wide_type(v.dtype)) for x, v in zip(args, step.inputs, strict=True)]
        results = arrays if step.name == "convert_element_type" else compute(*arrays)
        return [as_array(y, dtype) for y, dtype in zip(results, dtypes, strict=True)]
