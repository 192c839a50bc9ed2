"""From a bound operation to a custom call that carries its code, or else to its reference."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir

from ck_jax._backend import Backend
from ck_jax._errors import UnsupportedError
from ck_jax._internals import SPMDAxisContext, is_export, lower_fun, on_one_device
from ck_jax._plan import sizes
from ck_jax._plan.launch import Buffer
from ck_jax._programs.jit_shardings import jit_devices
from ck_jax._rules import chips, custom_call, hosts, plan_choice, sharding
from ck_jax._rules.auto_axes import batches, deferred
from ck_jax._rules.loops import layers
from ck_jax._rules.operation import Operation
from ck_jax._rules.plan_choice import TYPICAL_SYMBOLIC_SIZE, Call


def lower(
    primitive: Primitive,
    platform: str | None,
    ctx: Any,
    *values: ir.Value,
    operation: Operation,
    backend: Backend,
    partitioned: int,
    sliced: Mapping[int, layers.Layer] | None = None,
) -> Any:
    """Lowers one call. A kernel reads the operands at the positions in `sliced` in place."""
    run = partial(_bind, primitive, backend)
    avals, devices = ctx.avals_in, automatic_devices(ctx)

    def through(function: Callable[..., Any]) -> Any:
        with jax.enable_x64(operation.needs_x64([*avals, *ctx.avals_out])), jit_devices(devices):
            return lower_fun(function, multiple_results=True)(ctx, *values)

    is_explicit = bool(sharding.mesh_of(avals).explicit_axes)
    if (is_explicit or devices > 1) and operation.counts_positions():
        return through(lambda *operands: run(*operation.reading_positions(operands)))
    if is_explicit:
        return through(sharding.per_shard(run, operation, avals))
    if any(aval.size == 0 for aval in (*avals, *ctx.avals_out)):
        return through(operation.reference)
    simplified = None
    try:
        if backend.name == "xla":  # an op whose reference has loops, and so a derivative of its own
            raise UnsupportedError("the backend is 'xla' here")
        arch = chips.of_call(primitive, ctx, platform, backend)
        batch = None
        if devices > 1 and not partitioned:
            if (obstacle := deferred.obstacle(ctx)) is None:
                if not backend.demands_kernel:
                    _check_traffic(operation, ctx, backend)
                # Operands are rounded and unpacked before XLA moves them.
                dtypes = [aval.dtype.name for aval in avals]
                if operation.packed() or operation.narrowest(dtypes) != dtypes:
                    return through(lambda *xs: run(*operation.unpacked(operation.narrowed(xs))))
                later = partial(_bind, primitive, replace(backend, chip=arch))
                return deferred.emit(ctx, values, operation, later, backend, str(platform), arch)
            if operation.stages() and not backend.demands_kernel:
                raise UnsupportedError(obstacle)
            batch = batches.choose_batch(operation, avals, devices)
            if not (backend.demands_kernel or batches.is_cheap(batch, operation, avals)):
                raise UnsupportedError("XLA partitions it better over Auto axes")
        if expand := operation.expansion():
            return through(lambda *operands: expand(run, operands))
        may_call_library = backend.name == "auto" and devices == 1 and not is_export(ctx)
        if may_call_library and (library := operation.library(avals, arch)):
            if backend.inquiry is not None:  # `explain` may lower where there is no such library
                raise UnsupportedError(f"{library.name} runs it, and is faster on {arch.name}")
            ctx = on_one_device(ctx)
            return through(library.run)
        if batch is not None:
            offer = partial(run, partitioned=len(batch.outer) + 1)
            return through(partial(batches.over_batch, offer, operation, batch))
        operands, results = _buffers(operation, ctx, partitioned, devices)
        if sliced:
            operands, results = layers.stacked_buffers(operands, results, sliced)
        if not (backend.demands_kernel or partitioned):
            simplified = operation.simplified([aval.dtype.name for aval in avals], arch)
        is_shared = hosts.share_program(ctx, backend)
        choose = plan_choice.choose_shared_plan if is_shared else plan_choice.choose_plan
        plan, code = choose(Call(operation, tuple(operands), tuple(results), arch), backend)
    except UnsupportedError as error:
        reason = f"{operation.name}: {error}"
    else:
        if plan.chosen_because:
            backend.advise(f"{operation.name}: this kernel runs because {plan.chosen_because}.")
        if sliced:
            ctx, values = layers.stacked_operands(ctx, values, sliced)
        return custom_call.emit(ctx, values, operation, backend, arch, plan, code, partitioned)
    if simplified:
        backend.note(f"{reason.rstrip('.')}. So XLA {simplified.work} first")
        return through(lambda *operands: simplified.run(run, operands))
    backend.fall_back(reason)
    if devices > 1 and operation.stages():  # XLA adds partial products in the type of their dot
        return through(lambda *operands: sharding.in_stages(_reference, operation, operands))
    return through(operation.reference)


def _bind(
    primitive: Primitive,
    backend: Backend,
    operation: Operation,
    operands: Sequence[jax.Array],
    partitioned: int = 0,
) -> Any:
    return primitive.bind(*operands, operation=operation, backend=backend, partitioned=partitioned)


def _check_traffic(operation: Operation, ctx: Any, backend: Backend) -> None:
    """Raises `UnsupportedError` if on Auto axes a kernel may well move more than XLA's code."""
    signature = sharding.signature_of(operation, ctx.avals_in)
    if 1 in signature.blocks.values() and not signature.reduced:
        raise UnsupportedError(
            "on Auto mesh axes, a kernel that cuts an array into unlike parts would gather them "
            "if they are sharded. Keep the parts in separate arrays, or make the axes Explicit"
        )
    keeps_rows_whole = signature.reduced and not backend.is_lenient
    if keeps_rows_whole and batches.gathers_batch(operation, ctx.avals_in):
        raise UnsupportedError("XLA partitions it better over Auto axes")
    # Unpacking copies the weights, or under tensor parallelism sends them. XLA sends the product.
    copied, product = sum(ctx.avals_in[k].size for k in operation.packed()), ctx.avals_out[0].size
    if copied > 2 * product:
        raise UnsupportedError(
            "on Auto mesh axes, so few rows would not repay unpacking the halves of the weights. "
            "Give them as a pair"
        )


def _reference(operation: Operation, operands: Sequence[jax.Array]) -> list[jax.Array]:
    return operation.reference(*operands)


def automatic_devices(ctx: Any) -> int:
    """The number of devices over which XLA may yet split this call."""
    context = ctx.module_context.axis_context
    if isinstance(context, SPMDAxisContext):
        shape = context.mesh.shape
        return math.prod(size for name, size in shape.items() if name not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def _buffers(
    operation: Operation, ctx: Any, partitioned: int, devices: int
) -> tuple[list[Buffer], list[Buffer]]:
    """The call's buffers, with a formula for each size that only the launch will know."""
    batch: list[sizes.Size] = []
    for axis, size in enumerate(ctx.avals_in[0].shape[:partitioned]):
        known = size if isinstance(size, int) else TYPICAL_SYMBOLIC_SIZE
        share = math.gcd(known, devices)
        devices //= share
        batch.append(1 if size == 1 else sizes.dimension(0, axis, known // share))

    signature = sharding.signature_of(operation, ctx.avals_in)
    all_labels = [*signature.operands, *(result.labels for result in signature.results)]
    symbols: dict[Any, sizes.Size] = {}
    buffers = []
    for index, aval in enumerate((*ctx.avals_in, *ctx.avals_out)):
        shape = list(batch)
        for axis, size in list(enumerate(aval.shape))[partitioned:]:
            if not isinstance(size, int):
                if all_labels[index][axis] is None:
                    raise UnsupportedError(f"the size {size} is symbolic; only batch sizes may be")
                size = symbols.setdefault(size, sizes.dimension(index, axis, TYPICAL_SYMBOLIC_SIZE))
            shape.append(size)
        buffers.append(Buffer(index, tuple(shape), aval.dtype.name))
    return buffers[: len(ctx.avals_in)], buffers[len(ctx.avals_in) :]
