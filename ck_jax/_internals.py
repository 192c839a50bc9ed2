"""The names that JAX does not document: those of `jax._src` and of `jax.interpreters`.

No other module imports them. A JAX that drops one fails here, by its name, and
`tests/transforms/test_jax_internals.py` checks that they still do what we need.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax._src import pjit, traceback_util
from jax._src.checkify import checkify_jaxpr, error_checks
from jax._src.config import eager_constant_folding
from jax._src.core import mem_kind_to_space
from jax._src.core import unsafe_am_i_under_a_jit as is_under_jit
from jax._src.cudnn.fused_attention_stablehlo import MaskType as CudnnMask
from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention as cudnn_attention
from jax._src.dispatch import (
    jaxpr_has_prim_requiring_devices,
    prim_requires_devices_during_lowering,
)
from jax._src.distributed import global_state
from jax._src.interpreters.mlir import _lowerings, lower_jaxpr_to_module
from jax._src.interpreters.pxla import lower_sharding_computation
from jax._src.lax.control_flow.loops import _scan_impl as scan_as_while
from jax._src.lib import xla_client
from jax._src.sharding_impls import ShardingContext
from jax._src.xla_bridge import local_devices, register_plugin_callbacks
from jax.interpreters.ad import (
    Zero,
    defjvp,
    defjvp2,
    instantiate_zeros,
    is_undefined_primal,
    primitive_jvps,
    primitive_transposes,
    zeros_like_aval,
)
from jax.interpreters.batching import bdim_at_front, defvectorized, fancy_primitive_batchers
from jax.interpreters.mlir import SPMDAxisContext, ir_attribute, lower_fun, register_lowering
from jax.interpreters.partial_eval import (
    dce_jaxpr,
    dce_rules,
    partial_eval_jaxpr_custom_rules,
    trace_to_jaxpr_dynamic,
)
from jax.interpreters.xla import apply_primitive

HloSharding = xla_client.HloSharding
register_custom_call_partitioner = xla_client.register_custom_call_partitioner


def is_export(ctx: Any) -> bool:
    """Whether the lowering rule with the context `ctx` runs for `jax.export`."""
    return ctx.module_context.lowering_parameters.for_export


def on_one_device(ctx: Any) -> Any:
    """Returns a lowering rule's context, in which `custom_partitioning` lowers to its plain body.

    JAX tells that rule the devices only if it has seen the call before lowering began.
    """
    one = ShardingContext(1, (local_devices()[0],))
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=one))


def _local_of(function: Any, name: str) -> Any:
    """Returns a variable of this thread's innermost call of `function`, or None outside one."""
    frame, code = inspect.currentframe(), inspect.unwrap(function).__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame and frame.f_locals[name]


def jaxpr_being_lowered() -> Any:
    """Returns the whole program that this thread is lowering, if any. No rule is told of it."""
    program = _local_of(lower_jaxpr_to_module, "jaxpr")
    return getattr(program, "jaxpr", program)


def devices_being_lowered_for() -> Any:
    """Returns the devices of that program, or None if it has only an abstract mesh."""
    return _local_of(lower_sharding_computation, "device_assignment")


def lower_for_each_device(primitive: Any) -> None:
    """From now on, JAX reuses a lowering that holds `primitive` only on the same devices."""
    if primitive not in prim_requires_devices_during_lowering:
        prim_requires_devices_during_lowering.add(primitive)
        jaxpr_has_prim_requiring_devices.cache_clear()


def around_tracing(context: Callable[[Sequence[Any]], AbstractContextManager[Any]]) -> None:
    """From now on, `jax.jit` traces within the `context` of its in_shardings and out_shardings."""
    trace = pjit._trace_for_jit

    def within(function: Any, jit: Any, *args: Any, **kwargs: Any) -> Any:
        with context([*jit.in_shardings_leaves, *jit.out_shardings_leaves]):
            return trace(function, jit, *args, **kwargs)

    traceback_util.register_exclusion(__file__)  # or every error under `jit` would show it
    pjit._trace_for_jit = within  # type: ignore[assignment]


def coordinator() -> Any:
    """Returns the client of `jax.distributed`'s key-value store, or None in a lone process."""
    return global_state.client if global_state.num_processes > 1 else None


def lowering_rule(primitive: Any) -> Any:
    """Returns the rule that lowers `primitive` on the platforms that have none of their own."""
    return _lowerings[primitive].rule
