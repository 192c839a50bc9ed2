"""Inputs that have broken other libraries' norms, and Composable Kernel's own test shapes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from norm_oracle import arrays_of, check, in_float64
from support import assert_close, assert_same_bits, f64, random_array, rounded, run

import ck_jax as ck

gpu = partial(pytest.param, marks=pytest.mark.gpu)


def alternating(width):
    return np.resize([1.0, -1.0], width)


def gradients_of_sum(norm):
    return lambda *arrays: jax.grad(lambda arrays: norm(*arrays).astype("float32").sum())(arrays)


def test_a_large_mean_does_not_spoil_the_variance():
    x = rounded(10000 - alternating(1024), "float32")
    assert_close(run(ck.layer_norm, x), -alternating(1024) / np.sqrt(1 + 1e-5))


@pytest.mark.parametrize("width", [769, 1, 3, 63, 4097])
def test_an_odd_row_reads_nothing_of_the_next(width):
    x = rounded(np.arange(1, 8)[:, None] * alternating(width), "float16")
    y = run(partial(ck.rms_norm, eps=0), x)
    np.testing.assert_array_equal(y, np.tile(alternating(width), (7, 1)))


def test_the_store_rounds_to_nearest_even():
    values = np.array([3.14, 1.005859375, 1.01171875], np.float32)

    def norm(x, values):
        return ck.rms_norm(x, epilogue=lambda y: jnp.where(y > 0, values, y))

    y = run(norm, np.ones(3, jnp.bfloat16), values)
    assert f64(y).tolist() == [3.140625, 1.0078125, 1.015625]


def test_the_sum_is_not_rounded_unless_the_prologue_says_so():
    x = rounded([256, 256], "bfloat16"), rounded([1, 0], "bfloat16")
    norm = partial(ck.rms_norm, eps=0, out_dtype=jnp.float32)
    assert_close(run(norm, x), np.array([257, 256]) / np.sqrt((257**2 + 256**2) / 2))
    assert_close(run(partial(norm, prologue=lambda a, b: (a + b).astype("bfloat16")), x), [1, 1])


@pytest.mark.parametrize("norm", [ck.layer_norm, ck.rms_norm])
@pytest.mark.parametrize("shape", [(40, 4096), gpu((4096, 4096)), gpu((300, 100_000))], ids=str)
def test_a_row_does_not_depend_on_how_many_there_are(norm, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    together, alone = run(lambda x, first: (norm(x)[:1], norm(first)), x, x[:1], calls=2)
    assert_same_bits(together, alone)


def test_an_empty_batch_has_zero_gradients():
    x, gamma = np.zeros((3, 0, 2520), jnp.bfloat16), np.ones(2520, jnp.bfloat16)
    y, pull_back = jax.vjp(ck.layer_norm, x, gamma)
    dx, dgamma = pull_back(y)
    assert y.shape == dx.shape == x.shape
    assert_same_bits(dgamma, np.zeros_like(gamma))


def test_no_sum_is_carried_from_one_backward_to_the_next():
    gradients = jax.jit(gradients_of_sum(partial(ck.rms_norm, eps=1e-5)))
    for _ in range(10):
        dx, dgamma = gradients(np.zeros(4, np.float32), np.ones(4, np.float32))
        assert_close(dx, np.full(4, 1e-5**-0.5))
        assert_close(dgamma, np.zeros(4))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3000, 8, 16), "float32"), gpu((100000, 8, 16), "float32"), ((4096, 64), "bfloat16")],
    ids=str,
)
def test_dbeta_counts_every_row(shape, dtype):
    norm = partial(ck.layer_norm, axis=tuple(range(1, len(shape))))
    gamma, beta = np.ones(shape[1:], dtype), np.zeros(shape[1:], dtype)
    *_, dbeta = run(gradients_of_sum(norm), random_array(shape, dtype), gamma, beta)
    assert_same_bits(dbeta, np.full(shape[1:], shape[0], dtype))


def test_each_gradient_has_its_input_s_type_and_precision():
    x, gamma = random_array((70, 64), "bfloat16"), random_array((64,), seed=1)
    dx, dgamma = check(lambda ops, *a: gradients_of_sum(ops.rms_norm)(*a), x, gamma, calls=2)
    assert (dx.dtype, dgamma.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (25, 16),
        (39, 777),
        (100, 200),
        (1024, 1024),
        gpu((12288, 2048)),
        gpu((4096, 8192)),
    ],
    ids=str,
)
def test_composable_kernel_s_add_and_layer_norm(shape):
    rows, width = shape
    # Of a large problem, a prime number of distinct rows keeps the oracle quick.
    index = np.arange(rows) % 509
    distinct = (min(rows, 509), width)
    arrays = arrays_of(distinct, distinct, (width,), (width,), dtype="float16")

    def norm(ops, a, b, gamma, beta):
        return ops.layer_norm((a, b), gamma, beta, eps=1e-4)

    y = run(partial(norm, ck), arrays[0][index], arrays[1][index], *arrays[2:], calls=1)
    assert_close(y[:509], in_float64(norm, *arrays), magnitude=8)
    assert_same_bits(y, y[index])
