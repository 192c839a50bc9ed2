"""Walks a whole program: enters its loops and calls, and cuts each body into segments.

A segment is a run of steps that may fuse with one another. A model's layers give like segments, so
each kind is analysed, differentiated and lowered once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from ck_jax import _source
from ck_jax._backend import EXEMPT_SCOPE, Backend
from ck_jax._engine.parts import Call
from ck_jax._fuse import layers, quantized, segment, softmaxes, streams, unmapped
from ck_jax._fuse.boundaries import boundaries_of, is_pinned, is_plain_array
from ck_jax._ops.quantization.dequantize import dequantize_p
from ck_jax._programs.function import (
    Function,
    Step,
    Value,
    free_values,
    is_placed,
    makers_of,
    needed,
    scopes,
)
from ck_jax._programs.trace import inlined, type_of
from ck_jax._recognize import convolutions, embeddings, pools, products
from ck_jax._rules.autodiff import Arrays

_LONG_SEGMENT = 400  # steps; partitioning takes time in the square of their number
_ENTERED = ("cond", "jit", "remat2", "scan", "shard_map", "while")
_SOUGHT = (*segment.ANCHORED, dequantize_p.name)


def rewritten(program: ClosedJaxpr, backend: Backend) -> Callable[..., list[jax.Array]]:
    """Returns the function that `program` computes, fused."""
    function = quantized.folded(inlined(program.jaxpr, _is_plain_call), backend, _why_pinned)
    function = _with_cheaper_gradients(function, backend)
    function = softmaxes.replaced(function, backend)
    boundaries = boundaries_of(function.steps)
    runs = list(_segments(function.steps, boundaries))
    last_reads = {v: k for k, run in enumerate(runs) for step in run for v in step.inputs}
    last_reads |= dict.fromkeys(function.outputs, len(runs))
    body = []
    for k, run in enumerate(runs):
        if run[0] in boundaries:
            body.append(_entered(run[0], backend))
        elif not segment.may_fuse(run):
            body += run
        else:
            made = [*(v for step in run for v in step.outputs), *streams.candidates(run)]
            outputs = [value for value in made if last_reads.get(value, 0) > k]
            inner = Function(free_values(run, ()), run, outputs)
            body.append(
                Call(run[0].eqn, [*inner.inputs], outputs, fn=partial(_run, inner, backend))
            )
    fused = replace(function, steps=body)
    return lambda *args: list(map(_as_array, fused(*args, *program.consts)))


def _with_cheaper_gradients(function: Function, backend: Backend) -> Function:
    """Returns the same function, with some of XLA's steps in a form that suits it better."""
    makers = makers_of(function.steps)
    body: list[Step] = []
    for step in function.steps:
        if step.name == "gather" and not is_pinned(step):
            body += embeddings.gathered_before_cast(step, makers)
        elif step.name == "reduce_window_max" and backend.is_for_gpu and not is_pinned(step):
            body += pools.with_gathered_gradient(step)
        else:
            body.append(step)
    return replace(function, steps=needed(body, function.outputs))


def _as_array(y: Any) -> jax.Array:
    return y if isinstance(y, jax.Array) else jnp.asarray(y)  # which may be a literal


def _is_plain_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("jit", "closed_call") and not is_placed(eqn)


def _segments(body: Sequence[Step], boundaries: set[Step]) -> Iterator[list[Step]]:
    """Yields runs of steps in order. A boundary is a run of its own."""
    run: list[Step] = []
    for step in body:
        if run and (step in boundaries or run[0] in boundaries or _starts_a_segment(step, run)):
            yield run
            run = []
        elif run and step.name == convolutions.NAME:
            earlier, run = layers.cut_before(step, run)
            yield from filter(None, [earlier])
        run.append(step)
    if run:
        yield run


def _starts_a_segment(step: Step, run: Sequence[Step]) -> bool:
    if step.eqn.ctx != run[0].eqn.ctx:  # such as the mesh, which `auto_axes` changes
        return True
    if step.name != "dot_general":  # an optimizer's update has many norms, and no product
        return len(run) > 2 * _LONG_SEGMENT
    # Attention multiplies activations by one another, and so parts one layer from the next.
    is_batched = bool(step.eqn.params["dimension_numbers"][1][0])
    return is_batched or len(run) > _LONG_SEGMENT


def _run(function: Function, backend: Backend, *args: jax.Array) -> Arrays:
    with function.steps[0].eqn.ctx.manager:
        results = quantized.with_any_derivative(segment.run, function, backend, args)
        return unmapped.with_sources(function, args, results)


def _entered(step: Step, backend: Backend) -> Step:
    """Returns the step with its bodies fused, if it is a loop, a branch or a call that we know."""
    eqn, params = step.eqn, step.eqn.params
    if isinstance(step, Call):  # one of our ops, which was found in the whole body
        return step
    if reason := _why_not_entered(step):
        if backend.inquiry is not None:
            _leave_products(eqn, reason, backend)
        return step
    if not _holds_anchors(eqn):
        return step
    if step.name == "shard_map":
        return Call(eqn, step.inputs, step.outputs, fn=partial(_shard_map, eqn, backend))
    with eqn.ctx.manager:
        if step.name == "remat2":
            return _checkpoint(step, backend)
        new: dict[str, Any]
        if step.name == "cond":
            new = {"branches": tuple(_retraced(body, backend) for body in params["branches"])}
        else:
            names = ("cond_jaxpr", "body_jaxpr") if step.name == "while" else ("jaxpr",)
            new = {name: _retraced(params[name], backend) for name in names}
    return replace(step, eqn=eqn.replace(params={**params, **new}))


def _why_not_entered(step: Step) -> str | None:
    unknown = None if step.name in _ENTERED else f"fuse does not enter {step.name}"
    return _why_pinned(step) or unknown


def _why_pinned(step: Step) -> str | None:
    eqn = step.eqn
    if EXEMPT_SCOPE in scopes(eqn):
        return "the backend is 'xla' here"
    if eqn.ctx.xla_metadata or getattr(eqn.ctx, "compute_type", None):
        return "fuse leaves what has XLA metadata or a place to run"
    if step.is_custom_call:
        return "fuse leaves a function that has a derivative rule of its own"
    if not all(map(is_plain_array, (*step.inputs, *step.outputs))):
        return "fuse leaves a call that takes a ref or a token, and a region that enables x64"
    return None


def _leave_products(eqn: JaxprEqn, reason: str, backend: Backend) -> None:
    """Gives `explain` the reason for each product that is `eqn` or lies within it."""
    backend = replace(backend, line=_source.line_of(eqn.source_info.traceback) or backend.line)
    if eqn.primitive.name in products.KINDS:
        backend.leave(reason, eqn)
    for inner in _inner_equations(eqn):
        _leave_products(inner, reason, backend)


def _inner_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    return (inner for body in jaxprs_in_params(eqn.params) for inner in body.eqns)


def _holds_anchors(eqn: JaxprEqn) -> bool:
    return any(x.primitive.name in _SOUGHT or _holds_anchors(x) for x in _inner_equations(eqn))


def _retraced(body: ClosedJaxpr, backend: Backend) -> ClosedJaxpr:
    return jax.make_jaxpr(rewritten(body, backend))(*map(type_of, body.in_avals))


def _checkpoint(step: Step, backend: Backend) -> Step:
    """A checkpoint's body can close over nothing, so its constants become its first operands."""
    params = dict(step.eqn.params)
    body = _retraced(ClosedJaxpr(params["jaxpr"], ()), backend)
    constants = [Value(jax.typeof(x), x) for x in body.consts]
    if count := len(constants):
        function = inlined(body.jaxpr, lambda _: False)
        types = map(type_of, (*body.consts, *body.in_avals))
        body = jax.make_jaxpr(lambda *xs: function(*xs[count:], *xs[:count]))(*types)
        if isinstance(params["prevent_cse"], tuple):
            params["prevent_cse"] = (False,) * count + params["prevent_cse"]
    eqn = step.eqn.replace(params={**params, "jaxpr": body.jaxpr})
    return replace(step, eqn=eqn, inputs=[*constants, *step.inputs])


def _shard_map(eqn: JaxprEqn, backend: Backend, *args: Any) -> Sequence[Any]:
    params = eqn.params

    def on_shard(*shards: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(rewritten(ClosedJaxpr(params["jaxpr"], ()), backend)(*shards))

    with eqn.ctx.manager:
        return jax.shard_map(
            on_shard,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*args)
