"""A chunk's statistics and gradients in bfloat16, with no pass between the three products.

The logits' cotangent is `exp(logits - shift)` times a factor for each row, but for the label's own
element. So the first product stores those exponentials, the label's element is put right, and the
factors move to the other two products: to the result of one, and to `x` in the other.

Any shift will do that keeps a row within bfloat16's range, which is float32's. It is guessed from
one of the row's logits. Should a row's maximum lie too far from that, all chunks run once more.

float16.py shares the shifts and the statistics.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._ops.loss import float16
from ck_jax._ops.loss.products import Chunk, Cotangents, Statistics, at_labels, at_most
from ck_jax._programs.reducers import finite_or_zero
from ck_jax._programs.shards import varying_like

# How far a row's maximum may lie below and above its shift. Below, terms of e^-57 times the largest
# are still normal numbers. Above, `x` over the row's sum has 2^43 to spare.
_BELOW, _ABOVE = 30.0, 45.0
# A row's factor is at least this share of its label's cotangent, which is stored divided by it.
_LEAST_SHARE = 2.0**-24


def step(
    chunk: Chunk,
    shift: jax.Array,
    cotangents_of: Callable[[Statistics], Cotangents],
    sums: Sequence[jax.Array | None],
    active: Sequence[bool],
) -> tuple[tuple[Statistics, jax.Array], list[jax.Array | None]]:
    """As `Chunk.statistics` and then `Chunk.gradients`, if active leaves vary by class alone.

    It guesses each `shift` that is NaN, and returns the shifts with the statistics. The gradients
    leave out the mean's.
    """
    differentiated = [True, *active[3:]]  # the product, and the leaves
    shift = jnp.where(jnp.isnan(shift), finite_or_zero(_middle_logits(chunk) + _BELOW), shift)
    peak, sum_exp, chosen, at_label, mean, matrices = _first_product(chunk, shift, differentiated)
    log_sum = jnp.log(sum_exp / _exp(finite_or_zero(peak) - shift))
    log_sum = jnp.where(jnp.isfinite(peak), jnp.maximum(log_sum, 0), log_sum)
    mean = jnp.zeros_like(peak) if mean is None else mean - (finite_or_zero(peak) - shift)
    rows = Statistics(peak, log_sum, chosen, mean)

    given = jnp.stack([jnp.zeros_like(peak) if c is None else c for c in cotangents_of(rows)[:2]])
    if _is_float16(chunk):
        of_sum, of_label = given
        own = of_label + jnp.where(of_sum == 0, 0, of_sum * (_exp(chosen - shift) / sum_exp))
        gradients = float16.gradients(chunk, matrices[0], sum_exp, of_sum, own, sums, active)
        return (rows, shift), gradients

    # In units of the largest, tiny weights take none of the room that the sums need.
    unit = jnp.where(jnp.isfinite(given), abs(given), 0).max(initial=jnp.finfo(given.dtype).tiny)
    of_sum, of_label = given * (1 / unit)
    least = _LEAST_SHARE * of_label
    share = jnp.where(abs(of_sum) < abs(least), least, of_sum)
    factors = jnp.where(share == 0, 0, share / sum_exp)[:, None]
    own = jnp.where(share == 0, 0, (of_sum * _exp(chosen - shift) + of_label * sum_exp) / share)
    slopes = _slopes_at_labels(chunk, at_label, differentiated)
    of_product, *of_leaves = (
        _with_labels(matrix, chunk.labels, own * slope)
        for matrix, slope in zip(matrices, slopes, strict=True)
    )

    x = (chunk.x.astype(jnp.float32) * factors).astype(chunk.x.dtype)
    dx = chunk.run(lambda: chunk.x_gradient(of_product) * factors * unit) if active[0] else None
    dw = chunk.run(lambda: chunk.w_gradient(x, of_product, sums[1], unit)) if active[1] else None
    shares = (
        unit * (matrix.astype(jnp.float32) * factors).sum(0, keepdims=True) for matrix in of_leaves
    )
    totals = (None if y is None else y + next(shares) for y in sums[3:])
    return (rows, shift), [dx, dw, None, *totals]


def in_range(scan: Callable[..., Any], unknown: jax.Array) -> tuple[Statistics, Any]:
    """Returns the statistics and gradients of a `scan` of `step`, with shifts that have served.

    On a GPU the host waits for each of a loop's conditions, so this one lies around all chunks.
    """

    def attempt(state: Any) -> Any:
        _, shifts, (_, (_, sums)) = state
        (rows, shifts), gradients = scan(shifts, sums[1])
        peaks = finite_or_zero(rows.peak)
        is_far = (peaks - shifts < -_BELOW) | (peaks - shifts > _ABOVE)
        return is_far.any(), peaks, (rows, gradients)

    (rows, _), gradients = jax.eval_shape(scan, unknown)
    kinds = rows, gradients
    unwritten = jax.tree.map(lambda y: varying_like(lax.empty(y.shape, y.dtype), unknown), kinds)
    start = varying_like(jnp.asarray(True), unknown), unknown, unwritten
    return lax.while_loop(lambda state: state[0], attempt, start)[2]


def _first_product(chunk: Chunk, shift: jax.Array, active: Sequence[bool]) -> Any:
    """Returns each row's reductions, and the exponentials times each `active` input's slope.

    In float16, the encoded logits take the place of those.
    """

    def reduced() -> Any:
        product = chunk.product()
        unmasked, pull = chunk.head.epilogue.with_pullback([product, *chunk.leaves], active)
        logits = chunk.without_padding(unmasked, -jnp.inf)
        terms = _exp(shifted := at_most(logits, shift + 2 * _ABOVE) - shift[:, None])
        picked = (at_labels(y, chunk.labels) for y in (unmasked, product))
        if _is_float16(chunk):
            matrices = [float16.encoded(shifted)]
        else:
            matrices = [y.astype(jnp.bfloat16) for y in pull(terms)]
        mean = chunk.mean(shifted) if chunk.head.has_mean else None
        return logits.max(-1), terms.sum(-1), *picked, mean, matrices

    return chunk.run(reduced)


def _is_float16(chunk: Chunk) -> bool:
    return chunk.head.backward.multiply == "float16"


def _middle_logits(chunk: Chunk) -> jax.Array:
    """Returns a little less than one logit of each row. Masked classes tend to lie at the ends."""
    middle = chunk.classes // 2
    column = chunk.w[middle] if chunk.head.spec.transpose_b else chunk.w[:, middle]
    leaves = (leaf[:, middle, None] if leaf.shape[1] != 1 else leaf for leaf in chunk.leaves)
    product = (chunk.x.astype(jnp.float32) * column[None].astype(jnp.float32)).sum(
        -1, keepdims=True
    )
    return chunk.head.epilogue(product, *leaves)[:, 0] - 1


def _slopes_at_labels(chunk: Chunk, product: jax.Array, active: Sequence[bool]) -> list[jax.Array]:
    """Returns the derivatives of each label's logit, given its element of the `product`."""

    def picked(leaf: jax.Array) -> jax.Array:
        return jnp.take_along_axis(leaf, chunk.labels[:, None], -1, mode="clip")

    operands = [product[:, None], *map(picked, chunk.leaves)]
    return [slope[:, 0] for slope in chunk.head.epilogue.slopes(operands, active)]


def _with_labels(matrix: jax.Array, labels: jax.Array, values: jax.Array) -> jax.Array:
    place = matrix.at[jnp.arange(len(labels)), labels]
    return place.set(values.astype(matrix.dtype), unique_indices=True, mode="drop")


def _exp(x: jax.Array) -> jax.Array:
    """Takes half the instructions of `exp`, and is exact enough for bfloat16 operands."""
    return jnp.exp2(x * math.log2(math.e))
