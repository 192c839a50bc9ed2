"""Says why a kernel that `fuse` has found should be left to XLA.

A planner weighs its kernel's own time. This adds what the kernel would cost the work around it.
"""

from functools import partial

from ck_jax._backend import Backend
from ck_jax._engine.launch import calls_of
from ck_jax._engine.parts import Kernel
from ck_jax._programs.dtypes import HALVES, bits
from ck_jax._programs.function import Function, Step, makers_of, size_in_bits
from ck_jax._programs.space import rough_size
from ck_jax._rules import plan_choice


def why_not(kernel: Kernel, backend: Backend) -> str | None:
    """Returns why XLA would run the kernel's forward, or should."""
    why_slower = _why_wider if kernel.products else partial(_why_narrower, backend=backend)
    if not backend.demands_kernel and (reason := why_slower(kernel)):
        return reason
    reasons = (plan_choice.expected_obstacle(*call, backend) for call in calls_of(kernel, backend))
    return next(filter(None, reasons), None)


def _why_wider(kernel: Kernel) -> str | None:
    """A float32 result is worth storing only in place of another, as a residual stream is."""
    product = kernel.products[0]
    spec = product.eqn.params["spec"]
    has_narrow_weights = bits(spec.by_role(product.inputs).b[0].dtype) < 16  # which XLA would widen
    if spec.sum_dtype is None or spec.gating or has_narrow_weights:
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
    if not backend.is_for_gpu and any(value.dtype in HALVES for value in arrays):
        return "norm: on the CPU, XLA is faster on 16-bit norms between its own layers"
    return None


def helps_a_backward(kernel: Kernel, parts: Function, reasons: dict[Kernel, str | None]) -> bool:
    """Whether this product reads a kernel's result, whose derivative its own backward can run."""
    if not kernel.products or _why_wider(kernel):
        return False
    makers = makers_of(parts.steps)
    step: Step | None = makers.get(kernel.inputs[0])
    while step and step.name in ("reshape", "squeeze"):
        step = makers.get(step.inputs[0])
    return isinstance(step, Kernel) and bool(step.products) and not reasons[step]
