"""Rules for `checkify`, which cannot see into our primitives: it checks their plain JAX instead.

The results still come from the primitives, so checking changes no value.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.core.primitives import custom_jvp_call_p
from jax.sharding import NamedSharding, PartitionSpec

from ck_jax._internals import checkify_jaxpr, error_checks
from ck_jax._programs import markers
from ck_jax._programs.trace import trace
from ck_jax._rules import autodiff, primitives, sharding
from ck_jax._rules.operation import Operation


def _rule(
    primitive: Primitive, reference: Callable[..., Any], *args: Any, **params: Any
) -> tuple[checkify.Error, Any]:
    """Binds `primitive`, and looks for float errors in `reference(*operands, **params)`."""
    # Newer versions of JAX pass a context before the error.
    at = next(k for k, arg in enumerate(args) if isinstance(arg, checkify.Error))
    error, enabled, *operands = args[at:]
    if wanted := enabled & checkify.float_checks:
        values = [lax.stop_gradient(x) for x in operands]
        # This drops the dead steps, which in a derivative run on placeholder zeros.
        traced = trace(partial(reference, **params), *values)
        live = jax.make_jaxpr(traced.function)(*values, *traced.captured)
        error, _ = checkify_jaxpr(*args[:at], live, wanted, error, *values, *traced.captured)
    return error, primitive.bind(*operands, **primitive.get_bind_params(params))


def _reference(*operands: jax.Array, operation: Operation, **_: Any) -> Sequence[jax.Array]:
    mesh = sharding.mesh_of([jax.typeof(x) for x in operands])
    if mesh.explicit_axes:  # a reference is written for one device's arrays
        operands = jax.sharding.reshard(operands, NamedSharding(mesh, PartitionSpec()))
    return operation.reference(*operands)


def _custom_jvp_rule(jax_rule: Callable[..., Any], *args: Any, **params: Any) -> Any:
    """Checks an op outside its `custom_jvp`, in which `grad(checkify(f))` would lose the errors."""
    body = params["call_jaxpr"]
    if not autodiff.is_op(body):
        return jax_rule(*args, **params)
    return _rule(custom_jvp_call_p, lambda *xs, **_: jaxpr_as_fun(body)(*xs), *args, **params)


def register() -> None:
    references: list[tuple[Primitive, Callable[..., Any]]] = [
        *((primitive, _reference) for primitive in primitives.PRIMITIVES.values()),
        (autodiff.linear_p, autodiff.push),
        (markers.true_divide_p, lax.div),
    ]
    for primitive, reference in references:
        error_checks[primitive] = partial(_rule, primitive, reference)
    error_checks[custom_jvp_call_p] = partial(_custom_jvp_rule, error_checks[custom_jvp_call_p])
