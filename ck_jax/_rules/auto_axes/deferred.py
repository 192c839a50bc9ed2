"""Calls on Auto mesh axes, which are planned only when XLA's partitioner has sharded them.

Lowering emits a placeholder with a rule for Shardy. While XLA compiles, it calls back with the
shardings that it has propagated, and puts one device's program in the placeholder's place.

`jax.experimental.custom_partitioning` works alike, but names its callback by an address, so JAX's
persistent cache never hits. The name here is a hash of all that the device's program depends on.
"""

import dataclasses
import functools
import hashlib
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.export import is_symbolic_dim
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ck_jax._backend import Backend
from ck_jax._errors import UnsupportedError
from ck_jax._internals import (
    HloSharding,
    SPMDAxisContext,
    is_export,
    register_custom_call_partitioner,
    register_plugin_callbacks,
)
from ck_jax._plan.architectures import Architecture
from ck_jax._rules.auto_axes import shardy, splits
from ck_jax._rules.auto_axes.device_program import run_share
from ck_jax._rules.auto_axes.division import Division, data_parallel, divide
from ck_jax._rules.auto_axes.labelled import Array, LabelledCall
from ck_jax._rules.auto_axes.splits import AxisSplit
from ck_jax._rules.operation import Operation, Run, leading_units
from ck_jax._runtime import extension, sources, tuning
from ck_jax._runtime.compilers import compiler_for
from ck_jax._source import PACKAGE

TARGET = "ck_jax_deferred"


@dataclass(frozen=True, eq=False)
class _Job:
    """What the callback needs to know of a placeholder."""

    call: LabelledCall
    run: Run
    platform: str
    has_x64: bool

    @functools.cached_property
    def dropped(self) -> list[int]:
        """For each operand and result, how many leading axes the placeholder leaves out.

        They are those along which a weight broadcasts. Without them, XLA sees that the forward and
        the backward read one array, and gathers it once.
        """
        operands, factors = self.call.operands, self.call.stages.factors
        counts = [leading_units(x.shape, 2 if k < factors else 1) for k, x in enumerate(operands)]
        dropped = [count if count > min(counts) else 0 for count in counts]
        return dropped + [0] * len(self.call.results)


# JAX may compile a lowered program at any time, so an entry stays. Equal calls share one.
_jobs: dict[bytes, _Job] = {}


def obstacle(ctx: Any) -> str | None:
    """Why the call that is being lowered cannot wait for the partitioner, and the remedy."""
    # `explain` lowers symbolic sizes too, which only an export can run.
    is_symbolic = any(is_symbolic_dim(size) for aval in ctx.avals_in for size in aval.shape)
    if is_export(ctx) or is_symbolic:
        return (
            "an export cannot plan kernels for the shards of Auto mesh axes. Make the axes "
            "Explicit, or use jax.shard_map"
        )
    if isinstance(ctx.module_context.axis_context, SPMDAxisContext):
        return (
            "only some of the mesh's axes are Auto, and kernels are planned for such shards only "
            "if all are. Make the others Auto too, or these Explicit or Manual"
        )
    if not jax.config.values["jax_use_shardy_partitioner"]:
        return "kernels on Auto mesh axes need Shardy. Leave jax_use_shardy_partitioner on"
    return None


def emit(
    ctx: Any,
    values: Sequence[ir.Value],
    operation: Operation,
    run: Run,
    backend: Backend,
    platform: str,
    arch: Architecture,
) -> Any:
    """The placeholder for `operation`. `run` binds an operation under `backend`."""
    _register()
    devices = ctx.module_context.axis_context.num_devices
    if backend.is_lenient:  # `fuse` must not gather rows that the function as written does not
        operation = operation.with_divisible_rows()
    call = LabelledCall.of(operation, ctx.avals_in, devices)
    job = _Job(call, run, platform, operation.needs_x64([*ctx.avals_in, *ctx.avals_out]))
    assert dataclasses.is_dataclass(operation)  # whose `repr` would abridge its program
    key = type(operation), dataclasses.astuple(operation), call.operands, devices
    name = sources.digest(map(repr, (key, job.has_x64, backend, arch, *_toolchain(arch))))
    if backend.inquiry is None:
        _jobs[name.encode()] = job
    else:  # `explain` compiles nothing, so it never learns the shardings
        _jobs.setdefault(name.encode(), job)  # but the function may run a call while it is traced
        _device_module(job, data_parallel(call))
        backend.advise(
            f"{operation.name}: on Auto mesh axes, a kernel is chosen for each shard while XLA "
            "compiles. This report assumes data parallelism."
        )
        if any(call.reduced.intersection(x.labels) for x in call.operands):
            backend.advise(
                f"{operation.name}: if a normalized axis turns out to be sharded, XLA's code runs "
                "in the kernel's place, and devices add their statistics."
            )
    return _placeholder(ctx, values, job, name)


def _placeholder(ctx: Any, values: Sequence[ir.Value], job: _Job, name: str) -> Any:
    arrays = zip(job.call.arrays, job.dropped, strict=True)
    axes, count = [(x.shape[n:], x.labels[n:]) for x, n in arrays], len(values)
    types = zip(axes, job.call.arrays, strict=True)
    avals = [jax.core.ShapedArray(shape, jnp.dtype(x.dtype)) for (shape, _), x in types]
    rule = ir.Attribute.parse(shardy.labelled_rule(axes[:count], axes[count:]))
    lower = jax.ffi.ffi_lowering(
        TARGET, api_version=2, backend_config=name, extra_attributes={"sdy.sharding_rule": rule}
    )
    apart = ctx.replace(avals_in=avals[:count], avals_out=avals[count:])
    return list(map(_reshaped, lower(apart, *map(_reshaped, values, avals)), ctx.avals_out))


def _reshaped(value: Any, aval: Any) -> ir.Value:
    element = ir.RankedTensorType(value.type).element_type
    return stablehlo.reshape(ir.RankedTensorType.get(aval.shape, element), value)


def _toolchain(arch: Architecture) -> tuple[Any, ...]:
    """What decides the code of a call on `arch`, beside the call itself.

    It holds no path or timing, so that the hosts of one job agree on the name.
    """
    try:
        has_compiler = compiler_for(arch) is not None
    except UnsupportedError:
        has_compiler = False
    winners = tuning.current_winners().items()
    verdicts = sorted((key, w.plan, w.xla_won, w.is_clear) for key, w in winners)
    return _own_sources(), extension.targets(arch), has_compiler, verdicts


@functools.cache
def _own_sources() -> str:
    files = [*Path(PACKAGE).rglob("*.py"), *sources.INCLUDE_ROOT.rglob("*.h")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def _partition(
    _shapes: Any, operands: Sequence[HloSharding], shape: Any, result: HloSharding, name: bytes
) -> tuple[bytes, list[HloSharding], HloSharding]:
    """Returns one device's module, and the shardings of its operands and result.

    XLA reshards from and to the shardings that it gave.
    """
    job, count = _jobs[name], len(operands)
    shardings = [*operands, *(result.tuple_elements() if shape.is_tuple() else [result])]
    whole, arrays = job.call.whole, job.call.arrays
    given = tuple(
        (*[whole] * n, *splits.from_sharding(sharding, len(x.shape) - n, job.call.devices))
        for sharding, x, n in zip(shardings, arrays, job.dropped, strict=True)
    )
    module, chosen = _solve(job, given)
    result = HloSharding.tuple_sharding(shape, chosen[count:]) if shape.is_tuple() else chosen[-1]
    return module, chosen[:count], result


@functools.lru_cache(maxsize=64)  # XLA asks once for each layer of a model
def _solve(job: _Job, given: tuple[tuple[AxisSplit, ...], ...]) -> tuple[bytes, list[HloSharding]]:
    division = divide(job.call, given)
    chosen = zip(division.splits(), job.dropped, strict=True)
    return _device_module(job, division), [splits.to_sharding(own[n:]) for own, n in chosen]


def _device_module(job: _Job, division: Division) -> bytes:
    operands = job.call.operands
    tiles = list(map(Array.tile, operands, division.splits()))

    def on_device(*xs: jax.Array) -> list[jax.Array]:
        return run_share(job.run, division, *map(jnp.reshape, xs, tiles))

    def lower() -> bytes:
        with jax.enable_x64(job.has_x64):
            arrays = zip(operands, tiles, job.dropped, strict=False)
            types = [jax.ShapeDtypeStruct(tile[n:], x.dtype) for x, tile, n in arrays]
            traced = jax.jit(on_device, keep_unused=True).trace(*types)
            module = traced.lower(lowering_platforms=(job.platform,)).compiler_ir("stablehlo")
        assert module is not None
        stream = io.BytesIO()
        module.operation.write_bytecode(stream)
        return stream.getvalue()

    # A new thread has none of the caller's contexts, such as its mesh or an open trace.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lower).result()


def _replicated(_shapes: Any, _operands: Any, shape: Any, _name: bytes) -> HloSharding:
    whole = HloSharding.replicate()
    if not shape.is_tuple():
        return whole
    return HloSharding.tuple_sharding(shape, [whole] * len(shape.tuple_shapes()))


@functools.cache
def _register() -> None:
    """Only GSPMD asks for the rules of propagation. JAX may fall back to it for an old export."""
    register = partial(
        register_custom_call_partitioner,
        TARGET,
        prop_user_sharding=lambda sharding, *_: sharding,
        partition=_partition,
        infer_sharding_from_operands=_replicated,
    )
    register()
    register_plugin_callbacks(register)
