"""Says why a kernel that `fuse` has found should be left to XLA.

A planner weighs its kernel's own time. This adds what the kernel would cost the work around it.
"""

from functools import partial

import jax
import jax.numpy as jnp

from ck_jax._backend import Backend
from ck_jax._engine.launch import launch_kernel
from ck_jax._engine.parts import Kernel
from ck_jax._errors import UnsupportedError
from ck_jax._fusion.dtypes import HALVES
from ck_jax._fusion.space import rough_size
from ck_jax._fusion.trace import Function, Step, makers_of, size_in_bits, trace
from ck_jax._ops.attention.operation import Attention
from ck_jax._plan.architectures import architecture
from ck_jax._plan.gemm.untimed import is_timed
from ck_jax._recognize.attention import Attention as FoundAttention
from ck_jax._recognize.editor import FLOATS
from ck_jax._recognize.loss.head import Logits
from ck_jax._recognize.loss.tail import Sum
from ck_jax._rules import chips, lowering
from ck_jax._rules.primitives import PRIMITIVES

# A loss's step on an H200, over XLA's, by tokens x D x classes: 1.52x at 16384x768x50257, 1.20x at
# 8192x2048x128256 and 1.08x at 4096x2048x151936, but level at 8192x4096x32000.
_LEAST_SURPLUS = 2**28  # of the logits over the weights
_MOST_FEATURES = 3072
_SHORTEST_ATTENTION = 128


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


def helps_a_backward(kernel: Kernel, parts: Function, reasons: dict[Kernel, str | None]) -> bool:
    """Whether this product reads a kernel's result, whose derivative its own backward can run."""
    if not kernel.products or _why_wider(kernel):
        return False
    makers = makers_of(parts.steps)
    step: Step | None = makers.get(kernel.inputs[0])
    while step and step.name in ("reshape", "squeeze"):
        step = makers.get(step.inputs[0])
    return isinstance(step, Kernel) and bool(step.products) and not reasons[step]


def loss_pays(logits: Logits, total: Sum | None, backend: Backend) -> bool:
    """Whether to replace a loss. Only a step of three products and no pass is faster than XLA's.

    Its float32 gradient of the weights costs more than few tokens' passes do.
    """
    if backend.demands_kernel:
        return True
    (*_, classes), (x, _, *leaves) = logits.value.shape, logits.arguments
    tokens, depth = rough_size(x.shape[:-1]), x.shape[-1]
    learnt = [leaf for leaf in leaves if leaf not in logits.constants and leaf.dtype in FLOATS]
    return (
        _is_timed(backend)
        and logits.backward.multiply == "bfloat16"
        and total is not None
        and total.coefficients.mean is None
        and all(leaf.aval.size == classes == leaf.shape[-1] for leaf in learnt)
        and depth <= min(tokens // 2, _MOST_FEATURES)
        and (tokens - depth) * classes >= _LEAST_SURPLUS
    )


def _is_timed(backend: Backend) -> bool:
    try:
        named = architecture(backend.arch) if backend.arch not in (None, "cpu") else None
        return is_for_gpu(backend) and is_timed(
            named or chips.device_architecture(chips.default_device())
        )
    except UnsupportedError:
        return False


def attention_pays(found: FoundAttention, backend: Backend) -> bool:
    """Whether to replace attention. XLA's passes over few scores cost less than whole tiles."""
    if backend.demands_kernel:
        return True
    (_, queries, _, _), (_, keys, _, _), _ = (x.shape for x in found.inputs)
    avals = tuple(jax.core.ShapedArray(x.shape, jnp.dtype(found.dtype)) for x in found.inputs)
    return (
        found.dtype in HALVES
        and min(queries, keys) >= _SHORTEST_ATTENTION
        and lowering.expected_obstacle(Attention(found.spec), avals, backend) is None
    )
