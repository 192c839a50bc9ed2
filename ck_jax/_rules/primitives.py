"""The kernel primitives: abstract evaluation, vmap, dead results and linear derivatives."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.export import DisabledSafetyCheck
from jax.extend.core import JaxprEqn, Primitive

from ck_jax._backend import Backend
from ck_jax._errors import UnsupportedError
from ck_jax._internals import (
    Zero,
    apply_primitive,
    dce_rules,
    fancy_primitive_batchers,
    instantiate_zeros,
    is_undefined_primal,
    primitive_jvps,
    primitive_transposes,
    register_lowering,
    zeros_like_aval,
)
from ck_jax._rules import custom_call, lowering, sharding
from ck_jax._rules.autodiff import of_active
from ck_jax._rules.operation import Operation
from ck_jax._runtime import call

# Named here, not by the operations, since a process that only runs an export needs the targets.
NAMES = ("norm", "elementwise", "rearrange", "gemm", "conv", "attention")


def bind(operation: Operation, *operands: jax.Array, backend: Backend) -> list[jax.Array]:
    """Runs `operation` as one custom call, or as its reference if `backend` allows and needs it."""
    return PRIMITIVES[operation.name].bind(
        *operands, operation=operation, backend=backend, partitioned=0
    )


def is_call(eqn: JaxprEqn) -> bool:
    """Whether the equation comes from `bind`, and so lowers to kernels or to a reference."""
    return eqn.primitive in PRIMITIVES.values()


def export_safety_checks() -> list[DisabledSafetyCheck]:
    """What `jax.export.export` must be given as `disabled_checks` for a function with kernels.

    JAX lets only its own custom calls into an export unasked. The export holds native code, and
    runs wherever ck_jax is imported, with no compiler.
    """
    return [DisabledSafetyCheck.custom_call(custom_call.target(name)) for name in NAMES]


def _abstract_eval(*avals: Any, operation: Operation, **_: Any) -> list[Any]:
    return sharding.result_avals(operation, avals)


def _batch(
    axis: Any,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    operation: Operation,
    backend: Backend,
    partitioned: int,
) -> tuple[list[jax.Array], list[int | None]]:
    if all(dim is None for dim in dims):
        results = bind(operation, *operands, backend=backend)
        return results, [None] * len(results)
    # Each device needs all of a shared operand for its part of the batch.
    led = [
        sharding.gathered_over(x, axis.explicit_mesh_axis)[None]
        if dim is None
        else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]
    for pair in operation.pairs():
        if any(dims[k] is not None for k in pair):
            for k in pair:
                led[k] = jnp.broadcast_to(led[k], (axis.size, *led[k].shape[1:]))
    results = bind(operation, *led, backend=backend)
    return results, [0] * len(results)


def _drop_dead_results(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = rest[-1]  # newer versions of JAX pass more before it
    if not any(used):
        return [False] * len(eqn.invars), None
    smaller = None if all(used) else eqn.params["operation"].keeping(used)
    if smaller is not None:
        operation, kept = smaller
        invars = [eqn.invars[k] for k in kept]
        outvars = [var for var, is_used in zip(eqn.outvars, used, strict=True) if is_used]
        # A dropped operand may have been the only one to span an axis of the results.
        if sharding.result_avals(operation, [v.aval for v in invars]) == [v.aval for v in outvars]:
            params = {**eqn.params, "operation": operation}
            reads = [k in kept for k in range(len(eqn.invars))]
            return reads, eqn.replace(invars=invars, outvars=outvars, params=params)
    return [True] * len(eqn.invars), eqn


def _linear_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    operation: Any,
    backend: Backend,
    **_: Any,
) -> tuple[list[jax.Array], list[Any]]:
    # Every other operation is bound inside `autodiff.differentiable`, whose rule a linearized scan
    # loses before JAX 0.12. The reference cannot stand in: it has lost `stop_gradient` and the
    # user's own rules.
    if not hasattr(operation, "transposed"):
        raise UnsupportedError(
            f"{operation.name}: before JAX 0.12, a kernel in a scan has no derivative of its "
            "gradient. Upgrade JAX, use a Python loop, or trace the scan under ck.backend('xla')."
        )
    results = bind(operation, *primals, backend=backend)
    if isinstance(tangents[0], Zero) or not jnp.issubdtype(primals[0].dtype, jnp.inexact):
        return results, [Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    return results, bind(operation, *tangents, backend=backend)


def _transposed_reference(
    operation: Operation, cotangents: Sequence[Any], operands: Sequence[Any]
) -> list[Any]:
    """Serves `jax.linear_transpose`, which promises that the call is linear in some operands."""
    is_linear = list(map(is_undefined_primal, operands))
    origin = [zeros_like_aval(x.aval) for x in itertools.compress(operands, is_linear)]
    _, pull = jax.vjp(of_active(operation.reference, operands, is_linear), *origin)
    pulled = iter(pull(list(map(instantiate_zeros, cotangents))))
    return [next(pulled) if has else None for has in is_linear]


def _linear_transpose(
    cotangents: Sequence[Any], *operands: Any, operation: Any, backend: Backend, **_: Any
) -> list[Any]:
    if not hasattr(operation, "transposed"):
        backend.fall_back(f"{operation.name}: jax.linear_transpose has no kernel. Use jax.vjp")
        return _transposed_reference(operation, cotangents, operands)
    if isinstance(cotangents[0], Zero):
        return [None]
    return bind(operation.transposed(), *cotangents, backend=backend)


def _define(name: str) -> Primitive:
    primitive = Primitive(f"ck_{name}")
    primitive.multiple_results = True
    primitive.def_impl(partial(apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    fancy_primitive_batchers[primitive] = _batch
    dce_rules[primitive] = _drop_dead_results
    primitive_jvps[primitive] = _linear_jvp
    primitive_transposes[primitive] = _linear_transpose
    for platform in (None, "cpu", "cuda", "rocm"):
        rule = partial(lowering.lower, primitive, platform)
        register_lowering(primitive, rule, platform=platform)
    call.register(custom_call.target(name))
    return primitive


PRIMITIVES = {name: _define(name) for name in NAMES}
