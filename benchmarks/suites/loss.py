"""The mean cross-entropy of a language model's last product. A name gives tokens x D x classes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks.case import LOOSE_AGREEMENT, Backward, Case, Function, Suite, label
from ck_jax.bench import Input

Epilogue = Callable[[jax.Array], jax.Array]


def _ours(
    epilogue: Epilogue | None, smoothing: float, x: jax.Array, w: jax.Array, labels: jax.Array
) -> jax.Array:
    labels = labels % w.shape[1]
    return ck.linear_cross_entropy(x, w, labels, epilogue=epilogue, label_smoothing=smoothing)


def _plain(
    epilogue: Epilogue | None,
    smoothing: float,
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    *,
    pads: bool = False,
) -> jax.Array:
    """Stores the logits in 16 bits. With `pads`, an odd vocabulary is rounded up and masked."""
    classes = w.shape[1]
    logits = x @ (jnp.pad(w, ((0, 0), (0, -classes % 64))) if pads else w)
    scale = epilogue or (lambda y: y)
    chosen = jnp.take_along_axis(logits, labels[:, None] % classes, -1)[:, 0]
    wide = scale(logits.astype(jnp.float32))
    target = scale(chosen.astype(jnp.float32))
    if smoothing:
        target = (1 - smoothing) * target + smoothing * wide[:, :classes].mean(-1)
    wide = jnp.where(jnp.arange(wide.shape[1]) < classes, wide, -jnp.inf) if pads else wide
    return jnp.mean(jax.nn.logsumexp(wide, -1) - target)


def _soft_cap(logits: jax.Array) -> jax.Array:
    return 30 * jnp.tanh(logits / 30)


def loss(
    tokens: int,
    depth: int,
    classes: int,
    dtype: str = "bfloat16",
    *,
    capped: bool = False,
    smoothing: float = 0,
) -> Case:
    epilogue = _soft_cap if capped else None
    x, w = Input((tokens, depth), dtype), Input((depth, classes), dtype, 2 * depth**-0.5)
    plain: tuple[Function, ...] = (partial(_plain, epilogue, smoothing),)
    plain += (partial(_plain, epilogue, smoothing, pads=True),) if classes % 8 else ()
    name = (
        label((tokens, depth, classes), dtype)
        + ", soft cap" * capped
        + ", smoothed" * bool(smoothing)
    )
    inputs = x, w, Input((tokens,), "int32")
    return Case(name, inputs, partial(_ours, epilogue, smoothing), plain, Input((), "float32"))


def step(case: Case) -> Case:
    """Returns the loss with the gradients of x and w."""
    assert case.result is not None
    # Among half a billion gradients, a few of each side's are a fifth off float32's.
    backward = Backward((case.result,), frozen=(2,))
    return replace(
        case.step(), backward=backward, tolerance=LOOSE_AGREEMENT, is_deep=True, typical_error=0.02
    )


_CASES = (
    loss(16384, 768, 50257),
    loss(16384, 768, 50257, smoothing=0.1),
    loss(16384, 2048, 128256),
    loss(8192, 2304, 256000),
    loss(8192, 2304, 256000, capped=True),
)

SUITE = Suite(
    "Linear + cross-entropy",
    tuple(row for case in _CASES for row in (case, step(case))),
    backend="auto",
    memory_bound=False,
    reports_memory=True,
)
