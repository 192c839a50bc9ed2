"""The loops over the chunks: for the statistics, for the gradients, and for both at once."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from ck_jax._internals import zeros_like_aval
from ck_jax._ops.loss import exponentials, smoothing
from ck_jax._ops.loss.chunks import Chunks, filled
from ck_jax._ops.loss.pointwise import spread_like
from ck_jax._ops.loss.products import Chunk, Cotangents, Head, Statistics
from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.reducers import finite_or_zero
from ck_jax._programs.shards import entries
from ck_jax._rules.autodiff import Arrays, of_active
from ck_jax._rules.sharding import spans_devices

_ALIGNMENT, _CACHE_LINE = 8, 64  # in elements of 16 bits
_LARGEST_CANCELLATION = 32  # costs a row's mean five of its bits

Gradients = list[Any]  # one for each argument, in the accumulate type; None if it is not active


class Coefficients(NamedTuple):
    """What a scalar takes of each token's statistics. None stands for zeros."""

    log_sum_exp: jax.Array | None
    squared_log_sum_exp: jax.Array | None
    chosen: jax.Array | None
    mean: jax.Array | None

    def cotangents(self, rows: Statistics) -> Cotangents:
        of_sum, squared = self.log_sum_exp, self.squared_log_sum_exp
        if squared is not None:
            slope = 2 * squared * jnp.where(rows.peak == -jnp.inf, 0, rows.log_sum_exp)
            of_sum = slope if of_sum is None else of_sum + slope
        return Cotangents(of_sum, self.chosen, self.mean)


def forward(head: Head, args: Arrays) -> Statistics:
    """Takes one product."""

    def step(chunk: Chunk, _rows: None, _factors: None, sums: Gradients) -> Any:
        return chunk.statistics()[0], sums

    def run(args: Arrays) -> Statistics:
        rows, _ = _loop(head, args, [False] * len(args), _bytes(head), step)
        return _with_exact_mean(head, args, rows)

    return _derived_as(run, run, args)


def backward(
    head: Head, args: Arrays, active: Sequence[bool], rows: Statistics, cotangents: Cotangents
) -> Gradients:
    """Takes three products, since it computes the logits again."""

    def step(chunk: Chunk, rows: Statistics, own: Cotangents, sums: Gradients) -> Any:
        return None, chunk.gradients(rows, own, sums, active[: len(sums)])

    return _loop(head, args, active, _bytes(head), step, rows, cotangents)[1]


def forward_and_backward(
    head: Head, args: Arrays, active: Sequence[bool], coefficients: Coefficients
) -> tuple[Statistics, Gradients]:
    """Takes three products in all, since a chunk's cotangents are known with its statistics."""

    def with_stored_logits(args: Arrays, coefficients: Coefficients) -> Any:
        def step(chunk: Chunk, _: None, own: Coefficients, sums: Gradients) -> Any:
            rows, stored = chunk.statistics(stores=True)
            return rows, chunk.gradients(
                rows, own.cotangents(rows), sums, active[: len(sums)], stored
            )

        stored_bytes = jnp.dtype(head.spec.accumulate).itemsize + _bytes(head)
        rows, gradients = _loop(head, args, active, stored_bytes, step, factors=coefficients)
        return _with_exact_mean(head, args, rows), gradients

    def with_exponentials(args: Arrays, coefficients: Coefficients) -> Any:
        def step(chunk: Chunk, shift: jax.Array, own: Coefficients, sums: Gradients) -> Any:
            return exponentials.step(chunk, shift, own.cotangents, sums, active)

        unknown = spread_like(jnp.float32(jnp.nan), args[2])
        stored_bytes = _bytes(head) * (2 if head.backward.multiply == "float16" else 1)
        rows, gradients = _loop(
            head, args, active, stored_bytes, step, unknown, coefficients, exponentials.in_range
        )
        if coefficients.mean is not None:
            gradients = smoothing.added(head, args, active, coefficients.mean, gradients)
        return rows, gradients

    # A `while_loop` has no reverse mode, and under `vmap` it copies all that it carries.
    fast = _mapped_as(with_exponentials, with_stored_logits)
    fast = fast if _takes_shifts(head, args, active, coefficients) else with_stored_logits
    return _derived_as(fast, with_stored_logits, list(args), coefficients)


def _with_exact_mean(head: Head, args: Arrays, rows: Statistics) -> Statistics:
    """Computes the means again, about the peaks, if an offset of some whole row has cancelled."""
    if not head.has_mean:
        return rows

    def step(chunk: Chunk, peak: jax.Array, _factors: None, sums: Gradients) -> Any:
        return chunk.mean_about(peak), sums

    def again() -> jax.Array:
        return _loop(head, args, [False] * len(args), _bytes(head), step, rows.peak)[0]

    # A mean may also have overflowed, beside the lowest float.
    offset, spread = finite_or_zero(rows.peak), finite_or_zero(rows.log_sum - rows.mean)
    has_cancelled = abs(offset) / _LARGEST_CANCELLATION > spread
    return rows._replace(mean=lax.cond(has_cancelled.any(), again, lambda: rows.mean))


def _takes_shifts(
    head: Head, args: Arrays, active: Sequence[bool], coefficients: Coefficients
) -> bool:
    """Whether exponentials.py serves this step."""
    leaves = zip(args[3:], head.by_token[3:], active[3:], strict=True)
    takes_any_slopes = head.backward.multiply == "bfloat16" and coefficients.mean is None
    return (
        head.backward.multiply in HALVES
        and not _is_quantized(args[1])
        and not any(spans_devices(jax.typeof(x)) for x in args)
        and not any(is_active and (by_token or x.size == 1) for x, by_token, is_active in leaves)
        and (takes_any_slopes or smoothing.has_rank_one(head, args, active))
    )


def _mapped_as(fast: Callable[..., Any], general: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fast`, for which `general` stands in under `vmap`."""
    call = custom_vmap(fast)

    @call.def_vmap
    def _(size: Any, is_mapped: Any, *args: Any) -> Any:
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(is_mapped))
        results = jax.vmap(general, axes)(*args)
        return results, jax.tree.map(lambda _: True, results)

    return call


def _derived_as(fast: Callable[..., Any], general: Callable[..., Any], *args: Any) -> Any:
    """Returns `fast(*args)`, with the derivative of `general`, which is traced afresh for that.

    A `scan` that has been linearized once has lost the derivative rules of its body.
    """
    arrays, tree = jax.tree.flatten(args)
    call = jax.custom_jvp(lambda *xs: fast(*jax.tree.unflatten(tree, xs)))

    @partial(call.defjvp, symbolic_zeros=True)
    def _(xs: Arrays, tangents: Sequence[Any]) -> Any:
        active = [not isinstance(t, SymbolicZero) for t in tangents]
        fn = of_active(lambda *xs: general(*jax.tree.unflatten(tree, xs)), xs, active)
        return jax.jvp(
            fn, [*itertools.compress(xs, active)], [*itertools.compress(tangents, active)]
        )

    return call(*map(jnp.asarray, arrays))


def _bytes(head: Head) -> int:
    return jnp.dtype(head.backward.multiply).itemsize


def _loop(
    head: Head,
    args: Arrays,
    active: Sequence[bool],
    element_bytes: int,
    step: Callable[[Chunk, Any, Any, Gradients], tuple[Any, Gradients]],
    rows: Statistics | jax.Array | None = None,
    factors: Cotangents | Coefficients | None = None,
    run: Callable[[Callable[..., Any], Any], Any] = lambda scan, rows: scan(rows),
) -> tuple[Any, Gradients]:
    """Runs `step(chunk, its rows, its factors, sums)`, which returns statistics and gradients.

    The gradients of what all tokens share are the next step's `sums`. `run` may repeat the scan
    over the chunks, with other `rows`, and may give it a buffer for the weights' gradient.
    """
    count = len(args) + 2 - head.spec.factor_count
    args, scaling, active = args[:count], args[count:], active[:count]
    head = replace(head, by_token=head.by_token[:count])
    classes = args[1].shape[0 if head.spec.transpose_b else 1]
    width = _padded_width(head, args, classes)
    chunks = Chunks.of(args[0], width, element_bytes)
    own, shared = _by_kind(head, _as_multiplied(head, args, classes, width))
    own = jax.tree.map(chunks.cut, own)
    shared, scaling = jax.tree.map(
        lambda y: lax.expand_dims(y, range(own[0].ndim - 1 - y.ndim)), (shared, scaling)
    )
    # The padding has a real token's statistics, and counts for nothing.
    rows = jax.tree.map(chunks.cut, rows)
    factors = jax.tree.map(partial(chunks.cut, filling=0), factors)

    def body(sums: Gradients, parts: Any) -> Any:
        own, rows, factors, is_first = parts
        x, w, labels, *leaves = _either(own, shared)
        # A leaf's gradient then has the axes of its sum.
        pairs = zip(leaves, sums[3:], strict=True)
        leaves = [leaf if total is None else spread_like(leaf, total) for leaf, total in pairs]
        chunk = Chunk(head, classes, x, w, labels, leaves, scaling, is_first)
        rows, gradients = step(chunk, rows, factors, sums)
        of_tokens, sums = _by_kind(head, gradients)
        # XLA would run a kernel a second time, to store one of its results straight into the stack.
        return sums, (jax.tree.map(lax.optimization_barrier, rows), of_tokens)

    def scan(rows: Any, buffer: jax.Array | None = None) -> Any:
        zeros = [
            _zeros(y, own[0], head.spec.accumulate) if y is not None and is_active else None
            for y, is_active in zip(shared, active, strict=True)
        ]
        is_first = None
        if buffer is not None:  # which spares a pass that clears it
            zeros[1], is_first = buffer, jnp.arange(chunks.count) == 0
        sums, (rows, of_tokens) = lax.scan(body, zeros, (own, rows, factors, is_first))
        return rows, (of_tokens, sums)

    rows, (of_tokens, sums) = run(scan, rows)
    rows, of_tokens = jax.tree.map(chunks.joined, (rows, of_tokens))

    def finished(gradient: jax.Array | None, arg: jax.Array) -> jax.Array | None:
        if gradient is None:
            return None
        total = gradient.sum(range(gradient.ndim - arg.ndim))
        return total if total.shape == arg.shape else lax.slice(total, [0] * arg.ndim, arg.shape)

    return rows, list(map(finished, _either(of_tokens, sums), args))


def _as_multiplied(head: Head, args: Arrays, classes: Any, width: Any) -> list[jax.Array]:
    """Returns the arguments with the matrices rounded, and all that spans the classes padded."""
    (x, w, labels, *leaves), spec = args, head.spec
    return [
        x.astype(spec.multiply),
        w
        if _is_quantized(w)
        else _padded(w.astype(spec.multiply), 0 if spec.transpose_b else 1, width),
        jnp.where((labels >= 0) & (labels < classes), labels, width),
        *(y if y.shape[-1] == 1 else _padded(y, y.ndim - 1, width) for y in leaves),
    ]


def _is_quantized(w: jax.Array) -> bool:
    return w.dtype.itemsize == 1


def _by_kind(head: Head, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Sorts an item for each argument into the tokens' own and the shared. None fills the gaps."""
    pairs = [*zip(items, head.by_token, strict=True)]
    return [y if own else None for y, own in pairs], [None if own else y for y, own in pairs]


def _either(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [b if a is None else a for a, b in zip(first, second, strict=True)]


def _padded_width(head: Head, args: Arrays, classes: Any) -> Any:
    """Matrix units read only aligned rows, so an odd vocabulary would cost each product a copy."""
    is_odd = isinstance(classes, int) and classes % _ALIGNMENT and head.spec.multiply in HALVES
    is_large = (
        has and y.shape[-1] != 1 for y, has in zip(args[3:], head.by_token[3:], strict=True)
    )
    stays = _is_quantized(args[1]) or spans_devices(jax.typeof(args[1]))
    if not is_odd or classes == 1 or any(is_large) or stays:
        return classes
    return classes + -classes % _CACHE_LINE


def _padded(x: jax.Array, axis: int, size: Any) -> jax.Array:
    """Repeats the first class, on which the epilogue and its derivative are defined."""
    if x.shape[axis] == size:
        return x
    return filled(x, axis, size, lax.slice_in_dim(x, 0, 1, axis=axis))


def _zeros(shared: jax.Array, x: jax.Array, dtype: str) -> jax.Array:
    """Returns the start of each device's own sum for the gradient of `shared`, given all chunks."""
    aval, batch = jax.typeof(shared), entries(jax.typeof(x))[1:-2]
    sharding = aval.sharding.update(spec=PartitionSpec(*batch, *entries(aval)[-2:]))
    shape = (*x.shape[1:-2], *shared.shape[-2:])
    return zeros_like_aval(aval.update(shape=shape, dtype=jnp.dtype(dtype), sharding=sharding))
