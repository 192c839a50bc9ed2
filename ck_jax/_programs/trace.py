"""Traces a JAX function to a `Function`, with its nested calls inlined."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import DebugInfo, JaxprEqn, Literal
from jax.extend.linear_util import wrap_init

from ck_jax import _source
from ck_jax._internals import eager_constant_folding, trace_to_jaxpr_dynamic
from ck_jax._programs.function import (
    CUSTOM_CALLS,
    Function,
    Step,
    Value,
    copies,
    expanded,
    needed,
    renamed,
)

# Calls that mean no more than their bodies.
_PLAIN_CALLS = frozenset({"jit", "closed_call", "remat2"})

# JAX's errors quote this name. A leak, as by Linen's `self.param`, shows only at a later use.
_NAME = "ck_jax's epilogue, prologue or other fused function"
_DEBUG_INFO = DebugInfo("ck_jax", _NAME, None, None)

_tracing = jax.make_user_context(False)


def is_tracing() -> bool:
    """Whether the caller is part of a function that is being traced in order to fuse it."""
    return _tracing.value


@dataclass(frozen=True)
class Traced:
    function: Function  # of the arguments, then the captured arrays
    captured: list[Any]
    tree: Any  # of the results

    def __call__(self, *args: Any) -> list[Any]:
        """Returns the flat results."""
        return self.function(*args, *self.captured)


def type_of(x: Any) -> jax.ShapeDtypeStruct:
    """What tracing needs to know of an array or abstract value, its sharding included."""
    aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        weak_type=aval.weak_type,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        manual_axis_type=aval.manual_axis_type,
    )


def trace(fn: Callable[..., Any], *args: Any) -> Traced:
    """Traces `fn` on flat arrays or their types, inlining nested jits and dropping dead steps."""

    # A fresh function, or JAX would reuse an old trace although what `fn` captures has changed.
    def fused(*xs: jax.Array) -> Any:
        return fn(*xs)

    fused.__name__ = fused.__qualname__ = _NAME
    types = [
        x if isinstance(x, jax.ShapeDtypeStruct | jax.core.ShapedArray) else jax.typeof(x)
        for x in args
    ]
    with _staging(), _explaining_mutation():
        closed, shapes = jax.make_jaxpr(fused, return_shape=True)(*types)
    return Traced(inlined(closed.jaxpr), list(closed.consts), jax.tree.structure(shapes))


def flat_trace(fn: Callable[..., Any], *args: Any) -> Traced:
    """As `trace`, for the engine's own functions, whose results come as a flat list.

    A model takes hundreds of these, most of a step or two. `jax.make_jaxpr` would make and check a
    `jit` for each, which takes several times as long as such a trace.
    """
    avals = [x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in args]
    flat = wrap_init(lambda *xs: jax.tree.leaves(fn(*xs)), debug_info=_DEBUG_INFO)
    with _staging():
        jaxpr, results, captured = trace_to_jaxpr_dynamic(flat, avals)
    # From JAX 0.11 on, what was captured comes first among the jaxpr's own arguments.
    function, leading = inlined(jaxpr), len(jaxpr.invars) - len(avals)
    function = replace(function, inputs=[*function.inputs[leading:], *function.inputs[:leading]])
    return Traced(function, list(captured), jax.tree.structure([0] * len(results)))


@contextmanager
def _staging() -> Iterator[None]:
    # Under `jax.ensure_compile_time_eval`, an anchor on captured arrays would run at once.
    with _tracing(True), eager_constant_folding(False):
        yield


def _is_plain_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _PLAIN_CALLS


def inlined(jaxpr: Any, inlines: Callable[[JaxprEqn], bool] = _is_plain_call) -> Function:
    """Returns the live steps of `jaxpr`, as a function of its arguments and then its constants."""
    arguments = [Value(var.aval) for var in jaxpr.invars]
    captured = [Value(var.aval) for var in jaxpr.constvars]
    steps: list[Step] = []
    outputs = _inline(jaxpr, captured, arguments, steps, inlines)
    return Function([*arguments, *captured], needed(steps, outputs), outputs)


def closed_trace(fn: Callable[..., Any], *args: Any) -> Function:
    """As `flat_trace`, for a function that captures only constants, as a derivative rule does."""
    traced = flat_trace(fn, *args)
    function = traced.function
    for value, array in zip(function.inputs[len(args) :], traced.captured, strict=True):
        value.constant = array
    return Function(function.inputs[: len(args)], function.steps, function.outputs)


def splice(
    fn: Callable[..., Sequence[Any]], inputs: Sequence[Value], outputs: Sequence[Value] = ()
) -> tuple[list[Step], list[Value]]:
    """Returns the steps that compute `fn` of `inputs`, and their results: `outputs`, if given."""
    function = closed_trace(fn, *(value.aval for value in inputs))
    steps, names = list(function.steps), dict(zip(function.inputs, inputs, strict=True))
    for own, given in zip(function.outputs, outputs, strict=False):
        if own in names or own.constant is not None:
            (copy,) = flat_trace(jax.lax.copy_p.bind, own.aval).function.steps
            steps.append(Step(copy.eqn, [own], [given]))
        else:
            names[own] = given
    results = list(outputs) or [names.get(value, value) for value in function.outputs]
    return renamed(steps, names), results


@contextmanager
def _explaining_mutation() -> Iterator[None]:
    """Flax NNX refuses to change state under a trace, in words that do not say whose it is."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "TraceContextError":  # by name, since Flax is optional
            raise
        raise TypeError(
            "An epilogue, prologue or other fused function must be pure, but this one changes a "
            "Flax variable, as nnx.Dropout does when it draws a key. Change state outside the "
            "function. For dropout, draw `key = rngs.dropout()` first, and pass "
            "`epilogue=lambda y: dropout(y, rngs=key)`."
        ) from error


def _inline(
    jaxpr: Any,
    constants: Sequence[Value],
    arguments: Sequence[Value],
    steps: list[Step],
    inlines: Callable[[JaxprEqn], bool],
    caller: JaxprEqn | None = None,
) -> list[Value]:
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, Literal) else env[atom]

    for own in jaxpr.eqns:
        eqn, inputs = _called_from(caller, own), [read(atom) for atom in own.invars]
        if inlines(eqn):
            outputs = _inline_callee(eqn, inputs, steps, inlines)
        else:
            outputs = [Value(var.aval) for var in eqn.outvars]
            takes_arrays = all(isinstance(v.aval, jax.core.ShapedArray) for v in inputs)  # no refs
            has_body = eqn.primitive.name in CUSTOM_CALLS and takes_arrays
            body = _body(eqn, inputs, outputs) if has_body else None
            steps.append(Step(eqn, inputs, outputs, body))
        env.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _called_from(caller: JaxprEqn | None, eqn: JaxprEqn) -> JaxprEqn:
    """Adds the caller's line and scopes, since an equation's own end at its function."""
    if caller is None:
        return eqn
    inner, outer = eqn.source_info, caller.source_info
    traceback = inner.traceback if _source.line_of(inner.traceback) else outer.traceback
    names = outer.name_stack + inner.name_stack
    return eqn.replace(source_info=inner.replace(traceback=traceback, name_stack=names))


def _inline_callee(
    eqn: JaxprEqn,
    inputs: Sequence[Value],
    steps: list[Step],
    inlines: Callable[[JaxprEqn], bool] = _is_plain_call,
) -> list[Value]:
    callee = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
    constants = [Value(jax.typeof(x), x) for x in getattr(callee, "consts", ())]
    return _inline(getattr(callee, "jaxpr", callee), constants, inputs, steps, inlines, eqn)


def _body(eqn: JaxprEqn, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Step]:
    steps: list[Step] = []
    results = _inline_callee(eqn, inputs, steps)
    return expanded(needed([*steps, *copies(eqn, results, outputs)], outputs))
