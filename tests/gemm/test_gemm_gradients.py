"""The derivatives of `ck.gemm`: their values, and that the backward does no needless work."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gemm_oracle import (
    arrays,
    assert_agrees,
    assert_product,
    dequantized,
    gradient,
    passes,
    pulled_back,
    steps,
    swiglu,
)
from support import assert_close, f64, random_array, run

import ck_jax as ck

# One size throughout lets the tests share their kernels.
N = 8
SQUARE = (N, N)


@pytest.fixture(autouse=True)
def exact_float32():
    with jax.default_matmul_precision("highest"):
        yield


def layer(a, b, bias):
    return ck.gemm(a, b, epilogue=lambda acc: jnp.tanh(acc + bias))


def plain_layer(a, b, bias):
    return jnp.tanh(a @ b + bias)


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("transpose_a", [False, True])
def test_each_layout_needs_no_transposed_copy(transpose_a, transpose_b):
    ours = partial(ck.gemm, transpose_a=transpose_a, transpose_b=transpose_b)
    a, b = arrays((16, N) if transpose_a else (N, 16), (24, 16) if transpose_b else (16, 24))
    assert passes(pulled_back(ours), np.ones((N, 24), np.float32), a, b) == ["ck_gemm"] * 3

    def plain(a, b):
        return (a.T if transpose_a else a) @ (b.T if transpose_b else b)

    assert_agrees(gradient(ours), gradient(plain), a, b, calls=3)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, N, N), SQUARE, (N,)),
        ((2, 3, N, N), (3, N, N), (N,)),
        (SQUARE, (3, N, N), (N,)),
        ((N,), SQUARE, (N,)),
        ((3, N, N), (N,), (N,)),
    ],
    ids=str,
)
def test_gradients_are_summed_over_broadcast_axes(shapes):
    assert_agrees(gradient(layer), gradient(plain_layer), *arrays(*shapes), calls=4)


def test_a_transposed_batch_shares_its_weight():
    ours, plain = partial(ck.gemm, transpose_a=True), lambda a, b: a.mT @ b
    assert_agrees(gradient(ours), gradient(plain), *arrays((3, N, N), SQUARE), calls=3)


def test_an_empty_batch_gives_zero_gradients():
    args = arrays((0, N), SQUARE, (N,))
    assert_agrees(gradient(layer), gradient(plain_layer), *args, calls=0)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_shared_weights_gradient_is_one_gemm_over_all_rows(mapped):
    ours = jax.vmap(layer, (0, None, None)) if mapped else layer
    args = arrays((3, 5, N, N), SQUARE, (N,))
    step = pulled_back(ours)
    assert passes(step, args[0], *args) == ["ck_elementwise", *["ck_gemm"] * 3]
    assert steps(step, args[0], *args)[-1].outvars[0].aval.size <= N * N


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 1, None), (None, None, 0), (0, 0, 0)])
@pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
def test_vmap_is_one_call_each(order, in_axes):
    def transformed(fn):
        if order == "grad of vmap":
            return gradient(jax.vmap(fn, in_axes))
        return jax.vmap(gradient(fn), in_axes)

    bases = (SQUARE, SQUARE, (N,))
    shapes = [s if d is None else (*s[:d], 3, *s[d:]) for s, d in zip(bases, in_axes, strict=True)]
    assert_agrees(transformed(layer), transformed(plain_layer), *arrays(*shapes), calls=4)


def test_nested_vmap_with_each_operand_mapped_at_its_own_level():
    def transformed(fn):
        return gradient(jax.vmap(jax.vmap(fn, (None, 0)), (0, None)))

    args = arrays((2, N, N), (3, N, N))
    assert_agrees(transformed(ck.gemm), transformed(jnp.matmul), *args, calls=3)


def test_only_what_is_asked_for_is_computed_or_saved():
    args = arrays(SQUARE, SQUARE, (N,), dtype="bfloat16")
    kernels = [name for name in passes(gradient(layer, (1,)), *args) if name.startswith("ck_")]
    assert kernels == ["ck_elementwise", "ck_gemm", "ck_gemm"]

    def saved(fn, *args):
        residuals = jax.eval_shape(lambda *xs: jax.vjp(fn, *xs)[1], *args)
        return sorted((x.size, x.dtype.name) for x in jax.tree.leaves(residuals))

    a, b, bias = arrays((4, N), (N, 16), (16,), dtype="bfloat16")
    factors = [(4 * N, "bfloat16"), (N * 16, "bfloat16")]
    assert saved(lambda a, b, c: ck.gemm(a, b, epilogue=lambda y: y + c), a, b, bias) == factors
    assert saved(layer, a, b, bias) == sorted([*factors, (4 * 16, "bfloat16")])


def test_a_residual_connection_needs_no_pass():
    def ours(a, b, x, c):
        return ck.gemm(a, b, epilogue=lambda acc: acc + x, add_to=c)

    args = arrays(*[SQUARE] * 4, dtype="bfloat16")
    assert passes(pulled_back(ours), args[0], *args) == ["ck_gemm"] * 3
    plain = gradient(lambda a, b, x, c: a @ b + x + c)
    assert_agrees(gradient(ours), plain, *args, calls=3, error=0.006)


@pytest.mark.parametrize(
    ("scaled", "dtype"), [(lambda c: 0.3 * c, "float16"), (lambda c: c / jnp.sqrt(7.0), "bfloat16")]
)
def test_a_constant_factor_needs_no_pass(scaled, dtype):
    ours, plain = partial(ck.gemm, epilogue=scaled), lambda a, b: scaled(a @ b)
    args = arrays((3, N, N), (3, N, N), dtype=dtype)
    assert passes(pulled_back(ours), args[0], *args, size=2) == ["ck_gemm"] * 3
    error = float(jnp.finfo(dtype).eps)
    assert_agrees(pulled_back(ours), pulled_back(plain), args[0], *args, error=error)
    assert_agrees(HIGHER["jvp"](ours), HIGHER["jvp"](plain), *args, error=error)


def test_a_constant_over_the_product_is_no_factor():
    ours, plain = partial(ck.gemm, epilogue=lambda c: 2 / c), lambda a, b: 2 / (a @ b)
    assert_agrees(gradient(ours), gradient(plain), *(x + 2 for x in arrays(SQUARE, SQUARE)))


@pytest.mark.parametrize("backend", [None, "xla"])
def test_float32_weights_get_unrounded_gradients(backend):
    a, cotangent = arrays(SQUARE, SQUARE, dtype="bfloat16")
    step = pulled_back(lambda b: ck.gemm(a, b, dtype=jnp.bfloat16))
    if backend:
        with ck.backend(backend):
            _, (db,) = run(step, cotangent, random_array(SQUARE), calls=0)
    else:
        _, (db,) = run(step, cotangent, random_array(SQUARE), calls=2)
    assert db.dtype == np.float32
    assert_product(db, a.T, cotangent)


def test_a_pair_adds_its_second_gemm_into_the_first():
    def ours(a, gate, up):
        return ck.gemm(a, (gate, up), epilogue=swiglu)

    args = arrays(*[SQUARE] * 3)
    assert passes(pulled_back(ours), args[0], *args) == ["ck_elementwise", *["ck_gemm"] * 5]
    plain = gradient(lambda a, gate, up: swiglu(a @ gate, a @ up))
    assert_agrees(gradient(ours), plain, *args, calls=6)
    assert_agrees(gradient(ours, (2,)), lambda *xs: plain(*xs)[2:], *args, calls=3)


@pytest.mark.parametrize("transposed", [False, True])
def test_packed_halves(transposed):
    def cut(acc):
        return swiglu(*jnp.split(acc, 2, axis=-1))

    ours = partial(ck.gemm, transpose_b=transposed, epilogue=cut)
    args = arrays(SQUARE, (2 * N, N) if transposed else (N, 2 * N))
    plain = gradient(lambda a, b: cut(a @ (b.T if transposed else b)))
    assert_agrees(gradient(ours), plain, *args, calls=4)


@pytest.mark.parametrize(
    ("dtype", "scales", "block"), [("float16", (1, N), None), ("float32", (2, N), (32, 1))]
)
def test_the_other_operand_of_a_quantized_one_has_a_gradient(dtype, scales, block):
    scale = random_array(scales, scale=1e-6, mean=1e-5)
    q = ck.Quantized(random_array((64, N), "int8"), scale, block)
    a, cotangent = random_array((N, 64), dtype), random_array(SQUARE, dtype, scale=0.05)
    _, (da,) = run(pulled_back(lambda a: ck.gemm(a, q)), cotangent, a)
    cotangent, weights = f64(cotangent), dequantized(q).T
    assert_close(da, cotangent @ weights, atol=2**-10 * (abs(cotangent) @ abs(weights)))


def test_an_int8_products_epilogue_has_gradients():
    a, b = arrays(SQUARE, SQUARE, dtype="int8")
    scale = random_array((N,))
    loss = jax.grad(lambda scale: ck.gemm(a, b, epilogue=lambda acc: acc * scale).sum())
    assert_close(run(loss, scale, calls=2), (f64(a) @ f64(b)).sum(0))


HIGHER = {
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, tuple(map(jnp.cos, xs))),
    "jvp of grad": lambda f: lambda *xs: jax.jvp(gradient(f), xs, xs),
    "grad of grad": lambda f: gradient(gradient(f)),
    "grad of jvp": lambda f: gradient(lambda *xs: jax.jvp(f, xs, xs)[1]),
    "jacfwd": lambda f: lambda *xs: (f(*xs), jax.jacfwd(f, 1)(*xs)),
}


@pytest.mark.parametrize("name", HIGHER)
def test_forward_mode_and_higher_orders(name):
    assert_agrees(HIGHER[name](layer), HIGHER[name](plain_layer), *arrays(SQUARE, SQUARE, (N,)))


def test_the_gradient_of_a_tangent_through_quantized_weights():
    q = ck.Quantized(random_array((64, N), "int8"), random_array((2, N), scale=0.01), (32, 1))
    ours, plain = partial(ck.gemm, b=q), lambda a: a @ dequantized(q)
    twice = HIGHER["grad of jvp"]
    assert_agrees(twice(ours), twice(plain), *arrays((N, 64)), calls=0)


def test_custom_derivative_rules_hold():
    @jax.custom_vjp
    def reverse(x):
        return x

    reverse.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    ours, plain = partial(ck.gemm, epilogue=reverse), lambda a, b: reverse(a @ b)
    assert_agrees(gradient(ours), gradient(plain), *arrays(SQUARE, SQUARE), calls=4)
