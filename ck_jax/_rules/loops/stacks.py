"""Lets a GEMM in a loop read one layer of stacked arrays in place.

XLA copies a slice before it hands it to a custom call. So just before JAX lowers a loop that holds
a GEMM, the body is traced again, and each GEMM also gets the stacks and indices of its sliced
operands. A kernel reads those, and XLA drops the unused slices. A fallback reads the slices.

Only arrays that are constant during the loop count as stacks. XLA would have to copy the whole of
one that the loop updates, to keep it for a GEMM that runs after the update.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params
from jax.extend.core.primitives import scan_p, while_p
from jax.extend.mlir.dialects import stablehlo

from ck_jax._internals import lower_fun, lowering_rule, register_lowering, scan_as_while
from ck_jax._programs.function import is_placed, nested_equations
from ck_jax._rules import chips, lowering, primitives
from ck_jax._rules.loops import scan_outputs
from ck_jax._rules.loops.layers import Layer, Operand
from ck_jax._rules.loops.origins import CALLS, Origin, result_origin

_gemm_p = primitives.PRIMITIVES["gemm"]


class _Value(NamedTuple):
    array: Any
    origin: Origin | None = None

    @property
    def is_slice(self) -> bool:
        return self.origin is not None and self.origin.is_part(self.array)


def register() -> None:
    """Wraps JAX's lowering of loops. One that holds no call of ours is lowered as before."""
    for primitive, wrapper in ((while_p, _lower_while), (scan_p, _lower_scan)):
        register_lowering(primitive, partial(wrapper, lowering_rule(primitive)))


def _lower_while(jax_rule: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    if not _may_gain(ctx, params):
        return jax_rule(ctx, *args, **params)
    start, count = params["cond_nconsts"], params["body_nconsts"]
    avals, constants = ctx.avals_in, slice(start, start + count)
    rewritten = _while_with_origins(params, [*map(Origin, avals[constants])])
    if not _holds(_stacked_p, rewritten):
        return jax_rule(ctx, *args, **params)
    # `_materialized` gives the reason for the barriers. XLA drops those that no kernel reads.
    stacks = [stablehlo.optimization_barrier([x]) for x in args[constants]]
    extended = ctx.replace(avals_in=[*avals[:start], *avals[constants], *avals[start:]])
    results = jax_rule(extended, *args[:start], *stacks, *args[start:], **rewritten)
    ctx.set_tokens_out(extended.tokens_out)
    return results


def _lower_scan(jax_rule: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    """A `scan` becomes a `while`, but if it is unrolled, some of its slices lie outside that.

    So do the stacks of its results, which `scan_outputs.is_blank_stack` finds.
    """
    params = scan_outputs.with_barriers(params)
    if not _may_gain(ctx, params):
        return jax_rule(ctx, *args, **params)

    def as_while(*arrays: Any) -> list[Any]:
        scan = partial(scan_as_while, **params)
        return [y.array for y in _run_function(scan, [_Value(x, Origin(x)) for x in arrays])]

    return lower_fun(as_while, multiple_results=True)(ctx, *args)


def _may_gain(ctx: Any, params: dict[str, Any]) -> bool:
    """On a mesh, a layer may have to be gathered, and the partitioner knows no rule for stacks."""
    return lowering.automatic_devices(ctx) == 1 and _holds(_gemm_p, params)


def _holds(primitive: Primitive, params: dict[str, Any]) -> bool:
    """Returns whether `primitive` occurs, at any depth, in the jaxprs among `params`."""
    return any(eqn.primitive is primitive for eqn in nested_equations(jaxprs_in_params(params)))


def _retraced(body: Any, origins: Sequence[Origin | None]) -> Any:
    """Returns `body` as a function of the leaves of `origins`, and then of its own arguments.

    `origins` describes the first of those arguments.
    """

    def function(origins: Sequence[Origin | None], arrays: Sequence[Any]) -> list[Any]:
        return [y.array for y in _run(body, [_Value(*x) for x in zip_longest(arrays, origins)])]

    return jax.make_jaxpr(function)(origins, body.in_avals)


def _while_with_origins(params: dict[str, Any], origins: Sequence[Origin]) -> dict[str, Any]:
    """Returns the parameters of a loop whose body first takes the `origins` of its constants."""
    count = len(jax.tree.leaves(origins)) + params["body_nconsts"]
    return {**params, "body_jaxpr": _retraced(params["body_jaxpr"], origins), "body_nconsts": count}


def _run_function(function: Callable[..., Any], values: Sequence[_Value]) -> list[_Value]:
    return _run(jax.make_jaxpr(function)(*(jax.typeof(x.array) for x in values)), values)


def _run(body: Any, values: Sequence[_Value]) -> list[_Value]:
    """Evaluates the open or closed jaxpr `body`, and follows the origins of its arguments."""
    jaxpr, consts = (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, ())
    known = dict(zip(jaxpr.constvars, map(_Value, consts), strict=True))
    known.update(zip(jaxpr.invars, values, strict=True))

    def read(atom: Any) -> _Value:
        return _Value(atom.val) if isinstance(atom, Literal) else known[atom]

    blanks = scan_outputs.blanks(jaxpr)
    for eqn in jaxpr.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with source, eqn.ctx.manager:
            if scan_outputs.is_blank_stack(eqn, blanks):
                results = [_Value(lax.empty(y.aval.shape, y.aval.dtype)) for y in eqn.outvars]
            else:
                results = _run_equation(eqn, [*map(read, eqn.invars)])
        known.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _run_equation(eqn: JaxprEqn, values: Sequence[_Value]) -> list[_Value]:
    name, arrays = eqn.primitive.name, [x.array for x in values]
    has_origins, has_slices = any(x.origin for x in values), any(x.is_slice for x in values)
    if name in CALLS and has_origins and not is_placed(eqn):
        return _run_call(eqn, values)
    if eqn.primitive is _gemm_p and has_slices:
        return _run_gemm(eqn.params, values)
    if name == "cond" and has_origins and _holds(_gemm_p, eqn.params):
        return _run_cond(eqn, values)
    if name == "scan" and has_slices and _holds(_gemm_p, eqn.params):
        params = scan_outputs.with_barriers(eqn.params)
        return _run_function(partial(scan_as_while, **params), values)
    if name == "while" and has_slices and _holds(_gemm_p, eqn.params):
        return _run_while(eqn.params, values)
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    if eqn.primitive.multiple_results:
        return [*map(_Value, results)]
    origin = values[0].origin if values else None
    return [_Value(results, origin and result_origin(eqn, origin, arrays))]


def _run_call(eqn: JaxprEqn, values: Sequence[_Value]) -> list[_Value]:
    params, name = eqn.params, eqn.primitive.name
    body = params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]
    if name == "jit":
        with jax.named_scope(f"jit({params['name']})"):
            return _run(body, values)
    if name == "remat2":
        if params["differentiated"]:
            values = _behind_barrier(values, params["prevent_cse"])
        with jax.named_scope("checkpoint"):
            return _run(body, values)
    return _run(body, values)


def _behind_barrier(values: Sequence[_Value], marks: bool | Sequence[bool]) -> list[_Value]:
    """Keeps XLA from merging a recomputation with the forward, as `jax.checkpoint` does."""
    marks = [marks] * len(values) if isinstance(marks, bool) else marks
    held = [x for x, is_marked in zip(values, marks, strict=True) if is_marked]
    passed = iter(lax.optimization_barrier(held) if held else ())
    return [next(passed) if is_marked else x for x, is_marked in zip(values, marks, strict=True)]


def _run_cond(eqn: JaxprEqn, values: Sequence[_Value]) -> list[_Value]:
    choice, *arrays = (x.array for x in values)
    origins = [x.origin for x in values[1:]]
    branches = tuple(_retraced(branch, origins) for branch in eqn.params["branches"])
    params = {**eqn.params, "branches": branches}
    return [*map(_Value, eqn.primitive.bind(choice, *jax.tree.leaves(origins), *arrays, **params))]


def _run_while(params: dict[str, Any], values: Sequence[_Value]) -> list[_Value]:
    start, arrays = params["cond_nconsts"], [x.array for x in values]
    constants = values[start : start + params["body_nconsts"]]
    origins = [_materialized(x.origin or Origin(x.array)) for x in constants]
    operands = *arrays[:start], *jax.tree.leaves(origins), *arrays[start:]
    return [*map(_Value, while_p.bind(*operands, **_while_with_origins(params, origins)))]


def _materialized(origin: Origin) -> Origin:
    """Keeps XLA from moving a stack that is a broadcast into the loop, to fill it on every trip."""
    return replace(origin, stack=lax.optimization_barrier(origin.stack))


def _run_gemm(params: dict[str, Any], values: Sequence[_Value]) -> list[_Value]:
    if expand := params["operation"].expansion():

        def run(operation: Any, operands: Sequence[jax.Array]) -> list[jax.Array]:
            return primitives.bind(operation, *operands, backend=params["backend"])

        return _run_function(lambda *operands: expand(run, operands), values)
    stacks, indices = {}, []
    for k, (array, origin) in enumerate(values):
        if origin and origin.is_part(array) and (index := origin.layer(array.size)) is not None:
            stacks[k] = origin.stack
            indices.append(index)
    operands = *(x.array for x in values), *stacks.values(), *indices
    return [*map(_Value, _stacked_p.bind(*operands, positions=tuple(stacks), **params))]


def _abstract_eval(*avals: Any, positions: Sequence[int], **params: Any) -> Any:
    return _gemm_p.abstract_eval(*avals[: len(avals) - 2 * len(positions)], **params)[0]


def _lower(platform: Any, ctx: Any, *values: Any, positions: Sequence[int], **params: Any) -> Any:
    count = len(values) - 2 * len(positions)
    added = list(map(Operand, values[count:], ctx.avals_in[count:]))
    layers = map(Layer, added[: len(positions)], added[len(positions) :])
    own = ctx.replace(avals_in=ctx.avals_in[:count])
    sliced = dict(zip(positions, layers, strict=True))
    return lowering.lower(_gemm_p, platform, own, *values[:count], sliced=sliced, **params)


# A GEMM whose operands are followed by the stacks of those at `positions`, and then their indices.
# It exists only during lowering, and so needs no other rules.
_stacked_p = Primitive("ck_stacked_gemm")
_stacked_p.multiple_results = True
_stacked_p.def_abstract_eval(_abstract_eval)
for _platform in (None, *chips.PLATFORMS.values()):
    register_lowering(_stacked_p, partial(_lower, _platform), platform=_platform)
