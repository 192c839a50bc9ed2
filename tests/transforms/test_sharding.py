"""Kernels on four devices: Explicit axes, Auto axes and `shard_map`, against plain JAX."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import (
    AUTO,
    EXPLICIT,
    MIXED,
    assert_like_plain_jax,
    kernel_operands,
    placed,
    using_mesh,
)
from op_table import OPS, N, assert_trees_agree, gradient, normalized
from support import assert_same_bits, launches, random_array, run

import ck_jax as ck

MODES = {"explicit": EXPLICIT, "auto": AUTO, "mixed": MIXED}
ROWS = P(("x", "y"))


@pytest.fixture
def mesh(cpu_devices, request):
    with using_mesh(MODES[getattr(request, "param", "explicit")], cpu_devices):
        yield jax.sharding.get_mesh()


def on_meshes(*modes):
    return pytest.mark.parametrize("mesh", modes, indirect=True)


def specs_of(op, data, weights=None):
    return (*[data] * len(op.data), *(weights if weights and s else P() for s in op.weights))


@on_meshes("explicit", "auto")
@pytest.mark.parametrize(
    "name", ["layer_norm", "group_norm", "elementwise", "image_to_column", "mlp", "conv"]
)
def test_each_device_runs_the_kernels_on_its_own_rows(mesh, name):
    op = OPS[name]
    args = placed(op.arrays(), specs_of(op, P("x", "y")))
    compiled = assert_like_plain_jax(op.ours, op.plain, args)
    assert math.prod(kernel_operands(compiled)[0]) == args[0].size // 4


@pytest.mark.parametrize("name", ["layer_norm", "elementwise", "column_to_image", "gemm", "conv"])
def test_shard_map_with_varying_axes_checked(mesh, name):
    op = OPS[name]
    specs = specs_of(op, P("x", "y"))
    mapped = partial(jax.shard_map, in_specs=specs, out_specs=P("x", "y"))
    assert_like_plain_jax(mapped(op.ours), mapped(op.plain), placed(op.arrays(), specs))


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("explicit", {"check_vma": False}),
        ("auto", {"axis_names": {"x"}}),
        ("explicit", {"axis_names": {"x"}}),
    ],
    indirect=["mesh"],
)
def test_shard_map_unchecked_or_over_some_axes(mesh, options):
    op = OPS["layer_norm"]
    mapped = partial(jax.shard_map, in_specs=specs_of(op, P("x")), out_specs=P("x"), **options)
    args = placed(op.arrays(), specs_of(op, P("x", "y") if "axis_names" in options else P("x")))
    assert_like_plain_jax(mapped(op.ours), mapped(op.plain), args)


def test_a_result_varies_only_where_its_own_inputs_do(mesh):
    def ours(x, gamma):
        return ck.rms_norm(x, gamma, return_stats=True)[1].inv_std, ck.rms_norm(x, gamma)

    def plain(x, gamma):
        return jax.lax.rsqrt((x * x).mean(-1) + 1e-6), normalized(x, -1, 1e-6, False) * gamma

    specs = (P("x"), P("y"))
    mapped = partial(jax.shard_map, in_specs=specs, out_specs=(P("x"), P("x", "y")))
    args = placed([random_array((N, N)), random_array((2 * N,), seed=1)], specs)
    assert_like_plain_jax(mapped(ours), mapped(plain), args)


def test_a_collective_in_an_epilogue_runs_beside_the_kernel(mesh):
    def epilogue(y):
        return jax.lax.psum(jnp.tanh(y), "y") * jax.lax.axis_index("x")

    mapped = partial(jax.shard_map, in_specs=P("x", "y"), out_specs=P("x"))
    ours = mapped(partial(ck.layer_norm, epilogue=epilogue))
    plain = mapped(lambda x: epilogue(normalized(x, -1, 1e-5)))
    args = placed([random_array((N, N, N))], [P("x", "y")])
    with pytest.raises(ck.UnsupportedError, match="psum"):
        ours(*args)
    with ck.backend("auto"):
        assert_trees_agree(*(jax.jit(gradient(f))(*args) for f in (ours, plain)))


@on_meshes("mixed")
def test_explicit_and_auto_axes_together(mesh):
    op = OPS["group_norm"]
    assert_like_plain_jax(op.ours, op.plain, placed(op.arrays(), specs_of(op, P("x", "y"))))


@on_meshes("explicit", "auto")
def test_sharded_weights_are_gathered_and_their_gradients_stay_sharded(mesh):
    op = OPS["layer_norm"]

    def gathering(fn):
        move = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        return lambda x, r, *weights: fn(x, r, *move(weights, P()))

    args = placed(op.arrays(), specs_of(op, P("x"), P("x")))
    assert_like_plain_jax(gathering(op.ours), gathering(op.plain), args)


@on_meshes("explicit", "auto")
@pytest.mark.parametrize("name", ["layer_norm", "image_to_column"])
def test_a_sharded_normalized_or_channel_axis_gives_the_right_values(mesh, name):
    op = OPS[name]
    last = P("x", *[None] * len(op.data[0]), "y")
    plain = jax.sharding.auto_axes(op.plain, out_sharding=P("x")) if not op.weights else op.plain
    plain = plain if mesh.explicit_axes else op.plain
    args = placed(op.arrays(), specs_of(op, last, P("y")))
    assert_like_plain_jax(op.ours, plain, args, may_gather=True)


@pytest.mark.parametrize(
    ("mesh", "name", "batch", "sequence"),
    [
        ("auto", "layer_norm", 7, 3),
        ("mixed", "layer_norm", 7, 3),
        ("mixed", "layer_norm", 1, 5),
        ("auto", "elementwise", 5, 1),
        ("auto", "gemm", 6, 3),
    ],
    indirect=["mesh"],
)
def test_rows_that_do_not_divide(mesh, name, batch, sequence):
    op = OPS[name]

    def constrained(fn):
        spec = P(mesh.auto_axes) if batch > 1 else P(None, mesh.auto_axes)
        return lambda x, *rest: fn(jax.lax.with_sharding_constraint(x, spec), *rest)

    args = op.arrays(batch, sequence)
    assert_like_plain_jax(constrained(op.ours), constrained(op.plain), args, may_gather=True)


@on_meshes("auto")
def test_scratch_memory_is_split_with_the_rows(mesh):
    a, b = placed([random_array((N, 512)), random_array((512, N), seed=1)], [ROWS, P()])
    ours = partial(ck.gemm, split_k=2, precision="highest")
    assert_like_plain_jax(ours, partial(jnp.matmul, precision="highest"), [a, b])


@on_meshes("mixed")
def test_partial_sums_of_many_rows_are_split_with_them(mesh):
    args = placed([random_array((2, 4400, N)), random_array((N,), seed=1)], [P("x", "y"), P()])
    assert len(launches(gradient(ck.layer_norm), *args)) > 2
    assert_like_plain_jax(ck.layer_norm, lambda x, g: normalized(x, -1, 1e-5) * g, args)


@on_meshes("auto")
def test_other_gemms_over_auto_axes(mesh):
    def products(a, c, weights):
        times = partial(ck.gemm, precision="highest")
        return times(a, weights, add_to=c), times(a, c, transpose_a=True, epilogue=jnp.tanh)

    a, c = placed([random_array((N, 64)), random_array((N, N), seed=1)], [ROWS, ROWS])
    weights = ck.Quantized(random_array((64, N), "int8"), random_array((2, N)), block=(32, 1))
    actual = run(products, a, c, weights, calls=2)
    with ck.backend("xla"):
        assert_trees_agree(actual, jax.jit(products)(a, c, weights))


@on_meshes("explicit", "auto")
def test_a_replicated_weight_s_gradient_is_counted_once(mesh):
    x, gamma = placed([np.ones((4, N), np.float32), np.ones(N, np.float32)], [P("x"), P()])
    dgamma = jax.grad(lambda g: ck.rms_norm(x, g, eps=0.0).sum())(gamma)
    assert_same_bits(dgamma, np.full(N, 4, np.float32))


@on_meshes("explicit", "auto")
def test_a_narrow_gradient_is_rounded_after_the_sum_over_devices(mesh):
    """Each half of the rows gives 257 or -256, and bfloat16 cannot hold the first."""
    cotangent = np.repeat(np.float32([256, 1, -256, 0]), N).reshape(4, N)
    x, cotangent, beta = placed(
        [random_array((4, N)), cotangent, np.zeros(N, jnp.bfloat16)], [P("x"), P("x"), P()]
    )
    pull = jax.jit(lambda x, b, c: jax.vjp(lambda b: ck.layer_norm(x, beta=b), b)[1](c)[0])
    assert_same_bits(pull(x, beta, cotangent), np.ones(N, jnp.bfloat16))


@on_meshes("explicit", "auto")
@pytest.mark.parametrize("name", ["rms_norm", "gemm"])
def test_per_example_gradients_over_a_sharded_axis(mesh, name):
    op = OPS[name]
    in_axes = (0, *[None] * len(op.weights))
    args = placed(op.arrays(), specs_of(op, ROWS))
    options = {"spmd_axis_name": ("x", "y")} if mesh.auto_axes else {}
    assert_like_plain_jax(
        op.ours, op.plain, args, transform=lambda f: jax.vmap(gradient(f), in_axes, **options)
    )


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("name", ["rms_norm", "gemm"])
def test_second_derivatives(mesh, name, manual):
    op = OPS[name]
    specs = specs_of(op, P("x", "y"))

    def hessian_vector_product(fn):
        fn = jax.shard_map(fn, in_specs=specs, out_specs=specs[0]) if manual else fn
        return lambda *xs: jax.jvp(gradient(fn), xs, xs)

    args = placed(op.arrays(), specs)
    assert_like_plain_jax(op.ours, op.plain, args, transform=hessian_vector_product)


def test_reduced_and_unreduced_axes_are_left_to_xla(mesh):
    (w,) = placed([random_array((N, N))], [P(reduced={"x"})])
    ours = partial(ck.elementwise, jnp.negative)
    with pytest.raises(ck.UnsupportedError, match="unreduced"):
        ours(w)
    with ck.backend("auto"):
        types = [jax.typeof(f(w)) for f in (ours, jnp.negative)]
    assert types[0] == types[1]


@on_meshes("explicit", "auto")
def test_quantize(mesh):
    x = random_array((N, 64))
    fn = jax.jit(lambda x: ck.rms_norm(x, epilogue=partial(ck.quantize, dtype="int8", block=32)))
    sharded = fn(*placed([x], [ROWS]))
    assert sharded.values.sharding.is_equivalent_to(NamedSharding(mesh, ROWS), 2)
    assert_trees_agree(sharded, fn(x))


@pytest.mark.parametrize("mode", ["explicit", "auto"])
@pytest.mark.parametrize("name", ["layer_norm", "gemm"])
def test_sharded_arrays_with_no_current_mesh(cpu_devices, mode, name):
    op = OPS[name]
    mesh = jax.make_mesh((2, 2), ("x", "y"), MODES[mode], devices=cpu_devices)
    args = placed(op.arrays(), specs_of(op, ROWS), mesh)
    assert_trees_agree(op.ours(*args), op.plain(*op.arrays()))
    assert_like_plain_jax(op.ours, op.plain, args)


@pytest.mark.parametrize(
    ("mesh", "fn", "is_kernel"),
    [
        ("auto", lambda x, w: ck.rms_norm(x, w), True),
        ("mixed", lambda x, w: ck.elementwise(jnp.add, x, w), False),  # w would be as large as x
        ("auto", lambda x, _: ck.rms_norm(x, axis=0), False),  # the columns would be gathered
    ],
    indirect=["mesh"],
)
def test_auto_leaves_to_xla_what_xla_partitions_better(mesh, fn, is_kernel):
    x = jax.ShapeDtypeStruct((4096, 512), jnp.float32, sharding=NamedSharding(mesh, ROWS))
    with ck.backend("auto"):
        report = ck.explain(fn, x, np.ones(512, np.float32))
    assert bool(report.kernels) == is_kernel
    assert ("XLA partitions it better" in str(report)) != is_kernel
