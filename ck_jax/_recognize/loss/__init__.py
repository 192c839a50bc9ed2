"""Finds a softmax cross-entropy of a product, so that its logits are never stored.

head.py     the product, and the pointwise steps that make the logits of it
rows.py     all that reads the logits, as small steps on each row's statistics
targets.py  the labels among what meets the logits, as a gather or a one-hot
tail.py     the scalar that is linear in those, whose gradients the forward can make
meshes.py   runs the op on each device of a data-parallel mesh

The small steps stay as they are written, so a near miss of any named loss stays right.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax

from ck_jax._backend import Backend
from ck_jax._engine.parts import Call
from ck_jax._ops.loss import statistics
from ck_jax._ops.loss.products import Statistics
from ck_jax._programs.function import Function, Step, makers_of, needed
from ck_jax._programs.reducers import finite_or_zero
from ck_jax._recognize.loss import head, meshes, rows, tail
from ck_jax._recognize.loss.head import Logits
from ck_jax._recognize.loss.rows import Reduced
from ck_jax._recognize.loss.tail import Sum

# Is given the steps that would go, from the product on.
Takes = Callable[[list[Step], Logits, Sum | None], bool]


def replaced(function: Function, backend: Backend, takes: Takes) -> Function:
    """Returns the function, with a `Call` in place of each such loss that the caller `takes`."""
    if not any(step.name == "log" for step in function.steps):
        return function
    makers = makers_of(function.steps)
    for step in function.steps:
        if step.name == "exp" and makers.get(step.outputs[0]) is step:  # unless a loss took it
            logits = head.found(function, rows.unshifted(step.inputs[0], makers), makers)
            if logits and (rewritten := _with_loss(function, logits, backend, takes)):
                function, makers = rewritten, makers_of(rewritten.steps)
    return function


def _with_loss(
    function: Function, logits: Logits, backend: Backend, takes: Takes
) -> Function | None:
    reduced = rows.reduced(function, logits.value)
    if not reduced:
        return None
    steps = [*logits.steps, *reduced.replaced]
    if len({step.outputs[0].dtype == "float64" for step in steps}) > 1:
        return None  # the kernels compute all of it in the product's accumulate type
    small = tail.with_squares(reduced.function, reduced.statistics)
    if small is None:
        return None
    total = tail.linear_sum(small, reduced.statistics)
    if not takes(steps, logits, total):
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
    count, head = len(logits.arguments), logits.head(backend, reduced.has_mean)

    def of_tokens(*args: jax.Array) -> tuple[list[jax.Array], jax.Array | None]:
        (x, w, *leaves), (labels, *given) = args[:count], args[count:]
        call = statistics.prepared(head, x, w, labels, leaves)
        if total is None:
            return _extended(statistics.per_token(*call)), None
        coefficients = jax.tree.unflatten(jax.tree.structure(total.coefficients), given)
        found, constants, zero = statistics.for_a_sum(*call, coefficients)
        return [*_extended(found), *_extended(constants)], zero

    with logits.steps[0].source():
        is_local = meshes.is_data_parallel(logits)
        rows, zero = (
            meshes.on_each_device(of_tokens, logits, *args) if is_local else of_tokens(*args)
        )
    return rows if zero is None else [*rows, zero]


def _extended(found: Statistics) -> list[jax.Array]:
    """Returns the arrays for `rows.Statistics`."""
    return [*found, finite_or_zero(found.peak), found.log_sum_exp**2]
