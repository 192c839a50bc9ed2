"""Refuses a derivative only where it is used, so that a later `stop_gradient` may discard it.

JAX differentiates a step before it sees what reads the result. So the tangent becomes a primitive
that raises an error when a cotangent reaches it, or when it is still there to be compiled. An eager
`jvp` evaluates even the tangents that it will discard, and gets NaN.
"""

from functools import partial
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive

from ck_jax._internals import (
    Zero,
    defjvp,
    defvectorized,
    primitive_transposes,
    register_lowering,
    zeros_like_aval,
)
from ck_jax._rules.autodiff import is_differentiable, zero_tangent

Tree = TypeVar("Tree")


def without_derivative(results: Tree, x: jax.Array, message: str) -> Tree:
    """Returns `results`, whose derivative by `x` raises a `TypeError` with `message` if it is used.

    Compute them from `stop_gradient(x)`.
    """
    return jax.tree.map(lambda y: _tied(y, x, message) if is_differentiable(y) else y, results)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _tied(y: jax.Array, x: jax.Array, message: str) -> jax.Array:
    return y


@partial(_tied.defjvp, symbolic_zeros=True)
def _(message: str, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    (y, x), t = primals, tangents[1]
    if isinstance(t, SymbolicZero):
        return y, zero_tangent(y)
    refused = _refused_p.bind(t.astype(jnp.float32).sum(), message=message)
    zeros = zeros_like_aval(jax.typeof(y)).astype(jnp.float32)
    return _tied(y, x, message), (zeros + refused).astype(y.dtype)


def _raise(*_: Any, message: str) -> NoReturn:
    raise TypeError(message)


def _transpose(cotangent: Any, _: Any, *, message: str) -> list[None]:
    return [None] if isinstance(cotangent, Zero) else _raise(message=message)


_refused_p = Primitive("ck_refused_tangent")
_refused_p.def_impl(lambda t, message: t * jnp.nan)
_refused_p.def_abstract_eval(lambda t, message: t)
register_lowering(_refused_p, _raise)
primitive_transposes[_refused_p] = _transpose
defjvp(_refused_p, lambda tangent, t, message: _refused_p.bind(tangent, message=message))
defvectorized(_refused_p)
