"""Layer and RMS norm, values and gradients, over types, widths and axes."""

from functools import partial

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from norm_oracle import arrays_of, check, check_step, in_float64, layer, rms
from support import assert_close, emulate, f64, has_gpu, random_array, run

import ck_jax as ck

gpu = partial(pytest.param, marks=pytest.mark.gpu)


def test_layer_norm_and_its_gradients_match_the_textbook():
    """Anchors the oracle of the other tests too, with derivatives worked out on paper."""
    x, gamma, beta = arrays = arrays_of((9, 96), (96,), (96,))
    y, (dx, dgamma, dbeta) = check_step(layer, *arrays)

    x, gamma, beta, dy = f64((x, gamma, beta, random_array(x.shape, seed=100)))
    mean = partial(np.mean, axis=-1, keepdims=True)
    inv_std = (x.var(-1, keepdims=True) + 1e-5) ** -0.5
    normalized, scaled = (x - mean(x)) * inv_std, dy * gamma
    assert_close(y, normalized * gamma + beta)
    assert_close(dx, inv_std * (scaled - mean(scaled) - normalized * mean(scaled * normalized)))
    assert_close(dgamma, (dy * normalized).sum(0))
    assert_close(dbeta, dy.sum(0))


@pytest.mark.parametrize(
    ("norm", "parameters", "dtype"),
    [(layer, 2, "bfloat16"), (layer, 0, "float16"), (rms, 1, "float16"), (rms, 0, "float32")],
)
def test_types(norm, parameters, dtype):
    y, _ = check_step(norm, *arrays_of((3, 7, 96), *[(96,)] * parameters, dtype=dtype))
    assert y.dtype == dtype


def test_float64_is_accurate_to_float64(x64):
    arrays = arrays_of((5, 70), (70,), (70,), dtype="float64")
    (y, stats), _ = check_step(partial(layer, return_stats=True), *arrays)
    assert y.dtype == stats.inv_std.dtype == np.float64


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2fnuz"])
def test_an_8_bit_input_gives_float32(dtype):
    assert check(rms, random_array((5, 64), dtype)).dtype == np.float32


@pytest.mark.parametrize(
    ("rows", "width"),
    [
        (70, 1),
        (67, 3),
        (37, 16),
        (11, 777),
        (5, 2048),
        (3, 8200),
        (2, 70001),
        *(gpu(1031, width) for width in (128, 768, 1001, 4096, 5120, 16384)),
        gpu(133, 32768),
        gpu(35, 50257),
        gpu(3, 2**21),
        gpu(1, 3_000_017),
    ],
)
def test_widths(rows, width):
    # A row of a few values may have almost no variance, which `eps` keeps well conditioned.
    norm = partial(layer, eps=0.1)
    check_step(norm, *arrays_of((rows, width), (width,), (width,), dtype="bfloat16"))


@pytest.mark.parametrize(
    ("shape", "axis", "parameter"),
    [
        pytest.param((24,), 0, (24,), id="one row"),
        pytest.param((3, 5, 6, 4), (-2, -1), (4,), id="trailing, gamma of lower rank"),
        pytest.param((19, 24), 0, (19, 1), id="leading"),
        pytest.param((5, 6, 7, 16), (0, 1, 2), (1, 1, 1, 16), id="batch norm"),
        pytest.param((5, 6, 7, 4), (3, 0, 2), (1, 6, 1, 1), id="batch norm, channels first"),
        pytest.param((3, 6, 7, 8), (1, 2), (1, 1, 1, 8), id="instance norm"),
        pytest.param((3, 5, 3, 4, 3), (1, 3), (3, 1, 1, 4, 3), id="alternating"),
        gpu((16, 28, 28, 256), (0, 1, 2), (1, 1, 1, 256), id="large batch norm"),
        gpu((32, 48, 28, 28), (0, 2, 3), (1, 48, 1, 1), id="large batch norm, channels first"),
        gpu((2, 150, 150, 3), (1, 2), (1, 1, 1, 3), id="large instance norm"),
    ],
)
def test_axes(shape, axis, parameter):
    norm = partial(layer, axis=axis, return_stats=True)
    check_step(norm, *arrays_of(shape, parameter, parameter))


@st.composite
def problems(draw):
    shape = draw(st.lists(st.sampled_from([2, 3, 1, 8, 5, 12]), min_size=2, max_size=4))
    axes = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    gamma = [draw(st.sampled_from([size, 1])) for size in shape]
    return tuple(shape), tuple(axes), tuple(gamma)


@hypothesis.settings(max_examples=8 if has_gpu() else 5)
@hypothesis.given(
    problems(), st.sampled_from([layer, rms]), st.sampled_from(["float32", "float16"])
)
def test_any_shape_and_axes(problem, norm, dtype):
    shape, axes, gamma = problem
    check_step(partial(norm, axis=axes, eps=0.1), *arrays_of(shape, gamma, dtype=dtype))


@pytest.mark.parametrize(
    ("norm", "shape"),
    [(layer, (37, 16)), (rms, (5, 2056)), (partial(layer, axis=0), (45, 24))],
    ids=["rows that share a wave", "rows of several waves", "columns"],
)
def test_waves_of_32_lanes(norm, shape):
    with emulate("gfx1100"):
        check_step(norm, *arrays_of(shape, (1, shape[1]), dtype="bfloat16"))


def test_eps_may_be_traced():
    check(lambda ops, x, eps: ops.rms_norm(x, eps=eps), random_array((37, 16)), np.float32(0.3))


def test_a_traced_eps_has_its_gradient():
    x, weights = arrays_of((5, 16), (5, 16))
    gradient = jax.grad(lambda eps: (ck.layer_norm(x, eps=eps) * weights).sum())(np.float32(0.3))
    centred = f64(x) - f64(x).mean(-1, keepdims=True)
    terms = -0.5 * f64(weights) * centred * (f64(x).var(-1, keepdims=True) + 0.3) ** -1.5
    assert_close(gradient, terms.sum(), magnitude=np.abs(terms).sum())


def test_rms_statistics_have_no_mean():
    x = random_array((3, 7, 96), "bfloat16")
    _, stats = check(partial(rms, return_stats=True), x)
    assert isinstance(stats, ck.NormStats)
    assert stats.mean is None
    assert stats.var.dtype == stats.inv_std.dtype == np.float32
    assert_close(stats.var, np.mean(f64(x) ** 2, -1))


def test_a_loss_of_the_statistics_alone_is_differentiable():
    check_step(lambda ops, x: ops.layer_norm(x, return_stats=True)[1], *arrays_of((9, 96)))


@pytest.mark.parametrize("norm", [layer, rms])
def test_nan_and_inf_stay_in_their_rows(norm):
    x = random_array((37, 16))
    x[3, 5], x[20, 15], x[36, 0] = np.nan, np.inf, -np.inf
    expected = in_float64(norm, x).copy()
    expected[[3, 20, 36]] = np.nan
    assert_close(run(partial(norm, ck), x), expected)


def test_an_eager_call_is_the_jitted_one():
    x, gamma = arrays_of((37, 16), (16,))
    np.testing.assert_array_equal(ck.rms_norm(x, gamma), run(ck.rms_norm, x, gamma))


def test_gradients_repeat_bit_for_bit():
    arrays = arrays_of((1500, 96), (96,), (96,))
    gradients = jax.jit(lambda x, *p: jax.vjp(ck.layer_norm, x, *p)[1](x))
    first, *others = (jax.device_get(gradients(*arrays)) for _ in range(3))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)
