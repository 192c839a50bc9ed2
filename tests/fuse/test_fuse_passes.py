"""`fuse` leaves XLA no pass over a model's activations that a kernel could have saved."""

import functools

import jax
import jax.numpy as jnp
import pytest
from fuse_checks import references_for_kernels
from jax import lax
from jax.extend.core import jaxprs_in_params
from support import SUITE_BACKEND, custom_calls, random_array, run
from support.float64 import assert_like_float64

import ck_jax as ck
from ck_jax._rules import plan_choice

X, W = random_array((4, 16, 32)), random_array((32, 32), seed=1, scale=0.2)
BIAS = random_array((32,), seed=2)

dot = functools.partial(jnp.dot, precision="highest")


def norm(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def step(fn):
    def both(*args):
        results, pull_back = jax.vjp(fn, *args)
        return results, pull_back(results)

    return both


def in_xla(fn, *args, size):
    """The names of the steps outside kernels that compute or move at least `size` elements."""
    free = ("reshape", "squeeze", "broadcast_in_dim", "copy", "pvary")

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
            yield from (inner for body in bodies for inner in walk(body))
            is_large = any(x.aval.size >= size for x in (*eqn.invars, *eqn.outvars))
            if is_large and not (bodies or name in free or name.startswith("ck_")):
                yield name

    with ck.backend(SUITE_BACKEND):
        return list(walk(jax.make_jaxpr(fn)(*args).jaxpr))


def residual(x, w, bias):
    x = dot(x, w) + bias
    return x + dot(norm(x), w)


def across_a_barrier(x, w, bias):
    return x + dot(lax.optimization_barrier(dot(norm(x), w) + bias), w)


def test_a_norm_s_backward_adds_the_residual_and_sums_the_bias():
    fused = step(ck.fuse(residual))
    assert not in_xla(fused, X, W, BIAS, size=X.size)
    assert "ck_jax_elementwise" not in custom_calls(fused, X, W, BIAS)
    assert_like_float64(run(fused, X, W, BIAS), step(residual), X, W, BIAS, error=2**-18)


def test_a_norm_s_backward_takes_in_a_gate_s():
    def gated(x, condition, w, bias):
        gate, scale = jnp.split((dot(condition, w) + bias)[:, None], 2, -1)
        x += gate * dot(x, w[:, :32])
        return x, norm(x) * scale

    fused, args = step(ck.fuse(gated)), (X, X[:, 0], jnp.tile(W, 2), jnp.tile(BIAS, 2))
    assert "ck_jax_elementwise" not in custom_calls(fused, *args)
    with references_for_kernels():
        assert_like_float64(jax.jit(fused)(*args), step(gated), *args, error=2**-18)


def test_a_stream_passes_through_a_norm_to_later_segments():
    fused = step(ck.fuse(across_a_barrier))
    assert set(in_xla(fused, X, W, BIAS, size=X.size)) == {"optimization_barrier"}
    assert_like_float64(run(fused, X, W, BIAS), step(across_a_barrier), X, W, BIAS, error=2**-18)


def test_a_modulation_fuses_although_its_product_comes_later():
    def modulated(x, condition, w):
        return norm(x) * (1 + dot(condition, w)[:, None])

    args = X, X[:, 0], W
    assert not in_xla(ck.fuse(modulated), *args, size=X.size)
    assert_like_float64(run(step(ck.fuse(modulated)), *args), step(modulated), *args, error=2**-18)


def test_transposed_weights_are_read_in_place():
    def tied(x, table):
        return jnp.tanh(dot(x, table.T))

    assert not in_xla(step(ck.fuse(tied)), X, W[:24], size=W[:24].size)
    assert_like_float64(run(step(ck.fuse(tied)), X, W[:24]), step(tied), X, W[:24], error=2**-18)


def heads(x, wq, wk, wv, bq, bv):
    def dense(w):
        return lax.dot_general(x, w, (((2,), (0,)), ((), ())), precision="highest")

    return dense(wq) + bq, dense(wk), bv + dense(wv)


@pytest.mark.parametrize(("rows", "calls"), [(16, 3), (2**14, 1)])
def test_many_rows_join_the_projections_of_one_input(rows, calls):
    shapes = (2, rows // 2, 8), (8, 2, 4), (8, 1, 4), (8, 1, 4), (2, 4), (1, 4)
    args = [random_array(shape, seed=k) for k, shape in enumerate(shapes)]
    fused = ck.fuse(heads)
    assert len(custom_calls(fused, *args)) == calls
    if calls == 1:
        assert_like_float64(run(step(fused), *args), step(heads), *args, error=2**-16)


def gemms_under_auto(fn, width, *more):
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((8192, 768), (768, width))]
    with ck.backend("auto", arch="sm_90"):
        return str(jax.make_jaxpr(ck.fuse(fn))(*args, *more)).count("ck_gemm")


def test_auto_stores_float32_only_in_place_of_float32():
    stream = jax.ShapeDtypeStruct((8192, 3072), jnp.float32)
    assert gemms_under_auto(lambda x, w: jnp.tanh((x @ w).astype(jnp.float32)), 3072) == 0
    assert gemms_under_auto(lambda x, w, stream: stream + x @ w, 3072, stream) == 1


def test_a_division_by_a_constant_is_a_multiplication():
    def scaled(x, w):
        return x @ w / jnp.sqrt(9).astype(x.dtype)

    args = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    with plan_choice.watching() as calls:
        result = run(ck.fuse(scaled), *args, calls=1)
    nodes = calls[-1].operation.spec.epilogue.nodes
    assert [node.op for node in nodes].count("mul") == 1
    assert_like_float64(result, scaled, *args, error=2**-7)


def test_odd_logits_are_padded_for_all_three_products():
    def loss(x, table):
        logits = x @ table.astype(x.dtype).T
        return jax.nn.logsumexp(logits.astype(jnp.float32), -1)

    args = random_array((4096, 8)).astype(jnp.bfloat16), random_array((43, 8), seed=1, scale=0.3)
    with ck.backend("kernel", arch="sm_90"):
        lines = str(jax.make_jaxpr(step(ck.fuse(loss)))(*args)).splitlines()
    products = [line for line in lines if "= ck_gemm" in line]
    assert len(products) == 3
    assert not any("43" in line for line in products)
    assert_like_float64(run(step(ck.fuse(loss)), *args), step(loss), *args, error=2**-6)


def test_a_branch_and_its_normalized_shortcut_are_one_kernel_each_way():
    def batch_norm(x):
        return jax.nn.standardize(x, (0, 2), algorithm="stable")

    def block(x, w, v):
        h = batch_norm(lax.conv(x, w, (1,), "SAME", "highest"))
        return jax.nn.relu(h + batch_norm(lax.conv(x, v, (1,), "SAME", "highest")))

    args = X, random_array((8, 16, 3), seed=1), random_array((8, 16, 1), seed=2)
    fused = step(ck.fuse(block))
    assert custom_calls(fused, *args).count("ck_jax_norm") == 2
    assert_like_float64(run(fused, *args), step(block), *args, error=2**-14)


def test_queries_and_keys_share_the_tables_that_each_computes():
    def rotated(y, base):
        angles = jnp.arange(16.0)[:, None] * base ** -jnp.linspace(0, 1, 32)
        return y * jnp.cos(angles)

    def fn(x, w):
        y = dot(x, w)
        return rotated(y, 10.0), rotated(jnp.tanh(y), 10.0), rotated(-y, 100.0)

    with plan_choice.watching() as calls:
        results = run(ck.fuse(fn), X, W, calls=1)
    assert [node.op for node in calls[-1].operation.spec.epilogue.nodes].count("cos") == 2
    assert_like_float64(results, fn, X, W, error=2**-16)


@pytest.mark.parametrize(("rows", "calls"), [(16, 4), (2**14, 2)])
def test_layers_that_each_cast_their_input_store_it_once_and_add_its_gradient_wide(rows, calls):
    def layers(x, *weights):
        return [x.astype(jnp.bfloat16) @ w for w in weights]

    x = jax.ShapeDtypeStruct((rows, 8), jnp.float32)
    weights = [jnp.eye(8, dtype=jnp.bfloat16) * scale for scale in (1, 2**-9, -1)]
    fused = ck.fuse(lambda x, *weights: layers(norm(x), *weights))
    with plan_choice.watching() as lowered:
        assert len(custom_calls(fused, x, *weights)) == calls
    assert {len(call.results) for call in lowered if call.operation.name == "norm"} == {1}

    def total(x):
        return sum(y.astype("f4").sum() for y in ck.fuse(layers)(x, *weights))

    with references_for_kernels():
        assert (jax.jit(jax.grad(total))(jnp.ones(x.shape)) == 2**-9).all()


@pytest.mark.parametrize(("dtype", "count"), [("float32", 1), ("bfloat16", 0)])
def test_auto_leaves_16_bit_norms_to_xla_on_the_cpu(dtype, count):
    x = jax.ShapeDtypeStruct((512, 256), dtype)
    with jax.default_device(jax.devices("cpu")[0]), ck.backend("auto", arch="cpu"):
        assert str(jax.make_jaxpr(ck.fuse(norm))(x)).count("ck_norm[") == count


def test_a_rotation_s_tables_may_serve_a_norm_and_then_a_product():
    def rotated(y):
        angles = jnp.arange(16.0)[:, None, None] * jnp.arange(8.0) / 16
        first, second = jnp.split(y, 2, -1)
        return y * jnp.cos(angles) + jnp.concatenate([-second, first], -1) * jnp.sin(angles)

    def layers(x, wq, wk):
        q, k = (dot(x, w).reshape(4, 16, 4, 8) for w in (wq, wk))
        return rotated(norm(q)), rotated(k)

    with references_for_kernels():
        actual = jax.jit(step(ck.fuse(layers)))(X, W, W.T)
    assert_like_float64(actual, step(layers), X, W, W.T, error=2**-16)
