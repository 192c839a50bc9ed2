"""Grouped products in plain JAX, and the moves of rows between tokens and groups.

`GemmSpec` gives the shapes. Every array has the groups on its third axis from the end.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from ck_jax._plan.gemm.spec import GemmSpec, Routing
from ck_jax._plan.sizes import ceil_div
from ck_jax._programs.shards import entries, in_auto_axes, mesh_axes, without
from ck_jax._rules.sharding import mesh_of

# Multiplies two batches of matrices as the dense spec says.
Matmul = Callable[[GemmSpec, jax.Array, jax.Array], jax.Array]


def group_ends(sizes: jax.Array, extent: Any) -> jax.Array:
    """Returns where each group ends, along the last axis. No sum overflows."""
    limit = jnp.asarray(extent, jnp.uint32)
    clipped = jnp.minimum(jnp.maximum(sizes, 0).astype(jnp.uint32), limit)
    ends = lax.associative_scan(lambda x, y: jnp.minimum(x + y, limit), clipped, axis=-1)
    return ends.astype(jnp.int32)


def group_of(positions: jax.Array, ends: jax.Array) -> jax.Array:
    """Returns the group of each position, or the number of groups after the last."""
    return (positions[:, None] >= ends[None]).sum(-1, dtype=jnp.int32)


def sizes_within(sizes: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns the sizes of the groups' parts among some consecutive `positions` of their axis."""
    ends = group_ends(sizes[..., 0, 0], 2**31 - 1) - positions[..., 0, :1, 0]
    return jnp.diff(jnp.maximum(ends, 0), prepend=0)[..., None, None]


def product(
    spec: GemmSpec,
    matmul: Matmul,
    a: jax.Array,
    b: jax.Array,
    routing: Routing[jax.Array],
    out_sharding: NamedSharding | None,
) -> jax.Array:
    """Returns one accumulator. Its work grows with the rows, and not with rows times groups."""
    multiply = partial(_over_batch, partial(_product, spec, matmul))
    mesh = mesh_of([jax.typeof(x) for x in (a, b, *routing.given)])
    if not mesh.explicit_axes:
        return multiply(a, b, routing)
    sharding = out_sharding or NamedSharding(mesh, _natural_spec(spec, a, b, routing))
    return in_auto_axes(multiply, sharding)(a, b, routing)


def scattered(y: jax.Array, slots: jax.Array, dtype: str) -> jax.Array:
    """Adds up, in `dtype`, the rows of `y` that each row of `slots` lists."""
    if 0 in slots.shape:
        return jnp.zeros((*slots.shape[:-1], y.shape[-1]), dtype)
    # XLA makes one pass of these, in this order.
    copies = (_take_rows(y, one).astype(dtype) for one in jnp.split(slots, slots.shape[-1], -1))
    return functools.reduce(operator.add, copies)


def for_tangent(spec: GemmSpec, side: str, factors: list[Any]) -> tuple[GemmSpec, list[Any]]:
    """Leaves a tangent's gather to XLA, unless slots tell where its transpose must add."""
    if spec.gathers != side or spec.has_slots:
        return spec, factors
    *given, rows = factors
    given[side == "b"] = _take_rows(given[side == "b"], rows)
    return replace(spec, gathers=None), given


def gradient_routing(
    spec: GemmSpec, backward: GemmSpec, side: str, routing: Routing[Any] | None
) -> tuple[GemmSpec, list[Any]]:
    """Gives groups to `backward`, the product for the gradient of the matrix on this `side`.

    The cotangent takes that matrix's place. Also returns the routing that it reads.
    """
    if routing is None:
        return backward, []
    gathers: Any = side if spec.scatters else None if spec.gathers == side else spec.gathers
    backward = replace(
        backward,
        ragged="k" if (spec.ragged, side) == ("m", "b") else "m",
        gathers=gathers,
        scatters=spec.gathers == side,
        has_slots=spec.has_slots,
    )
    return backward, routing.given


def _natural_spec(
    spec: GemmSpec, a: jax.Array, b: jax.Array, routing: Routing[jax.Array]
) -> PartitionSpec:
    """Each axis of the product is sharded as the first operand that shards it."""
    of_a, of_b, of_sizes = (entries(jax.typeof(x)) for x in (a, b, routing.group_sizes))
    wanted = [x or y or z for x, y, z in zip(of_a[:-3], of_b, of_sizes, strict=False)]
    is_routed = spec.ragged == "m" and routing.rows is not None
    rows = None if is_routed else of_a[-1 if spec.transpose_a else -2]
    along: list[Any] = []
    for entry in (*wanted, None, rows, of_b[-2 if spec.transpose_b else -1]):
        along.append(without(entry, tuple(name for e in along for name in mesh_axes(e))))
    return PartitionSpec(*along)


def _over_batch(fn: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Maps `fn` over the axes before the groups, along which any of the arrays may broadcast."""
    arrays: Sequence[jax.Array] = jax.tree.leaves(args)
    if arrays[0].ndim == 3:
        return fn(*args)
    inner = partial(_over_batch, fn)
    shared = jax.tree.map(lambda x: x[0] if x.shape[0] == 1 else x, args)
    if all(x.shape[0] == 1 for x in arrays):
        return inner(*shared)[None]
    return jax.vmap(inner, jax.tree.map(lambda x: None if x.shape[0] == 1 else 0, args))(*shared)


def _product(
    spec: GemmSpec, matmul: Matmul, a: jax.Array, b: jax.Array, routing: Routing[jax.Array]
) -> jax.Array:
    """Cuts the groups into tiles of their mean size, of which there are at most twice as many."""
    dense = replace(spec, ragged=None, gathers=None, scatters=False, has_slots=False)
    rows = None if routing.rows is None else routing.rows[0, :, 0]
    extent = rows.shape[0] if rows is not None else a.shape[1]
    groups = routing.group_sizes.shape[0]
    height = ceil_div(extent, groups)

    ends = group_ends(routing.group_sizes[:, 0, 0], extent)
    sizes = jnp.diff(ends, prepend=0)
    tile_counts = ceil_div(sizes, height)
    tile_ends = jnp.cumsum(tile_counts)
    # A group's rows lie this much further on among the tiles' rows.
    shifts = (tile_ends - tile_counts) * height - (ends - sizes)
    tiles = jnp.arange(jax.core.min_dim(2 * groups, extent), dtype=jnp.int32)
    owners = jnp.minimum(group_of(tiles, tile_ends), groups - 1)
    firsts = tiles * height - shifts[owners]
    sources = firsts[:, None] + lax.broadcasted_iota(jnp.int32, (1, height), 1)

    def tiled(x: jax.Array, side: str) -> jax.Array:
        picked = rows[sources] if rows is not None and spec.gathers == side else sources
        exists = (sources < ends[owners][:, None])[..., None]
        return jnp.where(exists, x[0].at[picked].get(mode="clip", wrap_negative_indices=False), 0)

    if spec.ragged == "k":
        terms = matmul(dense, tiled(a, "a"), tiled(b, "b"))
        return jax.ops.segment_sum(terms, owners, groups, indices_are_sorted=True)
    positions = jnp.arange(extent, dtype=jnp.int32)
    group = jnp.searchsorted(ends, positions, side="right", method="scan_unrolled")
    places = positions + shifts[jnp.minimum(group, groups - 1)]
    products = matmul(dense, tiled(a, "a"), b[owners])
    y = jnp.where((group < groups)[:, None], lax.collapse(products, 0, 2)[places], 0)
    if spec.scatters and routing.slots is not None:
        return scattered(y[None], routing.slots, spec.accumulate)
    return y[None]


def _take_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, rows, -2, mode="promise_in_bounds", wrap_negative_indices=False)
