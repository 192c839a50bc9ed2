"""Makes one anchor of two whose results meet, so that neither result is stored.

Those are products that share their left matrix, as in SwiGLU, and norms of one shape, as where a
ResNet's branch meets its normalized shortcut.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

from ck_jax._engine.anchors import rows_p
from ck_jax._engine.partition import is_product
from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, dependents
from ck_jax._programs.program import identity
from ck_jax._recognize.found import Found


def paired(found: Found) -> Found:
    found = _paired(found, is_product, _gate)
    return _paired(found, lambda step: step.name == rows_p.name, _two_norms)


def _paired(
    found: Found,
    is_anchor: Callable[[Step], bool],
    join: Callable[[Function, Step, Step], Step | None],
) -> Found:
    function, sources = found.function, dict(found.sources)
    for first, second in itertools.pairwise(list(filter(is_anchor, function.steps))):
        late = dependents(function, first.outputs)
        is_free = first in function.steps and late.isdisjoint(second.inputs)
        if is_free and (pair := join(function, first, second)):
            sources = {
                a: own for a, own in sources.items() if a.eqn.outvars is not pair.eqn.outvars
            }
            sources[pair] = [*found.origins(first.eqn), *found.origins(second.eqn)]
            at = function.steps.index(second)
            waiting = [s for s in function.steps[:at] if not late.isdisjoint(s.outputs)]
            early = [s for s in function.steps[:at] if s not in waiting]
            body = [*early, pair, *waiting[1:], *function.steps[at + 1 :]]
            function = replace(function, steps=body)
    return Found(function, sources)


def _gate(function: Function, first: Step, second: Step) -> Step | None:
    spec = first.eqn.params["spec"]
    if first.eqn.params != second.eqn.params or spec.windows or spec.ragged == "k":
        return None
    own, other = (spec.by_role(step.inputs) for step in (first, second))
    is_alike = (own.a, own.a_scale, own.routing) == (other.a, other.a_scale, other.routing)
    is_alike = is_alike and [x.aval for x in first.inputs] == [x.aval for x in second.inputs]
    if not (is_alike and _meet(function, first, second, steps.can_sink)):
        return None
    matrices, *tables = (x + y for x, y in zip(own.right, other.right, strict=True))
    inputs = [own.a, *matrices, *filter(None, [own.a_scale]), *itertools.chain(*tables)]
    inputs += own.routing.given if own.routing else []
    spec = replace(spec, gating="pair", epilogue=identity(spec.accumulate, 2))
    eqn = first.eqn.replace(params={**first.eqn.params, "spec": spec})
    return Step(eqn, inputs, [*first.outputs, *second.outputs])


def _two_norms(function: Function, first: Step, second: Step) -> Step | None:
    def keeps_places(step: Step) -> bool:
        return all(steps.is_pointwise(s) or steps.is_reshape(s) for s in step.body or [step])

    if first.eqn.params != second.eqn.params or not _meet(function, first, second, keeps_places):
        return None
    return Step(first.eqn, [*first.inputs, *second.inputs], [*first.outputs, *second.outputs])


def _meet(function: Function, first: Step, second: Step, passes: Callable[[Step], bool]) -> bool:
    """Whether some value follows from both, by steps that `passes` accepts."""
    own, other = (dependents(function, step.outputs, passes) for step in (first, second))
    return not own.isdisjoint(other)
