"""Reads and changes how an array is sharded over Explicit mesh axes.

Without such axes, each of these functions leaves the sharding alone.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from ck_jax._programs.jit_shardings import jit_devices


def mesh_axes(entry: Any) -> tuple[Hashable, ...]:
    """The names in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def without(entry: Any, other: Any) -> tuple[Hashable, ...] | None:
    """One entry of a `PartitionSpec`, less the mesh axes of another."""
    return tuple(name for name in mesh_axes(entry) if name not in mesh_axes(other)) or None


def entries(aval: Any) -> tuple[Any, ...]:
    """For each axis of the array, its entry in the array's `PartitionSpec`."""
    return tuple(aval.sharding.spec.partitions)


def permuted(aval: Any, order: Sequence[int]) -> Any:
    """The abstract value with its axes in this order."""
    sharding = aval.sharding.update(spec=PartitionSpec(*(entries(aval)[axis] for axis in order)))
    return aval.update(shape=tuple(aval.shape[axis] for axis in order), sharding=sharding)


def is_on_current_mesh(aval: Any) -> bool:
    """False for the values inside `jax.sharding.auto_axes`, whose mesh has other axis types."""
    meshes = aval.sharding.mesh, jax.sharding.get_abstract_mesh()
    return len({mesh.axis_types for mesh in meshes if not mesh.empty}) < 2


def meshes_of(arrays: Iterable[Any]) -> list[Any]:
    """The meshes of some arrays or abstract values, and then the context's.

    If none shows, the one mesh has an Auto axis over the devices of the `jit`, or else is empty.
    """
    avals = (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in arrays)
    meshes = [*(aval.sharding.mesh for aval in avals), jax.sharding.get_abstract_mesh()]
    if all(mesh.empty for mesh in meshes) and jit_devices.value > 1:
        return [AbstractMesh((jit_devices.value,), ("devices",), (AxisType.Auto,))]
    return [mesh for mesh in meshes if not mesh.empty] or meshes[-1:]


def has_auto_axes(arrays: Iterable[Any]) -> bool:
    """Whether XLA may shard the arrays in ways that their types do not show."""
    return any(mesh.shape[name] > 1 for mesh in meshes_of(arrays) for name in mesh.auto_axes)


def resharded(x: jax.Array, along: Sequence[Any], mesh: Any = None) -> jax.Array:
    """`x` with the entry of `along` for each of its axes, on `mesh` or else on its own."""
    aval = jax.typeof(x)
    if all(mesh_axes(a) == mesh_axes(b) for a, b in zip(entries(aval), along, strict=True)):
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh or aval.sharding.mesh, PartitionSpec(*along)))


def sharded_like(x: jax.Array, other: Any) -> jax.Array:
    """`x`, sharded as `other` is, which has the same rank."""
    return resharded(x, entries(jax.typeof(other)))


def varying_like(x: jax.Array, other: Any) -> jax.Array:
    """`x`, typed as varying over all the Manual mesh axes over which an array or type does."""
    aval = other if isinstance(other, jax.core.ShapedArray) else jax.typeof(other)
    own, theirs = jax.typeof(x).manual_axis_type.varying, aval.manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(theirs - own)), to="varying") if theirs - own else x


def gathered(x: jax.Array, axis: int) -> jax.Array:
    """`x` with all of `axis` on each device."""
    along = list(entries(jax.typeof(x)))
    along[axis] = None
    return resharded(x, along)


def following(x: jax.Array, leader: jax.Array) -> jax.Array:
    """`x`, gathered along each axis that `leader`, of the same rank, does not shard likewise."""
    pairs = zip(entries(jax.typeof(x)), entries(jax.typeof(leader)), strict=True)
    return resharded(x, [own if own == theirs else None for own, theirs in pairs])


def in_auto_axes(fn: Callable[..., jax.Array], sharding: NamedSharding) -> Callable[..., Any]:
    """`fn`, sharded by XLA. JAX has no rules for gathers from sharded arrays, and XLA has."""

    def call(*args: Any) -> jax.Array:
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            axes = tuple(sharding.mesh.explicit_axes)
            return jax.sharding.auto_axes(fn, axes=axes, out_sharding=sharding.spec)(*args)

    return call


def reshape(x: jax.Array, shape: Sequence[Any]) -> jax.Array:
    """`x.reshape(shape)`, whatever the sharding of `x`. JAX infers only the simplest cases.

    An axis hands its mesh axes to the new axis that has the same number of elements before it, as
    far as they divide that one. So channels that are split into groups stay sharded by groups.
    The rest is gathered.
    """
    aval = jax.typeof(x)
    if aval.shape == tuple(shape):
        return x
    if not any(entries(aval)):
        return x.reshape(shape)
    if [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        # With no sharding named, a `vmap` along one of these mesh axes is free to gather.
        units = [[axis for axis, n in enumerate(some) if n == 1] for some in (x.shape, shape)]
        return lax.expand_dims(lax.squeeze(x, units[0]), units[1])
    sharded = {
        _count(x.shape[:axis]): list(mesh_axes(entry))
        for axis, entry in enumerate(entries(aval))
        if entry is not None
    }
    along = []
    for axis, size in enumerate(shape):
        names = sharded.pop(_count(shape[:axis]), []) if size not in (0, 1) else []
        while size % math.prod(aval.sharding.mesh.shape[name] for name in names) != 0:
            names.pop()
        along.append(tuple(names) or None)
    sharding = aval.sharding.update(spec=aval.sharding.spec.update(partitions=along))
    return lax.reshape(x, shape, out_sharding=sharding)


def _count(shape: Sequence[Any]) -> Any:
    """The number of elements, but for empty axes: those would make all later axes look alike."""
    return math.prod(size for size in shape if size != 0)
