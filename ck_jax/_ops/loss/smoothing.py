"""The gradients of a weighted sum of the rows' means, which is label smoothing's share of a loss.

If the epilogue has the same slopes for all tokens, the logits' cotangent has rank one. These
gradients then take no matrix product, and no pass over the logits.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax._ops.loss.products import Head
from ck_jax._rules.autodiff import Arrays


def has_rank_one(head: Head, args: Arrays, active: Sequence[bool]) -> bool:
    """Whether no slope of the epilogue depends on the token, as none of a bias or a scale does."""
    if any(head.by_token[3:]):
        return False
    avals = map(jax.typeof, [_zero_row(head, args), *args[3:]])
    return head.epilogue.is_affine([*avals], [True, *active[3:]])


def added(
    head: Head, args: Arrays, active: Sequence[bool], weights: jax.Array, gradients: Sequence[Any]
) -> list[Any]:
    """Returns the `gradients`, with those of the sum of `weights * mean` added."""
    spec, row = head.spec, _zero_row(head, args)
    x, w = (y.astype(spec.multiply).astype(spec.accumulate) for y in args[:2])
    slopes = head.epilogue.slopes([row, *args[3:]], [True, *active[3:]])
    of_product, *of_leaves = (y / row.size for y in slopes)
    w = w.T if spec.transpose_b else w
    dx = weights[..., None] * jnp.expand_dims((w * of_product[None]).sum(1), range(weights.ndim))
    dw = (x * weights[..., None]).sum(range(weights.ndim))[:, None] * of_product[None]
    shares = iter([weights.sum() * slope for slope in of_leaves])
    own: list[Any] = [dx, dw.T if spec.transpose_b else dw, None]
    own += [next(shares) if is_active else None for is_active in active[3:]]
    return [None if g is None else g + y for g, y in zip(gradients, own, strict=True)]


def _zero_row(head: Head, args: Arrays) -> jax.Array:
    w = args[1]
    return jnp.zeros_like(w[:, 0] if head.spec.transpose_b else w[0], head.spec.accumulate)
