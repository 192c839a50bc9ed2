"""Finds attention: a product, pointwise steps, a softmax, dropout, and a product over its axis.

match.py        chooses the op's axes and options
softmax.py      follows the first product's result to the second
axes.py         which axes are which, through any transposes and reshapes
expressions.py  the pointwise steps, free of those
scores.py       finds the scale and the mask among them
diagonals.py    tells whether a mask is causal, and whether it leaves every query a key
empty_rows.py   the results of a query that sees no key, or whose scores are all -inf
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from ck_jax._backend import Backend
from ck_jax._engine.parts import Call
from ck_jax._ops.attention.api import attend
from ck_jax._programs.function import Function, Step, needed
from ck_jax._recognize.attention import axes, empty_rows, softmax
from ck_jax._recognize.attention.expressions import Evaluator
from ck_jax._recognize.attention.match import Attention, matched
from ck_jax._rules.sharding import conform


def replaced(function: Function, backend: Backend, takes: Callable[[Attention], bool]) -> Function:
    """Returns the function, with a `Call` in place of each attention that the caller `takes`."""
    if not any(step.name == "exp" for step in function.steps):
        return function
    graph, calls = softmax.Graph.of(function), dict[Step, Step]()
    for found in filter(None, (matched(graph, step) for step in function.steps)):
        first, *_, last = found.steps
        if last not in calls and takes(found):
            inputs = [*(x.value for x in found.inputs), *found.arrays]
            calls[last] = Call(first.eqn, inputs, last.outputs, fn=partial(_run, found, backend))
    body = [calls.get(step, step) for step in function.steps]
    return replace(function, steps=needed(body, function.outputs))


def _run(found: Attention, backend: Backend, *args: jax.Array) -> list[jax.Array]:
    parts, arrays = found.scores, dict(zip(found.arrays, args[3:], strict=True))

    def evaluator(scaled: jax.Array) -> Evaluator:
        return Evaluator(scaled, found.layout, arrays, {parts.scaled: scaled})

    functions: dict[str, Any] = {
        "score": parts.function is not parts.scaled and (lambda x: evaluator(x)(parts.function)),
        "mask": parts.conditions and (lambda x: parts.visible(evaluator(x))),
        "dropout": found.kept and (lambda x: evaluator(x)(found.kept)),
        "filling": parts.has_filling and (lambda x: empty_rows.filling(parts, evaluator(x))),
    }
    with found.steps[0].source():
        operands = zip(args, found.inputs, strict=False)
        q, k, v = (axes.arranged(x, y.layout, y.wanted).astype(found.dtype) for x, y in operands)
        given = {name: fn for name, fn in functions.items() if fn}
        out, logsumexp = attend(found.spec, given, backend, q, k, v)
        if not found.spec.nan_if_empty:
            out = empty_rows.restored(found, evaluator(out), [q, k, v], out, logsumexp)
        result = found.result
        out = axes.arranged(out, result.wanted, result.layout).astype(result.value.aval.dtype)
        return [conform(out, result.value.aval)]
