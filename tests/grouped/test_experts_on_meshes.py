"""Grouped products and `ck.moe` on four devices: values, and what the devices exchange."""

import re
from functools import partial

import expert_oracle as plain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_oracle import arrays, choices, step, swiglu, without_compiling
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close
from support.float64 import in_float64

import ck_jax as ck

T, D, H, E = 256, 8, 16, 2
EXPERTS = choices((4, T // 4, 2), E)
SIZES = np.array([70, 0, 131], np.int32)
KINDS = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda x: x.name)


def on_mesh(kind, devices, fn, args, specs):
    """Returns the results, and the program that gave them."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=devices)
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        placed = [
            jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(args, specs, strict=True)
        ]
        compiled = jax.jit(fn).lower(*placed).compile()
        return compiled(*placed), compiled.as_text()


def gathered_sizes(program):
    found = re.findall(r" = \w+\[([\d,]*)\]\S* all-(?:gather|to-all)(?:-start)?\(", program)
    return {int(np.prod([*map(int, shape.split(","))])) for shape in found}


def assert_all_close(actual, expected):
    jax.tree.map(lambda y, z: assert_close(y, z, atol=1e-5 * abs(z).max()), actual, expected)


@KINDS
def test_each_device_multiplies_its_own_rows_and_columns(kind, cpu_devices):
    args = arrays((T, D), (3, D, H))
    ours = step(lambda a, b: ck.grouped_gemm(a, b, SIZES))
    actual, program = on_mesh(kind, cpu_devices, ours, args, (P("data"), P(None, None, "model")))
    assert_all_close(actual, in_float64(step(lambda a, b: plain.grouped(a, b, SIZES)), *args))
    assert f"constraints={{f32[1,{T // 2},{D}]{{2,1,0}}, f32[3,{D},{H // 2}]" in program
    assert not gathered_sizes(program)


@KINDS
@pytest.mark.parametrize("backend", ["references", "xla"])
def test_a_split_contraction(kind, backend, cpu_devices):
    args = arrays((T, D), (3, D, H), (H,))

    def ours(a, b, bias):
        return ck.grouped_gemm(a, b, SIZES, epilogue=lambda y: jnp.tanh(y + bias))

    with without_compiling() if backend == "references" else ck.backend("xla"):
        specs = P("data", "model"), P(None, "model"), P()
        actual, _ = on_mesh(kind, cpu_devices, step(ours), args, specs)
    theirs = step(lambda a, b, bias: jnp.tanh(plain.grouped(a, b, SIZES) + bias))
    assert_all_close(actual, in_float64(theirs, *args))


HIDDEN = P(None, None, "model"), P(None, "model")
FULLY_SHARDED = P(None, "data", "model"), P(None, "model", "data")


def layer(moe, experts, x, w_gate, w_up, w_out, gates):
    return moe(x, (w_gate, w_up), w_out, experts, gates, activation=swiglu, add_to=x)


@pytest.fixture(scope="module")
def layer_in_float64():
    args = arrays((4, T // 4, D), (E, D, H), (E, D, H), (E, H, D), EXPERTS.shape)
    return args, in_float64(step(partial(layer, plain.moe, EXPERTS)), *args)


@pytest.mark.parametrize(
    ("kind", "tokens", "weights", "backend", "most_gathered"),
    [
        (AxisType.Explicit, P("data"), HIDDEN, "kernels", 0),
        (AxisType.Auto, P(("data", "model")), (P(), P()), "kernels", 0),
        (AxisType.Auto, P("data"), HIDDEN, "kernels", 0),
        (AxisType.Explicit, P("data", "model"), (P(), P()), "references", 0),
        (AxisType.Explicit, P("data", "model"), FULLY_SHARDED, "references", T * D // 2),
        (AxisType.Explicit, P("data"), HIDDEN, "xla", 0),
    ],
)
def test_each_device_routes_its_own_tokens(
    kind, tokens, weights, backend, most_gathered, cpu_devices, layer_in_float64
):
    def ours(experts, *xs):
        return step(lambda *xs: layer(ck.moe, experts, *xs))(*xs)

    args, expected = layer_in_float64
    specs = tokens, tokens, weights[0], *weights, tokens
    contexts = {"kernels": lambda: ck.backend("emulate:gfx942"), "xla": lambda: ck.backend("xla")}
    with contexts.get(backend, without_compiling)():
        actual, program = on_mesh(kind, cpu_devices, ours, [EXPERTS, *args], specs)
    assert_all_close(actual, expected)
    assert max(gathered_sizes(program), default=0) <= most_gathered
    assert ("ck_jax_gemm" in program) == (backend == "kernels")


@pytest.mark.parametrize("backend", ["kernel", "xla"])
def test_biases_and_scales_on_a_mesh_that_only_the_arrays_name(backend, cpu_devices):
    experts, quantized = EXPERTS[0, :8], np.arange(E * D * H).reshape(E, D, H).astype("i1") % 5

    def gradients(moe, stand_for, scale, *xs):
        def loss(x, w_out, gates, b_in, b_out):
            w_in, biases = stand_for(quantized, scale / 4), {"b_in": b_in, "b_out": b_out}
            return jnp.sin(moe(x, w_in, w_out, experts, gates, activation=jnp.tanh, **biases)).sum()

        return jax.grad(loss, range(len(xs)))(*xs)

    args = arrays((E, 1, H), (8, D), (E, H, D), experts.shape, (E, H), (E, D))
    specs = HIDDEN[0], P("data"), HIDDEN[1], P("data"), P(None, "model"), P(None, "data")
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=cpu_devices)
    placed = jax.device_put(args, [NamedSharding(mesh, spec) for spec in specs])
    with ck.backend(backend):
        actual = jax.jit(partial(gradients, ck.moe, ck.Quantized))(*placed)
    assert_all_close(actual, in_float64(partial(gradients, plain.moe, jnp.multiply), *args))


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_an_eager_call_finds_the_mesh_in_its_arrays(backend, cpu_devices, layer_in_float64):
    args, expected = layer_in_float64
    specs = P("data"), HIDDEN[0], *HIDDEN, P("data")
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=cpu_devices)
    placed = jax.device_put(args, [NamedSharding(mesh, spec) for spec in specs])
    with ck.backend(backend), jax.default_matmul_precision("highest"):
        actual = layer(ck.moe, EXPERTS, *placed)
    assert_all_close(actual, expected[0])
    assert actual.sharding.is_equivalent_to(placed[0].sharding, 3)


def test_a_device_with_no_rows_adds_nothing_to_an_activation_s_gradient(cpu_devices):
    experts = np.clip(EXPERTS[0, :8], -1, 0)  # of four, one on each device

    def with_gain(moe, experts, x, w_in, w_out, gates, gain):
        return moe(x, w_in, w_out, experts, gates, activation=lambda y: gain * jnp.sin(y) / y)

    @partial(jax.shard_map, in_specs=(P(), P("e"), P("e"), P(), P()), out_specs=P())
    def ours(*xs):
        return jax.lax.psum(with_gain(ck.moe, experts - jax.lax.axis_index("e"), *xs), "e")

    args = arrays((8, D), (4, D, H), (4, H, D), experts.shape, (H,))
    mesh = jax.make_mesh((4,), ("e",), (AxisType.Auto,), devices=cpu_devices)
    with jax.set_mesh(mesh), without_compiling(), jax.default_matmul_precision("highest"):
        actual = jax.jit(step(ours))(*args)
    assert_all_close(actual, in_float64(step(partial(with_gain, plain.moe, experts)), *args))
