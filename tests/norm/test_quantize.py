"""`quantize`, `Quantized` and `saturate_cast`, alone and in a norm's epilogue."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from norm_oracle import arrays_of, in_float64, on_grid
from support import assert_close, emulate, f64, launches, random_array, rounded, run, ulp

import ck_jax as ck

LARGEST = {
    "int8": 127,
    "int4": 7,
    "float8_e4m3fn": 448,
    "float8_e5m2": 57344,
    "float8_e4m3fnuz": 240,
    "float8_e5m2fnuz": 57344,
}
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


def _scales(x, dtype, axis, block):
    """The scales of float64 `x`, and the same spread over its elements."""
    if block is None:
        peak = np.abs(x).max(axis, keepdims=axis is not None)
    else:
        peak = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], block), axis)
    scale = np.where(peak == 0, 1, np.maximum(peak / LARGEST[dtype], SMALLEST_NORMAL))
    return scale, scale if block is None else scale.take(np.arange(x.shape[axis]) // block, axis)


def assert_quantizes(quantized, x, dtype, axis=-1, block=None):
    scale, spread = _scales(x, dtype, axis, block)
    assert (quantized.values.dtype, quantized.scale.dtype) == (jnp.dtype(dtype), np.float32)
    assert_close(quantized.scale, scale, magnitude=scale)
    # Half a step is rounding to nearest; the rest lets float32 see a near tie the other way.
    step = 1 if "int" in dtype else ulp(x / spread, dtype)
    tolerance = step / 2 + 4e-6 * LARGEST[dtype]
    assert_close(f64(quantized.values), x / spread, atol=tolerance)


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
    assert_quantizes(quantized, f64(x), dtype, axis, block)
    assert quantized.shape == shape
    assert restored.dtype == np.float32
    assert_close(restored, f64(quantized.values) * _scales(f64(x), dtype, axis, block)[1])


def test_rows_of_zeros_and_of_tiny_values():
    x = random_array((3, 96))
    x[0], x[1] = 0, x[1] * 1e-37
    quantized = jax.device_get(jax.jit(partial(ck.quantize, dtype="int8"))(x))
    assert quantized.scale[:2, 0].tolist() == [1, SMALLEST_NORMAL]
    assert not quantized.values[0].any()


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


@pytest.mark.parametrize("where", ["alone", "in an epilogue"])
def test_saturate_cast_clamps_and_rounds_to_even(where):
    x = np.array([[0.5, 1.5, 2.5, -2.5, 17, 19, 464, 465, 1e9, np.inf, -np.inf, np.nan]], "float32")
    dtypes = [dtype for dtype in LARGEST if dtype != "int4"]

    def casts(x):
        return [ck.saturate_cast(x, dtype) for dtype in dtypes]

    def fused(ones, x):
        return ck.rms_norm(ones, eps=0, epilogue=lambda y: casts(jnp.where(y > 0, x, y)))

    results = jax.jit(casts)(x) if where == "alone" else run(fused, np.ones_like(x), x, calls=1)
    for dtype, result in zip(dtypes, results, strict=True):
        if dtype == "int8":
            expected = np.clip(np.rint(np.nan_to_num(x)), -128, 127)
        else:
            expected = rounded(np.clip(x, -LARGEST[dtype], LARGEST[dtype]), dtype)
        assert result.dtype == jnp.dtype(dtype)
        np.testing.assert_array_equal(f64(result), f64(expected), err_msg=dtype)
