"""Whole functions, forward and backward: `jax.nn`'s activations and Composable Kernel's functors.

The oracle is the same function in plain JAX in float64, which shares no code with the kernels.
"""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from samples import run_all
from support import assert_close, f64, random_array, run

import ck_jax as ck

NAMES = """
    celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log1mexp log_sigmoid mish
    relu relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh
"""
ACTIVATIONS = {name: getattr(nn, name) for name in NAMES.split()}
ACTIVATIONS["exact_gelu"] = partial(nn.gelu, approximate=False)


def value_and_gradients(function, arrays, cotangents):
    value, pullback = jax.vjp(function, arrays)
    return value, pullback(jax.tree.map(lambda c, y: c.astype(y.dtype), cotangents, value))[0]


def in_float64(function, *args):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]), ck.backend("xla"):
        return f64(jax.jit(function)(*args))


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        *(("float32", list(ACTIVATIONS)[k::2]) for k in range(2)),
        ("float64", ["elu", "exact_gelu", "gelu", "log1mexp", "mish", "silu", "squareplus"]),
        ("bfloat16", ["exact_gelu", "gelu", "mish", "relu", "silu", "softplus"]),
        ("float16", ["elu", "exact_gelu", "gelu", "relu", "silu", "tanh"]),
    ],
)
def test_activations(dtype, names):
    kinks = np.array([0, 1, -1, 3, -3, 6, 20, -20, 100, -100], jnp.dtype(dtype))
    x = np.concatenate([random_array(1000, dtype, scale=3), kinks])
    # Each activation has an operand of its own, so that the gradients come apart.
    arrays = {name: np.abs(x) + x.dtype.type(0.25) if name == "log1mexp" else x for name in names}
    cotangents = dict.fromkeys(names, random_array(x.shape, dtype, 1))

    def plain(arrays):
        return {name: ACTIVATIONS[name](x) for name, x in arrays.items()}

    def fused(arrays):
        return ck.elementwise(
            lambda *xs: plain(dict(zip(arrays, xs, strict=True))), *arrays.values()
        )

    with jax.enable_x64(dtype == "float64"):
        got = run(partial(value_and_gradients, fused), arrays, cotangents, calls=2)
    expected = in_float64(partial(value_and_gradients, plain), *f64((arrays, cotangents)))
    # In the tails, the slope of x * (1 + tanh(u)) cancels terms that grow as a power of x.
    size = 1 + np.abs(f64(x)).clip(max=8)
    for name in names:
        value, exact = got[0][name], expected[0][name]
        # The oracle's own float64 log1p is off by up to 3e-14 in JAX 0.10.
        assert_close(value, exact, magnitude=1 + np.abs(f64(x)), atol=5e-14, what=name)
        slope_size = size**2 / 4 * np.abs(f64(cotangents[name]))
        assert_close(got[1][name], expected[1][name], magnitude=slope_size, what=f"{name}'s slope")


def test_tails_and_kinks():
    functions = {name: ACTIVATIONS[name] for name in ("gelu", "exact_gelu", "relu", "silu")}
    functions["maximum"] = lambda x: jnp.maximum(x, 0)
    x = np.float32([-3, np.nan, 0, -100, -10])
    y = run_all(functions, x)
    assert_close(y["gelu"][0], -0.0036373, atol=1e-7)
    assert_close(y["exact_gelu"][0], -0.0040497, atol=1e-7)
    np.testing.assert_allclose(y["exact_gelu"][4], -7.619853e-23, rtol=2e-5)
    assert np.isnan(y["relu"][1])

    def total(*xs):
        return sum(
            functions[name](x) for name, x in zip(["relu", "maximum", "silu"], xs, strict=True)
        )

    relu, maximum, silu = run(jax.grad(lambda xs: ck.elementwise(total, *xs).sum()), [x] * 3)
    assert (relu[2], maximum[2]) == (0, 0.5)
    assert abs(silu[3]) < 1e-40


GUIDE = (Path(__file__).parents[2] / "docs" / "composable-kernel.md").read_text()
ROWS = re.findall(r"^\| (.+) \| `(.+)` \|$", GUIDE.partition("## Elementwise functors")[2], re.M)
PARAMETERS = {"a": 0.75, "b": 1.5, "c": 2.5, "low": -0.5, "high": 1.25, "eps": 1e-3, "n": 3}
ROWS_PER_KERNEL = 12


def test_the_guide_is_read_whole():
    assert len(ROWS) == GUIDE.partition("## Elementwise functors")[2].count("` |") > 70


@pytest.mark.parametrize("first", range(0, len(ROWS), ROWS_PER_KERNEL))
def test_composable_kernel_functors(first):
    rows = dict(ROWS[first : first + ROWS_PER_KERNEL])
    shape = (6, 40)
    shared = {
        "y": random_array(shape, seed=1),
        "z": random_array(shape[1:], seed=2),
        "mean": random_array(shape[1:], seed=3, scale=0.2),
        "var": 1 + np.abs(random_array(shape[1:], seed=4)),
    }
    integers = {"acc": random_array(shape, "int8", 5), "bias": random_array(shape[1:], "int8", 6)}
    scope = {"ck": ck, "jnp": jnp, "lax": lax, "nn": nn, **PARAMETERS}
    scope |= {name: jnp.asarray(value, jnp.int32) for name, value in integers.items()}
    # Outside a function's domain both sides give NaN. Each row has its own x, and so its own dx.
    arrays = shared | dict.fromkeys(rows, random_array(shape))

    def plain(arrays):
        return {
            name: eval(text, scope | arrays | {"x": arrays[name]}) for name, text in rows.items()
        }

    def fused(arrays):
        return ck.elementwise(
            lambda *xs: plain(dict(zip(arrays, xs, strict=True))), *arrays.values()
        )

    def both_ways(function, arrays):
        def loss(arrays):
            results = function(arrays)
            weights = (np.arange(shape[1]) % 4 + 1) / 4  # exact in every float type
            smooth = [y for y in results.values() if y.dtype.itemsize > 1]
            return sum((y.astype(arrays["y"].dtype) * weights).sum() for y in smooth), results

        return jax.grad(loss, has_aux=True)(arrays)

    report = ck.explain(partial(both_ways, fused), arrays)
    assert not report.fallbacks
    gradients, values = run(partial(both_ways, fused), arrays, calls=2)
    expected_gradients, expected = in_float64(partial(both_ways, plain), f64(arrays))
    for name in rows:
        assert_close(values[name], expected[name], what=name)
    for name in arrays:
        slope = expected_gradients[name]  # in a tail it is the small difference of terms near 1
        size = 4 + np.abs(slope)
        if name == "ACosH":  # JAX 0.10 differentiates it through x * x - 1, which cancels near 1
            size = size + slope**2
        assert_close(gradients[name], slope, magnitude=size, what=f"{name}'s slope")
