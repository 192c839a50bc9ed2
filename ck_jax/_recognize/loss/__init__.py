"""Finds a softmax cross-entropy of a product, so that its logits are never stored.

head.py   the product, and the pointwise steps that make the logits of it
rows.py   all that reads the logits, as small steps on each row's statistics
tail.py   the scalar that is linear in those, whose gradients the forward can make

The small steps stay as they are written, so a near miss of any named loss stays right.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax

from ck_jax._backend import Backend
from ck_jax._engine.parts import Call
from ck_jax._fusion.reducers import finite_or_zero
from ck_jax._fusion.trace import Function, Step, makers_of, needed
from ck_jax._ops.loss import statistics
from ck_jax._ops.loss.products import Statistics
from ck_jax._recognize.loss import head, rows, tail
from ck_jax._recognize.loss.head import Logits
from ck_jax._recognize.loss.rows import Reduced
from ck_jax._recognize.loss.tail import Sum

# Is given the steps that would go, from the product on.
Takes = Callable[[list[Step], Logits, Sum | None], bool]


def replaced(function: Function, backend: Backend, takes: Takes) -> Function:
    """Returns the function, with a `Call` in place of each such loss that the caller `takes`."""
    if not any(step.name == "log" for step in function.steps):
        return function
    for step in function.steps:
        if step.name == "exp" and step in function.steps:
            function = _with_loss(function, step, backend, takes) or function
    return function


def _with_loss(function: Function, power: Step, backend: Backend, takes: Takes) -> Function | None:
    logits = head.found(function, rows.unshifted(power.inputs[0], makers_of(function.steps)))
    reduced = logits and rows.reduced(function, logits.value)
    if not logits or not reduced:
        return None
    small = tail.with_squares(reduced.function, reduced.statistics)
    if small is None:
        return None
    total = tail.linear_sum(small, reduced.statistics)
    if not takes([*logits.steps, *reduced.replaced], logits, total):
        return None
    small = total.function if total else small
    inputs = [*logits.arguments, reduced.labels, *jax.tree.leaves(total and total.coefficients)]
    outputs = [*reduced.statistics, *([*total.constants, total.zero] if total else [])]
    call = Call(
        logits.steps[0].eqn, inputs, outputs, fn=partial(_run, logits, reduced, total, backend)
    )
    others = [step for step in small.steps if step not in logits.steps]
    body = _in_order([*others, *logits.moves], call)
    return replace(function, steps=needed(body, function.outputs)) if body else None


def _in_order(steps: Sequence[Step], call: Step) -> list[Step] | None:
    """Puts `call` behind all that it needs, and ahead of all that needs it, if effects allow."""
    late = set(call.outputs)
    before: list[Step] = []
    after: list[Step] = []
    effects_wait = False
    for step in steps:
        waits = not late.isdisjoint(step.inputs) or (effects_wait and bool(step.eqn.effects))
        (after if waits else before).append(step)
        late.update(step.outputs if waits else ())
        effects_wait |= waits and bool(step.eqn.effects)
    return [*before, call, *after] if late.isdisjoint(call.inputs) else None


def _run(
    logits: Logits, reduced: Reduced, total: Sum | None, backend: Backend, *args: jax.Array
) -> list[jax.Array]:
    count = len(logits.arguments)
    (x, w, *leaves), (labels, *given) = args[:count], args[count:]
    with logits.steps[0].source():
        call = statistics.prepared(logits.head(backend, reduced.has_mean), x, w, labels, leaves)
        if total is None:
            return _extended(statistics.per_token(*call))
        coefficients = jax.tree.unflatten(jax.tree.structure(total.coefficients), given)
        found, constants, zero = statistics.for_a_sum(*call, coefficients)
        return [*_extended(found), *_extended(constants), zero]


def _extended(found: Statistics) -> list[jax.Array]:
    """Returns the arrays for `rows.Statistics`."""
    return [*found, finite_or_zero(found.peak), found.log_sum_exp**2]
