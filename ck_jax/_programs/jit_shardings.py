"""Shows a trace over how many devices the shardings of its `jax.jit` will split it.

If only those name the mesh, JAX traces the function as for one device, and even shares that trace
with a `jit` that has no shardings. So they set a context, which is part of the trace's cache key.
"""

from collections.abc import Sequence
from typing import Any

import jax

from ck_jax._internals import around_tracing

jit_devices = jax.make_user_context(1)


def _context(shardings: Sequence[Any]) -> Any:
    counts = [s.num_devices for s in shardings if isinstance(s, jax.sharding.Sharding)]
    return jit_devices(max(counts, default=jit_devices.value))


def register() -> None:
    around_tracing(_context)
