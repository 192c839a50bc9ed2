"""Every op takes every form of weight, and its input's gradient reads that weight as stored."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, f64, gpu_sweep, random_array, run
from support.float64 import assert_like_float64
from weight_forms import FORMS, assert_product

import ck_jax as ck
from ck_jax._backend import Backend
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._ops.gemm import operands
from ck_jax._plan.architectures import architecture

K, N = 96, 80
product = partial(ck.gemm, out_dtype=jnp.float32, precision="highest")


def with_input_gradient(fn):
    def both(x, cotangent, *weights):
        y, pull = jax.vjp(lambda x: fn(x, *weights), x)
        return y, *pull(cotangent.astype(y.dtype))

    return both


def assert_never_dequantizes(fn, *args, size):
    """No step makes `size` floats of 16 bits or more."""
    text = jax.jit(lambda *xs: fn(*xs)).lower(*args).as_text()
    shapes = set(re.findall(r"tensor<((?:\d+x)+)(?:f16|bf16|f32)>", text))
    assert shapes and not [s for s in shapes if math.prod(map(int, s[:-1].split("x"))) == size]


@pytest.mark.parametrize(
    ("name", "dtype", "rows", "transposed"),
    gpu_sweep(
        [
            ("awq", "float16", 5, False),
            ("activation order", "bfloat16", 5, False),
            ("mxfp4", "float16", 70, True),
            ("float4 in blocks of 16", "bfloat16", 5, False),
            ("ragged tiles", "float32", 70, False),
        ],
        FORMS,
        ["bfloat16", "float16", "float32"],
        [1, 70, 520],
        [False, True],
    ),
)
def test_a_product_and_its_input_s_gradient(name, dtype, rows, transposed):
    q, dense = FORMS[name].weights((K, N))
    x, cotangent = random_array((rows, K), dtype), random_array((rows, N), dtype, 1)
    step = with_input_gradient(partial(product, transpose_b=transposed))
    args = x, cotangent, q.T if transposed else q
    y, dx = run(step, *args)
    rounds_to = None if dtype == "float32" else dtype
    assert_product(y, x, dense, rounds_to=rounds_to)
    assert_product(dx, cotangent, dense.T, rounds_to=rounds_to)
    assert_never_dequantizes(step, *args, size=K * N)


@pytest.mark.parametrize("name", FORMS)
def test_no_pass_touches_the_weights_of_a_gated_layer(name, requested):
    """Their arrays go from the arguments to the kernels, forward and backward."""
    weights = [FORMS[name].weights(shape)[0] for shape in ((K, 128), (K, 128), (128, K))]
    x = random_array((7, K), "bfloat16")

    def layer(x, gate, up, down):
        return ck.mlp(x, (gate, up), down, activation=lambda g, u: jax.nn.silu(g) * u)

    assert_never_dequantizes(with_input_gradient(layer), x, x, *weights, size=K * 128)
    text = jax.jit(with_input_gradient(layer)).lower(x, x, *weights).as_text()
    if FORMS[name].block[0] or FORMS[name].zero_point:
        assert not re.search(r"stablehlo\.(convert|gather)[^\n]*tensor<(1x)?[1-4]x(96|128)x", text)


def test_float16_holds_neither_the_weights_nor_their_gradient_s_factors():
    values, scale = random_array((64, 32), "int4"), np.float32([[1e-9] * 32, [1e6] * 32])
    q = ck.Quantized(values, scale, group_index=np.arange(64) % 2)
    dense = f64(values) * f64(scale)[np.arange(64) % 2]
    x, cotangent = random_array((5, 64)), random_array((5, 32), seed=1)
    y, dx = run(with_input_gradient(partial(product, dtype=jnp.float16)), x, cotangent, q)
    assert_product(y, x, dense, rounds_to="float16")
    assert_product(dx, cotangent, dense.T, rounds_to="float16")


def test_activation_order_from_a_bug_report():
    q = ck.Quantized(
        np.full((64, 1), 9, jnp.uint4),
        np.float16([[1], [10]]),
        (32, 1),
        zero_point=np.full((2, 1), 8, jnp.uint4),
        group_index=np.arange(64) % 2,
    )
    assert run(ck.gemm, np.float32(np.arange(64) < 32), q).tolist() == [176]


def test_quantized_activations_by_weights_with_zero_points():
    a, left = FORMS["channels"].weights((K, 9))
    q, dense = FORMS["channels with zero points"].weights((K, N))
    assert_product(run(product, a.T, q, calls=1), left.T, dense, rounds_to="bfloat16")


def test_einsum_puts_the_weights_on_the_right():
    q, dense = FORMS["activation order"].weights((K, N))
    x = random_array((K, 6))
    fn = partial(ck.einsum, "nk,km->nm", precision="highest")
    assert_product(run(fn, q.T, x, calls=1), dense.T, x)
    assert_never_dequantizes(fn, q.T, x, size=K * N)


def test_the_loss():
    q, dense = FORMS["awq"].weights((64, 75))
    x, labels = random_array((2, 9, 64)), np.arange(18).reshape(2, 9) * 4

    def ours(x, q):
        return ck.linear_cross_entropy(x, q, labels, precision="highest")

    def plain(x, w):
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ w), labels[..., None], -1).mean()

    actual = run(jax.value_and_grad(ours), x, q)
    assert_like_float64(actual, jax.value_and_grad(plain), x, dense, error=2e-6)
    assert_never_dequantizes(jax.value_and_grad(ours), x, q, size=64 * 75)


def test_a_scan_reads_each_layer_in_place_both_ways():
    q, dense = FORMS["activation order"].weights((3, K, K))
    x = random_array((5, K))

    def layers(multiply):
        return lambda x, ws: lax.scan(lambda h, w: (multiply(h, w), None), x, ws)[0]

    compiled = jax.jit(with_input_gradient(layers(product))).lower(x, x, q).compile()
    assert not re.search(rf"= (u4|f16|s32)\[1,(3|{K}),\d+\]\S* dynamic-slice", compiled.as_text())
    plain = with_input_gradient(layers(jnp.matmul))
    assert_like_float64(compiled(x, x, q), plain, x, x, dense, error=2e-6)


def test_an_export_takes_any_number_of_rows():
    q, dense = FORMS["ragged tiles"].weights((K, N))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"m, {K}"), jnp.float32)
    export = jax.export.export(jax.jit(product), disabled_checks=ck.export_safety_checks())
    x = random_array((11, K))
    assert_product(jax.export.deserialize(export(rows, q).serialize()).call(x, q), x, dense)


@pytest.mark.parametrize("leaf", ["scale", "zero_point"])
def test_there_is_no_derivative_by_a_scale_or_a_zero_point(leaf):
    given = {"scale": np.ones((2, 8), np.float32), "zero_point": np.ones((2, 8), np.float32)}

    def loss(x):
        q = ck.Quantized(np.ones((64, 8), jnp.int4), block=(32, 1), **{**given, leaf: x})
        return ck.gemm(np.ones((3, 64), np.float32), q).sum()

    with pytest.raises(TypeError, match="b is quantized"):
        jax.eval_shape(jax.grad(loss), given[leaf])


@pytest.mark.parametrize("name", ["activation order", "float zero points", "fp8 tiles"])
def test_auto_dequantizes_a_rare_form_first_for_many_rows(name, requested):
    q, dense = FORMS[name].weights((K, N))
    x = random_array((1024, K), "bfloat16")
    with ck.backend("auto"):
        assert not ck.explain(product, x[:4], q, arch="sm_90").fallbacks
        report = ck.explain(product, x, q, arch="sm_90")
    assert report.fallbacks[0].endswith("So XLA dequantizes the weights first")

    def simplified(x, q):
        bare = operands.product(x, q, Backend("xla"))
        dtypes = [y.dtype.name for y in bare.factors]
        steps = Gemm(bare.spec).simplified(dtypes, architecture("gfx942"))
        return steps.run(lambda operation, arrays: operation.reference(*arrays), bare.factors)[0]

    assert_product(jax.jit(simplified)(x, q), x, dense, rounds_to="bfloat16")


def test_zero_points_on_the_left_are_applied_first():
    q, dense = FORMS["awq"].weights((K, N))
    x = random_array((K, 6))
    assert_close(run(product, q.T, x), dense.T @ f64(x), magnitude=abs(dense.T) @ abs(f64(x)))
    with ck.backend("auto"):
        assert "left operand's zero points" in str(ck.explain(ck.gemm, q.T, x, arch="cpu"))
