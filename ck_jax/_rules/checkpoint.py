"""Lets the policies of `jax.checkpoint` treat a product's results as they treat `jnp.dot`'s.

A policy cannot see into a `custom_jvp`. So each result passes through a marker, an identity whose
rule asks the policy about the `dot_general` or the convolution that plain JAX would have run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax
from jax.ad_checkpoint import Offloadable, Saveable
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive

from ck_jax._internals import (
    fancy_primitive_batchers,
    mem_kind_to_space,
    partial_eval_jaxpr_custom_rules,
    primitive_jvps,
    primitive_transposes,
    register_lowering,
)
from ck_jax._programs.trace import type_of


class DotOperand(NamedTuple):
    """One side of a `dot_general`."""

    shape: tuple[Any, ...]
    dtype: Any
    contracted: tuple[int, ...]
    batch: tuple[int, ...]

    def mapped(self, size: Any, is_batch: bool) -> "DotOperand":
        """Returns the operand with a new first axis."""
        contracted, batch = (tuple(d + 1 for d in dims) for dims in (self.contracted, self.batch))
        return DotOperand((size, *self.shape), self.dtype, contracted, (0,) * is_batch + batch)


# Gives the equation of a convolution, if a policy has to be asked about it. It is hashable.
Convolution: TypeAlias = Callable[[], JaxprEqn]


def as_product(
    result: jax.Array,
    dot: tuple[DotOperand, DotOperand] | Convolution,
    lhs_sources: Sequence[jax.Array],
    rhs_sources: Sequence[jax.Array],
) -> jax.Array:
    """Marks `result` as that of `dot`.

    The sources are the arrays that each side is made of. They only show which sides `vmap` maps.
    """
    sources = (*lhs_sources, *rhs_sources)
    return product_p.bind(result, *sources, dot=dot, lhs_count=len(lhs_sources))


def _batch(
    axis: Any, args: Sequence[Any], dims: Sequence[Any], *, dot: Any, lhs_count: int
) -> tuple[jax.Array, int | None]:
    sides = dims[1 : 1 + lhs_count], dims[1 + lhs_count :]
    is_mapped = [any(dim is not None for dim in side) for side in sides]
    if not callable(dot):
        dot = tuple(
            side.mapped(axis.size, all(is_mapped)) if has_axis else side
            for side, has_axis in zip(dot, is_mapped, strict=True)
        )
    return product_p.bind(*args, dot=dot, lhs_count=lhs_count), dims[0]


def _save_or_recompute(
    policy: Callable[..., Any], unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Any]]:
    """Returns the forward's and the backward's equations, what they give, and the new residuals."""
    missing = [var for var, is_staged in zip(eqn.invars, staged, strict=True) if not is_staged]
    if any(unknown):
        return None, eqn, [True], [True], missing
    decision = _ask(policy, eqn.params["dot"])
    if isinstance(decision, Offloadable):
        store, load = _offloaded(eqn, decision)
        return store, load, [False], [True], list(load.invars)
    if decision is True or decision is Saveable:
        return eqn, None, [False], [False], []
    return eqn, eqn, [False], [True], missing


def _ask(policy: Callable[..., Any], dot: tuple[DotOperand, DotOperand] | Convolution) -> Any:
    if callable(dot):
        conv = dot()
        return policy(conv.primitive, *(x.aval for x in conv.invars), **conv.params)
    lhs, rhs = dot
    return policy(
        lax.dot_general_p,
        ShapedArray(lhs.shape, lhs.dtype),
        ShapedArray(rhs.shape, rhs.dtype),
        dimension_numbers=((lhs.contracted, rhs.contracted), (lhs.batch, rhs.batch)),
        precision=None,
        preferred_element_type=None,
        out_sharding=None,
    )


def _offloaded(eqn: JaxprEqn, route: Offloadable) -> tuple[JaxprEqn, JaxprEqn]:
    """Returns the equation that also copies the result to other memory, and the one back."""

    def round_trip(y: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, far = jax.jit(lambda y: (y, jax.device_put(y, mem_kind_to_space(route.dst))))(y)
        return y, jax.device_put(far, mem_kind_to_space(route.src))

    with eqn.ctx.manager:
        store, load = jax.make_jaxpr(round_trip)(type_of(eqn.outvars[0].aval)).eqns
    store = store.replace(invars=eqn.invars[:1], outvars=[*eqn.outvars, *load.invars])
    return store, load.replace(outvars=eqn.outvars)


product_p = Primitive("ck_product")
product_p.def_impl(lambda y, *_, **__: y)
product_p.def_abstract_eval(lambda y, *_, **__: y)
register_lowering(product_p, lambda _, y, *__, **___: [y])
primitive_jvps[product_p] = lambda xs, ts, **params: (product_p.bind(*xs, **params), ts[0])
primitive_transposes[product_p] = lambda c, _, *sources, **__: [c, *[None] * len(sources)]
fancy_primitive_batchers[product_p] = _batch
partial_eval_jaxpr_custom_rules[product_p] = _save_or_recompute
