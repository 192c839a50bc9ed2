"""Runs a pass in cuDNN, on the NVIDIA chips where we have only the portable kernels.

On an H200 those took 1.4 to 2.4 times as long as cuDNN, but the same time for few queries.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._internals import CudnnMask, cudnn_attention
from ck_jax._ops.attention import plain
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.spec import AttentionSpec
from ck_jax._programs.dtypes import HALVES

FAMILIES = ("ampere", "blackwell")

_FEWEST_QUERIES = 64
_WIDEST = 128


def serves(spec: AttentionSpec, avals: Sequence[Any], arch: Architecture) -> bool:
    """Whether cuDNN can do the pass, with all that `attention` promises."""
    q, k, v = avals[:3]
    is_static = all(isinstance(size, int) for x in avals for size in x.shape)
    if arch.family not in FAMILIES or {*spec.programs} - {"filling"} or not is_static:
        return False
    m, n, width = q.shape[-3], k.shape[-3], q.shape[-1]
    # Its backward adds atomically, and fails on an odd length.
    has_backward = not (spec.deterministic or spec.has_d_logsumexp or m % 2 or n % 2)
    return (
        (spec.kind == "forward" or has_backward)
        and q.dtype.name == spec.out_dtype in HALVES
        and all(x.shape[:-3] == q.shape[:-3] and x.size < 2**31 for x in avals)
        and width == v.shape[-1] <= _WIDEST
        and width % 8 == 0
        and min(m, n) >= _FEWEST_QUERIES
        and (m == n or not spec.is_causal)
    )


def run(
    spec: AttentionSpec, reference: Callable[..., list[jax.Array]], *operands: jax.Array
) -> list[jax.Array]:
    """The results of a pass that cuDNN `serves`. It has no filling, so where one counts the
    `reference` runs the pass again."""
    results = _unfilled(spec, *operands)
    if not spec.filling:
        return results
    saved = spec.by_role(operands).saved
    counts = plain.may_weigh_hidden_keys(spec, operands, saved.maximum if saved else results[1])
    return lax.cond(counts, lambda: reference(*operands), lambda: results)


def _unfilled(spec: AttentionSpec, *operands: jax.Array) -> list[jax.Array]:
    lead = operands[0].shape[:-3]
    arrays = [x.reshape(-1, *x.shape[-3:]) for x in operands[:4]]

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        mask = CudnnMask.CAUSAL if spec.is_causal else CudnnMask.NO_MASK
        return cudnn_attention(q, k, v, scale=spec.scale, mask_type=mask, return_residual=True)

    if spec.kind == "forward":
        out, logsumexp = attend(*arrays)
        if spec.nan_if_empty:
            out = jnp.where(logsumexp.mT[..., None] == -jnp.inf, jnp.nan, out)
        results = out, logsumexp[..., None], jnp.zeros_like(logsumexp[..., None])
    else:  # XLA sees that the forward has made this same call
        _, pull, _ = jax.vjp(attend, *arrays[:3], has_aux=True)
        results = pull(arrays[3])
    return [y.reshape(*lead, *y.shape[1:]) for y in results]
