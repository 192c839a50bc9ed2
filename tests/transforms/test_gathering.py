"""Shardings over Explicit axes that a kernel cannot take as they are."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from meshes import (
    EXPLICIT,
    assert_like_plain_jax,
    collectives,
    partitioned,
    placed,
    using_mesh,
    with_gradient,
)
from op_table import assert_trees_agree, normalized
from support import assert_close, f64, random_array

import ck_jax as ck


@pytest.fixture(autouse=True)
def mesh(cpu_devices):
    with using_mesh(EXPLICIT, cpu_devices), jax.default_matmul_precision("highest"):
        yield


def arrays(specs, *shapes):
    return placed([random_array(shape, seed=k) for k, shape in enumerate(shapes)], specs)


def test_vmap_gathers_weights_that_are_sharded_as_its_batch_is():
    def linear(matmul):
        return lambda x, w: jax.vmap(lambda row: matmul(row, w))(x)

    args = arrays([P("x"), P("x")], (4, 8), (8, 12))
    assert_like_plain_jax(linear(ck.gemm), linear(jnp.matmul), args)


def test_weights_stay_sharded_along_k_if_the_rows_are_not():
    a, b = arrays([P(), P("x")], (4, 8), (8, 12))
    compiled = jax.jit(ck.gemm).lower(a, b).compile()
    assert collectives(compiled) == {"all-reduce": 1}
    assert_close(compiled(a, b), f64(a) @ f64(b))


def test_a_gradient_that_is_summed_over_the_mesh_axis_that_also_splits_it():
    args = arrays([P("x"), P("x")], (2, 8, 4), (8, 12))
    assert_like_plain_jax(partial(ck.gemm, transpose_a=True), lambda a, b: a.mT @ b, args)


def test_gamma_is_gathered_over_an_axis_that_splits_the_rows():
    x, gamma = arrays([P("x"), P("x")], (4, 8), (8,))
    dgamma = jax.grad(lambda g: ck.rms_norm(x, g, eps=0.0).sum())(gamma)
    assert dgamma.sharding == gamma.sharding
    assert_close(dgamma, (f64(x) / np.sqrt((f64(x) ** 2).mean(-1, keepdims=True))).sum(0))


@pytest.mark.parametrize(("length", "block"), [(48, 16), (56, 16), (64, 16), (32, 64)])
def test_blocks_are_gathered_only_if_they_straddle_shards(length, block):
    (x,) = arrays([P("x", "y")], (4, length))
    compiled = jax.jit(partial(ck.quantize, dtype="int8", block=block)).lower(x).compile()
    q = compiled(x)
    assert q.values.sharding == x.sharding
    assert bool(collectives(compiled)) == (length != 64)
    scale = np.maximum.reduceat(abs(f64(x)), np.arange(0, length, block), 1) / 127
    assert_close(q.scale, scale)
    spread = scale[:, np.arange(length) // block]
    assert_close(q.dequantize(), np.rint(f64(x) / spread) * spread)


@pytest.mark.parametrize(
    ("groups", "specs"),
    [
        (4, [P("x", None, "y"), P(), P("y")]),
        (4, [P(), P(), P("y")]),
        (4, [P("x"), P("x", None, "y"), P()]),
        (3, [P("x", None, "y"), P(), P("y")]),
    ],
    ids=["channels", "only gamma", "a broadcast input", "groups that straddle shards"],
)
def test_group_norm_and_its_gradients(groups, specs):
    def ours(x, r, gamma):
        return ck.group_norm((x, r), groups, gamma, gamma)

    def plain(x, r, gamma):
        grouped = (x + r).reshape(4, 8, groups, -1)
        return normalized(grouped, (1, 3), 1e-5).reshape(x.shape) * gamma + gamma

    args = arrays(specs, (4, 8, 24), (4, 1, 24), (24,))
    actual = jax.jit(with_gradient(ours))(*args)
    assert [jax.typeof(dx) for dx in actual[1]] == [jax.typeof(x) for x in args]
    with jax.set_mesh(None), jax.enable_x64():
        expected = jax.device_get(jax.jit(with_gradient(plain))(*f64(args)))
    assert_trees_agree(actual, jax.tree.map(np.float32, expected))


def test_a_constant_divisor_under_vmap_over_a_sharded_axis():
    (x,) = arrays([P("x")], (4,))
    with ck.backend("auto"):
        assert_close(jax.vmap(lambda x: ck.unary_divide(x, 3))(x), f64(x) / 3)


def test_out_sharding_holds_although_the_scales_are_sharded():
    a, values, scale = random_array((4, 8)), random_array((8, 12), "int8"), random_array((1, 12))
    q = ck.Quantized(*placed([values, scale], [P(None, "y")] * 2))
    y = ck.gemm(a, q, out_sharding=P("y"))
    assert jax.typeof(y).sharding.spec == P("y", None)
    b = f64(values) * scale
    assert_close(y, a @ b, magnitude=abs(a) @ abs(b))


@pytest.mark.parametrize(
    ("k", "specs", "moved"),
    [
        (128, [P("x"), P("x"), P("x")], {("all-gather", "s8"), ("all-gather", "f32")}),
        (128, [P(None, "y"), P("y"), P("y")], {("all-reduce", "f32")}),
        (128, [P("x"), P("x", "y"), P("y", "x")], None),
        (96, [P(None, "y"), P("y"), P()], {("all-gather", "s8"), ("all-gather", "f32")}),
    ],
    ids=["fsdp", "row parallel", "scales sharded otherwise", "a block across two shards"],
)
def test_scales_along_a_sharded_k_stay_in_the_kernel(k, specs, moved):
    def ours(a, values, scale):
        weights = ck.Quantized(values, scale, block=(32, 1))
        return ck.gemm(a, weights, out_sharding=P(specs[0][0]))

    a, values = random_array((8, k)), random_array((k, 8), "int8")
    scale, cotangent = random_array((k // 32, 8), seed=1), random_array((8, 8), seed=2)
    args, b = placed([a, values, scale], specs), f64(values) * f64(scale).repeat(32, 0)
    compiled, transfers = partitioned(ours, *args)
    assert moved is None or {(t.kind, t.dtype) for t in transfers} == moved
    assert_close(compiled(*args), a @ b, magnitude=abs(a) @ abs(b))
    da = jax.jit(jax.grad(lambda *xs: (ours(*xs) * cotangent).sum()))(*args)
    assert_close(da, cotangent @ b.T, magnitude=abs(cotangent) @ abs(b.T))
