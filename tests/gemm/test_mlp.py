"""`ck.mlp`: two GEMMs whose backward makes no other pass over the hidden layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gemm_oracle import (
    arrays,
    assert_agrees,
    dequantized,
    gradient,
    passes,
    pulled_back,
    steps,
    swiglu,
)
from support import random_array, run

import ck_jax as ck

WIDTH, HIDDEN = 8, 32
WEIGHTS = ((WIDTH, HIDDEN), (HIDDEN, WIDTH))


@pytest.fixture(autouse=True)
def exact_float32():
    with jax.default_matmul_precision("highest"):
        yield


def block(x, w_in, w_out, bias):
    return ck.mlp(
        x, w_in, w_out, activation=lambda acc: jax.nn.gelu(acc + bias), epilogue=lambda y: y + x
    )


def plain_block(x, w_in, w_out, bias):
    return x + jax.nn.gelu(x @ w_in + bias) @ w_out


def gated(x, gate, down, up):
    return ck.mlp(x, (gate, up), down, activation=swiglu)


def plain_gated(x, gate, down, up):
    return swiglu(x @ gate, x @ up) @ down


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.gpu), "bfloat16"])
@pytest.mark.parametrize(
    ("ours", "plain", "last", "gemms"),
    [(block, plain_block, (HIDDEN,), 6), (gated, plain_gated, WEIGHTS[0], 8)],
)
def test_only_gemms_touch_the_hidden_layer(ours, plain, last, gemms, dtype):
    args = arrays((3, 16, WIDTH), *WEIGHTS, last, dtype=dtype, scale=0.3)
    assert passes(pulled_back(ours), args[0], *args, size=3 * 16 * HIDDEN) == ["ck_gemm"] * gemms
    error = 2e-6 if dtype == "float32" else 0.006
    assert_agrees(gradient(ours), gradient(plain), *args, calls=gemms, error=error)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ours", "plain", "last"), [(block, plain_block, (1000,)), (gated, plain_gated, (256, 1000))]
)
def test_many_tiles(ours, plain, last):
    x, *weights = arrays((3, 700, 256), (256, 1000), (1000, 256), last, dtype="bfloat16", scale=1)
    args = [x, *((w / 16).astype(w.dtype) for w in weights)]
    assert_agrees(pulled_back(ours), pulled_back(plain), x, *args, error=0.006)


TRANSFORMS = {
    "vectors under vmap": lambda f: gradient(jax.vmap(f, (0, None, None, None))),
    "per example": lambda f: jax.vmap(gradient(f), (0, None, None, None)),
    "mapped w_out": lambda f: gradient(
        lambda x, u, v, b: jax.vmap(f, (None, None, 0, None))(x, u, jnp.stack([v, -2 * v]), b)
    ),
    "w_out alone": lambda f: gradient(f, (2,)),
    "bias alone": lambda f: gradient(f, (3,)),
    "grad of grad": lambda f: gradient(gradient(f, (3,)), (3,)),
    "jvp of grad": lambda f: lambda *xs: jax.jvp(gradient(f), xs, xs),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    args = arrays((16, WIDTH), *WEIGHTS, (HIDDEN,))
    assert_agrees(TRANSFORMS[name](block), TRANSFORMS[name](plain_block), *args)


def test_vectors_under_vmap_keep_the_fused_backward():
    args = arrays((48, WIDTH), *WEIGHTS, (HIDDEN,))
    step = pulled_back(jax.vmap(block, (0, None, None, None)))
    assert passes(step, args[0], *args, size=48 * HIDDEN) == ["ck_gemm"] * 6


def test_a_gradient_for_each_row_is_a_sum_in_an_epilogue():
    args = arrays((16, WIDTH), *WEIGHTS, (16, 1))
    assert_agrees(gradient(block), gradient(plain_block), *args, calls=6)


@pytest.mark.parametrize(
    ("ours", "last", "op"), [(block, (HIDDEN,), "tanh"), (gated, WEIGHTS[0], "logistic")]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float16"])
def test_the_backward_does_not_compute_the_activation_again(ours, last, op, dtype):
    args = arrays((16, WIDTH), *WEIGHTS, last, dtype=dtype)
    calls = [eqn for eqn in steps(gradient(ours), *args) if eqn.primitive.name == "ck_gemm"]
    epilogues = [eqn.params["operation"].spec.epilogue for eqn in calls]
    assert sum(any(node.op == op for node in each.nodes) for each in epilogues) == 1


@pytest.mark.parametrize(("ours", "last", "count"), [(block, (HIDDEN,), 2), (gated, WEIGHTS[0], 3)])
def test_slopes_take_the_memory_of_the_accumulators(ours, last, count):
    args = arrays((48, WIDTH), *WEIGHTS, last, dtype="bfloat16")
    saved = jax.eval_shape(lambda *xs: jax.tree.leaves(jax.vjp(ours, *xs)[1]), *args)
    assert [x.dtype.name for x in saved if x.size == 48 * HIDDEN] == ["bfloat16"] * count


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@pytest.mark.parametrize(
    "activation",
    [lambda acc, b: clip_gradient(jnp.tanh(acc + b)), lambda acc, b: jnp.tanh(acc * b)],
    ids=["clipped", "a parameter's gradient reads the accumulator"],
)
def test_activations_that_a_slope_does_not_describe(activation):
    def ours(x, w_in, w_out, b):
        return ck.mlp(x, w_in, w_out, activation=lambda acc: activation(acc, b))

    plain = gradient(lambda x, w_in, w_out, b: activation(x @ w_in, b) @ w_out)
    assert_agrees(gradient(ours), plain, *arrays((16, WIDTH), *WEIGHTS, (HIDDEN,)))


def test_a_dead_relu_stops_a_nan():
    x, w_in, w_out = arrays((16, WIDTH), *WEIGHTS)
    step = pulled_back(lambda x: ck.mlp(x, -abs(w_in), w_out, activation=jax.nn.relu))
    _, (dx,) = run(step, np.full_like(x, np.nan), abs(x))
    np.testing.assert_array_equal(dx, 0)


def test_packed_transposed_float32_weights():
    def cut(acc):
        return swiglu(*jnp.split(acc, 2, axis=-1))

    def ours(x, w_in, w_out):
        options = {"transpose_w": True, "dtype": jnp.bfloat16}
        return ck.mlp(x, w_in, w_out, activation=cut, add_to=x, **options)

    args = arrays((16, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN), scale=0.3)
    plain = gradient(lambda x, w_in, w_out: x + cut(x @ w_in.T) @ w_out.T)
    gradients = assert_agrees(gradient(ours), plain, *args, error=0.008)
    assert {g.dtype.name for g in gradients} == {"float32"}


def test_quantized_weights():
    weights = [
        ck.Quantized(random_array(shape, "int8"), np.full((1, shape[1]), 0.003, np.float32))
        for shape in WEIGHTS
    ]
    w_in, w_out = map(dequantized, weights)
    ours = gradient(lambda x: ck.mlp(x, *weights, activation=jnp.tanh))
    assert_agrees(ours, gradient(lambda x: jnp.tanh(x @ w_in) @ w_out), *arrays((16, WIDTH)))
