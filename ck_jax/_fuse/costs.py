"""Says why a kernel that `fuse` has found should be left to XLA.

A planner weighs its kernel's own time. This adds what the kernel would cost the work around it.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from ck_jax._backend import Backend
from ck_jax._engine.launch import launch_kernel
from ck_jax._engine.operations.conv import Convolution
from ck_jax._engine.parts import Kernel
from ck_jax._fusion.dtypes import HALVES
from ck_jax._fusion.program import Result
from ck_jax._fusion.space import rough_size
from ck_jax._fusion.trace import Function, Step, makers_of, size_in_bits, trace
from ck_jax._rules import lowering
from ck_jax._rules.primitives import PRIMITIVES


def is_for_gpu(backend: Backend) -> bool:
    return backend.arch != "cpu" if backend.arch else jax.default_backend() == "gpu"


def why_not(kernel: Kernel, backend: Backend) -> str | None:
    """Returns why XLA would run the kernel's forward, or should."""
    why_slower = _why_wider if kernel.products else partial(_why_narrower, backend=backend)
    if not backend.demands_kernel and (reason := why_slower(kernel)):
        return reason
    traced = trace(partial(launch_kernel, kernel, backend), *(v.aval for v in kernel.inputs))
    calls = [step for step in traced.function.steps if step.eqn.primitive in PRIMITIVES.values()]
    avals = (tuple(value.aval for value in call.inputs) for call in calls)
    reasons = (
        lowering.expected_obstacle(call.eqn.params["operation"], types, backend)
        for call, types in zip(calls, avals, strict=True)
    )
    return next(filter(None, reasons), None)


def _why_wider(kernel: Kernel) -> str | None:
    """A float32 result is worth storing only in place of another, as a residual stream is."""
    product = kernel.products[0]
    if product.eqn.params["spec"].sum_dtype is None or product.eqn.params["spec"].gating:
        return None
    wide = size_in_bits(product.outputs[0])
    leaves = kernel.inputs[kernel.factor_count :]
    if wide in map(size_in_bits, kernel.outputs) and wide not in map(size_in_bits, leaves):
        return (
            "gemm: it would store a 16-bit product in float32, and XLA can compute that while it "
            "reads the product for its next step. Round the result to 16 bits, if that will do"
        )
    return None


def _why_narrower(kernel: Kernel, backend: Backend) -> str | None:
    """On a CPU, XLA widens 16-bit layers to float32, and would have to narrow them for a kernel."""
    size = rough_size(kernel.region.space.shape)
    arrays = (v for v in (*kernel.inputs, *kernel.outputs) if rough_size(v.shape) == size)
    if not is_for_gpu(backend) and any(value.dtype in HALVES for value in arrays):
        return "norm: on the CPU, XLA is faster on 16-bit norms between its own layers"
    return None


def has_a_faster_gradient(kernel: Kernel, backend: Backend) -> bool:
    """Whether this is a convolution of which a kernel would run another pass than the forward."""
    product = kernel.products[0] if kernel.products else None
    if product is None or not product.eqn.params["spec"].windows or _why_wider(kernel):
        return False
    spec = product.eqn.params["spec"]
    dtype, roles = jnp.dtype(spec.multiply), spec.windows.roles
    arrays = (value.aval.update(dtype=dtype) for value in (*product.inputs, *product.outputs))
    avals = dict(zip(roles, arrays, strict=True))
    for role in roles[:2]:
        windows = spec.windows.giving(role)
        transpose_a, transpose_b = windows.transposes
        gradient = replace(
            spec,
            epilogue=replace(spec.epilogue, results=(Result(0, spec.multiply),)),
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            contracted_batch=avals[role].ndim - 2 if transpose_a else 0,
            windows=windows,
        )
        factors = avals[windows.roles.a], avals[windows.roles.b]
        if not lowering.expected_obstacle(Convolution(gradient), factors, backend):
            return True
    return False


def helps_a_backward(kernel: Kernel, parts: Function, reasons: dict[Kernel, str | None]) -> bool:
    """Whether this product reads a kernel's result, whose derivative its own backward can run."""
    if not kernel.products or _why_wider(kernel):
        return False
    makers = makers_of(parts.steps)
    step: Step | None = makers.get(kernel.inputs[0])
    while step and step.name in ("reshape", "squeeze"):
        step = makers.get(step.inputs[0])
    return isinstance(step, Kernel) and bool(step.products) and not reasons[step]
