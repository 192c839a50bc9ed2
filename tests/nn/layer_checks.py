"""Compares a layer with its framework's own, which runs in float64 as the oracle."""

import jax
import numpy as np
from support import assert_close, f64, random_array, run

import ck_jax as ck


def randomized(tree):
    """`tree` with random arrays: a scale of ones and a bias of zeros would hide their misuse."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        random_array(leaf.shape, leaf.dtype, 10 + seed, scale=0.3, mean=0.2)
        for seed, leaf in enumerate(leaves)
    )


def _step(fn):
    def step(cotangent, *args):
        y, pull_back = jax.vjp(fn, *args)
        return y, pull_back(cotangent.astype(y.dtype))

    return step


def assert_alike(ours, theirs, *args, oracle=None, tolerance=1e-5):
    """`ours` and `theirs` give the same types, values and gradients, and `ours` runs kernels.

    `oracle` stands in for `theirs` in float64, if that would round. `tolerance` is relative to an
    array's largest element.
    """
    result = jax.eval_shape(theirs, *args)
    args = (random_array(result.shape, result.dtype, 1), *args)
    with jax.default_matmul_precision("highest"):
        actual = run(_step(ours), *args)
    types = jax.eval_shape(_step(theirs), *args)
    with jax.enable_x64(), ck.backend("xla"):
        expected = f64(jax.jit(_step(oracle or theirs))(*f64(args)))
    for got, kind, want in zip(*map(jax.tree.leaves, (actual, types, expected)), strict=True):
        assert got.dtype == kind.dtype
        assert_close(got, want, atol=tolerance * np.abs(want).max())
