"""Looks at the small steps that follow a loss's statistics.

If a scalar is linear in the statistics and in the squared log-sum-exp, as any weighted or masked
mean is, its coefficients are known ahead of the product. The forward then makes the gradients.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from ck_jax._internals import zeros_like_aval
from ck_jax._ops.loss.passes import Coefficients
from ck_jax._ops.loss.pointwise import unrounded
from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value, ancestors, dependents, free_values
from ck_jax._programs.shards import reshape
from ck_jax._programs.trace import splice
from ck_jax._recognize.editor import is_float_cast
from ck_jax._recognize.loss.rows import Statistics, keeps_order
from ck_jax._rules.sharding import conform

_LINEAR = (
    "add",
    "add_any",
    "sub",
    "neg",
    "copy",
    "reduce_sum",
    "transpose",
    "slice",
    "pad",
    "concatenate",
)


@dataclass(frozen=True, eq=False)
class Sum:
    function: Function  # in which the scalar is made of the `constants` and the `zero`
    coefficients: Coefficients  # of values
    constants: Statistics
    zero: Value


def with_squares(function: Function, rows: Statistics) -> Function | None:
    """Returns the function with `rows.squared` for each square of the log-sum-exp.

    None means that a result has a gradient through the peak, which the op does not give. Where the
    peak is subtracted and added back, with no `stop_gradient`, its terms cancel.
    """
    terms = _Terms(rows)
    body: list[Step] = []
    for step in function.steps:
        terms.add(step)
        is_square = step.name == "square" or (step.name == "mul" and len({*step.inputs}) == 1)
        is_square |= step.name == "integer_pow" and step.eqn.params["y"] == 2
        if is_square and terms.of(step.inputs[0]) == {rows.base: 1, rows.log_sum: 1}:
            body += splice(partial(_as, step.outputs[0]), [rows.squared], step.outputs)[0]
        else:
            body.append(step)
    leaving = [*function.outputs, *(v for step in body if step.eqn.effects for v in step.inputs)]
    return None if any(map(terms.has_peak, leaving)) else replace(function, steps=body)


def _as(value: Value, x: jax.Array) -> list[jax.Array]:
    return [conform(reshape(x.astype(value.aval.dtype), value.shape), value.aval)]


class _Terms:
    """Knows each value with one element for each token as a sum of others, but for roundings."""

    def __init__(self, rows: Statistics) -> None:
        self.size = rows.peak.aval.size
        self.sums: dict[Value, dict[Value, int]] = {}
        self.through_peak = {rows.peak}

    def of(self, value: Value) -> dict[Value, int]:
        is_zero = value.constant is not None and not value.shape and value.constant == 0
        return {} if is_zero else self.sums.get(value, {value: 1})

    def has_peak(self, value: Value) -> bool:
        return not self.through_peak.isdisjoint(self.of(value))

    def add(self, step: Step) -> None:
        signs = self._signs(step)
        if signs is None:
            if step.name != "stop_gradient" and any(map(self.has_peak, step.inputs)):
                self.through_peak.update(v for v in step.outputs if steps.has_tangent(v))
            return
        total: Counter[Value] = Counter()
        for value, sign in zip(step.inputs, signs, strict=True):
            total.update({term: sign * count for term, count in self.of(value).items()})
        self.sums[step.outputs[0]] = {term: count for term, count in total.items() if count}

    def _signs(self, step: Step) -> Sequence[int] | None:
        """Returns the factor of each operand, if the step adds them up token by token."""
        if (steps.is_broadcast(step) or step.name == "pvary") and not self.of(step.inputs[0]):
            return [1]
        if not step.outputs or any(
            getattr(v.aval, "size", 0) != self.size for v in (*step.inputs, *step.outputs)
        ):
            return None
        if is_float_cast(step) or keeps_order(step) or step.name == "copy":
            return [1]
        return {"add": [1, 1], "sub": [1, -1], "neg": [-1]}.get(step.name)


def linear_sum(function: Function, rows: Statistics) -> Sum | None:
    """Returns the last such scalar, if the first result with a gradient has it by that alone."""
    sources = [rows.log_sum, rows.squared, rows.chosen, rows.mean]
    late, active = dependents(function, rows), _with_gradient_by(function.steps, sources)
    result = next((value for value in function.outputs if value in active), None)
    body = [
        s
        for s in ancestors(function.steps, [result] if result else [])
        if not late.isdisjoint(s.inputs)
    ]
    linear, last = set(sources), None
    for step in body:
        given = active.intersection(step.inputs)
        if given and given <= linear and _is_linear(step, late):
            linear.update(step.outputs)
            last = step if step.outputs[0].aval.size == 1 else last
    if last is None or result in _with_gradient_by([s for s in body if s is not last], sources):
        return None
    body = ancestors(body, last.outputs)
    others = [value for value in free_values(body, ()) if value not in rows]
    if any(step.eqn.effects for step in body):
        return None
    scalar = Function([*rows, *others], body, last.outputs)
    reached = [last.outputs[0] in _with_gradient_by(body, [source]) for source in sources]
    early, slopes = splice(partial(_gradients, scalar, rows, sources), others)
    coefficients: list[Any] = [c if has else None for c, has in zip(slopes, reached, strict=True)]
    zero = Value(splice(lambda y: [y.sum()], [rows.peak])[1][0].aval)
    constants = Statistics(*(Value(value.aval) for value in rows))
    again, _ = splice(partial(_with_gradient_of, scalar), [zero, *constants, *others], last.outputs)
    edited = [
        new for step in function.steps for new in ([*early, *again] if step is last else [step])
    ]
    return Sum(replace(function, steps=edited), Coefficients(*coefficients), constants, zero)


def _with_gradient_by(body: Sequence[Step], sources: Sequence[Value]) -> set[Value]:
    """Returns the values that have a gradient by the `sources`."""
    return dependents(Function((), body, ()), sources, steps.passes_tangents)


def _is_linear(step: Step, late: set[Value]) -> bool:
    """Whether the step's slopes are known before any value that is `late`."""
    known = [value not in late for value in step.inputs]
    if step.name in ("mul", "div", "select_n", "gather"):
        return any(known) if step.name == "mul" else known[step.name != "select_n"]
    is_move = steps.is_reshape(step) or steps.is_broadcast(step)
    return step.name in _LINEAR or is_move or is_float_cast(step)


def _gradients(
    scalar: Function, rows: Statistics, sources: Sequence[Value], *others: jax.Array
) -> Sequence[jax.Array]:
    """A float16 step would round coefficients that a later loss scale has yet to bring in range."""
    active = _with_gradient_by(scalar.steps, sources)
    wide = {s: partial(unrounded, s) for s in scalar.steps if s.outputs[0] in active}
    zeros = {value: zeros_like_aval(value.aval) for value in rows}

    def value(*given: jax.Array) -> jax.Array:
        own = zeros | dict(zip(sources, given, strict=True))
        return scalar(*own.values(), *others, replacing=wide)[0].sum()

    return jax.grad(value, range(len(sources)))(*(zeros[source] for source in sources))


def _with_gradient_of(scalar: Function, zero: jax.Array, *args: jax.Array) -> list[jax.Array]:
    (y,) = scalar(*args)
    return [y + zero.astype(y.dtype)]
