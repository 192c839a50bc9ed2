"""Identities that show the partitioner where a rows kernel starts, and what it may overwrite.

They occur only in the engine's own traces, and so have no lowering.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive

from ck_jax._internals import (
    Zero,
    fancy_primitive_batchers,
    is_undefined_primal,
    primitive_jvps,
    primitive_transposes,
)
from ck_jax._programs.space import Space


def _identity(name: str) -> Primitive:
    primitive = Primitive(f"ck_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *avals, **_: list(avals))
    return primitive


def _mark_primals(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    return primitive.bind(*primals, **params), list(tangents)


rows_p = _identity("rows")
overwritable_p = _identity("overwritable")
MARKERS = (rows_p.name, overwritable_p.name)
primitive_jvps[rows_p] = partial(_mark_primals, rows_p)
primitive_jvps[overwritable_p] = partial(_mark_primals, overwritable_p)


def rows(arrays: Sequence[jax.Array], space: Space) -> list[jax.Array]:
    """Returns `arrays`, as the arguments of a rows kernel over `space`."""
    return rows_p.bind(*arrays, space=space)


def overwritable(x: jax.Array) -> jax.Array:
    """Returns `x`, whose buffer a later product may reuse for its first result."""
    return overwritable_p.bind(x)[0]


# A linear identity on the tangents of a kernel's results, whose transpose is `rows_p`.
exit_p = _identity("exit")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def exits(space: Space, *results: jax.Array) -> list[jax.Array]:
    """Returns a kernel's `results`. Their cotangents become the arguments of a rows kernel."""
    return list(results)


def _on_nonzero(primitive: Primitive, tangents: Sequence[Any], space: Space) -> list[Any]:
    is_given = [not isinstance(t, Zero | SymbolicZero | None) for t in tangents]
    given = list(itertools.compress(tangents, is_given))
    marked = iter(primitive.bind(*given, space=space) if given else ())
    return [next(marked) if has else t for t, has in zip(tangents, is_given, strict=True)]


def _exit_jvp(space: Space, primals: Any, tangents: Any) -> tuple[Any, Any]:
    return list(primals), _on_nonzero(exit_p, tangents, space)


def _exit_transpose(cotangents: Any, *tangents: Any, space: Space) -> list[Any]:
    # A rule may give zeros as an array, which is no unknown and takes no cotangent.
    pairs = zip(cotangents, map(is_undefined_primal, tangents), strict=True)
    return _on_nonzero(rows_p, [c if is_unknown else None for c, is_unknown in pairs], space)


def _exit_batch(axis: Any, args: Any, dims: Sequence[Any], *, space: Space) -> tuple[Any, Any]:
    if any(dim is not None for dim in dims):
        space = space.batched(axis.size)
    led = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims, strict=True)]
    return exit_p.bind(*led, space=space), [None if dim is None else 0 for dim in dims]


exits.defjvp(_exit_jvp, symbolic_zeros=True)
primitive_jvps[exit_p] = lambda primals, tangents, space: _exit_jvp(space, primals, tangents)
primitive_transposes[exit_p] = _exit_transpose
fancy_primitive_batchers[exit_p] = _exit_batch
