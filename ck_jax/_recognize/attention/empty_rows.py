"""Gives a query whose scores are all -inf what the original program gives it, where the op gives 0.

Under a mask with a finite filling that is the mean of the values. Otherwise its probabilities are
NaN, and so are its scores' cotangents, wherever no selection replaces them.
"""

from functools import reduce

import jax
import jax.numpy as jnp

from ck_jax._ops.attention.plain import by_token
from ck_jax._ops.loss.pointwise import spread_like
from ck_jax._programs.markers import with_tangent_of
from ck_jax._programs.shards import entries, reshape, resharded
from ck_jax._recognize.attention.axes import size_of
from ck_jax._recognize.attention.expressions import Evaluator
from ck_jax._recognize.attention.match import Attention
from ck_jax._recognize.attention.scores import Scores
from ck_jax._recognize.editor import FLOATS


def filling(scores: Scores, evaluate: Evaluator) -> jax.Array:
    """Returns the op's filling. A query that sees no key has none: `restored` is faster for it."""
    value = jnp.asarray(scores.filling, evaluate.scores.dtype)
    if not scores.may_hide_all:
        return value
    return jnp.where(_visible(scores, evaluate).any(-1, keepdims=True), value, -jnp.inf)


def restored(
    found: Attention,
    evaluate: Evaluator,
    inputs: list[jax.Array],
    out: jax.Array,
    logsumexp: jax.Array,
) -> jax.Array:
    """Returns the op's output for the `inputs` q, k and v, with the original's empty rows."""
    (q, k, v), scores, logsumexp = inputs, found.scores, logsumexp[..., None]
    is_empty = logsumexp == -jnp.inf

    def for_any_key(flags: jax.Array) -> jax.Array:
        return is_empty & spread_like(by_token(flags.any(-1, keepdims=True)), is_empty)

    def nan_where(flags: jax.Array, otherwise: float = 0) -> jax.Array:
        return jnp.where(flags, jnp.nan, jnp.full_like(logsumexp, otherwise))

    has_key = for_any_key(_visible(scores, evaluate)) if scores.may_hide_all else is_empty
    # A selection after the softmax may put zeros in place of all of a row's probabilities.
    is_kept = for_any_key(evaluate(found.kept)) if found.kept else is_empty
    is_nan = is_kept & (is_empty if scores.filling == -jnp.inf else has_key)
    rows = _mean_over_keys(v, out) * nan_where(is_nan, 1)

    # The backward's kernels take a cotangent of the log-sum-exp to all that a visible score reads.
    poison = logsumexp * nan_where(has_key)
    if scores.is_mask_added:
        reads = [q, _mean_over_keys(k, q), *map(by_token, _operands(scores, evaluate))]
        sums = (spread_like(x.sum(-1, rows.dtype, keepdims=True), is_empty) for x in reads)
        poison += reduce(jnp.add, sums) * nan_where(is_empty)
    return jnp.where(is_kept, with_tangent_of(rows, rows + poison).astype(out.dtype), out)


def _visible(scores: Scores, evaluate: Evaluator) -> jax.Array:
    visible = scores.visible(evaluate)
    if scores.is_causal:
        *_, queries, keys = map(size_of, evaluate.wanted)
        visible &= jnp.tri(queries, keys, dtype=bool)[None, None]
    return visible


def _mean_over_keys(x: jax.Array, model: jax.Array) -> jax.Array:
    """Returns that of k or v for each head of `model`, (B, 1, H or 1, width), sharded alike."""
    (batch, _, groups, width), heads = x.shape, model.shape[2]
    means = x.mean(1, keepdims=True, dtype=jnp.promote_types(x.dtype, jnp.float32))
    along = entries(jax.typeof(model))
    if groups == 1:  # the gradient of a copy for each head would be gathered
        return resharded(means, [along[0], None, None, None])
    repeated = jnp.broadcast_to(means[:, :, :, None], (batch, 1, groups, heads // groups, width))
    return resharded(reshape(repeated, (batch, 1, heads, width)), [along[0], None, along[2], None])


def _operands(scores: Scores, evaluate: Evaluator) -> list[jax.Array]:
    """Returns the floats that meet the scores in their function, such as a bias."""
    met = (y for x in scores.function.walk() if x.reads_scores for y in x.operands)
    return [evaluate(y) for y in met if not y.reads_scores and y.arrays and y.value.dtype in FLOATS]
