"""Comparisons that look at every element, so that a few bad ones cannot hide among the rest."""

import jax.numpy as jnp
import numpy as np

from support.data import f64

# Roundings of the accumulate type that a sum, with the few operations around it, may gather.
_ROUNDINGS = 16


def ulp(x, dtype):
    """One unit in the last place of `dtype`, at the size of each element of `x`."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.zeros(np.shape(x))
    info = jnp.finfo(dtype)
    size = np.maximum(np.abs(np.nan_to_num(x, posinf=0, neginf=0)), float(info.tiny))
    return np.ldexp(float(info.eps), np.frexp(size)[1] - 1)


def assert_close(actual, expected, *, magnitude=None, accumulate=None, ulps=1, atol=0.0, what=""):
    """Each element of `actual` is the float64 `expected`, to the error that the contract allows.

    That is `ulps` units in the last place of `actual`'s dtype, plus `atol`, plus the error of
    summing, in the `accumulate` type, terms whose absolute values add up to `magnitude`: for a
    GEMM, `abs(a) @ abs(b)`. `magnitude` broadcasts, and by default is the element's own size plus
    the array's mean size. NaNs and infinities must be in the same places, and integers equal.
    """
    actual, expected = np.asarray(actual), f64(np.asarray(expected))
    what = what and f"{what}: "
    assert actual.shape == expected.shape, f"{what}shape {actual.shape}, not {expected.shape}"
    dtype, got = actual.dtype, f64(actual)
    tolerance = ulps * ulp(expected, dtype) + atol
    with np.errstate(invalid="ignore", over="ignore"):
        if jnp.issubdtype(dtype, jnp.floating):
            if magnitude is None:
                size = np.abs(np.where(np.isfinite(expected), expected, 0))
                magnitude = size + size.sum() / max(size.size, 1)
            info = jnp.finfo(accumulate or ("float64" if dtype == np.float64 else "float32"))
            magnitude = np.nan_to_num(f64(np.asarray(magnitude)), posinf=0)
            # The last term is for devices that flush subnormal numbers to zero.
            tolerance = tolerance + _ROUNDINGS * float(info.eps) * magnitude + float(info.tiny)
            overflowed = np.isinf(got) & (got == f64(expected.astype(dtype)))
            expected = np.where(overflowed, got, expected)
        error = np.abs(got - expected)
        right = (error <= tolerance) | (got == expected) | (np.isnan(got) & np.isnan(expected))
        if not right.all():
            excess = np.where(right, -np.inf, np.nan_to_num(error - tolerance, nan=np.inf))
            worst = tuple(map(int, np.unravel_index(np.argmax(excess), excess.shape)))
            first = tuple(map(int, np.argwhere(~right)[0]))
            raise AssertionError(
                f"{what}{(~right).sum()} of {right.size} {dtype} elements are wrong, the first at "
                f"{first}. The worst, at {worst}, is {got[worst]} for {expected[worst]}, with a "
                f"tolerance of {np.broadcast_to(tolerance, got.shape)[worst]:.3g}."
            )


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{min(actual.itemsize, 8)}"
    np.testing.assert_array_equal(actual.ravel().view(bits), expected.ravel().view(bits))
