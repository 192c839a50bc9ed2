"""GEMM kernels on Auto mesh axes: their values, their shards, and what stays with XLA."""

import re
from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from auto_cases import CALLS, TRANSFORMATIONS, random_case, with_nan_padding
from jax import lax
from jax.experimental import serialize_executable
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import (
    AUTO,
    MIXED,
    collectives,
    kernel_operands,
    partitioned,
    placed,
    using_mesh,
    with_gradient,
)
from op_table import UNOPTIMIZED, gated, gradient
from support import assert_close, assert_same_bits, f64, random_array
from support.float64 import assert_like_float64

import ck_jax as ck
from ck_jax import _backend
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._rules import plan_choice
from ck_jax._rules.auto_axes import device_program

BOTH = ("x", "y")


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def mesh(cpu_devices):
    with using_mesh(AUTO, cpu_devices):
        yield jax.sharding.get_mesh()


def compiled_for(fn, *args):
    return jax.jit(lambda *xs: fn(*xs)).lower(*args).compile(UNOPTIMIZED)


def assert_right(actual, plain, *args):
    actual, args = jax.device_get((actual, args))
    with jax.set_mesh(None):
        assert_like_float64(actual, plain, *args, error=2e-6)


def arrays(*shapes):
    return [random_array(shape, seed=k, scale=0.5) for k, shape in enumerate(shapes)]


def layer(a, b, bias):
    return ck.gemm(a, b, epilogue=lambda acc: jnp.cos(acc + bias))


def plain_layer(a, b, bias):
    return jnp.cos(a @ b + bias)


def assert_random_case(kind, seed):
    case = random_case(kind, seed)
    print(case.text)
    compiled = compiled_for(case.ours, np.float32(0), *case.arrays)
    assert_right(compiled(np.float32(0), *case.arrays), case.plain, *case.arrays)
    return compiled


@pytest.mark.parametrize(
    ("kind", "transformation"), [*((kind, "grad") for kind in CALLS), (CALLS[0], "grad of vmap")]
)
def test_random_kernels_give_the_values_of_float64(mesh, kind, transformation):
    seed = 100 * len(TRANSFORMATIONS) + TRANSFORMATIONS.index(transformation)
    assert kernel_operands(assert_random_case(kind, seed))


@pytest.mark.parametrize("seed", range(len(TRANSFORMATIONS)))
def test_random_divisions_give_the_values_of_float64(mesh, seed):
    """Under `auto`, such small shards run in XLA, and are divided and added in the same way."""
    with ck.backend("auto"):
        assert_random_case(CALLS[seed % len(CALLS)], seed)


# The specs of a, b and the result, and the shapes of the first operands of a device's kernels.
@pytest.mark.parametrize(
    ("specs", "shards"),
    [
        ((P("x", "y"), P(), P("x", "y")), [(2, 4, 16)]),
        ((P(BOTH), P(BOTH), P(BOTH)), [(1, 8, 16)]),
        ((P("x"), P(None, "y"), P("x", None, "y")), [(2, 8, 16)]),
        ((P("x", None, "y"), P("y"), P("x")), [(2, 8, 8), (2, 8, 12)]),
        ((P("x", None, "y"), P("y"), P("x", "y")), [(2, 8, 8), (2, 4, 12)]),
    ],
    ids=["data", "fsdp", "column parallel", "row parallel", "sequence parallel"],
)
def test_each_device_runs_kernels_on_its_own_shard(mesh, specs, shards):
    def held(fn):
        return lambda *xs: lax.with_sharding_constraint(fn(*xs), specs[2])

    args = placed(arrays((4, 8, 16), (16, 12), (12,)), [*specs[:2], P()])
    ours, plain = (compiled_for(held(fn), *args) for fn in (layer, plain_layer))
    assert kernel_operands(ours) == shards
    assert collectives(ours) == collectives(plain)
    assert_right(ours(*args), plain_layer, *args)


def test_the_padding_of_these_tests_holds_nan(mesh, monkeypatch):
    def uneven_k(zero):
        a, b = (with_nan_padding(jnp.ones((3, 3)), s, zero) for s in (P(None, "x"), P("x")))
        return ck.gemm(a, b)

    monkeypatch.setattr(device_program, "_without_padding", lambda x, *_: x)
    assert np.isnan(jax.jit(uneven_k)(np.float32(0))).all()


@pytest.mark.parametrize(
    "specs",
    [
        (P(BOTH), P(), P(), P()),
        (P(None, BOTH), P(BOTH), P(), P(None, BOTH)),
        (P("x", "y"), P("y", "x"), P("x"), P("x", "y")),
        (P("x"), P(None, "y"), P("y"), P("y")),
    ],
    ids=["rows", "width", "rows and width", "rows and hidden"],
)
def test_padding_reaches_no_sum(mesh, specs):
    """The sums are over K, over the rows for each weight, and in an epilogue for the bias."""

    def ours(zero, *xs):
        def mlp(x, w_in, bias, w_out):
            y = ck.mlp(x, w_in, w_out, activation=lambda acc: jnp.sin(acc + bias))
            return with_nan_padding(y, specs[0], zero)

        return with_gradient(mlp)(*map(partial(with_nan_padding, zero=zero), xs, specs))

    def plain(x, w_in, bias, w_out):
        return jnp.sin(x @ w_in + bias) @ w_out

    args = arrays((5, 7), (7, 9), (9,), (9, 7))
    assert_right(jax.jit(ours)(np.float32(0), *args), with_gradient(plain), *args)


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    [("bfloat16", "int4"), ("float16", "float16"), ("float8_e4m3fn", "float8_e5m2")],
)
def test_padding_is_cleared_in_narrow_types(mesh, a_type, b_type):
    def ours(zero, a, b):
        a = with_nan_padding(a, P("x", "y"), zero).astype(a_type)
        return ck.gemm(a, with_nan_padding(b, P("y"), zero).astype(b_type), out_dtype="float32")

    a, b = random_array((5, 35), a_type), random_array((35, 6), b_type, 1)
    y = jax.jit(ours)(np.float32(0), np.float32(a), np.float32(b))
    assert_close(y, f64(a) @ f64(b), magnitude=abs(f64(a)) @ abs(f64(b)))


def test_two_quantized_operands_with_blocks_of_two_lengths(mesh):
    a, b = random_array((5, 256), "int8"), random_array((256, 7), "int8", 1)
    a_scale, b_scale = arrays((5, 8), (4, 7))

    def ours(zero, *xs):
        specs = P("x", "y"), P("x"), P("y"), P("y", "x")
        a, a_scale, b, b_scale = map(partial(with_nan_padding, zero=zero), xs, specs)
        return ck.gemm(ck.Quantized(a, a_scale, (1, 32)), ck.Quantized(b, b_scale, (64, 1)))

    args = np.float32(0), a, a_scale, b, b_scale
    compiled = compiled_for(ours, *args)
    assert [shape[-1] for shape in kernel_operands(compiled)] == [128]
    left, right = a * f64(a_scale).repeat(32, 1), b * f64(b_scale).repeat(64, 0)
    assert_close(compiled(*args), left @ right, magnitude=abs(left) @ abs(right))


def test_the_epilogue_waits_for_the_sum_of_integer_products(mesh):
    a, b = placed([random_array((8, 64), "int8"), random_array((64, 8), "int8", 1)], [P(), P(BOTH)])
    y = jax.jit(partial(ck.gemm, epilogue=abs))(a, b)
    assert_same_bits(y, abs(np.int32(a) @ np.int32(b)))


@pytest.mark.parametrize(
    ("k", "spec", "expected"),
    [
        (128, P("y"), {("all-reduce", "f32")}),
        (96, P("y"), {("all-gather", "f32"), ("all-gather", "s8")}),
    ],
    ids=["whole blocks", "a block across two shards"],
)
def test_a_quantized_k_is_split_only_between_blocks(mesh, k, spec, expected):
    a, scale = arrays((8, k), (k // 32, 8))
    args = placed([a, random_array((k, 8), "int8"), scale], [P(None, "y"), spec, P()])

    def ours(a, values, scale):
        return ck.gemm(a, ck.Quantized(values, scale, block=(32, 1)))

    compiled, transfers = partitioned(ours, *args)
    assert {(t.kind, t.dtype) for t in transfers} == expected
    assert kernel_operands(compiled)
    b = f64(args[1]) * f64(scale).repeat(32, 0)
    assert_close(compiled(*args), f64(a) @ b, magnitude=abs(a) @ abs(b))


def test_fsdp_gathers_a_quantized_weight_as_it_is_stored(mesh):
    a, scale = arrays((8, 128), (4, 8))
    args = placed([a, random_array((128, 8), "int8"), scale], [P(BOTH)] * 3)
    _, transfers = partitioned(lambda a, *q: ck.gemm(a, ck.Quantized(*q, block=(32, 1))), *args)
    assert sorted(transfers) == [("all-gather", "f32", (4, 8)), ("all-gather", "s8", (128, 8))]


def packed(a, b):
    return ck.gemm(a, b, epilogue=lambda acc: gated(*jnp.split(acc, 2, -1)))


def test_packed_halves_stay_column_parallel(mesh):
    args = placed(arrays((32, 8), (8, 24)), [P("x"), P(None, "y")])
    compiled = jax.jit(packed, out_shardings=P("x", "y")).lower(*args).compile(UNOPTIMIZED)
    assert re.search(r'"ck_jax_gemm".*f32\[16,8\].*f32\[8,6\].*f32\[8,6\]', compiled.as_text())
    assert_right(compiled(*args), lambda a, b: gated(*jnp.split(a @ b, 2, -1)), *args)


def test_packed_halves_with_few_rows_are_left_to_xla(mesh):
    with ck.backend("auto"):
        report = ck.explain(packed, *placed(arrays((4, 8), (8, 24)), [P("x"), P(None, "y")]))
    assert "Give them as a pair" in str(report)


@pytest.mark.parametrize(("spec", "is_kernel"), [(P(BOTH), True), (P(), False)])
def test_auto_chooses_by_the_shard(mesh, spec, is_kernel):
    """On a CPU, the kernel is the faster one only for few rows."""
    specs = {(128, 2048): spec, (2048, 2048): P()}
    types = [jax.ShapeDtypeStruct(shape, "float32", sharding=s) for shape, s in specs.items()]
    with ck.backend("auto"):
        assert bool(kernel_operands(compiled_for(ck.gemm, *types))) == is_kernel


def test_a_shard_with_no_kernel_fails_to_compile_if_one_is_demanded(mesh, monkeypatch):
    def no_plans(*_):
        raise ck.UnsupportedError("this shard has no plan")

    monkeypatch.setattr(Gemm, "plans", no_plans)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"no plan\. The backend .* demands"):
        compiled_for(ck.gemm, *placed(arrays((4, 3), (3, 5)), [P(BOTH), P()]))


def test_explain_lists_the_kernel_and_its_assumption(mesh):
    report = ck.explain(layer, *placed(arrays((8, 8), (8, 8), (8,)), [P(BOTH), P(), P()]))
    assert len(report.kernels) == 1
    assert "assumes data parallelism" in str(report)


def test_explain_takes_a_symbolic_size_for_an_export(mesh):
    (rows,) = jax.export.symbolic_shape("rows")
    a = jax.ShapeDtypeStruct((4 * rows, 8), jnp.float32, sharding=NamedSharding(mesh, P(BOTH)))
    with ck.backend("auto"):
        (reason,) = ck.explain(ck.gemm, a, *arrays((8, 8))).fallbacks
    assert "an export cannot plan" in reason


def test_a_gemm_can_run_while_its_caller_is_explained(mesh):
    """As where a model merges its weights once, on the first call."""
    factors, merged = placed(arrays((12, 20), (20, 4)), [P("x"), P()]), []

    def model(x):
        with jax.ensure_compile_time_eval():
            merged.append(ck.gemm(*factors))
        return x @ merged[0]

    with ck.backend("auto"):
        ck.explain(model, *arrays((8, 12)))
    assert_right(merged[0], jnp.matmul, *factors)


def test_calls_that_differ_in_a_constant_do_not_share_a_program(mesh):
    a, b = placed(arrays((8, 8), (8, 8)), [P(BOTH), P()])
    lowered = [jax.jit(partial(ck.gemm, epilogue=partial(jnp.add, c))).lower(a, b) for c in (1, 2)]
    for c, each in enumerate(lowered, 1):
        assert_close(each.compile()(a, b), f64(a) @ f64(b) + c)


SHAPES, SPECS = [(8, 12), (12, 8), (8,)], [P("x", "y"), P("y"), P()]


def assert_step(compiled, args, is_split=True):
    assert kernel_operands(compiled)
    assert ((4, 6) in kernel_operands(compiled)) == is_split
    assert_right(compiled(*args), with_gradient(plain_layer), *args)


def test_lowering_for_an_abstract_mesh_and_compiling_later(cpu_devices):
    abstract = AbstractMesh((2, 2), BOTH, AUTO)
    types = [
        jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(abstract, spec))
        for shape, spec in zip(SHAPES, SPECS, strict=True)
    ]
    lowered = jax.jit(with_gradient(layer)).trace(*types).lower(lowering_platforms=("cpu",))
    with ck.backend("xla"):
        compiled = lowered.compile(device_assignment=tuple(cpu_devices))
    mesh = Mesh(np.reshape(cpu_devices, (2, 2)), BOTH)
    assert_step(compiled, placed(arrays(*SHAPES), SPECS, mesh))


def test_shardings_that_only_jit_knows_on_devices_in_another_order(cpu_devices):
    mesh = Mesh(np.reshape(cpu_devices, (2, 2)).T[::-1], BOTH)
    shardings = [NamedSharding(mesh, spec) for spec in SPECS]
    lowered = jax.jit(with_gradient(layer), in_shardings=shardings).lower(*arrays(*SHAPES))
    assert_step(lowered.compile(), arrays(*SHAPES))


def test_a_shard_is_planned_for_the_mesh_s_chip_and_not_for_the_default_device(mesh, monkeypatch):
    """As with a mesh of GPUs where `jax_default_device` is a CPU."""
    hopper, chips = SimpleNamespace(platform="gpu", compute_capability="9.0"), []
    get_backend = mlir.ModuleContext.get_backend

    def client(context, optional=False):
        if context.axis_context.num_devices == 1:
            return get_backend(context, optional)
        return mock.Mock(devices=lambda: [hopper])

    def plans(self, operands, results, arch):
        chips.append(arch.name)
        return iter(())

    monkeypatch.setattr(mlir.ModuleContext, "get_backend", client)
    monkeypatch.setattr(Gemm, "plans", plans)
    args = placed(arrays((8, 8), (8, 8)), [P(BOTH), P()])
    with ck.backend("auto"), _backend.inquiring(_backend.Inquiry(None)):
        jax.jit(ck.gemm).trace(*args).lower(lowering_platforms=("cuda",))
    assert chips == ["sm_90"]


def test_a_compiled_program_can_be_serialized(mesh):
    args = placed(arrays(*SHAPES), SPECS)
    blob = serialize_executable.serialize(compiled_for(with_gradient(layer), *args))
    devices = list(mesh.devices.flat)
    assert_step(serialize_executable.deserialize_and_load(*blob, "cpu", devices), args)


def test_float64_is_kept_if_compiling_comes_after_its_context(mesh):
    with jax.enable_x64():
        args = placed(f64(arrays(*SHAPES)), SPECS)
        lowered = jax.jit(layer).lower(*args)
    compiled = lowered.compile()
    with jax.enable_x64():
        a, b, bias = f64(args)
        assert_close(compiled(*args), np.cos(a @ b + bias))


def test_vmap_with_an_spmd_axis_name(mesh):
    def mapped(fn, **options):
        return jax.vmap(gradient(fn), (0, None, None), **options)

    args = placed(arrays((4, *SHAPES[0]), *SHAPES[1:]), [P("x", None, "y"), *SPECS[1:]])
    compiled = compiled_for(mapped(layer, spmd_axis_name="x"), *args)
    assert (2, 8, 6) in kernel_operands(compiled)
    assert_right(compiled(*args), mapped(plain_layer), *args)


def test_a_region_of_auto_axes_in_an_explicit_mesh(cpu_devices):
    with jax.set_mesh(jax.make_mesh((2, 2), BOTH, devices=cpu_devices)):
        args = placed(arrays(*SHAPES), SPECS)
        region = jax.sharding.auto_axes(layer, out_sharding=P("x"))
        assert_step(compiled_for(with_gradient(region), *args), args)


def partly_manual(*args):
    return jax.shard_map(layer, axis_names={"x"}, in_specs=(P("x"), P(), P()), out_specs=P("x"))(
        *args
    )


@pytest.mark.parametrize(("types", "fn"), [(AUTO, partly_manual), (MIXED, layer)])
def test_auto_axes_beside_others_are_left_to_xla(cpu_devices, types, fn):
    with using_mesh(types, cpu_devices):
        args = placed(arrays(*SHAPES), SPECS)
        assert_right(jax.jit(with_gradient(fn))(*args), with_gradient(plain_layer), *args)
        with ck.backend("auto"):
            assert "only some of the mesh's axes are Auto" in str(ck.explain(fn, *args))
            assert_right(jax.jit(with_gradient(fn))(*args), with_gradient(plain_layer), *args)


def test_without_shardy_it_is_left_to_xla(mesh):
    args = placed(arrays(*SHAPES), SPECS)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with ck.backend("auto"):
            report, actual = ck.explain(layer, *args), jax.jit(with_gradient(layer))(*args)
        demanded = jax.jit(with_gradient(layer))(*args)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert "Leave jax_use_shardy_partitioner on" in str(report)
    assert_right([actual, demanded], lambda *xs: [with_gradient(plain_layer)(*xs)] * 2, *args)


def test_an_export_is_left_to_xla_and_still_adds_unrounded(mesh):
    """The halves of K give 257 and -256, and bfloat16 cannot hold the first."""
    b = np.repeat(np.float32([256, 1, -256, 0]), 8).reshape(4, 8).astype(jnp.bfloat16)
    args = placed([np.ones((8, 4), jnp.bfloat16), b], [P(None, "x"), P("x")])
    with ck.backend("auto"):
        exported = jax.export.export(jax.jit(ck.gemm))(*args)
    restored = jax.export.deserialize(exported.serialize())
    assert_same_bits(restored.call(*args), np.ones((8, 8), jnp.bfloat16))


def test_a_demanded_kernel_in_an_export_keeps_blocks_whole(mesh):
    """With one row, the axis that the call offers to the partitioner is K."""
    a, scale = arrays((1, 64), (2, 8))
    args = placed([a, random_array((64, 8), "int8"), scale], [P(None, BOTH), P(BOTH), P()])
    fn = jax.jit(lambda a, *q: ck.gemm(a, ck.Quantized(*q, block=(32, 1))))
    exported = jax.export.export(fn, disabled_checks=ck.export_safety_checks())(*args)
    b = f64(args[1]) * f64(scale).repeat(32, 0)
    assert_close(exported.call(*args), f64(a) @ b, magnitude=abs(a) @ abs(b))


@pytest.mark.parametrize("name", ["emulate:gfx942", "auto", "xla"])
def test_a_region_that_enables_x64_keeps_its_precision(mesh, monkeypatch, name):
    def region(x):
        with jax.enable_x64(), ck.backend(name):
            inside = ck.elementwise(lambda y: (jnp.abs(y.astype("f8") + 1e6) - 1e6).astype("f4"), x)
            return inside, ck.rms_norm(x.astype("f8"), eps=0).astype("f4")

    if name == "auto":
        monkeypatch.setattr(
            plan_choice, "choose_plan", mock.Mock(side_effect=ck.UnsupportedError("none"))
        )
    x = random_array((4, 8))
    inside, normalized = jax.jit(region)(jax.device_put(x, P(BOTH)))
    assert_close(inside, f64(x) + 1e6 - 1e6)
    assert_close(normalized, f64(x) / np.sqrt(np.mean(f64(x) ** 2, -1, keepdims=True)))
