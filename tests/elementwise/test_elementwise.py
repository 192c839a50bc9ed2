"""`ck.elementwise` itself: shapes, broadcasting, result types and summed gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, custom_calls, f64, random_array, run

import ck_jax as ck


def gated(x, gate, shift):
    return jnp.tanh(x) * gate + shift


def sum_to(x, shape):
    """The adjoint of broadcasting from `shape`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(k for k, size in enumerate(padded) if size == 1)).reshape(shape)


@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [
        ("float32", [(), (), ()]),
        ("float32", [(1031,), (1031,), ()]),
        ("float32", [(37, 24), (24,), (37, 1)]),
        ("float32", [(5, 1), (1, 9), (3, 1, 1)]),
        ("float32", [(3, 17, 40), (3, 1, 40), (17, 1)]),
        ("float32", [(2, 3, 4, 5), (2, 1, 4, 1), (3, 1, 5)]),
        ("bfloat16", [(600, 16), (16,), (16,)]),
        ("float16", [(7, 769), (7, 769), (769,)]),
        ("float64", [(9, 10), (10,), (9, 1)]),
    ],
    ids=str,
)
def test_broadcast_operands_and_their_summed_gradients(dtype, shapes):
    arrays = [random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    cotangent = random_array(np.broadcast_shapes(*shapes), dtype, 9)

    def step(cotangent, *arrays):
        y, pullback = jax.vjp(lambda *xs: ck.elementwise(gated, *xs), *arrays)
        return y, pullback(cotangent)

    with jax.enable_x64(dtype == "float64"):
        y, gradients = run(step, cotangent, *arrays, calls=2)
    (x, gate, shift), dy = f64(arrays), f64(cotangent)
    assert {a.dtype.name for a in (y, *gradients)} == {dtype}
    assert_close(y, np.tanh(x) * gate + shift)
    terms = [dy * gate / np.cosh(x) ** 2, dy * np.tanh(x), dy]
    for got, term, shape in zip(gradients, terms, shapes, strict=True):
        assert_close(got, sum_to(term, shape), magnitude=sum_to(np.abs(term) + np.abs(dy), shape))


def test_captured_arrays_keep_their_type_and_get_gradients():
    x, weight = np.ones((1000, 8), jnp.bfloat16), np.full(8, 2**-9, jnp.bfloat16)

    def step(x, weight):
        y, pullback = jax.vjp(
            lambda w: ck.elementwise(lambda x: x * (1 + w), x, out_dtype="f"), weight
        )
        return y, pullback(jnp.ones_like(y))[0]

    y, gradient = run(step, x, weight, calls=2)
    np.testing.assert_array_equal(y, 1)  # 1 + w is a bfloat16 sum
    np.testing.assert_array_equal(f64(gradient), 1000)  # a bfloat16 sum would stop at 256


def test_pytree_of_results():
    x, count = random_array((5, 33), "bfloat16"), random_array(33, "int8")

    def several(x, count):
        assert (x.dtype, count.dtype) == (jnp.float32, jnp.int8)
        return {"scaled": x * count, "pair": (x > 0, (x * 3).astype(jnp.float16))}

    results = run(lambda *xs: ck.elementwise(several, *xs), x, count, calls=1)
    assert [y.dtype.name for y in jax.tree.leaves(results)] == ["bool", "float16", "bfloat16"]
    assert_close(results["scaled"], f64(x) * count)
    assert_close(results["pair"][0], f64(x) > 0)
    assert_close(results["pair"][1], f64(x) * 3)


def test_each_result_may_have_its_own_type():
    x = random_array(100, scale=100)
    types = (jnp.float32, jnp.bfloat16, jnp.int8)
    results = run(lambda x: ck.elementwise(lambda x: (2 * x,) * 3, x, out_dtype=types), x, calls=1)
    assert tuple(y.dtype for y in results) == types
    assert_close(results[0], 2 * f64(x))
    assert_close(results[1], 2 * f64(x), ulps=0.5)
    assert_close(results[2], np.rint(2 * f64(x)).clip(-128, 127))


@pytest.mark.parametrize("shape", [(3, 50), (0,)], ids=str)
def test_an_unread_array_does_not_decide_the_kernel_s_shape(shape):
    x, unread = random_array(10), np.ones(shape, np.float32)
    y = run(lambda *xs: ck.elementwise(lambda x, _: x * 2.0, *xs), x, unread, calls=1)
    assert_close(y, 2 * f64(x))


def test_empty_arrays():
    x, gate = np.zeros((0, 4), np.float32), random_array(4)
    y, pullback = jax.vjp(lambda *xs: ck.elementwise(jnp.multiply, *xs), x, gate)
    assert y.shape == (0, 4)
    np.testing.assert_array_equal(pullback(y)[1], np.zeros(4))


def test_closures_that_differ_in_one_number():
    x = random_array(10)
    for factor in (2.0, 3.0):
        y = run(lambda x, factor=factor: ck.elementwise(lambda x: x * factor, x), x)
        assert_close(y, f64(x) * factor)


def test_the_xla_backend_has_no_kernel():
    with ck.backend("xla"):
        assert custom_calls(lambda x: ck.elementwise(jnp.tanh, x), random_array(10)) == []


def test_shapes_that_do_not_broadcast():
    with pytest.raises((TypeError, ValueError), match="broadcast"):
        ck.elementwise(jnp.add, random_array(3), random_array(4))
