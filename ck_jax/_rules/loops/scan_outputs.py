"""Keeps XLA from running a kernel twice for a result that a `scan` both stacks and uses.

On a GPU, XLA's dynamic-slice fusion lets a custom call store straight into the stack. In jaxlib
0.11.2 it does so even if that or another result of the call has another reader, and keeps the
original call for that one. Most activations that a backward saves are such results. A barrier hides
the stack from them.
"""

import functools
from collections import Counter
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params

from ck_jax._rules.loops.origins import CALLS, RELABELS
from ck_jax._rules.primitives import is_call

# XLA may find that these do nothing to their first operand.
_NO_OPS = (*RELABELS, "ck_product", "ck_retype", "reduce_precision")


def with_barriers(params: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters of a `scan` whose body passes its shared results through barriers."""
    body = params["jaxpr"]
    marks = shared_results(body.jaxpr)
    if not any(marks):
        return params

    def guarded(*args: Any) -> list[Any]:
        outputs = zip(jaxpr_as_fun(body)(*args), marks, strict=True)
        return [lax.optimization_barrier(y) if is_shared else y for y, is_shared in outputs]

    return {**params, "jaxpr": jax.make_jaxpr(guarded)(*body.in_avals)}


def shared_results(body: Any) -> list[bool]:
    """Says of each output of the jaxpr `body` whether it comes from a kernel with other readers."""

    @functools.cache
    def graph(jaxpr: Any) -> tuple[dict[Any, JaxprEqn], Counter[Any]]:
        read = [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]
        producers = {y: eqn for eqn in jaxpr.eqns for y in eqn.outvars}
        return producers, Counter(x for x in read if not isinstance(x, Literal))

    def follow(jaxpr: Any, var: Any, is_shared: bool) -> tuple[Any, set[Any]] | None:
        """Returns the kernel's result, or None if that is shared, and all its results in use."""
        producers, uses = graph(jaxpr)
        if isinstance(var, Literal) or var not in producers:
            return None
        eqn, is_shared = producers[var], is_shared or uses[var] > 1
        if eqn.primitive.name in _NO_OPS:
            return follow(jaxpr, eqn.invars[0], is_shared)
        if eqn.primitive.name in (*CALLS, "shard_map"):
            callee = next(iter(jaxprs_in_params(eqn.params)))
            return follow(callee, callee.outvars[eqn.outvars.index(var)], is_shared)
        used = {y for y in eqn.outvars if uses[y]}
        return (None if is_shared else var, used) if is_call(eqn) else None

    sources = [follow(body, var, False) for var in body.outvars]
    only_returned = {source[0] for source in sources if source}
    return [source is not None and not source[1] <= only_returned for source in sources]
