"""Seeded inputs. They are NumPy arrays, so that making them compiles nothing."""

import jax
import jax.numpy as jnp
import numpy as np


def random_array(shape, dtype="float32", seed=0, *, scale=1.0, mean=0.0):
    """Normal floats, or integers and bools uniform over their whole range."""
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(seed)
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        wide = np.int64 if info.min else np.uint64
        return np.asarray(rng.integers(info.min, info.max, shape, wide, endpoint=True)).astype(
            dtype
        )
    return rounded(mean + scale * rng.standard_normal(shape), dtype)


def rounded(x, dtype):
    return np.asarray(x).astype(jnp.dtype(dtype))


def f64(tree):
    """Every array of `tree` in NumPy's float64: an oracle's view of the inputs."""
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64), tree)
