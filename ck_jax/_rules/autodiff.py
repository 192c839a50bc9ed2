"""Derivatives whose reverse mode is a kernel, and whose forward mode still works.

`jax.custom_vjp` has no forward mode. So an op is a `jax.custom_jvp` whose tangent is a linear
primitive: evaluated, that pushes tangents forward in XLA; transposed, it runs the backward kernels.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval

from ck_jax._internals import (
    Zero,
    fancy_primitive_batchers,
    is_undefined_primal,
    lower_fun,
    primitive_jvps,
    primitive_transposes,
    register_lowering,
)

Arrays = Sequence[jax.Array]


class Derivative(ABC):
    """An op's linear map from the tangents of its active arguments to those of its float results.

    It closes over no array: the point at which it is taken comes in as `residuals`.
    """

    @abstractmethod
    def push(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        """The results' tangents, in plain JAX."""

    @abstractmethod
    def pull(self, residuals: Arrays, cotangents: Sequence[jax.Array | None]) -> Arrays:
        """The arguments' cotangents, by kernels. None is a zero; at least one is not."""

    @abstractmethod
    def reached_from(self, marked: Sequence[bool]) -> Sequence[bool]:
        """For each result, whether it depends on any of the marked residuals and tangents."""

    @abstractmethod
    def batched(self, axis: Any, has_axis: Sequence[bool]) -> "Derivative":
        """The map under `vmap` along `axis`, which the marked inputs have as their first axis.

        So do the results that those reach. A shared weight stays unbatched, so that its gradient
        is summed over the batch inside the kernel.
        """

    def __call__(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        """`push`. JAX's caches hold a callable weakly, and would keep any other from every call."""
        return self.push(residuals, tangents)

    def __repr__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True, eq=False, repr=False)
class Mapped(Derivative):
    """A derivative under `vmap`, all of whose results depend on all of its inputs."""

    inner: Derivative
    has_axis: tuple[bool, ...]  # of the residuals, and then the tangents

    def push(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        return jax.vmap(self.inner.push, self._axes(len(residuals)))([*residuals], [*tangents])

    def pull(self, residuals: Arrays, cotangents: Sequence[jax.Array | None]) -> Arrays:
        of_residuals, of_tangents = self._axes(len(residuals))
        pulled = jax.vmap(self.inner.pull, (of_residuals, 0))([*residuals], cotangents)
        return [
            x.sum(0) if axis is None else x for x, axis in zip(pulled, of_tangents, strict=True)
        ]

    def _axes(self, count: int) -> tuple[list[int | None], list[int | None]]:
        axes = [0 if has else None for has in self.has_axis]
        return axes[:count], axes[count:]

    def reached_from(self, marked: Sequence[bool]) -> Sequence[bool]:
        return self.inner.reached_from(marked)

    def batched(self, axis: Any, has_axis: Sequence[bool]) -> Derivative:
        return Mapped(self, tuple(has_axis))


def is_differentiable(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def of_active(fn: Callable[..., Any], args: Arrays, active: Sequence[bool]) -> Callable[..., Any]:
    """`fn` as a function of its `active` arguments. The others stay as they are in `args`."""

    def call(*chosen: jax.Array) -> Any:
        rest = iter(chosen)
        return fn(*(next(rest) if has else x for x, has in zip(args, active, strict=True)))

    return call


def differentiable(
    forward: Callable[..., Arrays],
    linearize: Callable[[Arrays, Sequence[bool]], tuple[Arrays, Arrays, Derivative]],
) -> Callable[..., Arrays]:
    """`forward`, a function of flat arrays that closes over no tracer, with a derivative.

    `linearize(args, active)` gives the results, the residuals and the derivative by the active
    arguments. It must itself be built from differentiable ops, for the higher orders.
    """

    @jax.custom_jvp
    def ck_op(*args: jax.Array) -> Arrays:
        return list(forward(*args))

    @partial(ck_op.defjvp, symbolic_zeros=True)
    def _(args: Arrays, tangents: Sequence[Any]) -> tuple[Arrays, list[Any]]:
        active = [
            not isinstance(t, SymbolicZero) and is_differentiable(x)
            for x, t in zip(args, tangents, strict=True)
        ]
        if not any(active):
            results = ck_op(*args)
            return results, [zero_tangent(y) for y in results]
        results, residuals, derivative = linearize(args, active)
        avals = tuple(jax.typeof(y).to_tangent_aval() for y in results if is_differentiable(y))
        given = list(itertools.compress(tangents, active))
        # Past `stop_gradient`, a tangent must be known to be zero. What follows may have no
        # derivative, or an infinite one.
        reached = derivative.reached_from([False] * len(residuals) + [True] * len(given))
        floats = [k for k, y in enumerate(results) if is_differentiable(y)]
        bound = _bind(derivative, residuals, given, avals) if any(reached) else ()
        pushed = dict(itertools.compress(zip(floats, bound, strict=False), reached))
        return list(results), [pushed.get(k, zero_tangent(y)) for k, y in enumerate(results)]

    return ck_op


def is_op(body: Any) -> bool:
    """Whether the closed jaxpr `body`, of a `custom_jvp` call, comes from `differentiable`."""
    return body.jaxpr.debug_info.func_name == "ck_op"


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def forward_only(x: jax.Array, message: str) -> jax.Array:
    """`x`. Differentiating through it raises a `TypeError` with `message`."""
    return x


@partial(forward_only.defjvp, symbolic_zeros=True)
def _(message: str, primals: Arrays, tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
    if not isinstance(tangents[0], SymbolicZero):
        raise TypeError(message)
    return primals[0], tangents[0]


def zero_tangent(y: jax.Array) -> Any:
    return SymbolicZero(jax.typeof(y).to_tangent_aval())


def _bind(derivative: Derivative, residuals: Arrays, tangents: Arrays, avals: Any) -> Arrays:
    return linear_p.bind(
        *residuals, *tangents, derivative=derivative, count=len(residuals), avals=avals
    )


def push(*args: jax.Array, derivative: Derivative, count: int, avals: Any) -> Arrays:
    return list(derivative(args[:count], args[count:]))


def _transpose(
    cotangents: Sequence[Any], *args: Any, derivative: Derivative, count: int, avals: Any
) -> list[Any]:
    given = [None if isinstance(c, Zero) else c for c in cotangents]
    if all(c is None for c in given):
        return [None] * len(args)
    pulled = zip(derivative.pull(args[:count], given), args[count:], strict=True)
    return [None] * count + [c if is_undefined_primal(t) else None for c, t in pulled]


def _jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> Any:
    active = [not isinstance(t, Zero) for t in tangents]
    active_primals, pushed = (
        tuple(itertools.compress(some, active)) for some in (primals, tangents)
    )
    return jax.jvp(of_active(partial(push, **params), primals, active), active_primals, pushed)


def _batch(
    axis: Any, args: Arrays, dims: Sequence[Any], *, derivative: Derivative, count: int, avals: Any
) -> tuple[Arrays, list[int | None]]:
    has_axis = [dim is not None for dim in dims]
    if not any(has_axis):
        return _bind(derivative, args[:count], args[count:], avals), [None] * len(avals)
    # `custom_jvp` needs each tangent mapped only if its result is.
    reached = derivative.reached_from(has_axis)
    derivative, mesh_axis = derivative.batched(axis, has_axis), axis.explicit_mesh_axis
    args = [
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims, strict=True)
    ]
    avals = tuple(
        unmapped_aval(axis.size, 0, aval, mesh_axis) if has else aval
        for aval, has in zip(avals, reached, strict=True)
    )
    results = _bind(derivative, args[:count], args[count:], avals)
    return results, [0 if has else None for has in reached]


linear_p = Primitive("ck_linear")
linear_p.multiple_results = True
linear_p.def_impl(push)
linear_p.def_abstract_eval(lambda *args, avals, **_: list(avals))
register_lowering(linear_p, lower_fun(push, multiple_results=True))
primitive_transposes[linear_p] = _transpose
primitive_jvps[linear_p] = _jvp
fancy_primitive_batchers[linear_p] = _batch
