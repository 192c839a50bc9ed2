"""The custom call that carries a plan and its code to the FFI handler."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir

from ck_jax._backend import Backend
from ck_jax._internals import ir_attribute
from ck_jax._plan import sizes
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._rules.auto_axes import shardy
from ck_jax._rules.operation import Operation, Shape
from ck_jax._runtime import call


def target(name: str) -> str:
    return f"ck_jax_{name}"


def _is_static(avals: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for aval in avals for size in aval.shape)


def _scratch(buffer: Buffer, shapes: Sequence[Shape], partitioned: int) -> Any:
    """XLA splits scratch too, so each batch element brings what it would need if it were alone."""
    alone = [(*[1] * partitioned, *shape[partitioned:]) for shape in shapes]
    shape = (*shapes[0][:partitioned], *(sizes.evaluate(size, alone) for size in buffer.shape))
    return jax.core.ShapedArray(shape, jnp.dtype(buffer.dtype))


def _location(ctx: Any, operation: Operation) -> ir.Location:
    """Names the call for profiles, as in `ck_gemm_bf16_512x64_bf16_64x256`.

    XLA takes the instruction's name from this. JAX puts the named scopes in front of it and adds
    the source line, for each of the equal calls that share this lowering.
    """
    kind = f"ck_{operation.name}"
    shown = ctx.avals_in[: 2 if operation.has_large_weights else 1]
    types = (aval.update(weak_type=False).str_short(short_dtypes=True) for aval in shown)
    words = [kind, *(text.partition("]")[0].replace(",", "x") for text in types)]
    name = re.sub(r"\W+", "_", "_".join(words))
    return ir.Location.name(f"{kind}:", childLoc=ir.Location.name(name))


def emit(
    ctx: Any,
    values: Sequence[ir.Value],
    operation: Operation,
    backend: Backend,
    arch: Architecture,
    plan: Plan,
    code: Sequence[bytes],
    partitioned: int,
) -> Any:
    shapes = [aval.shape for aval in (*ctx.avals_in, *ctx.avals_out)]
    results = [*ctx.avals_out, *(_scratch(buffer, shapes, partitioned) for buffer in plan.scratch)]
    extra = {}
    if partitioned:
        extra["mhlo.frontend_attributes"] = ir_attribute({"num_batch_dims": str(partitioned)})
        if _is_static([*ctx.avals_in, *results]):  # Shardy's rules take no symbolic size
            text = shardy.batch_rule(ctx.avals_in, results, partitioned)
            extra["sdy.sharding_rule"] = ir.Attribute.parse(text)
    backend.record(plan, code, shapes)
    rule = jax.ffi.ffi_lowering(
        target(operation.name), operand_output_aliases=dict(plan.aliases), extra_attributes=extra
    )
    with _location(ctx, operation):
        outputs = rule(ctx.replace(avals_out=results), *values, **call.attributes(plan, code, arch))
    return list(outputs)[: len(ctx.avals_out)]
