"""Replaces the attention and the losses of a body that pay, and tells `explain` of the others.

They span steps that would part one segment from the next, so they are found first.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from ck_jax import _source
from ck_jax._backend import Backend
from ck_jax._errors import UnsupportedError
from ck_jax._fuse.boundaries import is_pinned
from ck_jax._ops.attention.operation import Attention
from ck_jax._plan.architectures import architecture
from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.function import Function, Step, Value
from ck_jax._programs.softmax_rules import rewriting_inside
from ck_jax._recognize import attention, loss
from ck_jax._recognize.editor import FLOATS
from ck_jax._recognize.loss.head import Logits
from ck_jax._recognize.loss.meshes import is_data_parallel
from ck_jax._recognize.loss.tail import Sum
from ck_jax._rules import chips, plan_choice
from ck_jax._rules.sharding import spans_devices

# A loss's step on an H200, over XLA's, by tokens x D x classes: 1.52x at 16384x768x50257, 1.20x at
# 8192x2048x128256 and 1.04x at 8192x4096x65536, but level at 8192x4096x32000.
_LEAST_SURPLUS = 2**28  # of the logits over the weights
_MOST_FEATURES = 4096
# Attention's step likewise, by B x T x H x D: 7.7x at 8x1024x12x64 if causal, 1.5x at 64x128x12x64
# with a mask, and 1.4x at 2x1024x12x64 with a learnt bias. With neither it is 3x at 49 tokens.
_SHORTEST_PLAIN, _SHORTEST = 48, 128
_NOTABLE = 2**24  # scores or logits, whose memory may be worth a slower step


def replaced(function: Function, backend: Backend) -> Function:
    """Returns the same function, with a `Call` in place of each."""

    def is_taken(steps: list[Step], op: str, reason: str | None) -> bool:
        if any(map(is_pinned, steps)):
            return False
        if reason and steps[0].outputs[0].aval.size >= _NOTABLE:
            line = _source.line_of(steps[0].eqn.source_info.traceback) or backend.line
            advice = f"fuse leaves this softmax to XLA: {reason}. ck.{op} would need less memory."
            replace(backend, line=line).advise(advice)
        return reason is None

    def takes_attention(found: attention.Attention) -> bool:
        reason = None if backend.demands_kernel else _why_not_attention(found, backend)
        return is_taken(found.steps, "attention", reason)

    def takes_loss(steps: list[Step], logits: Logits, total: Sum | None) -> bool:
        reason = _why_not_on_this_mesh(logits)
        if not (reason or backend.demands_kernel):
            reason = _why_not_the_loss(logits, total, backend)
        return is_taken(steps, "linear_cross_entropy", reason)

    def rewrite(body: Function) -> Function:
        return loss.replaced(
            attention.replaced(body, backend, takes_attention), backend, takes_loss
        )

    with jax.numpy_dtype_promotion("standard"):  # the program's own casts are looked through
        return rewriting_inside(rewrite, function)


def _why_not_attention(found: attention.Attention, backend: Backend) -> str | None:
    (_, queries, _, _), (_, keys, _, _), _ = (x.shape for x in found.inputs)
    is_plain = found.dtype == "bfloat16" and not found.arrays
    if found.dtype not in HALVES:
        return f"ours has not been timed faster in {found.dtype}"
    if min(queries, keys) < (_SHORTEST_PLAIN if is_plain else _SHORTEST):
        return "ours has not been timed faster on so short a sequence"
    scores = found.steps[0].outputs[0].aval.size
    if any(x.dtype in FLOATS and 2 * x.aval.size > scores for x in found.arrays):
        return "its bias is as large as its scores"
    avals = tuple(jax.core.ShapedArray(x.shape, jnp.dtype(found.dtype)) for x in found.inputs)
    return plan_choice.expected_obstacle(Attention(found.spec), avals, backend)


def _why_not_on_this_mesh(logits: Logits) -> str | None:
    if not spans_devices(logits.value.aval) or is_data_parallel(logits):
        return None
    return "ours takes collectives for each chunk, unless Explicit axes shard the tokens alone"


def _why_not_the_loss(logits: Logits, total: Sum | None, backend: Backend) -> str | None:
    """Only a step of three products with no pass between them is faster than XLA's."""
    (x, _, *leaves), classes = logits.arguments, logits.value.shape[-1]
    *of_device, depth = (
        x.aval.sharding.shard_shape(x.shape) if is_data_parallel(logits) else x.shape
    )
    tokens = math.prod(of_device)
    learnt = [leaf for leaf in leaves if leaf not in logits.constants and leaf.dtype in FLOATS]
    if not _is_timed(backend):
        return "our loss has not been timed on this device"
    if total is None:
        return "the first result is no weighted sum of the losses, so ours takes a fourth product"
    if logits.backward.multiply != "bfloat16":
        return "ours is faster only for a product that takes and gives bfloat16"
    is_by_class = all(leaf.aval.size == classes == leaf.shape[-1] for leaf in learnt)
    if total.coefficients.mean is not None and not _is_affine_by_class(logits, learnt):
        return "ours takes a pass for label smoothing under more than a bias, a scale or a mask"
    if not is_by_class:
        return "ours takes a pass for a factor that may be learnt"
    if depth > min(tokens // 2, _MOST_FEATURES) or (tokens - depth) * classes < _LEAST_SURPLUS:
        return "its passes over these logits cost less than our float32 gradient of the weights"
    return None


def _is_affine_by_class(logits: Logits, learnt: Sequence[Value]) -> bool:
    leaves = logits.arguments[2:]
    if any(math.prod(leaf.shape[:-1]) > 1 for leaf in leaves):
        return False
    product = logits.value.aval.update(dtype=jnp.dtype(logits.spec.accumulate))
    avals, active = (leaf.aval for leaf in leaves), (leaf in learnt for leaf in leaves)
    return logits.epilogue.is_affine([product, *avals], [True, *active])


def _is_timed(backend: Backend) -> bool:
    try:
        if backend.arch is None:
            return chips.device_architecture(chips.default_device()).is_timed
        return backend.arch != "cpu" and architecture(backend.arch).is_timed
    except UnsupportedError:
        return False
