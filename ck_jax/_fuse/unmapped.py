"""Keeps a result unmapped under `vmap` if all that it is computed from is unmapped.

A kernel maps all of its results if any operand is mapped. `out_axes=None` would refuse those.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.sharding import PartitionSpec

from ck_jax._internals import (
    dce_rules,
    fancy_primitive_batchers,
    primitive_jvps,
    primitive_transposes,
    register_lowering,
)
from ck_jax._programs.function import Function, free_values, needed
from ck_jax._programs.shards import entries
from ck_jax._rules.autodiff import Arrays


def with_sources(function: Function, args: Arrays, results: Arrays) -> list[jax.Array]:
    """Returns the `results` of `function` on `args`, each marked with those that it depends on."""
    arrays, marked = dict(zip(function.inputs, args, strict=True)), []
    for value, y in zip(function.outputs, results, strict=True):
        sources = [arrays[x] for x in free_values(needed(function.steps, [value]), [value])]
        marked.append(y if len(sources) == len(args) else _made_of_p.bind(y, *sources))
    return marked


def _batch(axis: Any, args: Arrays, dims: Sequence[int | None]) -> tuple[jax.Array, int | None]:
    (y, *sources), (dim, *source_dims) = args, dims
    if dim is not None and axis.size != 0 and all(own is None for own in source_dims):
        y, dim = _first(y, dim), None
    return _made_of_p.bind(y, *sources), dim


def _first(copies: jax.Array, dim: int) -> jax.Array:
    """Returns one of the equal arrays along `dim`, which may be sharded."""
    aval = jax.typeof(copies)
    spec = list(entries(aval))
    if spec.pop(dim) is None:
        return lax.index_in_dim(copies, 0, dim, keepdims=False)
    # A slice of a sharded axis is refused, but a gather is not.
    sharding = aval.sharding.update(spec=PartitionSpec(None, *spec))
    return jnp.moveaxis(copies, dim, 0).at[jnp.zeros(1, int)].get(out_sharding=sharding)[0]


def _without_sources(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops the marker, or else a checkpoint would compute the sources again for its sake."""
    eqn = rest[-1]  # newer versions of JAX pass more before it
    copy = eqn.replace(primitive=lax.copy_p, invars=eqn.invars[:1])
    return [*used, *[False] * len(eqn.invars[1:])], copy if used[0] else None


_made_of_p = Primitive("ck_made_of")
_made_of_p.def_impl(lambda y, *_: y)
_made_of_p.def_abstract_eval(lambda y, *_: y)
register_lowering(_made_of_p, lambda _, y, *__: [y])
primitive_jvps[_made_of_p] = lambda xs, ts: (_made_of_p.bind(*xs), ts[0])
primitive_transposes[_made_of_p] = lambda c, _, *sources: [c, *[None] * len(sources)]
fancy_primitive_batchers[_made_of_p] = _batch
dce_rules[_made_of_p] = _without_sources
