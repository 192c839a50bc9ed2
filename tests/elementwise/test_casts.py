"""Conversions and `unary_divide`, bit for bit, on every value of the 8- and 16-bit types."""

from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import (
    FP8_TYPES,
    INTEGERS,
    NARROW_FLOATS,
    assert_identical,
    edges,
    every_value,
    run_all,
)
from support import SUITE_BACKEND, f64, random_array, run, ulp
from support.compiling import default_jit

import ck_jax as ck

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN and inf

TARGETS = [*NARROW_FLOATS, "float32", "float64", *INTEGERS]


def to_digits(integers, digits):
    """Rounded to nearest even at that many binary digits, in exact arithmetic."""
    steps = [2 ** max(abs(n).bit_length() - digits, 0) for n in integers.tolist()]
    pairs = zip(integers.tolist(), steps, strict=True)
    return np.array([float(round(Fraction(n, step)) * step) for n, step in pairs])


def expected_cast(x, dtype, saturating):
    """`x` in `dtype`, rounded once."""
    dtype, wide = jnp.dtype(dtype), f64(x)
    if jnp.issubdtype(dtype, jnp.floating):
        if np.issubdtype(x.dtype, np.integer) and dtype != np.float64:
            # As in XLA, `astype` takes integers by way of float32.
            wide = to_digits(x, jnp.finfo(dtype).nmant + 1 if saturating else 24)
        if saturating:
            wide = wide.clip(-float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).max))
        step = ulp(wide, dtype)  # NumPy's own casts to narrow types may round twice
        return (np.rint(wide / step) * step).astype(dtype)
    info = np.iinfo(dtype)
    if np.issubdtype(x.dtype, np.integer):
        return (
            x.astype(object).clip(info.min, info.max).astype(dtype)
            if saturating
            else x.astype(dtype)
        )
    whole = np.nan_to_num(np.rint(wide) if saturating else np.trunc(wide))
    return np.where(whole >= info.max, dtype.type(info.max), whole.clip(info.min).astype(dtype))


def hard_floats(dtype):
    """Each narrow format's values, the ties between them, and the neighbours of those ties."""
    values = np.concatenate(
        [f64(every_value(t))[:: 61 if "8" not in t else 1] for t in NARROW_FLOATS]
    )
    values = np.concatenate([values, [65504, float(jnp.finfo(jnp.bfloat16).max)]])
    ties = np.concatenate([values + ulp(values, t) / 2 for t in NARROW_FLOATS]).astype(dtype)
    bounds = (np.array([[-1], [1]]) * 2.0 ** np.array([7, 8, 15, 16, 31, 32, 63, 64])).ravel()
    marks = np.concatenate([ties, bounds.astype(dtype), (bounds - 0.5).astype(dtype), edges(dtype)])
    marks = np.resize(marks, -(-marks.size // 16) * 16)  # whole vectors, for packed instructions
    return np.concatenate([marks, np.nextafter(marks, np.inf), np.nextafter(marks, -np.inf)])


def hard_integers(dtype):
    """Ties between bfloat16 values of every size, and their neighbours."""
    info = np.iinfo(dtype)
    ties = [sign * n << shift for sign in (1, -1) for n in (257, 259, 511) for shift in range(56)]
    near = [tie + offset for tie in ties for offset in (-1, 0, 1)]
    return np.array([n for n in near if info.min <= n <= info.max], dtype)


def samples_of(dtype):
    if jnp.dtype(dtype).itemsize <= 2:
        return every_value(dtype)
    if dtype in INTEGERS:
        small = random_array(2000, "int16").astype(dtype)
        return np.concatenate(
            [edges(dtype), hard_integers(dtype), small, random_array(2000, dtype)]
        )
    return hard_floats(dtype)


@pytest.mark.parametrize(
    "source", [*NARROW_FLOATS, "float32", "float64", "int8", "uint16", "int32", "int64", "uint64"]
)
def test_casts_to_every_type(source, x64):
    x = samples_of(source)
    casts = {(t, False): lambda x, t=t: x.astype(t) for t in TARGETS}
    casts |= {(t, True): partial(ck.saturate_cast, dtype=t) for t in TARGETS}
    wanted = {key: jnp.dtype(key[0]) for key in casts}
    for (dtype, saturating), got in run_all(casts, x, out_dtype=wanted).items():
        what = f"{'saturate_cast' if saturating else 'astype'} to {dtype}"
        assert_identical(got, expected_cast(x, dtype, saturating), what)


def test_casts_inside_a_function():
    """Those above end in the store, which converts whole vectors. These convert scalars."""
    x = hard_floats("float32")
    types = [*NARROW_FLOATS, "int8", "uint16"]
    casts = {(t, False): lambda x, t=t: -x.astype(t).astype(jnp.float32) for t in types}
    casts |= {(t, True): lambda x, t=t: -ck.saturate_cast(x, t).astype(jnp.float32) for t in types}
    for key, got in run_all(casts, x).items():
        assert_identical(got, -expected_cast(x, *key).astype(np.float32), key)


def test_int4_and_bool():
    x = np.float32([-100, -8.5, -7.5, -0.9, 0, 0.5, 1.5, 6.9, 7.5, np.inf, np.nan])
    casts = {
        "astype": lambda x: x.astype(jnp.int4).astype(jnp.int8),
        "saturate": lambda x: ck.saturate_cast(x, jnp.int4).astype(jnp.int8),
        "bool": lambda x: x.astype(bool),
    }
    results = run_all(casts, x)
    assert results["astype"].tolist() == [-8, -8, -7, 0, 0, 0, 1, 6, 7, 7, 0]
    assert results["saturate"].tolist() == [-8, -8, -8, -1, 0, 0, 2, 7, 7, 7, 0]
    assert results["bool"].tolist() == (x != 0).tolist()


def test_the_store_rounds_to_nearest_and_saturates_at_8_bits():
    x = np.float32([3.14, 1.005859375, 1.01171875, 448, 464, 465, 1000])
    functions = {
        "bfloat16": lambda x: x,
        "stored": lambda x: x,
        "astype": lambda x: x.astype(jnp.float8_e4m3fn),
    }
    types = {"bfloat16": jnp.bfloat16, "stored": jnp.float8_e4m3fn, "astype": jnp.float8_e4m3fn}
    results = f64(run_all(functions, x, out_dtype=types))
    np.testing.assert_array_equal(results["bfloat16"][:3], [3.140625, 1.0078125, 1.015625])
    np.testing.assert_array_equal(results["stored"][3:], [448] * 4)
    np.testing.assert_array_equal(results["astype"][3:], [448, 448, np.nan, np.nan])


def normal_only(x, result):
    """XLA, unlike a kernel, may flush subnormal float32 values to zero."""
    tiny = np.finfo(np.float64 if x.dtype == np.float64 else np.float32).tiny
    return ~((np.abs(f64(x)) < tiny) | (np.abs(f64(result)) <= tiny))


@pytest.mark.parametrize("source", ["bfloat16", "float32", "float64", "int32", "uint32", "int64"])
def test_saturate_cast_outside_a_kernel(source):
    x, types = samples_of(source), [*NARROW_FLOATS, "float32", "int8", "uint8", "int32", "uint32"]
    is_long = source in ("float32", "float64", "int64")
    types += ["float64", "uint64"] if is_long else []
    with ck.backend("xla"), jax.enable_x64(is_long):
        results = default_jit(lambda x: [ck.saturate_cast(x, t) for t in types])(x)
    kept = ~(np.abs(f64(x)) < np.finfo(np.float32).tiny)  # XLA may flush these to zero
    for dtype, got in zip(types, results, strict=True):
        assert_identical(np.asarray(got)[kept], expected_cast(x, dtype, True)[kept], dtype)


@pytest.mark.parametrize("backend", ["xla", "auto", SUITE_BACKEND])
def test_a_float64_result_is_rounded_once(backend, x64):
    x = np.array([1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40])  # in float32, each is a tie

    def both(x):
        return ck.elementwise(lambda x: (x, x), x, out_dtype=(jnp.bfloat16, jnp.float16))

    with ck.backend(backend):
        results, pull_back = jax.vjp(both, x)
        (gradient,) = pull_back(jax.tree.map(jnp.ones_like, results))
    assert (float(results[0][0]), float(results[1][1])) == (1 + 2**-7, 1 + 2**-10)
    assert_identical(np.asarray(gradient), np.full(2, 2.0))


DIVIDERS = [3, -7, 200, -1, 2**24 + 1, -(2**31)]


def expected_quotient(x, divider):
    if np.issubdtype(x.dtype, np.integer):
        exact = x.astype(object)
        whole = np.abs(exact) // abs(divider) * np.where((exact < 0) != (divider < 0), -1, 1)
        return (whole % 2**64).astype(np.uint64).astype(x.dtype)
    wide = np.float64 if x.dtype == np.float64 else np.float32
    return (x.astype(wide) / wide(divider)).astype(x.dtype)


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, "float32", "float64", *INTEGERS])
def test_unary_divide(dtype):
    x = samples_of(dtype)
    if dtype in ("float32", "float64"):  # patterns of every exponent, subnormals too
        x = np.concatenate([x, random_array(20000, dtype.replace("float", "uint")).view(dtype)])

    dividers = [n for n in DIVIDERS if n > 0 or not dtype.startswith("u")]

    def divide(x, traced):
        return [ck.unary_divide(x.astype(dtype), divider) for divider in [*dividers, *traced]]

    traced = list(np.int32(dividers))
    with jax.enable_x64("64" in dtype):
        fused = run(lambda x, n: ck.elementwise(lambda x: divide(x, n), x), x, traced, calls=1)
        with ck.backend("xla"):
            plain = default_jit(divide)(x, traced)
    for divider, in_kernel, in_xla in zip(dividers * 2, fused, plain, strict=True):
        expected = expected_quotient(x, divider)
        assert_identical(in_kernel, expected, f"by {divider}")
        kept = normal_only(x, expected)
        assert_identical(np.asarray(in_xla)[kept], expected[kept], f"by {divider} in XLA")


def test_unary_divide_has_a_gradient():
    x = random_array(5)
    gradient = jax.grad(lambda x: ck.elementwise(lambda x: ck.unary_divide(x * x, 4), x).sum())
    assert_identical(run(gradient, x), x / 2)


@pytest.mark.parametrize("dtype", ["float32", "int8", FP8_TYPES[0]])
def test_unary_divide_refuses_zero(dtype):
    with pytest.raises(ValueError, match="divider"):
        ck.unary_divide(np.ones(3, jnp.dtype(dtype)), 0)


@pytest.mark.parametrize("divider", [2.0, True, np.array([2, 4])], ids=str)
def test_unary_divide_asks_for_an_int32_scalar(divider):
    with pytest.raises(TypeError, match="must be an int32 scalar"):
        ck.unary_divide(np.ones(2, np.float32), divider)
