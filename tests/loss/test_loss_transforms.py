"""`linear_cross_entropy` under JAX's transformations and on meshes, beside the plain loss."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from loss_oracle import our_loss, plain_loss, problem, with_gradients
from support import SUITE_BACKEND, f64, gpu_sweep, random_array

import ck_jax as ck

pytestmark = pytest.mark.usefixtures("references")

X, W, LABELS = problem((4, 70), 8, 24)
BIAS, WEIGHTS = random_array((24,), seed=3), abs(random_array((4, 70), seed=4))
ARGS = X, W, BIAS, WEIGHTS


def model(loss, reduction, dtype="float32"):
    def apply(x, w, bias, weights, labels=LABELS):
        options = {"weights": weights, "z_loss": 0.01, "reduction": reduction}
        options |= {"dtype": dtype} if loss is our_loss else {}
        return loss(x, w, labels, epilogue=lambda c: jnp.tanh(c) + bias, **options)

    return apply


def assert_agree(actual, expected, dtype="float32"):
    error = 1e-4 if dtype == "float32" else 2**-4
    for y, z in zip(*map(jax.tree.leaves, f64((actual, expected))), strict=True):
        assert y.shape == z.shape
        np.testing.assert_allclose(y, z, rtol=error, atol=error * np.sqrt(np.mean(z**2)))


def total(fn):
    return lambda *args: jnp.sin(fn(*args)).sum()


def gradient(fn):
    return jax.grad(total(fn), (0, 1, 2, 3))


def ensemble(fn):
    return lambda x, w, *rest: jax.vmap(fn, (None, 0, None, None))(x, jnp.stack([w, -w]), *rest)


def by_sequence(fn):
    return lambda *args: jax.vmap(fn, (0, None, None, 0, 0))(*args, jnp.asarray(LABELS))


def by_weights(fn):
    return lambda *args: jax.vmap(fn, (None, None, None, 0))(*args)


TRANSFORMS = {
    "forward mode": lambda fn: lambda *args: jax.jvp(fn, args, tuple(map(jnp.cos, args))),
    "second order": lambda fn: gradient(
        lambda *args: sum(map(jnp.mean, map(jnp.sin, gradient(fn)(*args))))
    ),
    "forward over reverse": lambda fn: lambda *args: jax.jvp(gradient(fn), args, args),
    "grad of vmap": lambda fn: gradient(by_sequence(fn)),
    "vmap of grad": lambda fn: by_sequence(gradient(fn)),
    "an ensemble": lambda fn: gradient(ensemble(fn)),
    "two vmaps": lambda fn: gradient(by_weights(lambda *args: ensemble(fn)(*args))),
    "checkpoint": lambda fn: gradient(jax.checkpoint(fn, policy=ck.gemms_saveable)),
}


EVERYWHERE = [(name, "mean") for name in TRANSFORMS if name not in ("second order", "an ensemble")]


@pytest.mark.parametrize(
    ("name", "reduction"),
    gpu_sweep([*EVERYWHERE, ("second order", None)], TRANSFORMS, ("mean", None)),
)
def test_transformations(name, reduction):
    dtype = "bfloat16" if reduction else "float32"
    ours, plain = (
        TRANSFORMS[name](model(loss, reduction, dtype)) for loss in (our_loss, plain_loss)
    )
    with jax.default_matmul_precision("highest"):
        assert_agree(jax.jit(ours)(*ARGS), jax.jit(plain)(*ARGS), dtype)


def largest_array(text):
    shapes = re.findall(r"\w\[([\d,]+)\]", text)
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.parametrize("reduction", ["mean", None])
@pytest.mark.parametrize("name", ["plain", "checkpoint", "vmap"])
def test_no_array_is_as_large_as_the_logits(name, reduction):
    def loss(x, w, labels):
        return ck.linear_cross_entropy(x, w, labels, reduction=reduction).sum()

    fn = {
        "plain": loss,
        "checkpoint": jax.checkpoint(loss, policy=ck.gemms_saveable),
        "vmap": lambda *args: jax.vmap(loss, (0, None, 0))(*args).sum(),
    }[name]
    types = ((8, 1024, 64), "bfloat16"), ((64, 4001), "bfloat16"), ((8, 1024), "int32")
    lowered = jax.jit(jax.grad(fn, (0, 1))).lower(*(jax.ShapeDtypeStruct(*t) for t in types))
    assert largest_array(lowered.as_text("hlo")) <= 8 * 1024 * 4032 // 4


@pytest.mark.gpu
def test_xla_runs_the_first_product_once():
    """Its GPU compiler would repeat a call whose results a loop both stacks and reads."""
    with ck.backend(SUITE_BACKEND):
        lowered = jax.jit(lambda x, w: our_loss(x, w, LABELS)).lower(X, W)
    assert lowered.compile().as_text().count('custom_call_target="ck_jax_gemm"') == 1


# Those of x, of w, and of the bias.
LAYOUTS = {
    "tokens and classes": (P("a"), P(None, "b"), P("b")),
    "both token axes, and FSDP": (P("a", "b"), P("a", "b"), P()),
}


@pytest.mark.parametrize(("layout", "reduction"), [*zip(LAYOUTS, ("mean", None), strict=True)])
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_meshes(cpu_devices, kind, layout, reduction):
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(with_gradients(model(plain_loss, reduction)))(*ARGS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=cpu_devices)):
        args = jax.device_put(ARGS, (*LAYOUTS[layout], P()))
        compiled = jax.jit(with_gradients(model(our_loss, reduction))).lower(*args).compile()
        results = compiled(*args)
    assert_agree(results, expected)
    if kind == AxisType.Explicit:
        assert [*map(jax.typeof, results[1])] == [*map(jax.typeof, args)]
    if layout == "tokens and classes":
        gathered = re.findall(r"= \w+\[([\d,]*)\]\S* all-gather", compiled.as_text())
        assert not [shape for shape in gathered if {"24", "8"} & {*shape.split(",")}]


@pytest.mark.parametrize(("reduction", "dtype"), [("sum", "bfloat16"), (None, "float32")])
def test_shard_map(cpu_devices, reduction, dtype):
    def sharded(*args):
        def on_shard(*args):
            y = model(our_loss, reduction, dtype)(*args)
            return jax.lax.psum(y, "a") if reduction else y

        specs = P("a"), P(), P(), P("a"), P("a")
        mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=cpu_devices)
        out_specs = P() if reduction else P("a")
        return jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=out_specs)(
            *args, LABELS
        )

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(with_gradients(model(plain_loss, reduction)))(*ARGS)
    assert_agree(jax.jit(with_gradients(sharded))(*ARGS), expected, dtype)


def test_an_export_takes_any_number_of_tokens(dtype="bfloat16"):
    def step(loss, **options):
        return jax.jit(jax.value_and_grad(lambda *args: loss(*args, **options), (0, 1)))

    shapes = jax.export.symbolic_args_specs((X, W, LABELS), ("b, t, _", None, "b, t"))
    export = jax.export.export(
        step(our_loss, dtype=dtype), disabled_checks=ck.export_safety_checks()
    )
    exported = export(*shapes)
    for args in ((X, W, LABELS), (np.tile(X, (5, 1, 1)), W, np.tile(LABELS, (5, 1)))):
        with jax.default_matmul_precision("highest"):
            assert_agree(exported.call(*args), step(plain_loss)(*args), dtype)
