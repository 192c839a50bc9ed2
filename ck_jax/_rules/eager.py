"""Calls outside `jax.jit`. Where XLA would run one, its reference runs op by op, as plain JAX does.

An operation holds the Python scalars of its fused function. Compiling it whole would compile again,
and keep one more executable, for each new value.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from ck_jax._backend import Backend
from ck_jax._errors import UnsupportedError
from ck_jax._internals import apply_primitive
from ck_jax._rules import chips, hosts, plan_choice, primitives, sharding
from ck_jax._rules.operation import Operation


def _run(
    primitive: Primitive, *operands: Any, operation: Operation, backend: Backend, **params: Any
) -> Sequence[jax.Array]:
    if backend == Backend("auto"):
        arrays = [jnp.asarray(x) for x in operands]
        avals = tuple(jax.typeof(x) for x in arrays)
        device = next(iter(arrays[0].sharding.addressable_devices))
        is_shared = hosts.are_several() and any(hosts.span(x.sharding.device_set) for x in arrays)
        if not _has_kernel(operation, avals, device, is_shared):
            return _reference(operation, avals)(*arrays)
    return apply_primitive(primitive, *operands, operation=operation, backend=backend, **params)


def _reference(operation: Operation, avals: Sequence[Any]) -> Any:
    if not sharding.mesh_of(avals).explicit_axes:
        return operation.reference
    wanted = [aval.sharding for aval in sharding.result_avals(operation, avals)]
    return jax.sharding.auto_axes(operation.reference, out_sharding=wanted)


@functools.lru_cache(maxsize=256)
def _has_kernel(operation: Operation, avals: Sequence[Any], device: Any, is_shared: bool) -> bool:
    """Whether `auto` would choose a kernel for the whole arrays on `device`."""
    operands, results = plan_choice.whole_buffers(operation, avals)
    if any(0 in buffer.shape for buffer in (*operands, *results)):
        return False
    try:
        choose = plan_choice.choose_shared_plan if is_shared else plan_choice.choose_plan
        arch = chips.device_architecture(device)
        choose(plan_choice.Call(operation, operands, results, arch), Backend("auto"))
    except UnsupportedError:
        return False
    return True


def register() -> None:
    for name, primitive in primitives.PRIMITIVES.items():
        if name != "rearrange":  # which fuses no function
            primitive.def_impl(functools.partial(_run, primitive))
