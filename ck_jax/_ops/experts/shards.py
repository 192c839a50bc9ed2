"""Has each device route its own tokens, since one sort of them all would gather them."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax

from ck_jax._engine.fingerprint import Fingerprinted, fingerprinted
from ck_jax._internals import is_under_jit
from ck_jax._programs.shards import entries, mesh_axes, meshes_of, reshape, resharded, without
from ck_jax._programs.trace import trace

# XLA shards Auto axes only later. With fewer rows for each expert, a device that turned out to have
# several parts would spend its time reading the weights for each.
_FEWEST_ROWS = 64


def by_shards(
    fn: Callable[..., jax.Array], arrays: Sequence[jax.Array], weights: Any, n_axis: int, count: int
) -> jax.Array:
    """Returns `fn` of `arrays`, which it takes as matrices with a row for each token.

    The second lists the tokens' choices among `count` experts. A mesh axis that splits the hidden
    axis of `weights` needs all its tokens.
    """
    *shape, choices = arrays[1].shape
    *given, _ = entries(jax.typeof(arrays[0]))
    along = [without(entry, entries(jax.typeof(weights))[n_axis]) for entry in given]
    mesh = max(meshes_of([*arrays, weights]), key=lambda mesh: mesh.size)
    parts = [math.prod(mesh.shape[name] for name in mesh_axes(entry)) for entry in along]
    tokens = math.prod(shape)

    def of_matrices(*some: jax.Array) -> jax.Array:
        own = some[0].shape[:-1]
        rows = [reshape(x, (math.prod(own), x.shape[-1])) for x in some]
        if not mesh.explicit_axes and (devices := _auto_parts(mesh, tokens, choices, count)) > 1:
            y = jax.vmap(fn)(*(x.reshape(devices, -1, x.shape[-1]) for x in rows))
        else:
            y = fn(*rows)
        return reshape(y, (*own, y.shape[-1]))

    def from_axis(axis: int, *some: jax.Array) -> jax.Array:
        if axis == len(shape):
            return of_matrices(*some)
        if along[axis] is None:
            return from_axis(axis + 1, *some)
        sizes = (parts[axis], shape[axis] // parts[axis])
        cut = (reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])) for x in some)
        y = jax.vmap(lambda *xs: from_axis(axis + 1, *xs), axis, axis)(*cut)
        return reshape(y, (*y.shape[:axis], shape[axis], *y.shape[axis + 2 :]))

    def whole() -> jax.Array:
        # A `vmap` over a sharded axis finds its mesh only in the context.
        with jax.sharding.use_abstract_mesh(mesh) if any(along) else nullcontext():
            y = from_axis(0, *(_placed(x, along, mesh) for x in arrays))
        return resharded(y, [*given, None]) if any(given) else y

    lacks_devices = mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
    return _as_one_program(whole) if lacks_devices and not is_under_jit() else whole()


def _as_one_program(fn: Callable[[], jax.Array]) -> jax.Array:
    """Returns `fn()` by a `jit`, which finds the mesh's devices in the arrays that `fn` reads."""
    traced = trace(fn)
    same = fingerprinted(traced.function)
    (y,) = (_jitted(same) if same else jax.jit(traced.function.arrays))(*traced.captured)
    return y


@functools.lru_cache(maxsize=64)
def _jitted(same: Fingerprinted) -> Callable[..., Any]:
    return jax.jit(same.function.arrays)


def _auto_parts(mesh: Any, tokens: Any, choices: int, experts: int) -> int:
    if not isinstance(tokens, int):
        return 1
    parts = math.gcd(tokens, math.prod(mesh.shape[name] for name in mesh.auto_axes))
    return parts if tokens * choices >= parts * experts * _FEWEST_ROWS else 1


def _placed(x: jax.Array, along: Sequence[Any], mesh: Any) -> jax.Array:
    """Returns `x` with its tokens sharded by `along`, and its last axis whole."""
    if not mesh.explicit_axes:
        return x
    spec = jax.sharding.PartitionSpec(*along, None)
    return jax.sharding.reshard(x, jax.sharding.NamedSharding(mesh, spec))
