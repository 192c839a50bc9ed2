"""Tells, while a call is traced, whether it may be split over devices.

A mesh shows in the context or in the types of arrays, unless only the `in_shardings` of a `jax.jit`
name it. JAX traces such a function as for one device, and even shares that trace with a `jit` that
has no shardings. So those shardings set a context here, which is part of the trace's cache key.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Sharding

from ck_jax._internals import around_tracing

# The number of devices over which XLA will split the program, whether or not a mesh shows.
jit_devices = jax.make_user_context(1)


def register() -> None:
    def context(shardings: Sequence[Any]) -> Any:
        counts = [s.num_devices for s in shardings if isinstance(s, Sharding)]
        return jit_devices(max(counts, default=jit_devices.value))

    around_tracing(context)


def meshes_of(avals: Iterable[Any]) -> list[Any]:
    """Returns the meshes of the arrays and of the context, or else one for the `jit`'s devices."""
    meshes = [*(aval.sharding.mesh for aval in avals), jax.sharding.get_abstract_mesh()]
    shown = [mesh for mesh in meshes if not mesh.empty]
    if shown or jit_devices.value == 1:
        return shown
    return [AbstractMesh((jit_devices.value,), ("devices",), (AxisType.Auto,))]


def has_auto_axes(meshes: Iterable[Any]) -> bool:
    """Returns whether XLA may shard arrays on these meshes in ways that their types do not show."""
    return any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)
