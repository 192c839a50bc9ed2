"""The loss in plain JAX, and a comparison of values and gradients with it in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_same_bits, random_array
from support.float64 import assert_like_float64

import ck_jax as ck

# The relative error of a step, by the type that the gradients' products take their operands in.
ERRORS = {"float32": 3e-6, "float64": 1e-14, "bfloat16": 2**-6, "float16": 2**-9}


def plain_loss(
    x,
    w,
    labels,
    *,
    transpose_w=False,
    epilogue=lambda c: c,
    weights=1.0,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
):
    logits = epilogue(x @ (w.T if transpose_w else w))
    classes = logits.shape[-1]
    log_sum_exp = jax.nn.logsumexp(logits, -1)
    is_label = labels[..., None] == np.arange(classes)
    losses = log_sum_exp - (1 - label_smoothing) * jnp.where(is_label, logits, 0).sum(-1)
    losses -= label_smoothing * logits.mean(-1) if label_smoothing else 0
    weights = weights * (labels >= 0)
    losses = weights * (losses + z_loss * log_sum_exp**2)
    return {None: losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def our_loss(*args, **options):
    return ck.linear_cross_entropy(*args, precision="highest", **options)


def problem(tokens, depth, classes, dtype="float32", transpose_w=False):
    """Returns x, w and labels, of which some are negative."""
    x = random_array((*tokens, depth), dtype)
    w = random_array((classes, depth) if transpose_w else (depth, classes), dtype, 1, scale=0.4)
    return x, w, np.random.default_rng(2).integers(-classes // 8, classes, tokens, np.int32)


def with_gradients(fn):
    """Adds the gradients by all arguments, for a cotangent that differs from token to token."""

    def step(*args):
        y, pull = jax.vjp(fn, *args)
        return y, pull(y * 0 + (1.5 + np.cos(np.arange(y.size, dtype="float32"))).reshape(y.shape))

    return step


def assert_step(model, *args, dtype="float32"):
    """`model(loss, *args)` has the value and the gradients that it has with the plain loss.

    Their bits repeat.
    """
    ours = with_gradients(lambda *xs: model(our_loss, *xs))
    plain = with_gradients(lambda *xs: model(plain_loss, *xs))
    results = (compiled := jax.jit(ours))(*args)
    jax.tree.map(assert_same_bits, results, compiled(*args))
    assert [g.dtype for g in results[1]] == [x.dtype for x in args]
    assert_like_float64(results, plain, *args, error=ERRORS[dtype])
    return results
