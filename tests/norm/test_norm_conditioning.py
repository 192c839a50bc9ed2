"""Rows that strain the statistics: equal values, a large mean, and squares out of range."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SUITE_BACKEND, assert_close, assert_same_bits, f64, random_array, rounded
from support.compiling import default_jit

import ck_jax as ck

# The shape, and the normalized axes: short and long rows, on chip, in parts, and down columns.
LAYOUTS = {
    "last": ((6, 768), (1,)),
    "odd": ((6, 1001), (1,)),
    "long": ((6, 12000), (1,)),
    "split": ((6, 300_000), (1,)),
    "batch": ((3001, 6), (0,)),
    "interleaved": ((2, 90, 6, 8), (1, 3)),
}


@pytest.fixture(params=[SUITE_BACKEND, "xla"])
def backend(request):
    with ck.backend(request.param):
        yield


def strained_rows(shape, axes, dtype):
    """Rows of equal values, of equal values but the first or the last, and of a few neighbours."""
    others = [n for axis, n in enumerate(shape) if axis not in axes]
    count = np.prod(others)
    large = 3e4 if dtype == "float16" else 1e7
    levels = f64(rounded(np.resize([1000.1, large, large, -1e3, large, 0.3], (count, 1)), dtype))
    steps = np.zeros((count, np.prod(shape) // count))
    steps[2::6, 0], steps[3::6, -1] = 1, 3
    steps[4::6] = np.random.default_rng(0).integers(-2, 3, steps[4::6].shape)
    units = 2.0 ** np.floor(np.log2(abs(levels))) * float(jnp.finfo(dtype).eps)
    rows = (levels + steps * units).reshape(*others, *(shape[axis] for axis in axes))
    return rounded(np.moveaxis(rows, range(len(others), len(shape)), axes), dtype)


def layer_norm_in_float64(x, cotangent, axes, eps=1e-5):
    """The result, the variance and the gradient."""
    mean = partial(np.mean, axis=axes, keepdims=True)
    centred = f64(x) - mean(f64(x))
    var = mean(centred**2)
    y, dy = centred / np.sqrt(var + eps), f64(cotangent)
    return y, var, (dy - mean(dy) - y * mean(y * dy)) / np.sqrt(var + eps)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        *((layout, "float32") for layout in LAYOUTS),
        *(("last", "bfloat16"), ("batch", "bfloat16"), ("batch", "float16")),
        *(("long", "float16"), ("split", "float16")),
    ],
)
def test_a_mean_that_dwarfs_the_spread(backend, layout, dtype):
    shape, axes = LAYOUTS[layout]
    x, cotangent = strained_rows(shape, axes, dtype), random_array(shape)

    @default_jit
    def step(x, cotangent):
        norm = partial(ck.layer_norm, axis=axes, out_dtype="float32", return_stats=True)
        y, pull_back, stats = jax.vjp(norm, x, has_aux=True)
        return y, stats, *pull_back(cotangent)

    y, stats, dx = step(x, cotangent)
    want_y, var, want_dx = layer_norm_in_float64(x, cotangent, axes)
    assert not np.asarray(y)[np.broadcast_to(var == 0, shape)].any()
    # Parts of 16-bit rows take their variances about a float32 mean, with no pivot.
    slack = 1 if dtype == "float32" else 16
    assert_close(y, want_y, magnitude=slack * (1 + abs(want_y)))
    assert_close(stats.mean, f64(x).mean(axes), magnitude=0)
    assert_close(stats.var, var.squeeze(axes), magnitude=2 * slack * var.squeeze(axes))
    assert_close(dx, want_dx, magnitude=4 * slack / np.sqrt(var + 1e-5))


@pytest.mark.parametrize("layout", ["last", "split", "batch"])
def test_an_infinite_element_gives_an_infinite_mean(backend, layout):
    shape, (axis,) = LAYOUTS[layout]
    x = np.ones(shape, np.float32)
    x[0, 0], x[-1, -1] = np.inf, -np.inf
    _, stats = default_jit(partial(ck.layer_norm, axis=axis, return_stats=True))(x)
    assert_same_bits(stats.mean, x.mean(axis))


@pytest.mark.parametrize("channels_first", [False, True])
def test_groups_of_equal_values_normalize_to_beta(backend, channels_first):
    x, beta = np.full((2, 24, 24, 24), 1000.1, np.float32), random_array((24,))
    y = default_jit(partial(ck.group_norm, num_groups=3, channels_first=channels_first))(
        x, beta=beta
    )
    assert_same_bits(y, np.broadcast_to(beta[:, None, None] if channels_first else beta, x.shape))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("centred", "axis"), [(True, 1), (False, 1), (True, 0)])
def test_squares_out_of_range_give_nan_and_never_a_wrong_number(backend, centred, axis, dtype):
    sizes = np.array([1e-30, 1e-22, 1e-15, 1, 1e17, 1e19, 1e25, 1e37])[:, None]
    x = rounded(sizes * random_array((8, 300)), dtype)
    norm = partial(ck.layer_norm if centred else ck.rms_norm, axis=axis, eps=0, return_stats=True)
    y, stats = default_jit(norm)(x if axis else x.T)
    y = np.asarray(y if axis else y.T)
    rows = f64(x) - centred * f64(x).mean(1, keepdims=True)
    inv_std = (rows**2).mean(1) ** -0.5
    lost = np.isnan(stats.inv_std)
    assert not lost[2:5].any()
    assert_close(stats.inv_std, np.where(lost, np.nan, inv_std), magnitude=inv_std)
    assert_close(y, rows * np.where(lost, np.nan, inv_std)[:, None])


@pytest.mark.parametrize(
    ("dtype", "level", "noise"),
    [("bfloat16", 256, 0.6), ("float16", 2048, 0.6), ("float16", 2.0**-18, 2.0**-24)],
)
@pytest.mark.parametrize("name", [SUITE_BACKEND, "xla", "auto"])
def test_the_returned_input_is_what_is_normalized_and_differentiated(name, dtype, level, noise):
    x, residual = np.full((4, 32), level, jnp.dtype(dtype)), random_array((4, 32), scale=noise)
    gamma, cotangent = np.ones(32, np.float32), random_array((4, 32), seed=1, scale=noise)

    def norm(x, gamma):
        options = {"eps": 0, "out_dtype": "float32", "return_input": True}
        return ck.layer_norm(x, gamma, prologue=lambda x: x + residual, **options)

    @default_jit
    def step(x, gamma):
        y, pull_back, stream = jax.vjp(norm, x, gamma, has_aux=True)
        return y, stream, *pull_back(cotangent)

    with ck.backend(name):
        y, stream, dx, dgamma = step(x, gamma)
    assert_same_bits(stream, rounded(x.astype(np.float32) + residual, dtype))
    want_y, _, want_dx = layer_norm_in_float64(stream, cotangent, (1,), eps=0)
    assert_close(y, want_y)
    assert_close(dx, want_dx)
    assert_close(dgamma, (want_y * cotangent).sum(0))
