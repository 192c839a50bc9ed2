"""What the tests of the implicit GEMM's two main loops share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_oracle import Case
from support import assert_close, f64, random_array, run

import ck_jax as ck
from ck_jax._plan.conv import implicit, select


@pytest.fixture
def only_portable(monkeypatch):
    monkeypatch.setattr(select, "_PLANNERS", (implicit.implicit_plans,))


def random_cases(count, channels, features):
    """Planar cases with any strides, dilation and padding, which share a few kernels."""
    rng = np.random.default_rng(0)
    while count:
        sizes, window, strides, dilation = (
            tuple(rng.integers(1, end, 2).tolist()) for end in (24, 5, 4, 4)
        )
        padding = tuple(map(tuple, rng.integers(-2, 6, (2, 2)).tolist()))
        case = Case((3, *sizes, channels), window, features, strides, dilation, padding)
        if min(sizes[0], window[0]) > 1 and np.prod(case.output[:-1]) >= 48:
            count -= 1
            yield case


def assert_epilogues(case, dtype="bfloat16", per_image=False):
    """The forward and the transposed pass, under an epilogue that uses every way in and out.

    With `per_image` the images are the GEMM's batch, and otherwise part of its rows.
    """
    image, kernel, cotangent = arrays = case.arrays(dtype)
    expected, magnitudes = case.passes(*arrays), case.passes(*map(np.abs, f64(arrays)))
    calls = [lambda fn: case.conv(image, kernel, epilogue=fn, out_dtype=jnp.float32)]
    if case.groups == 1:
        calls.append(lambda fn: _transposed(case, cotangent, kernel, fn))
    for call, product, magnitude in zip(calls, expected, magnitudes, strict=False):
        shape = product.shape
        shift = (shape[0] if per_image else 1, *[1] * (len(shape) - 2), shape[-1])
        bias, skip = random_array(shift, dtype, 3), random_array(shape, dtype, 4)
        pixels = tuple(range(len(shape) - 1))

        def fused(bias, skip, call=call, pixels=pixels):
            def epilogue(y):
                y = y + bias + skip
                return y, y.astype(dtype), y.sum(pixels), y.max(pixels)

            return call(epilogue)

        wide, narrow, total, largest = run(fused, bias, skip, calls=1)
        exact, size = product + f64(bias) + f64(skip), magnitude + abs(f64(bias)) + abs(f64(skip))
        assert_close(wide, exact, magnitude=size, what="float32 result")
        assert_close(narrow, exact, magnitude=size, what="rounded result")
        assert_close(total, exact.sum(pixels), magnitude=size.sum(pixels), what="sum")
        assert_close(largest, exact.max(pixels), magnitude=size.max(pixels), what="maximum")


def _transposed(case, cotangent, kernel, epilogue):
    """The image's gradient, as a transposed convolution."""
    rank = len(case.window)
    padding = []
    for k, (low, _) in enumerate(case.padding):
        reach = (case.window[k] - 1) * case.dilation[k]
        spread = (case.output[1 + k] - 1) * case.strides[k] + 1
        padding.append((reach - low, case.image[1 + k] - spread + low))
    turned = jax.lax.rev(kernel, range(rank)).swapaxes(-1, -2)
    options = {"strides": case.strides, "dilation": case.dilation, "padding": padding}
    return ck.conv_transpose(cotangent, turned, epilogue=epilogue, out_dtype=jnp.float32, **options)
