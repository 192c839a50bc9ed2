"""What a bfloat16 MLP with float32 weights sends between devices, beside plain JAX's."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from meshes import AUTO, EXPLICIT, assert_no_more, kernel_operands, partitioned, placed, using_mesh
from support import assert_same_bits, random_array
from support.float64 import assert_like_float64

import ck_jax as ck

BF16 = jnp.bfloat16
BATCH, SEQUENCE, WIDTH, HIDDEN = 4, 8, 16, 48
BOTH = ("x", "y")


class Layout(NamedTuple):
    stream: P  # of the input and the result
    w_in: P
    w_out: P
    hidden: P


LAYOUTS = {
    "data": Layout(P("x", "y"), P(), P(), P("x", "y")),
    "fsdp": Layout(P(BOTH), P(BOTH), P(None, BOTH), P(BOTH)),
    "tensor": Layout(P(), P(None, BOTH), P(BOTH), P(None, None, BOTH)),
    "fsdp and tensor": Layout(P("x"), P("x", "y"), P("y", "x"), P("x", None, "y")),
    "sequence": Layout(P("x", "y"), P(None, "y"), P("y"), P("x", None, "y")),
}


@pytest.fixture
def mesh(cpu_devices, request):
    with using_mesh({"explicit": EXPLICIT, "auto": AUTO}[request.param], cpu_devices):
        yield jax.sharding.get_mesh()


def on_meshes(*kinds):
    return pytest.mark.parametrize("mesh", kinds, indirect=True)


def product(multiply, a, b, spec):
    """`multiply(a, b)`, sharded as `spec` says on either kind of mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        return multiply(a, b, out_sharding=spec)
    return lax.with_sharding_constraint(multiply(a, b), spec) if mesh.auto_axes else multiply(a, b)


def activation(up, *gate):
    return jnp.tanh(up) * gate[0] if gate else jnp.tanh(up)


def plain_mlp(layout, x, w_out, *w_in):
    def times(a, b, spec):
        return product(jnp.matmul, a, b.astype(a.dtype), spec)

    return x + times(activation(*(times(x, w, layout.hidden) for w in w_in)), w_out, layout.stream)


def two_gemms(layout, x, w_out, *w_in, **options):
    gemm = partial(ck.gemm, dtype=BF16, **options)
    weights = w_in if len(w_in) == 2 else w_in[0]
    hidden = product(partial(gemm, epilogue=activation), x, weights, layout.hidden)
    return product(partial(gemm, add_to=x), hidden, w_out, layout.stream)


def one_mlp(layout, x, w_out, *w_in, **options):
    def mlp(x, w_in, **sharding):
        return ck.mlp(rows, w_in, w_out, activation=activation, add_to=x, **options, **sharding)

    rows, options = x, {"dtype": BF16, **options}
    if jax.sharding.get_abstract_mesh().explicit_axes:  # the hidden layer has no `out_sharding`
        rows = jax.sharding.reshard(x, P(*layout.hidden[:2]))
    return product(mlp, x, w_in if len(w_in) == 2 else w_in[0], layout.stream)


def arguments(layout, gated=False):
    """The input, the weights and the result's cotangent. All hold bfloat16 values."""
    shapes = [(HIDDEN, WIDTH), *[(WIDTH, HIDDEN)] * (1 + gated)]
    weights = [np.float32(random_array(s, BF16, k, scale=0.2)) for k, s in enumerate(shapes)]
    x, cotangent = (random_array((BATCH, SEQUENCE, WIDTH), BF16, seed) for seed in (5, 6))
    specs = [layout.stream, layout.w_out, *[layout.w_in] * (1 + gated), layout.stream]
    return placed([x, *weights, cotangent], specs)


def forward(fn):
    return lambda *args: fn(*args[:-1])


def with_pullback(fn):
    def step(*args):
        y, pull = jax.vjp(fn, *args[:-1])
        return y, pull(args[-1])

    return step


def compile_both(step, ours, plain, args):
    """Returns our program, its transfers, and plain JAX's. Gradients are sharded as the inputs."""

    def held(fn):
        def run(*xs):
            results = step(fn)(*xs)
            if step is forward or jax.sharding.get_abstract_mesh().explicit_axes:
                return results
            shardings = tuple(x.sharding for x in args[:-1])
            return results[0], lax.with_sharding_constraint(results[1], shardings)

        return run

    (compiled, mine), (_, theirs) = (partitioned(held(fn), *args) for fn in (ours, plain))
    return compiled, mine, theirs


def assert_values(compiled, plain, args):
    actual, host = compiled(*args), jax.device_get(args)
    with jax.set_mesh(None):
        assert_like_float64(actual, with_pullback(plain), *host, error=2**-6)


@on_meshes("explicit", "auto")
@pytest.mark.parametrize(
    ("name", "model", "gated", "step"),
    [
        ("data", two_gemms, True, with_pullback),
        # These two layouts have every kind of transfer that the others have.
        *((name, two_gemms, True, with_pullback) for name in ("fsdp and tensor", "sequence")),
        *((name, two_gemms, False, forward) for name in ("fsdp and tensor", "sequence")),
        *((name, one_mlp, False, with_pullback) for name in ("fsdp and tensor", "sequence")),
    ],
)
def test_narrow_sums_move_no_more_than_plain_jax(mesh, name, model, gated, step):
    layout = LAYOUTS[name]
    ours, plain = partial(model, layout, sum_dtype=BF16), partial(plain_mlp, layout)
    args = arguments(layout, gated)
    compiled, mine, theirs = compile_both(step, ours, plain, args)
    assert kernel_operands(compiled)
    assert_no_more(mine, theirs)
    if model is two_gemms and step is with_pullback:
        assert_values(compiled, plain, args)


@on_meshes("explicit", "auto")
@pytest.mark.parametrize("name", ["fsdp and tensor", "sequence"])
def test_by_default_only_the_sums_are_wide(mesh, name):
    layout = LAYOUTS[name]
    ours, plain, args = partial(two_gemms, layout), partial(plain_mlp, layout), arguments(layout)
    compiled, mine, theirs = compile_both(with_pullback, ours, plain, args)
    assert {(t.kind, t.dtype) for t in mine} == {("all-gather", "bf16"), ("all-reduce", "f32")}
    assert_no_more([t._replace(dtype="bf16") for t in mine], theirs)
    assert_values(compiled, plain, args)


@on_meshes("explicit", "auto")
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_narrow_sums_hold_where_xla_multiplies(mesh, backend):
    layout = LAYOUTS["fsdp and tensor"]
    ours, plain = partial(one_mlp, layout, sum_dtype=BF16), partial(plain_mlp, layout)
    args = arguments(layout, gated=True)
    with ck.backend(backend):
        compiled, mine, theirs = compile_both(with_pullback, ours, plain, args)
    assert_no_more(mine, theirs)
    assert_values(compiled, plain, args)


@on_meshes("explicit", "auto")
def test_a_gated_layer_s_input_gradient_takes_one_sum(mesh):
    layout = LAYOUTS["tensor"]
    step = with_pullback(partial(one_mlp, layout))
    _, transfers = partitioned(step, *arguments(layout, gated=True))
    assert transfers == [("all-reduce", "f32", (BATCH, SEQUENCE, WIDTH))] * 2  # one each way


@on_meshes("explicit", "auto")
def test_explain_counts_both_products_of_that_gradient(mesh):
    layout = LAYOUTS["tensor"]
    with ck.backend("auto"):
        report = ck.explain(with_pullback(partial(one_mlp, layout)), *arguments(layout, gated=True))
    assert report.flops == 9 * 2 * BATCH * SEQUENCE * WIDTH * HIDDEN


@on_meshes("explicit")
@pytest.mark.parametrize("name", ["data", "tensor"])
def test_shard_map_moves_no_more_than_plain_jax(mesh, name):
    layout = LAYOUTS[name]

    def mapped(mlp):
        def on_shard(*xs):
            y = mlp(*xs)
            return lax.psum(y, BOTH) if name == "tensor" else y

        specs = layout.stream, layout.w_out, layout.w_in
        return jax.shard_map(on_shard, in_specs=specs, out_specs=layout.stream)

    def ours(x, w_out, w_in):
        return ck.mlp(x, w_in, w_out, activation=activation, dtype=BF16, sum_dtype=BF16)

    def plain(x, w_out, w_in):
        return activation(x @ w_in.astype(x.dtype)) @ w_out.astype(x.dtype)

    args = arguments(layout)
    compiled, mine, theirs = compile_both(with_pullback, mapped(ours), mapped(plain), args)
    assert_no_more(mine, theirs)
    assert_values(compiled, plain, args)


@on_meshes("auto")
def test_the_backward_uses_the_weight_that_the_forward_gathered(mesh):
    x, _, w, _ = arguments(LAYOUTS["fsdp"])
    args = x, w.astype(BF16), x @ w.astype(BF16)
    _, mine, theirs = compile_both(
        with_pullback, partial(ck.gemm, sum_dtype=BF16), jnp.matmul, args
    )
    assert_no_more(mine, theirs)


@on_meshes("explicit")
def test_vmap_rounds_a_weight_before_gathering_it(mesh):
    x, _, w, _ = arguments(LAYOUTS["fsdp"])
    _, transfers = partitioned(lambda x, w: jax.vmap(partial(ck.gemm, b=w, dtype=BF16))(x), x, w)
    assert [(t.kind, t.dtype) for t in transfers] == [("all-gather", "bf16")]


@on_meshes("explicit")
def test_the_backward_saves_a_weight_s_shard_and_not_the_gathered_weight(mesh):
    x, _, w, _ = arguments(LAYOUTS["fsdp"])
    _, pull = jax.vjp(lambda x: ck.gemm(x, w, dtype=BF16), x)
    (saved,) = jax.tree.leaves(pull)
    assert saved.addressable_shards[0].data.size == w.size // 4


@on_meshes("explicit", "auto")
@pytest.mark.parametrize("backend", [None, "auto", "xla"])
@pytest.mark.parametrize("is_jitted", [True, False])
def test_partial_products_are_added_unrounded(mesh, backend, is_jitted):
    """The halves of K give 257 and -256, and bfloat16 cannot hold the first."""
    b = np.repeat(np.float32([256, 1, -256, 0]), 8).reshape(4, 8).astype(BF16)
    a, b = placed([np.ones((8, 4), BF16), b], [P(None, "x"), P("x")])

    def fn(a, b):
        return ck.gemm(a, b, out_sharding=P() if mesh.explicit_axes else None)

    with ck.backend(backend) if backend else jax.default_matmul_precision(None):
        assert_same_bits((jax.jit(fn) if is_jitted else fn)(a, b), np.ones((8, 8), BF16))


@pytest.mark.parametrize("sharded", ["a", "b"])
def test_an_eager_call_adds_unrounded_whichever_operand_is_on_the_mesh(cpu_devices, sharded):
    """The halves of K give 2049 and -2048, and float16 cannot hold the first."""
    ones, terms = np.ones((8, 256), np.float16), np.zeros((8, 256), np.float16)
    terms[:, [0, 1, 128]] = 2048, 1, -2048
    mesh = jax.make_mesh((2, 2), BOTH, AUTO, devices=cpu_devices)
    (terms,) = placed([terms], [P(None, "x")], mesh)
    factors = (terms, ones) if sharded == "a" else (ones, terms)
    with ck.backend("auto"):
        product = ck.gemm(*factors, transpose_b=True, epilogue=lambda acc: acc)
    assert_same_bits(product, np.ones((8, 8), np.float16))


@on_meshes("explicit")
def test_float16_sums_do_not_overflow_before_a_scale(mesh):
    """Every partial product of the unscaled values, forward or backward, is beyond float16."""
    x, w = placed([np.full((8, 64), 64, "float16")] * 2, [P(None, "x")] * 2)
    (values,) = placed([np.full((64, 8), 127, "int8")], [P("x")])
    gemm = partial(ck.gemm, sum_dtype="float16", out_sharding=P())
    y = gemm(x, ck.Quantized(values, np.float32(2**-10)))
    assert_same_bits(y, np.full((8, 8), 508, "float16"))

    def scaled(a):
        return gemm(a, w, epilogue=lambda acc: acc * 2**-10, out_sharding=P(None, "x"))

    (da,) = jax.vjp(scaled, jnp.zeros((8, 8), "float16"))[1](x)
    assert_same_bits(da, np.full((8, 8), 256, "float16"))


def test_sum_dtype_changes_nothing_on_one_device():
    a, b = random_array((8, 64), BF16), random_array((64, 8), BF16, 1)
    gemm = partial(ck.gemm, a, b, out_dtype="float32")
    assert_same_bits(gemm(sum_dtype=BF16), gemm())


@pytest.mark.parametrize("sum_dtype", ["int32", "float8_e4m3fn", "narrow"])
def test_sum_dtype_must_be_a_wide_enough_float(sum_dtype):
    with pytest.raises(TypeError, match=r"sum_dtype is .*; give a float"):
        ck.gemm(np.ones((2, 2), BF16), np.ones((2, 2), BF16), sum_dtype=sum_dtype)
