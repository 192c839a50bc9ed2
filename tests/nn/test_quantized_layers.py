"""Layers whose weights are `Quantized`, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, f64, random_array, run

import ck_jax as ck

nnx, eqx = pytest.importorskip("flax.nnx"), pytest.importorskip("equinox")
from ck_jax.nn import equinox as fused_eqx  # noqa: E402
from ck_jax.nn import nnx as fused  # noqa: E402

WIDTH, RANK = 64, 4
X, COTANGENT = random_array((3, WIDTH), seed=1), random_array((3, WIDTH), seed=2)
BIAS = random_array((WIDTH,), seed=3)


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def weight(seed=0, stack=(), columns=WIDTH):
    """uint4 with zero points, in blocks of 32 rows; and what it stands for."""
    rng = np.random.default_rng(seed)
    values, zeros = (rng.integers(0, 16, (*stack, rows, columns)) for rows in (WIDTH, 2))
    scale = rng.uniform(0.01, 0.03, zeros.shape).astype(np.float32)
    block = (*[1] * len(stack), 32, 1)
    q = ck.Quantized(values.astype(jnp.uint4), scale, block, zero_point=zeros.astype(jnp.uint4))
    return q, (values - zeros.repeat(32, -2)) * f64(scale).repeat(32, -2)


def close(actual, expected):
    assert_close(actual, expected, atol=1e-5 * abs(expected).max())


def linear(kernel, **options):
    layer = nnx.eval_shape(lambda: fused.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0), **options))
    layer.kernel, layer.bias = kernel, nnx.Param(BIAS)
    return layer


@pytest.mark.parametrize("hold", [nnx.Param, nnx.Variable, nnx.data])
def test_nnx_linear(hold):
    q, w = weight()
    layer, expected = linear(hold(q)), f64(X) @ w + f64(BIAS)
    graph, state = nnx.split(layer)
    close(run(lambda state, x: nnx.merge(graph, state)(x), state, X, calls=1), expected)
    close(nnx.jit(fused.Linear.__call__)(layer, X), expected)


def test_nnx_result_types_and_errors_are_those_of_the_array_that_it_stands_for():
    q, x = weight()[0], X.astype(jnp.bfloat16)
    layer = linear(nnx.Param(q))
    assert jax.eval_shape(layer, x).dtype == jnp.float32
    assert "Give the layer dtype=jnp.bfloat16" in str(ck.explain(layer, x))
    assert jax.eval_shape(linear(nnx.Param(q), dtype=jnp.bfloat16), x).dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="takes 64 features"):
        layer(X[:, :32])


def test_nnx_gated_mlp():
    mlp = fused.MLP(WIDTH, WIDTH, activation=jnp.tanh, gated=True, use_bias=False, rngs=nnx.Rngs(0))
    quantized, (gate, up, down) = zip(*map(weight, range(3)), strict=True)
    for layer, q in zip((mlp.gate, mlp.up, mlp.down), quantized, strict=True):
        layer.kernel.set_value(q)
    close(
        run(lambda mlp, x: mlp(x), mlp, X, calls=2), np.tanh(f64(X) @ gate) * (f64(X) @ up) @ down
    )


def test_nnx_lora_trains_around_a_frozen_weight():
    q, w = weight()
    model = nnx.LoRA(WIDTH, RANK, WIDTH, base_module=linear(nnx.Param(q)), rngs=nnx.Rngs(0))
    model.lora_b[...] = random_array((RANK, WIDTH), seed=4)
    wanted = nnx.DiffState(0, nnx.Any(nnx.LoRAParam, nnx.PathContains("bias"))), 1
    step = nnx.grad(lambda model, x: (model(x) * COTANGENT).sum(), argnums=wanted)
    gradients, dx = run(step, model, X)
    a, b, x, dy = f64((model.lora_a[...], model.lora_b[...], X, COTANGENT))
    close(dx, dy @ (w + a @ b).T)
    close(gradients["lora_a"].get_value(), x.T @ dy @ b.T)
    close(gradients["base_module"]["bias"].get_value(), dy.sum(0))


def check_stack(model, layers, weights):
    def both(layers, x):
        y, pull_back = jax.vjp(lambda x: model(layers, x), x)
        return y, *pull_back(COTANGENT)

    y, dx = run(both, layers, X)
    close(y, f64(X) @ weights[0] @ weights[1])
    close(dx, f64(COTANGENT) @ weights[1].T @ weights[0].T)


def test_nnx_scan():
    q, weights = weight(stack=(2,))
    layers = linear(nnx.Param(q))
    layers.bias = nnx.data(None)
    graph, state = nnx.split(layers)
    forward = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    check_stack(lambda state, x: forward(x, nnx.merge(graph, state, copy=True)), state, weights)


def equinox_linear(q, outputs=WIDTH, **options):
    layer = fused_eqx.Linear(WIDTH, outputs, key=jax.random.key(0), **options)
    return eqx.tree_at(lambda layer: layer.weight, layer, q.T)


def test_equinox_linear_trains_around_a_frozen_weight():
    q, w = weight()
    layer = equinox_linear(q)
    trained, frozen = eqx.partition(
        layer, eqx.is_inexact_array, is_leaf=lambda x: isinstance(x, ck.Quantized)
    )

    def loss(trained, x, frozen):
        y = jax.vmap(eqx.combine(trained, frozen))(x)
        return (y * COTANGENT).sum(), y

    (gradients, dx), y = run(jax.grad(loss, (0, 1), has_aux=True), trained, X, frozen)
    close(y, f64(X) @ w + f64(layer.bias))
    close(dx, f64(COTANGENT) @ w.T)
    close(gradients.bias, f64(COTANGENT).sum(0))


def test_equinox_names_a_weight_that_was_not_transposed():
    with pytest.raises(ValueError, match=r"takes 64 features.*\(64, 8\).*q\.T"):
        equinox_linear(weight(columns=8)[0].T, 8)(X[0])


def test_the_frameworks_own_layers_ask_for_dequantize():
    q, plain = weight()[0], nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    plain.kernel = nnx.Param(q)
    assert isinstance(plain.kernel[...], ck.Quantized)
    other = eqx.nn.Linear(WIDTH, WIDTH, key=jax.random.key(0))
    for layer in (plain, eqx.tree_at(lambda layer: layer.weight, other, q.T)):
        with pytest.raises(TypeError, match=r"not an array.*ck\.dequantize"):
            layer(X[0])


def test_equinox_scalar_result():
    q, w = weight(columns=1)
    layer = equinox_linear(q, "scalar", use_bias=False)
    close(run(lambda layer, x: jax.vmap(layer)(x), layer, X), f64(X) @ w[:, 0])


def test_equinox_scan():
    quantized, weights = zip(*map(weight, range(2)), strict=True)
    layers = [equinox_linear(q, use_bias=False) for q in quantized]

    def model(layers, x):
        return jax.lax.scan(lambda x, layer: (jax.vmap(layer)(x), None), x, layers)[0]

    check_stack(model, jax.tree.map(lambda *x: jnp.stack(x), *layers), weights)
