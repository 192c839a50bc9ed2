"""A short depthwise convolution runs again in its backward, and saves no slope."""

import jax
import jax.numpy as jnp
import pytest
from support import random_array, references_for_kernels, run
from support.float64 import assert_like_float64

import ck_jax as ck


def ours(x, w, bias, activation=jax.nn.silu):
    options = {"groups": x.shape[-1], "padding": [(len(w) - 1, 0)], "precision": "highest"}
    return ck.conv(x, w, epilogue=lambda y: activation(y + bias), **options)


def plain(x, w, bias):
    padded = jnp.pad(x, [(0, 0), (len(w) - 1, 0), (0, 0)])
    return jax.nn.silu(sum(padded[:, k : k + x.shape[1]] * w[k] for k in range(len(w))) + bias)


def arrays(shape, dtype, taps=4):
    shapes = shape, (taps, 1, shape[-1]), shape[-1:], shape
    return [random_array(own, dtype, seed, scale=0.5) for seed, own in enumerate(shapes)]


def pulled(fn):
    return lambda x, w, bias, cotangent: jax.vjp(fn, x, w, bias)[1](cotangent)


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [
        ((2, 13, 8), "bfloat16", 0.008),
        pytest.param((3, 1001, 520), "bfloat16", 0.008, marks=pytest.mark.gpu),
        pytest.param((3, 1001, 67), "float32", 2e-6, marks=pytest.mark.gpu),
    ],
)
def test_gradients(shape, dtype, error):
    args = arrays(shape, dtype)
    assert_like_float64(run(pulled(ours), *args, calls=3), pulled(plain), *args, error=error)


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: lambda x, w, b, t: jax.jvp(lambda x: fn(x, w, b), [x], [t]),
        lambda fn: jax.grad(lambda *xs: jnp.sin(pulled(fn)(*xs)[1]).sum(), (0, 1, 2)),
        lambda fn: pulled(lambda x, w, b: jax.vmap(fn, (0, None, None))(x[:, None], w, b)[:, 0]),
    ],
    ids=["forward mode", "second order", "vmap"],
)
def test_other_derivatives(transform):
    args = arrays((2, 7, 4), "float32")
    with ck.backend("auto", arch="sm_90"), references_for_kernels():
        actual = jax.jit(transform(ours))(*args)
    assert_like_float64(actual, transform(plain), *args, error=4e-6)


@pytest.mark.parametrize(
    ("taps", "activation", "arch", "saved"),
    [
        (4, jax.nn.silu, "sm_90", []),
        (4, jax.nn.relu, "sm_90", ["bool"]),  # two passes over a mask cost one over the image
        (7, jax.nn.silu, "sm_90", ["bfloat16"]),
        (4, jax.nn.silu, "gfx942", ["bfloat16"]),  # where a library would run it
    ],
)
def test_what_is_saved(taps, activation, arch, saved):
    x, w, bias, _ = (jax.typeof(x) for x in arrays((2, 64, 64), "bfloat16", taps))
    with ck.backend("auto", arch=arch):
        pull = jax.eval_shape(
            lambda *xs: jax.vjp(lambda *xs: ours(*xs, activation), *xs)[1], x, w, bias
        )
    large = [y.dtype.name for y in jax.tree.leaves(pull) if y.size == x.size]
    assert sorted(large) == sorted(["bfloat16", *saved])  # the image, and those
