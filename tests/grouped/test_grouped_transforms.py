"""Grouped products under JAX's transformations, and under `ck.fuse`."""

import expert_oracle as plain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_oracle import arrays, assert_agrees, choices, on_gpu, step, swiglu, without_compiling
from jax import lax
from support import assert_close, assert_same_bits, run
from support.float64 import in_float64

import ck_jax as ck

T, D, H, E = 8, 8, 16, 3
SIZES = np.array([[3, 0, 4], [1, 6, 1]], np.int32)
EXPERTS = choices((2, T, 2), E)
SHAPES = ((T, D), (E, D, H), (E, H, D), (T, 2))


@pytest.fixture(params=["references", on_gpu("kernels")])
def calls(request):
    """What `assert_agrees` is to expect."""
    if request.param == "kernels":
        yield None
    else:
        with without_compiling():
            yield 0


def layer(moe, x, w_in, w_out, gates, experts=EXPERTS[0]):
    return moe(x, w_in, w_out, experts, gates, activation=jnp.tanh)


def both(transformed):
    return (transformed(lambda *xs, moe=moe: layer(moe, *xs)) for moe in (ck.moe, plain.moe))


@pytest.mark.parametrize("axes", [(None, None, 0), (0, 0, None)])
def test_vmap_of_grouped_gemm(axes, calls):
    def own(x, axis, i):
        return x[0 if axis is None else i]

    def ours(*xs):
        given = [own(x, axis, slice(None)) for x, axis in zip((*xs, SIZES), axes, strict=True)]
        return jax.vmap(ck.grouped_gemm, axes)(*given)

    def theirs(*xs):
        return jnp.stack([plain.grouped(*map(own, (*xs, SIZES), axes, [i] * 3)) for i in (0, 1)])

    assert_agrees(step(ours), step(theirs), *arrays((2, T, D), (2, E, D, H)), calls=calls)


def test_vmap_of_moe_over_tokens(calls):
    def ours(x, w_in, w_out, gates):
        return jax.vmap(lambda *xs: layer(ck.moe, xs[0], w_in, w_out, *xs[1:]))(x, gates, EXPERTS)

    args = arrays((2, T, D), *SHAPES[1:3], (2, T, 2))
    assert_agrees(step(ours), step(lambda *xs: layer(plain.moe, *xs, EXPERTS)), *args, calls=calls)


def test_forward_over_reverse_and_reverse_over_reverse(calls):
    def second_order(fn):
        def gradient(*xs):
            return jax.grad(lambda *xs: (fn(*xs) ** 2).sum(), (0, 1))(*xs)

        def both_ways(*xs):
            backward = jax.grad(lambda *xs: sum((g**2).sum() for g in gradient(*xs)), (0, 1, 2))
            return jax.jvp(gradient, xs, xs)[1], backward(*xs)

        return both_ways

    assert_agrees(*both(second_order), *arrays(*SHAPES), calls=calls, error=1e-5)


def test_stacked_layers_under_scan_and_checkpoint(calls):
    def model(fn):
        def stacked(x, w_in, w_out, gates):
            body = jax.checkpoint(
                lambda x, w: (x + fn(x, *w, gates), None), policy=ck.gemms_saveable
            )
            return lax.scan(body, x, (w_in, w_out))[0]

        return step(stacked)

    ours, _ = both(model)
    theirs = step(
        lambda x, a, b, g: (
            (h := x + layer(plain.moe, x, a[0], b[0], g)) + layer(plain.moe, h, a[1], b[1], g)
        )
    )
    assert_agrees(ours, theirs, *arrays((T, D), (2, E, D, H), (2, E, H, D), (T, 2)), calls=calls)


def test_an_export_takes_any_number_of_tokens():
    x, w_in, w_out, gates = arrays(*SHAPES)
    (count,) = jax.export.symbolic_shape("t")
    types = [jax.ShapeDtypeStruct((count, y.shape[1]), y.dtype) for y in (x, gates, EXPERTS[0])]
    fn = jax.jit(lambda x, *routing: layer(ck.moe, x, w_in, w_out, *routing))
    with jax.default_matmul_precision("highest"):
        exported = jax.export.export(fn, disabled_checks=ck.export_safety_checks())(*types)
    assert exported.mlir_module().count("@ck_jax_gemm") == 2
    for own in (slice(3), slice(T)):
        routing = gates[own], EXPERTS[0, own]
        expected = in_float64(
            lambda *xs, e=routing[1]: layer(plain.moe, *xs, e), x[own], w_in, w_out, gates[own]
        )
        assert_close(exported.call(x[own], *routing), expected, atol=1e-6)


def experts_as_written(take):
    def fn(x, w_gate, w_up, w_out):
        order = jnp.argsort(EXPERTS[0].ravel() % E)
        sizes = jnp.bincount(EXPERTS[0].ravel() % E, length=E)
        rows = take(x, order // 2)
        hidden = swiglu(lax.ragged_dot(rows, w_gate, sizes), lax.ragged_dot(rows, w_up, sizes))
        return lax.ragged_dot(hidden, w_out, sizes)

    return fn


@pytest.mark.parametrize(
    "take",
    [
        lambda x, rows: x[rows + 1],
        lambda x, rows: jnp.take(x, rows + 1, 0, fill_value=2),
        lambda x, rows: jnp.take(x, 2 * rows - 3, 0, mode="clip"),
    ],
    ids=["index", "fill", "clip"],
)
def test_fuse_takes_the_gather_and_the_activation(take, calls):
    fn, args = experts_as_written(take), arrays((T, D), (E, D, H), (E, D, H), (E, H, D))
    fused = ck.fuse(fn)
    with ck.backend("kernel"):
        kernels = [row.fused for row in ck.explain(fused, *args).rows if row.op == "grouped_gemm"]
        assert kernels == ["pair, gather, logistic, mul*2", ""]
        with jax.default_matmul_precision("highest"):
            actual = run(step(fused), *args, calls=calls)
            expected = jax.jit(step(fn))(*args)
    jax.tree.map(lambda y, z: assert_close(y, z, ulps=16), actual, expected)


@pytest.mark.parametrize(
    ("a", "b", "sizes", "numbers"),
    [
        ((T, D), (E, H, D), SIZES[0], ((([1], [2]), ([], [])), [0], [0])),
        ((D, T), (D, 2, E, 4), SIZES[0], ((([0], [0]), ([], [])), [1], [2])),
        ((2, T, D), (E, D, H), SIZES, ((([2], [1]), ([], [])), [1], [0])),
        ((2, T, D), (2, E, D, H), SIZES, ((([2], [2]), ([0], [0])), [1], [1])),
        ((T, D), (T, H), SIZES[0], ((([0], [0]), ([], [])), [0], [])),
        ((2, D, T), (T, 2, H), SIZES, ((([2], [0]), ([0], [1])), [2], [])),
    ],
)
def test_fuse_takes_ragged_dot_general(a, b, sizes, numbers, calls):
    def fn(a, b):
        return lax.ragged_dot_general(
            a, b, sizes, lax.RaggedDotDimensionNumbers(*numbers), "highest"
        )

    args = arrays(a, b)
    with ck.backend("kernel"):
        assert "ck_gemm" in str(jax.make_jaxpr(ck.fuse(fn))(*args))
        actual = run(ck.fuse(fn), *args, calls=calls)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(actual, jax.jit(fn)(*args))


@pytest.mark.gpu
def test_new_sizes_reach_a_captured_graph():
    a, b = arrays((512, 128), (E, 128, 256), dtype="bfloat16")
    options = {"xla_gpu_graph_min_graph_size": 1}
    program = jax.jit(ck.grouped_gemm).lower(a, b, SIZES[0]).compile(options)
    for sizes in ([100, 300, 112], [0, 1, 7], [512, 0, 0], [100, 300, 112]):
        sizes = np.array(sizes, np.int32)
        assert_same_bits(program(a, b, sizes), ck.grouped_gemm(a, b, sizes))
