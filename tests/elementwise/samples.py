"""Arguments that find the faults of scalar code, and a way to try many functions in one kernel."""

import jax.numpy as jnp
import numpy as np
from support import random_array, run

import ck_jax as ck

FP8_TYPES = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
NARROW_FLOATS = ["float16", "bfloat16", *FP8_TYPES]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def every_value(dtype):
    """All the bit patterns of a type of 8 or 16 bits."""
    dtype = jnp.dtype(dtype)
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def edges(dtype):
    if jnp.issubdtype(dtype, jnp.floating):
        info = jnp.finfo(dtype)
        sizes = np.array([0, info.tiny, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 77.7, info.max, np.inf], float)
        return np.concatenate([sizes, -sizes, [np.nan]]).astype(jnp.dtype(dtype))
    info = jnp.iinfo(dtype)
    near = [-7, -2, -1, 0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1]
    ends = [info.min, info.min + 1, info.max - 1, info.max]
    return np.array([v for v in near + ends if info.min <= v <= info.max], jnp.dtype(dtype))


def pairs(dtype):
    """Every edge against every other, and some random pairs."""
    grid = np.meshgrid(edges(dtype), edges(dtype))
    return [
        np.concatenate([side.ravel(), random_array(200, dtype, seed, scale=3)])
        for seed, side in enumerate(grid)
    ]


def run_all(functions, *arrays, **options):
    """The value of each of the named `functions`, as the results of a single kernel."""

    def all_of_them(*values):
        return {name: function(*values) for name, function in functions.items()}

    return run(lambda *xs: ck.elementwise(all_of_them, *xs, **options), *arrays, calls=1)


def assert_identical(actual, expected, what=""):
    """The same bits, except that any NaN will do for another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    bits = f"u{actual.itemsize}"
    same = (actual.view(bits) == expected.view(bits)) | (
        (actual != actual) & (expected != expected)
    )
    wrong = np.flatnonzero(~same)[:5]
    assert same.all(), f"{what}: at {wrong}, {actual.flat[wrong]} for {expected.flat[wrong]}"
