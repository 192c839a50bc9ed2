"""Grouped products and mixtures of experts in plain JAX, with a matrix looked up for each row."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import random_array, references_for_kernels, run
from support.float64 import assert_like_float64

import ck_jax as ck

ERRORS = {"float32": 2e-6, "bfloat16": 0.008, "float16": 0.001}


def on_gpu(*values):
    """A case that would take too long to emulate."""
    return pytest.param(*values, marks=pytest.mark.gpu)


@contextlib.contextmanager
def without_compiling():
    """The engine and its rules run as for kernels, each of which then lowers to its reference."""
    with ck.backend("auto"), references_for_kernels():
        yield


def arrays(*shapes, dtype="float32", scale=0.5):
    return [random_array(shape, dtype, seed, scale=scale) for seed, shape in enumerate(shapes)]


def choices(shape, count, seed=0):
    """Expert numbers, some of which are repeated within a token, and some out of range."""
    return np.random.default_rng(seed).integers(-1, count + 1, shape, np.int32)


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def grouped(a, b, sizes):
    ends = np.cumsum(np.maximum(np.asarray(sizes, object), 0))
    groups = (np.arange(len(a))[:, None] >= ends).sum(1).astype(int)
    rows = jnp.einsum("mk,mkn->mn", a, b[np.minimum(groups, len(b) - 1)])
    return rows * (groups < len(b))[:, None]


def moe(x, w_in, w_out, experts, gates, *, activation, b_in=None, b_out=None, add_to=0):
    chosen = np.clip(experts, 0, len(w_out) - 1)
    products = [jnp.einsum("...d,...kdh->...kh", x, w[chosen]) for w in jax.tree.leaves(w_in)]
    if b_in is not None:
        products = [y + b[chosen] for y, b in zip(products, jax.tree.leaves(b_in), strict=True)]
    y = jnp.einsum("...kh,...khd->...kd", activation(*products), w_out[chosen])
    y = y if b_out is None else y + b_out[chosen]
    return add_to + (y * (gates * (chosen == experts))[..., None]).sum(-2)


def step(fn):
    """`fn` and its gradients, for a cotangent that differs from element to element."""

    def both(*args):
        y, pull = jax.vjp(fn, *args)
        weights = np.cos(np.arange(y.size)).reshape(y.shape).astype(jnp.bfloat16)
        return y, pull(jnp.zeros_like(y) + weights.astype(y.dtype))

    return both


def assert_agrees(ours, plain, *args, calls=None, error=None):
    with jax.default_matmul_precision("highest"):
        actual = run(ours, *args, calls=calls)
    assert_like_float64(actual, plain, *args, error=error or ERRORS[args[0].dtype.name])
    return actual
