"""Comparisons of a fused function with the original, and a way to run one with no compiler."""

import jax
import jax.numpy as jnp
import numpy as np
from random_programs import arguments, dot, rms
from support import references_for_kernels

import ck_jax as ck

X, Y, W, V, G = arguments(0, "float32")


def block(x, w):
    return x + jnp.tanh(dot(rms(x), w))


def kernels_in(fn, *args):
    text = str(jax.make_jaxpr(lambda *xs: fn(*xs))(*args))
    return sum(text.count(f"ck_{name}[") for name in ("gemm", "norm", "conv"))


def gradients(fn):
    """Extends `fn` to give the gradients of a fixed weighted sum of its float results too."""

    def loss(*args):
        results = fn(*args)
        floats = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating)]
        weights = [np.cos(np.arange(y.size, dtype="f4")).reshape(y.shape) for y in floats]
        return sum(
            (y.astype("f4") * w).sum() for y, w in zip(floats, weights, strict=True)
        ), results

    return lambda *args: jax.grad(loss, range(len(args)), has_aux=True)(*args)


def assert_unchanged(build, *args, error=1e-5, has_kernels=True):
    """`build(ck.fuse)` gives the types and the elements that `build` of the identity gives.

    `error` is relative to each element, plus the root mean square of its array.
    """
    fused, original = build(ck.fuse), build(lambda fn: fn)
    with references_for_kernels():
        assert bool(kernels_in(fused, *args)) == has_kernels
        actual = jax.jit(lambda *xs: fused(*xs))(*args)
    expected = jax.jit(original)(*args)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    for y, z in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        y, z = (np.asarray(x).astype(np.float64) for x in (y, z))
        typical = np.linalg.norm(z[np.isfinite(z)]) / max(z.size, 1) ** 0.5
        np.testing.assert_allclose(y, z, rtol=error, atol=error * typical)


def assert_same_step(fn, *args, **options):
    assert_unchanged(lambda fuse: gradients(fuse(fn)), *args, **options)
