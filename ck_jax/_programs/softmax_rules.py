"""Looks into a softmax or a log-sum-exp that has a derivative rule, as newer JAX's have.

Such a call may stand aside for its body only if its rule is the true derivative. That is known
where body and rule do the arithmetic of JAX's own, whatever their layout and float types.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import jax

from ck_jax._programs import steps
from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.function import Function, Step, Value, expanded, needed
from ck_jax._programs.trace import closed_trace

_MOVES = ("transpose", "copy", "pvary", "convert_element_type")
_FLOATS = (*HALVES, "float32", "float64")


def rewriting_inside(rewrite: Callable[[Function], Function], function: Function) -> Function:
    """Returns `rewrite(function)`, which sees into such calls. Those it leaves stay calls."""
    bodies = {step: step.body for step in function.steps if step.body and _has_true_rule(step)}
    if not bodies:
        return rewrite(function)
    opened = [inner for step in function.steps for inner in bodies.get(step, [step])]
    result = rewrite(replace(function, steps=opened))
    kept = set(result.steps)
    calls = {body[-1]: call for call, body in bodies.items() if kept.issuperset(body)}
    return replace(result, steps=needed([calls.get(s, s) for s in result.steps], result.outputs))


def _has_true_rule(call: Step) -> bool:
    names = {step.name for step in call.body or ()}
    variables = [value for value in call.inputs if value.constant is None]
    is_unary = call.name == "custom_jvp_call" and len(variables) == len(call.outputs) == 1
    if not (is_unary and {"exp", "reduce_max"} <= names) or call.eqn.effects:
        return False
    x = jax.ShapeDtypeStruct((2, 3), "float32")
    known = (_arithmetic(partial(fn, axis=1), x) for fn in (jax.nn.softmax, jax.nn.logsumexp))
    function = Function(variables, [call], call.outputs)
    try:
        own = _arithmetic(lambda x: function(x)[0], variables[0].aval)
    except Exception:  # JAX raises it again if the program takes this derivative
        return False
    return own in known


def _arithmetic(fn: Callable[[jax.Array], jax.Array], aval: object) -> Hashable:
    """Returns the value and the tangent of `fn` as nested tuples of their steps."""
    jvp = closed_trace(lambda x, t: jax.jvp(fn, [x], [t]), aval, aval)
    terms: dict[Value, Hashable] = {value: k for k, value in enumerate(jvp.inputs)}

    def term(value: Value) -> Hashable:
        is_literal = not value.shape and not isinstance(value.constant, jax.Array | None)
        return ("literal", float(value.constant)) if is_literal else terms.get(value, value)

    rows = set()  # how many each reduction gives, which must be the same for all
    for step in expanded(jvp.steps):
        operands = tuple(map(term, step.inputs))
        is_move = step.name in _MOVES or steps.is_reshape(step) or steps.is_broadcast(step)
        is_move = is_move and step.outputs[0].dtype in _FLOATS
        terms.update(
            dict.fromkeys(step.outputs, operands[0] if is_move else (step.name, *operands))
        )
        if step.name in steps.REDUCTIONS:
            rows.add(step.outputs[0].aval.size)
    return len(rows), *map(term, jvp.outputs)
