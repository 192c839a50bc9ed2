"""The norms by their definitions in float64, and the check of ck_jax against them.

A test writes its function once, as `fn(ops, *arrays)`. `ops` is `ck_jax` on one side, and on the
other an `Oracle`, which shares no code with it.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_close, f64, random_array, run

import ck_jax as ck


class Oracle:
    """It rounds nothing, and so ignores `out_dtype`."""

    def layer_norm(self, x, gamma=None, beta=None, *, axis=-1, eps=1e-5, **fusion):
        return _fused(lambda v: _normalize(v, axis, eps, True), x, gamma, beta, **fusion)

    def rms_norm(self, x, gamma=None, *, axis=-1, eps=1e-6, **fusion):
        return _fused(lambda v: _normalize(v, axis, eps, False), x, gamma, None, **fusion)

    def group_norm(
        self, x, groups, gamma=None, beta=None, *, channels_first=False, batch_ndim=1, **rest
    ):
        eps = rest.pop("eps", 1e-5)
        channel = batch_ndim if channels_first else -1

        def normalize(v):
            moved = jnp.moveaxis(v, channel, batch_ndim)
            y, stats = _normalize(moved.reshape(*v.shape[:batch_ndim], groups, -1), -1, eps, True)
            return jnp.moveaxis(y.reshape(moved.shape), batch_ndim, channel), stats

        if channels_first:
            spatial = range(1, jax.tree.leaves(x)[0].ndim - batch_ndim)
            gamma, beta = jax.tree.map(lambda p: jnp.expand_dims(p, spatial), (gamma, beta))
        return _fused(normalize, x, gamma, beta, **rest)


def _normalize(x, axis, eps, centre):
    mean = jnp.mean(x, axis, keepdims=True) if centre else None
    centred = x - mean if centre else x
    var = jnp.mean(centred**2, axis, keepdims=True)
    inv_std = 1 / jnp.sqrt(var + eps)
    stats = jax.tree.map(lambda s: jnp.squeeze(s, axis), (mean, var, inv_std))
    return centred * inv_std, ck.NormStats(*stats)


def _fused(
    normalize,
    x,
    gamma,
    beta,
    prologue=lambda *inputs: functools.reduce(operator.add, inputs),
    epilogue=lambda y: y,
    out_dtype=None,
    return_input=False,
    return_stats=False,
):
    combined = prologue(*(x if isinstance(x, tuple) else (x,)))
    y, stats = normalize(combined)
    y = epilogue(y * (1 if gamma is None else gamma) + (0 if beta is None else beta))
    extras = [combined] * return_input + [stats] * return_stats
    return (y, *extras) if extras else y


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def in_float64(fn, *arrays):
    """`fn(Oracle(), *arrays)`, on the CPU."""
    widened = jax.tree.map(lambda x: f64(x) if _is_float(x) else x, arrays)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        results = jax.jit(functools.partial(fn, Oracle()))(*widened)
    return jax.tree.map(np.asarray, results)


def check(fn, *arrays, calls=1, condition=1, accumulate=None):
    """Compares every result of `fn` with the oracle's, and returns ck_jax's.

    `condition` is by how much the problem magnifies a rounding error, if that is more than usual.
    """
    actual, expected = run(functools.partial(fn, ck), *arrays, calls=calls), in_float64(fn, *arrays)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), want in pairs:
        size = np.abs(np.nan_to_num(f64(want), posinf=0, neginf=0))
        magnitude = condition * (1 + size + 2 * size.sum() / max(size.size, 1))
        what = f"result{jax.tree_util.keystr(path)}"
        assert_close(got, want, magnitude=magnitude, accumulate=accumulate, what=what)
    return actual


def with_gradients(fn, arrays, wrt=None):
    """A function that gives `fn`'s results and gradients, and its arguments after `ops`."""
    if wrt is None:
        wrt = [i for i, x in enumerate(arrays) if _is_float(x)]
    results, tree = jax.tree.flatten(jax.eval_shape(functools.partial(fn, ck), *arrays))
    cotangents = [random_array(y.shape, y.dtype, 100 + i) for i, y in enumerate(results)]

    def step(ops, arrays, cotangents):
        def of_wanted(*wanted):
            chosen = dict(zip(wrt, wanted, strict=True))
            return fn(ops, *(chosen.get(i, x) for i, x in enumerate(arrays)))

        results, pull_back = jax.vjp(of_wanted, *(arrays[i] for i in wrt))
        return {"values": results, "gradients": pull_back(cotangents)}

    return step, arrays, tree.unflatten(cotangents)


def check_step(fn, *arrays, wrt=None, calls=2, **tolerance):
    """`check` of the values and the gradients: one custom call forward, and one backward."""
    results = check(*with_gradients(fn, arrays, wrt), calls=calls, **tolerance)
    return results["values"], results["gradients"]


def arrays_of(*shapes, dtype="float32"):
    """Independent random arrays. Their mean is not 0, or a layer norm could pass as an RMS norm."""
    return [random_array(shape, dtype, seed, mean=0.5) for seed, shape in enumerate(shapes)]


def on_grid(x):
    """Multiples of 1/16, whose sums are exact even in bfloat16."""
    return (np.round(f64(x) * 16) / 16).astype(x.dtype)


def layer(ops, *arrays, **options):
    return ops.layer_norm(*arrays, **options)


def rms(ops, *arrays, **options):
    return ops.rms_norm(*arrays, **options)
