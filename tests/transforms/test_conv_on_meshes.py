"""Convolutions whose images, features, groups or pixels are sharded."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from meshes import (
    AUTO,
    EXPLICIT,
    assert_no_more,
    collectives,
    partitioned,
    placed,
    using_mesh,
    with_gradient,
)
from op_table import UNOPTIMIZED, assert_trees_agree, gradient
from support import random_array, references_for_kernels

import ck_jax as ck

CHANNELS = P("x", None, None, "y")
FEATURES = P(None, None, None, "y")
MODES = {"explicit": EXPLICIT, "auto": AUTO}


@pytest.fixture(autouse=True)
def references():
    """Each device's program is laid out for kernels, whose results XLA then computes."""
    with ck.backend("auto"), references_for_kernels(), jax.default_matmul_precision("highest"):
        yield


def arrays(groups=1):
    shapes = (4, 4, 6, 4), (3, 3, 4 // groups, 8), (8,)
    return [random_array(shape, seed=k, scale=0.3) for k, shape in enumerate(shapes)]


def ours(x, w, bias, **options):
    groups = x.shape[-1] // w.shape[-2]
    return ck.conv(x, w, padding=1, groups=groups, epilogue=lambda y: jnp.tanh(y + bias), **options)


def plain(x, w, bias):
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    groups = x.shape[-1] // w.shape[-2]
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups, **options)
    return jnp.tanh(y + bias)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("groups", "specs", "gathers"),
    [
        (1, (P("x"), FEATURES, P("y")), False),
        (4, (CHANNELS, FEATURES, P("y")), False),
        (1, (P("x", "y"), P(None, None, "x"), P()), True),
    ],
    ids=["features", "groups", "pixels and channels"],
)
def test_values_and_traffic(cpu_devices, mode, groups, specs, gathers):
    expected = jax.jit(with_gradient(plain))(*arrays(groups))
    with using_mesh(MODES[mode], cpu_devices):
        args = placed(arrays(groups), specs)
        compiled = jax.jit(with_gradient(ours)).lower(*args).compile(UNOPTIMIZED)
        assert_trees_agree(compiled(*args), expected)
    assert gathers or set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("spec", [P(None, "x", "y"), P(None, None, None, ("x", "y"))], ids=str)
def test_out_sharding(cpu_devices, spec):
    expected = plain(*arrays(2))
    with using_mesh(EXPLICIT, cpu_devices):
        y = jax.jit(partial(ours, out_sharding=spec))(*placed(arrays(2), (P("x"), P(), P())))
        assert y.sharding.is_equivalent_to(jax.NamedSharding(y.sharding.mesh, spec), 4)
    assert_trees_agree(y, expected)


def test_per_example_gradients_in_xla(cpu_devices):
    step = jax.vmap(gradient(ours), (0, None, None))
    expected = jax.jit(step)(*arrays())
    with using_mesh(AUTO, cpu_devices), ck.backend("auto"):
        args = placed(arrays(), (P(("x", "y")), P(), P()))
        assert_trees_agree(jax.jit(step)(*args), expected)


def test_fuse_leaves_sharded_pixels_to_xla(cpu_devices):
    with using_mesh(EXPLICIT, cpu_devices), ck.backend("emulate:gfx942"):
        for spec, is_taken in ((P("x"), True), (P(None, "x"), False)):
            args = placed(arrays(), (spec, P(), P()))
            assert ("ck_conv" in str(jax.make_jaxpr(ck.fuse(plain))(*args))) == is_taken


@pytest.mark.parametrize(
    ("spec", "names_mesh"),
    [(P("x", "y"), True), (P(None, "x", "y"), True), (P(None, None, ("x", "y")), False)],
    ids=["images and rows", "rows and columns", "columns, by the jit's shardings alone"],
)
def test_fuse_sends_no_more_than_plain_jax_on_auto_axes(cpu_devices, spec, names_mesh):
    def block(x, w, bias):
        y = jax.nn.standardize(plain(x, w, bias), (0, 1, 2))
        return plain(jax.nn.relu(y), w[:1, :1].mT, bias[:4]) + x

    args = random_array((2, 8, 8, 4)), *arrays()[1:]
    mesh = jax.make_mesh((2, 2), ("x", "y"), AUTO, devices=cpu_devices)
    shardings = [jax.NamedSharding(mesh, own) for own in (spec, P(), P())]
    with jax.set_mesh(mesh) if names_mesh else nullcontext(), ck.backend("emulate:gfx942"):
        (ours, sent), (theirs, expected) = (
            partitioned(with_gradient(fn), *args, in_shardings=shardings)
            for fn in (ck.fuse(block), block)
        )
        assert_trees_agree(ours(*args), theirs(*args))
    assert_no_more(sent, expected)
    assert "collective-permute" in {transfer.kind for transfer in sent}
    assert "all-gather" not in {transfer.kind for transfer in sent}
