"""`fuse` inside and outside JAX's other transformations, and on meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_checks import (
    G,
    V,
    W,
    X,
    Y,
    assert_same_step,
    assert_unchanged,
    block,
    gradients,
    kernels_in,
    references_for_kernels,
)
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from random_programs import dot, rms
from support import f64

import ck_jax as ck

TRANSFORMS = {
    "jvp": lambda fuse: lambda *xs: jax.jvp(fuse(block), xs, xs),
    "second derivative": lambda fuse: gradients(lambda *xs: gradients(fuse(block))(*xs)[0]),
    "outside grad": lambda fuse: fuse(gradients(block)),
    "twice": lambda fuse: gradients(fuse(fuse(block))),
    "per example": lambda fuse: jax.vmap(gradients(fuse(block)), (0, None)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformation(name):
    assert_unchanged(TRANSFORMS[name], X, W, error=1e-4)


def test_a_linear_function_can_be_transposed():
    def build(fuse):
        def both(x, w, gain):
            linear = fuse(lambda x: (dot(dot(x, w) * gain + x, w) / 2, dot(x, w.T)))
            return linear(x), jax.linear_transpose(linear, x)((x, x))

        return gradients(both)

    assert_unchanged(build, X, W, G, error=1e-4)


def test_a_result_that_vmap_does_not_reach_keeps_its_shape():
    def fn(x, w):
        h = rms(x)
        return dot(h, w), h

    def build(fuse):
        return gradients(jax.vmap(fuse(fn), (None, 0)))

    assert_unchanged(build, X, np.stack([W, V]))


def test_so_does_a_stream_that_passes_through_a_mapped_norm():
    def fn(x, gain):
        return rms(x) * gain + x, dot(x, W)

    assert_unchanged(lambda fuse: gradients(jax.vmap(fuse(fn), (None, 0))), X, Y[:2])


def test_such_a_result_stays_unmapped():
    def fn(x, gain):
        scale = lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))
        return x * scale * gain, scale, scale + lax.axis_index("i")

    def build(fuse):
        return gradients(jax.vmap(fuse(fn), (None, 0), (0, None, 0), axis_name="i"))

    assert_unchanged(build, X, Y[:2])


def test_a_checkpoint_with_constants_is_fused():
    scaled = jax.jit(lambda x, w: block(x, w) * Y)
    assert_same_step(jax.checkpoint(scaled), X, W)


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    ("policy", "count"),
    [
        (POLICIES.nothing_saveable, 0),
        (POLICIES.save_only_these_names("hidden"), 1),
        (POLICIES.dots_saveable, 1),
    ],
)
@pytest.mark.parametrize("is_outside", [False, True])
def test_what_is_saved_follows_the_policy(policy, count, is_outside, capsys):
    def fn(x, w):
        return dot(rms(checkpoint_name(dot(rms(x), w), "hidden")), w)

    if is_outside:
        print_saved_residuals(jax.checkpoint(ck.fuse(fn), policy=policy), X, W)
    else:
        print_saved_residuals(ck.fuse(jax.checkpoint(fn, policy=policy)), X, W)
    assert len(capsys.readouterr().out.splitlines()) == 2 + count


def test_an_export_takes_any_batch():
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16"), X.dtype), W
    checks = ck.export_safety_checks()
    exported = jax.export.export(jax.jit(ck.fuse(block)), disabled_checks=checks)(*types)
    assert "ck_jax" in exported.mlir_module()
    for x in (X[:3], X):
        with jax.enable_x64():
            expected = block(*f64((x, W)))
        np.testing.assert_allclose(exported.call(x, W), expected, atol=1e-5)


def on_mesh(kind, devices):
    return jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=devices))


def placed(x, *spec):
    return jax.device_put(x, NamedSharding(jax.sharding.get_mesh(), P(*spec)))


def test_a_result_stays_unmapped_along_a_sharded_or_symbolic_axis(cpu_devices):
    def build(fuse):
        return jax.vmap(fuse(lambda x, gain: (rms(x) * gain, 2 * gain)), (0, None), (0, None))

    with on_mesh(AxisType.Explicit, cpu_devices):
        assert_unchanged(lambda fuse: gradients(build(fuse)), placed(X, "x"), placed(G))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16"), X.dtype)
    assert jax.eval_shape(build(ck.fuse), rows, G)[1].shape == G.shape


def scanned(x, w):
    return lax.scan(lambda h, _: (block(h, w), None), block(x, w), length=2)[0]


REGIONS = {
    "auto_axes": (AxisType.Explicit, lambda: jax.sharding.auto_axes(scanned, out_sharding=P("x"))),
    "explicit_axes": (
        AxisType.Auto,
        lambda: jax.sharding.explicit_axes(scanned, in_sharding=(P("x"), P())),
    ),
    "shard_map": (
        AxisType.Explicit,
        lambda: jax.shard_map(scanned, in_specs=(P("x"), P()), out_specs=P("x")),
    ),
}


@pytest.mark.parametrize("name", REGIONS)
def test_a_region_may_have_another_mesh(name, cpu_devices):
    kind, region = REGIONS[name]
    with on_mesh(kind, cpu_devices):
        assert_same_step(region(), placed(X, "x"), placed(W), error=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_norm_of_sharded_rows_is_left_since_its_kernel_would_gather_them(kind, cpu_devices):
    place = jax.sharding.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint
    free = None if kind == AxisType.Explicit else P.UNCONSTRAINED

    def kernels(*spec):
        return kernels_in(ck.fuse(lambda x: rms(place(x, P(*spec)) + 1)), placed(X))

    with on_mesh(kind, cpu_devices):
        assert (kernels("x", "y"), kernels("x", free)) == (0, 1)


@pytest.mark.parametrize(
    "after",
    [
        lambda c: jax.nn.logsumexp(c, -1),
        lambda c: c + jnp.concatenate(jnp.split(c, 2, -1)[::-1], -1),
    ],
    ids=["log-sum-exp", "swapped halves"],
)
def test_an_epilogue_that_needs_tiles_follows_a_sum_across_devices(cpu_devices, after):
    def fn(x, w):
        return after(jnp.dot(x, w, out_sharding=P(), precision="highest"))

    with on_mesh(AxisType.Explicit, cpu_devices), references_for_kernels():
        args = placed(X, None, "x"), placed(W, "x")
        np.testing.assert_allclose(jax.jit(ck.fuse(fn))(*args), fn(*args), atol=1e-5)
