"""Prepares a traced program so that lowering tells what became of each call, and walks over it."""

import functools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from ck_jax._backend import Inquiry
from ck_jax._explain.describe import elements
from ck_jax._internals import dce_jaxpr
from ck_jax._programs.trace import type_of
from ck_jax._rules import autodiff
from ck_jax._rules.primitives import is_call
from ck_jax._source import PACKAGE, Line, is_library

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
# Kernels of other libraries, whose arithmetic is unknown. These are the starts of their names.
_FOREIGN = ("pallas_call", "ffi_call", "call_exported", "dot_product_attention", "scaled_matmul")

_EXPLAIN = os.path.dirname(__file__) + os.sep


@dataclass(frozen=True)
class Context:
    """Where an equation comes from, and how often it runs."""

    line: Line
    scopes: tuple[str, ...] = ()
    phase: str = "forward"  # or "backward", "recomputed" or "tangent"
    origin: str = "user"  # or "op" if one of ours bound it, or "attention" if JAX's own did
    trips: int = 1  # of the enclosing `scan`s
    depends_on_data: bool = False  # whether a `while_loop` or a `cond` encloses it
    devices: int = 1  # of the enclosing `shard_map`s


def is_foreign(eqn: JaxprEqn) -> bool:
    """Whether the equation runs a kernel of another library."""
    return eqn.primitive.name.startswith(_FOREIGN)


def with_own_inquiries(program: ClosedJaxpr) -> ClosedJaxpr:
    """Returns the live part of `program`, with a fresh `Inquiry` in each distinct call's backend.

    JAX lowers equal calls only once. They share their inquiry, so each can read the outcome.
    """
    inquiries: dict[Any, Inquiry] = {}

    def equation(eqn: JaxprEqn) -> JaxprEqn:
        if not is_call(eqn):
            return eqn.replace(params={name: nested(x) for name, x in eqn.params.items()})
        backend = eqn.params["backend"]
        key = (eqn.ctx, *eqn.params.items(), *(x.aval for x in eqn.invars))
        own = inquiries.setdefault(key, Inquiry(backend.arch))
        return eqn.replace(params={**eqn.params, "backend": replace(backend, inquiry=own)})

    def nested(param: Any) -> Any:
        if isinstance(param, Jaxpr | ClosedJaxpr):
            return rewritten(param)
        if isinstance(param, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in param):
            return getattr(param, "_make", tuple)(map(nested, param))
        return param

    @functools.cache  # a function that was traced once is then still lowered once
    def rewritten(jaxpr: Any) -> Any:
        if isinstance(jaxpr, Jaxpr):
            return jaxpr.replace(eqns=list(map(equation, jaxpr.eqns)))
        return ClosedJaxpr(rewritten(jaxpr.jaxpr), jaxpr.consts)

    live, _ = dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), instantiate=True)
    return ClosedJaxpr(rewritten(live), program.consts)


def walk(jaxpr: Jaxpr, outer: Context, platform: str) -> Iterator[tuple[JaxprEqn, Context]]:
    """Yields our calls, foreign ones and XLA's products in program order, with their contexts."""
    for eqn in jaxpr.eqns:
        if is_call(eqn) or is_foreign(eqn) or eqn.primitive.name in _PRODUCTS:
            yield eqn, _context_of(eqn, outer)
        elif bodies := _bodies(eqn, platform):
            inner = _inside(eqn, _context_of(eqn, outer))
            for body in bodies if inner.trips else ():
                yield from walk(body, inner, platform)


def _bodies(eqn: JaxprEqn, platform: str) -> list[Jaxpr]:
    """Returns the functions that `eqn` may run on `platform`."""
    if targets := eqn.params.get("branches_platforms"):  # from `lax.platform_dependent`
        branches = zip(eqn.params["branches"], targets, strict=True)
        return [body.jaxpr for body, names in branches if names is None or platform in names][:1]
    if eqn.primitive is autodiff.linear_p:
        push = functools.partial(autodiff.push, **eqn.params)
        return [jax.make_jaxpr(push)(*(type_of(x.aval) for x in eqn.invars)).jaxpr]
    if eqn.primitive.name == "custom_linear_solve":  # the others serve only its derivatives
        return [eqn.params["jaxprs"].solve.jaxpr]
    return list(jaxprs_in_params(eqn.params))


def _inside(eqn: JaxprEqn, context: Context) -> Context:
    """Returns the context of the bodies of `eqn`, given its own."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        return replace(context, trips=context.trips * elements([params["length"]]))
    if name in ("while", "cond") and not params.get("branches_platforms"):
        return replace(context, depends_on_data=True)
    if name == "shard_map":
        devices = math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
        return replace(context, devices=context.devices * devices)
    if eqn.primitive is autodiff.linear_p:
        return replace(context, phase="tangent")
    return context


def _context_of(eqn: JaxprEqn, outer: Context) -> Context:
    """Reads where `eqn` comes from. Its traceback and names end at the function that holds it."""
    phase, scopes = outer.phase, list(outer.scopes)
    for entry in eqn.source_info.name_stack.stack:
        if type(entry).__name__ == "Transform":
            phase = "backward" if entry.name == "transpose" else phase
        elif entry.name == "rematted_computation":
            phase = "recomputed"
        elif "->" not in entry.name:  # `jnp.einsum` makes a scope of its subscripts
            scopes.append(entry.name)
    traceback = eqn.source_info.traceback
    # A tangent's equations were traced by this module, and so have no line of their own.
    frames: list[Any] = traceback.frames if traceback and phase != "tangent" else []
    origin, line = None, None
    for frame in frames:
        if not is_library(frame.file_name):
            line = Line(frame.file_name, frame.line_num)
            break
        if frame.function_name == "dot_product_attention":
            origin = "attention"
        elif frame.file_name.startswith(PACKAGE) and not frame.file_name.startswith(_EXPLAIN):
            origin = "op"
    origin = origin or ("user" if line else outer.origin)
    return replace(outer, line=line or outer.line, scopes=tuple(scopes), phase=phase, origin=origin)
