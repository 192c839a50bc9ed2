"""`quantize`, `Quantized` and `saturate_cast`, alone and in a norm's epilogue."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from norm_oracle import arrays_of, in_float64, on_grid
from support import assert_close, emulate, f64, launches, random_array, rounded, run, ulp
from support.compiling import default_jit

import ck_jax as ck

LARGEST = {
    "int8": 127,
    "int4": 8,
    "uint4": 15,
    "uint8": 255,
    "float4_e2m1fn": 6,
    "float8_e4m3fn": 448,
    "float8_e5m2": 57344,
    "float8_e4m3fnuz": 240,
    "float8_e5m2fnuz": 57344,
}
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


def _maxima(x, axis, block):
    """The maxima of the values that share a scale, and a function that spreads such an array."""
    if block is None:
        return x.max(axis, keepdims=axis is not None), lambda y: y
    pairs = list(zip(np.atleast_1d(axis), np.atleast_1d(block), strict=True))
    peak = x
    for own, size in pairs:
        peak = np.maximum.reduceat(peak, np.arange(0, x.shape[own], size), own)

    def spread(y):
        for own, size in pairs:
            y = y.take(np.arange(x.shape[own]) // size, own)
        return y

    return peak, spread


def assert_quantizes(quantized, x, dtype, axis=-1, block=None):
    """Checks the scales and the codes, and returns the float64 array that they stand for."""
    (above, spread), (below, _) = (_maxima(y, axis, block) for y in (x, -x))
    is_unsigned, peak = dtype.startswith("uint"), np.maximum(above, below)
    width = np.maximum(above, 0) + np.maximum(below, 0) if is_unsigned else peak
    scale = np.where(peak == 0, 1, np.maximum(width / LARGEST[dtype], SMALLEST_NORMAL))
    scale = np.where(above > below, -scale, scale) if dtype == "int4" else scale
    assert (quantized.values.dtype, quantized.scale.dtype) == (jnp.dtype(dtype), np.float32)
    assert_close(quantized.scale, scale, magnitude=abs(scale))
    # Half a step is rounding to nearest; the rest lets float32 see a near tie the other way.
    slack, zero = 4e-6 * LARGEST[dtype], 0
    assert (quantized.zero_point is not None) == is_unsigned
    if is_unsigned:
        assert quantized.zero_point.dtype == jnp.dtype(dtype)
        assert_close(f64(quantized.zero_point), np.maximum(below, 0) / scale, atol=0.5 + slack)
        zero = spread(f64(quantized.zero_point))
    codes = x / spread(scale) + zero
    step = 1 if "int" in dtype else ulp(codes, dtype)
    codes = np.minimum(codes, 7) if dtype == "int4" else codes
    assert_close(f64(quantized.values), codes, atol=step / 2 + slack)
    return (f64(quantized.values) - zero) * spread(scale)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "block"),
    [
        ("int8", (3, 5, 96), -1, None),
        ("float8_e4m3fn", (7, 101), -1, None),
        ("float8_e5m2", (5, 256), -1, 128),
        ("float8_e4m3fnuz", (5, 100), 1, 32),
        ("float8_e5m2fnuz", (33, 24), None, None),
        ("int8", (70, 24), 0, None),
        ("int4", (80, 24), 0, 32),
        ("int4", (5, 64), -1, None),
        ("int4", (3, 7), -1, None),
        ("uint4", (80, 24), 0, 32),
        ("uint8", (9, 5), None, None),
        ("float4_e2m1fn", (5, 64), -1, 32),
        ("float8_e4m3fn", (2, 20, 24), (2, 1), (16, 8)),
        pytest.param("int8", (2048, 2048), None, None, marks=pytest.mark.gpu),
        pytest.param("int4", (4096, 1024), 0, 128, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_quantize(dtype, shape, axis, block):
    x = random_array(shape, "bfloat16")

    def quantize(x):
        quantized = ck.quantize(x, dtype, axis=axis, block=block)
        return quantized, quantized.dequantize()

    quantized, restored = jax.device_get(jax.jit(quantize)(x))
    expected = assert_quantizes(quantized, f64(x), dtype, axis, block)
    assert quantized.shape == shape
    assert restored.dtype == np.float32
    assert_close(restored, expected)


def test_rows_of_zeros_and_of_tiny_values():
    x = random_array((3, 96))
    x[0], x[1] = 0, x[1] * 1e-37
    quantized = jax.device_get(jax.jit(partial(ck.quantize, dtype="int8"))(x))
    assert quantized.scale[:2, 0].tolist() == [1, SMALLEST_NORMAL]
    assert not quantized.values[0].any()


@pytest.mark.parametrize(
    ("dtype", "x", "codes", "zero_point"),
    [
        ("int4", [8, -7, 3, 0], [-8, 7, -3, 0], None),
        ("int4", [-8, 8, 3, 0], [-8, 7, 3, 0], None),
        ("uint4", [3, 15, 1, 2], [3, 15, 1, 2], 0),
        ("uint4", [-3, -15, -1, -2], [12, 0, 14, 13], 15),
        ("uint4", [3e38, -1.5e38, 0, 0], [15, 0, 5, 5], 5),
        ("uint4", [0, 0, 0, 0], [0, 0, 0, 0], 0),
        ("float4_e2m1fn", [6, 0.25, -0.75, 1.75, 2.5, 3.5, 5], [6, 0, -1, 2, 2, 4, 4], None),
    ],
)
def test_the_codes_at_the_edges(dtype, x, codes, zero_point):
    with ck.backend("xla"):
        quantized = ck.quantize(np.float32(x), dtype, axis=None)
    assert f64(quantized.values).tolist() == codes
    assert f64(quantized.zero_point) == zero_point


def _add_norm_quantize(dtype, block, shape):
    x, residual, gamma = map(on_grid, arrays_of(shape, shape, shape[-1:], dtype="bfloat16"))

    def fused(x, residual, gamma):
        epilogue = partial(ck.quantize, dtype=dtype, block=block)
        return ck.rms_norm((x, residual), gamma, epilogue=epilogue, return_input=True)

    quantized, stream = run(fused, x, residual, gamma, calls=1)
    assert len(launches(fused, x, residual, gamma)) == 1
    y = in_float64(lambda ops, x, r, gamma: ops.rms_norm((x, r), gamma), x, residual, gamma)
    assert_quantizes(quantized, y, dtype, block=block)
    assert_close(stream, f64(x) + f64(residual))
    assert quantized.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("dtype", "block", "shape"),
    [
        ("float8_e4m3fn", None, (2, 3, 1024)),
        ("float8_e4m3fnuz", 128, (5, 1024)),
        ("float8_e5m2", 64, (5, 200)),
        ("int8", None, (9, 77)),
        ("int8", 32, (9, 96)),
        ("int4", 32, (9, 96)),
        ("uint8", 32, (9, 96)),
        pytest.param("float8_e4m3fn", None, (1031, 4096), marks=pytest.mark.gpu),
        pytest.param("float8_e4m3fn", 128, (257, 7168), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_add_norm_and_quantize_are_one_launch(dtype, block, shape):
    _add_norm_quantize(dtype, block, shape)


def test_blocks_on_waves_of_32_lanes():
    with emulate("gfx1100"):
        _add_norm_quantize("int8", 128, (5, 1024))


def test_vmap_of_a_quantizing_norm_is_one_call():
    x, gamma = arrays_of((5, 3, 96), (3, 96))
    norm = partial(ck.layer_norm, epilogue=partial(ck.quantize, dtype="int8"))
    quantized = run(jax.vmap(norm, (1, 0)), x, gamma, calls=1)
    y = in_float64(lambda ops, x, gamma: jax.vmap(ops.layer_norm, (1, 0))(x, gamma), x, gamma)
    assert_quantizes(quantized, y, "int8")


def test_a_block_that_does_not_fuse_says_which_would():
    epilogue = partial(ck.quantize, dtype="int8", block=48)
    with ck.backend("kernel"), pytest.raises(ck.UnsupportedError, match="powers of two up to 1024"):
        ck.rms_norm(random_array((3, 96)), epilogue=epilogue)


def test_quantized_is_a_pytree_that_transposes():
    values, scale = random_array((5, 6), "int8"), random_array((3, 2))
    quantized = ck.Quantized(values, scale, block=(2, 4), dtype=jnp.bfloat16)
    expected = f64(values) * f64(scale).repeat(2, 0).repeat(4, 1)[:5, :6]
    transposed, restored = jax.jit(lambda q: (q.T, q.T.dequantize()))(quantized)
    assert len(jax.tree.leaves(transposed)) == 2
    assert (transposed.shape, transposed.block, transposed.dtype) == ((6, 5), (4, 2), jnp.bfloat16)
    assert_close(restored, expected.T)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_blocks_stay_with_their_axes_wherever_vmap_puts_the_batch(axis):
    values, scale = random_array((4, 4, 4), "int8"), random_array((4, 1, 4))
    expected = f64(values) * f64(scale)
    stacked = ck.Quantized(values, scale, block=(1, 4, 1))
    moved = jax.vmap(lambda q: q, out_axes=axis)(stacked)
    assert_close(moved.dequantize(), np.moveaxis(expected, 0, axis))
    fresh = ck.Quantized(moved.values, moved.scale, moved.block)
    assert_close(jax.vmap(lambda q: q.T.dequantize(), in_axes=axis)(fresh), expected.mT)


def test_a_block_along_an_axis_of_one_value_does_not_displace_the_others():
    values, scale = np.ones((3, 1, 8), np.int8), random_array((3, 1, 4))
    batch = jax.vmap(lambda *arrays: ck.Quantized(*arrays, (4, 2)), out_axes=2)(values, scale)
    np.testing.assert_array_equal(batch.dequantize(), np.moveaxis(scale.repeat(2, -1), 0, 2))


def test_a_scalar_scale_broadcasts():
    values = random_array((5, 6), "float8_e5m2")
    assert_close(ck.Quantized(values, np.float32(0.25)).T.dequantize(), f64(values).T / 4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ck.quantize(x, "int8"),
        lambda x: ck.rms_norm(x, epilogue=partial(ck.quantize, dtype="float8_e4m3fn")),
    ],
    ids=["alone", "in an epilogue"],
)
def test_differentiating_through_quantize_raises(fn):
    with pytest.raises((TypeError, ValueError), match=r"(?i)quantiz"):
        jax.eval_shape(jax.grad(lambda x: fn(x).dequantize().sum()), random_array((3, 96)))


def test_a_tangent_through_quantize_raises_once_it_is_compiled():
    x = random_array((3, 96))
    with pytest.raises(TypeError, match="pass the gradient straight through"):
        jax.jit(lambda x: jax.jvp(lambda y: ck.quantize(y, "int8").scale, (x,), (x,))).lower(x)


@pytest.mark.parametrize("dtype", ["uint4", "float8_e4m3fn"])
def test_the_gradient_passes_straight_through(dtype):
    x, cotangent = arrays_of((3, 64), (3, 64))

    def rounded_off(w):
        return w + jax.lax.stop_gradient(ck.quantize(w, dtype, block=32).dequantize() - w)

    def step(w):
        y, pull = jax.vjp(rounded_off, w)
        return y, ck.quantize(w, dtype, block=32), *pull(cotangent)

    y, quantized, gradient = run(step, x)
    assert_close(y, assert_quantizes(quantized, f64(x), dtype, block=32))
    np.testing.assert_array_equal(gradient, cotangent)
    with ck.backend("xla"):
        np.testing.assert_array_equal(jax.jvp(rounded_off, (x,), (cotangent,))[1], cotangent)


def test_the_gradient_passes_straight_through_an_epilogue():
    def rounded_off(y):
        return y + jax.lax.stop_gradient(ck.quantize(y, "int8").dequantize() - y)

    def gradient(x, epilogue=None):
        return jax.vjp(partial(ck.rms_norm, epilogue=epilogue), x)[1](x * x)[0]

    x = random_array((3, 96))
    expected = in_float64(lambda ops, x: jax.vjp(ops.rms_norm, x)[1](x * x)[0], x)
    assert_close(run(partial(gradient, epilogue=rounded_off), x, calls=2), expected)


@pytest.mark.parametrize("where", ["alone", "in an epilogue"])
def test_saturate_cast_clamps_and_rounds_to_even(where):
    x = np.array([[0.5, 1.5, 2.5, -2.5, 17, 19, 464, 465, 1e9, np.inf, -np.inf, np.nan]], "float32")
    dtypes = [dtype for dtype in LARGEST if dtype == "int8" or "float8" in dtype]

    def casts(x):
        return [ck.saturate_cast(x, dtype) for dtype in dtypes]

    def fused(ones, x):
        return ck.rms_norm(ones, eps=0, epilogue=lambda y: casts(jnp.where(y > 0, x, y)))

    is_alone = where == "alone"
    results = default_jit(casts)(x) if is_alone else run(fused, np.ones_like(x), x, calls=1)
    for dtype, result in zip(dtypes, results, strict=True):
        if dtype == "int8":
            expected = np.clip(np.rint(np.nan_to_num(x)), -128, 127)
        else:
            expected = rounded(np.clip(x, -LARGEST[dtype], LARGEST[dtype]), dtype)
        assert result.dtype == jnp.dtype(dtype)
        np.testing.assert_array_equal(f64(result), f64(expected), err_msg=dtype)
