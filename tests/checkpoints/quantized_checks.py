"""Random `Quantized` arrays, and exact comparisons of them."""

import jax
import jax.numpy as jnp
import numpy as np
from support import f64

import ck_jax as ck


def random_codes(shape, dtype, seed=0):
    """Every finite value of a narrow type is as likely."""
    dtype = jnp.dtype(dtype)
    bits = (jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype).bits
    codes = np.arange(2**bits, dtype=np.uint8).view(dtype)
    return np.random.default_rng(seed).choice(codes[np.isfinite(f64(codes))], shape)


def random_weight(dtype, block, shape=(64, 16), scale="float16", zeros=None, index=False, seed=0):
    """Its scales have both signs. `zeros` is the type of its zero points, if it has any."""
    rng = np.random.default_rng(seed)
    counts = tuple(-(-n // size) for n, size in zip(shape, block, strict=True))
    scales = rng.normal(size=counts) / 8
    if scale == "float8_e8m0fnu":
        scales = 2.0 ** rng.integers(-8, 2, counts)
    groups = np.broadcast_to(np.arange(shape[-2]) // block[-2], shape[:-1]) if index else None
    return ck.Quantized(
        random_codes(shape, dtype, seed),
        scales.astype(jnp.dtype(scale)),
        block,
        zero_point=zeros and random_codes(counts, zeros, seed + 1),
        group_index=rng.permuted(groups, axis=-1).astype(np.int32) if index else None,
    )


def in_float64(q):
    """What `q` stands for, from its public members alone."""
    shared = [f64(q.scale), f64(q.scale) * 0 if q.zero_point is None else f64(q.zero_point)]
    if q.group_index is not None:
        rows = np.broadcast_to(q.group_index, q.shape[:-1])[..., None]
        shared = [np.take_along_axis(x, rows, -2) for x in shared]
    elif q.block is not None:
        places = np.ix_(*(np.arange(n) // size for n, size in zip(q.shape, q.block, strict=True)))
        shared = [x[places] for x in shared]
    return (f64(q.values) - shared[1]) * shared[0]


def assert_same_arrays(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(f64(got), f64(want))
