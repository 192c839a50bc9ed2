"""`fuse` on convolutions: their forms, what fuses with them, and the moments of a norm."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_checks import assert_same_step, assert_unchanged, gradients
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from support import assert_close, emulate, f64, random_array, references_for_kernels, run

import ck_jax as ck

LAST = ("NHWC", "HWIO", "NHWC")


def conv(x, w, strides=(1, 1), padding="SAME", numbers=LAST, **options):
    options = {"dimension_numbers": numbers, "precision": "highest", **options}
    return lax.conv_general_dilated(x, w, strides, padding, **options)


def arrays(*shapes, dtype="float32"):
    return [random_array(shape, dtype, seed, scale=0.5) for seed, shape in enumerate(shapes)]


def live(fn, *args):
    jaxpr = jax.make_jaxpr(lambda *xs: fn(*xs))(*args).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def passes(fn, *args, size):
    """The names of the live steps that write `size` elements or more."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            inner = list(jaxprs_in_params(eqn.params))
            yield from (step for callee in inner for step in walk(callee)) if inner else [eqn]

    for eqn in walk(live(fn, *args)):
        is_view = eqn.primitive.name in ("reshape", "copy", "ck_product")
        if not is_view and max(y.aval.size for y in eqn.outvars) >= size:
            yield eqn.primitive.name


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 4, 5, 6), (6, 2, 3, 2), {"numbers": None, "feature_group_count": 2}),
        ((5, 4, 2, 6), (4, 3, 2, 2), {"numbers": ("WCNH", "IOWH", "HNCW"), "strides": (2, 1)}),
        (
            (2, 4, 3, 4),
            (3, 2, 2, 6),
            {"lhs_dilation": (2, 3), "padding": ((2, 1), (0, 3)), "feature_group_count": 2},
        ),
        (
            (2, 9, 4),
            (3, 1, 4),
            {
                "strides": (1,),
                "numbers": ("NWC", "WIO", "NWC"),
                "rhs_dilation": (2,),
                "feature_group_count": 4,
            },
        ),
    ],
    ids=["channels first", "any order", "spread and grouped", "depthwise"],
)
def test_any_form(image, kernel, options):
    assert_same_step(lambda x, w: jnp.tanh(conv(x, w, **options)), *arrays(image, kernel))


@pytest.mark.parametrize(
    ("kernel", "options", "reason"),
    [
        ((2, 2, 4, 4), {"lhs_dilation": (2, 2), "strides": (3, 3)}, "both strides and a dilated"),
        ((2, 2, 4, 4), {"batch_group_count": 2}, "batch groups"),
    ],
)
def test_what_is_left_to_xla_has_a_reason(kernel, options, reason):
    fn = functools.partial(conv, padding=((1, 1), (0, 0)), **options)
    args = arrays((2, 5, 5, 4), kernel)
    assert_same_step(fn, *args, has_kernels=False)
    assert reason in str(ck.explain(ck.fuse(fn), *args))


def test_a_convolution_in_no_dimensions_is_left_to_xla():
    def layer(x, w):
        return conv(jnp.tanh(x), w, (), (), None)

    assert_same_step(layer, *arrays((3, 4), (5, 4)), has_kernels=False)


@pytest.mark.parametrize("filling", [0.0, 1.0])
def test_zeros_and_transposes_before_it_are_not_stored(filling):
    def causal(x, w):
        padded = jnp.pad(x.mT, [(0, 0), (0, 0), (3, 0)], constant_values=filling)
        return jax.nn.silu(conv(padded, w, (1,), "VALID", None, feature_group_count=4).mT)

    args = arrays((2, 9, 4), (4, 1, 4))
    assert_same_step(causal, *args)
    assert (list(passes(ck.fuse(causal), *args, size=72)) == ["ck_conv"]) == (filling == 0)


def test_a_diffusion_block_s_convolution_is_one_kernel():
    def block(x, w, bias, time, dense):
        h = conv(x, w) + bias
        return x + jax.nn.silu(h + (jax.nn.silu(time) @ dense)[:, None, None])

    args = arrays((2, 5, 4, 4), (3, 3, 4, 4), (4,), (2, 3), (3, 4))
    with jax.default_matmul_precision("highest"):
        assert_same_step(block, *args)
    assert list(passes(ck.fuse(block), *args, size=160)) == ["ck_conv"]


def takes_moments(fn, *args):
    """Whether a norm's kernel reads its input for a variance."""
    programs = re.findall(r"Norm\(program=Program\(([^)]*)", str(live(fn, *args)))
    assert programs
    return any("variance" in program for program in programs)


def normalized(y, groups):
    """A group norm, or with no groups a batch norm, in float32."""
    rows = y.astype(jnp.float32)
    rows, axes = (
        (rows.reshape(*y.shape[:-1], groups, -1), (1, 2, 4)) if groups else (rows, (0, 1, 2))
    )
    mean, variance = rows.mean(axes, keepdims=True), rows.var(axes, keepdims=True)
    return ((rows - mean) * lax.rsqrt(variance + 1e-5)).reshape(y.shape).astype(y.dtype), variance


@pytest.mark.parametrize("groups", [0, 2])
@pytest.mark.parametrize(
    "options",
    [{"strides": (2, 1)}, {"rhs_dilation": (2, 1), "feature_group_count": 2}],
    ids=["strided", "grouped"],
)
def test_a_norm_gets_its_moments_from_the_epilogue(groups, options):
    def layer(x, w, bias, gamma):
        y, variance = normalized(jnp.tanh(conv(x, w, **options) + bias), groups)
        return jax.nn.silu(y * gamma), variance

    args = arrays((3, 6, 5, 4), (3, 2, 4 // options.get("feature_group_count", 1), 6), (6,), (6,))
    assert_unchanged(lambda fuse: fuse(layer), *args)
    assert_same_step(layer, *args, error=1e-4)
    assert not takes_moments(ck.fuse(layer), *args)
    assert not takes_moments(gradients(ck.fuse(layer)), *args)


@pytest.mark.parametrize(("groups", "dtype", "mean"), [(0, "float32", 1e4), (2, "bfloat16", 600)])
def test_those_moments_are_stable(groups, dtype, mean):
    """The large mean comes from the image, and the last two channels are constant."""

    def layer(x, w):
        y = conv(x, w, padding="VALID")
        return y, *normalized(y, groups)

    x, w = arrays((2, 9, 8, 4), (2, 2, 4, 4), dtype=dtype)
    x[..., 0], w[:, :, 0], w[:, :, 1:, 2:] = mean / 4, 1, 0
    assert not takes_moments(ck.fuse(layer), x, w)
    y, z, variance = run(ck.fuse(layer), x, w, calls=2)
    rows, axes = (f64(y).reshape(2, 8, 7, 2, 2), (1, 2, 4)) if groups else (f64(y), (0, 1, 2))
    assert_close(
        variance, rows.var(axes, keepdims=True), magnitude=2 * rows.var(axes, keepdims=True)
    )
    assert variance.max() > 0.1
    assert not z[..., 2:].any()


@pytest.mark.parametrize(
    ("shape", "bright"),
    [
        ((1, 64, 64), np.s_[:0]),
        ((1, 64, 64), np.s_[0, 18, 39]),
        ((1, 64, 64), np.s_[0, (18, 30), (39, 14)]),
        ((1, 64, 64), np.s_[0, (18, 30, 50), (39, 14, 24)]),
        ((512, 8, 8), np.s_[0]),
    ],
    ids=["no outlier", "a sampled pixel", "two sampled pixels", "all three", "the first image"],
)
@pytest.mark.parametrize("groups", [0, 2])
def test_outliers_do_not_spoil_those_moments(shape, bright, groups):
    x, w = arrays((*shape, 2), (1, 1, 2, 4))
    x[bright] = 1e5
    assert_exact_variance(x, w, groups)


def assert_exact_variance(x, w, groups):
    def layer(x, w):
        y = conv(x, w)
        return y, normalized(y, groups)

    with references_for_kernels():
        y, (_, variance) = jax.jit(ck.fuse(layer))(x, w)
    rows = f64(y).reshape(*y.shape[:-1], groups, -1) if groups else f64(y)
    expected = rows.var((1, 2, 4) if groups else (0, 1, 2), keepdims=True)
    np.testing.assert_allclose(variance, expected, rtol=5e-6)


def test_squares_that_overflow_only_about_an_outlier():
    x, w = arrays((1, 64, 64, 2), (1, 1, 2, 4))
    x[0, (18, 30), (39, 14)] = 1e18
    assert_exact_variance(x, w, 0)


def test_a_group_s_channels_share_a_large_mean():
    x, w = arrays((2, 16, 16, 3), (1, 1, 3, 4))
    x[..., 0], x[..., 1], w[:, :, 0] = 1e4, 2, 1
    assert_exact_variance(x, w, 2)


@pytest.mark.parametrize(("outlier", "rereads"), [(None, False), (1e5, True)])
def test_only_outliers_cost_a_second_pass(outlier, rereads, monkeypatch):
    taken, cond = [], lax.cond

    def recording(is_accurate, *branches):
        jax.debug.callback(taken.append, is_accurate)
        return cond(is_accurate, *branches)

    x, w = arrays((1, 64, 64, 2), (1, 1, 2, 4))
    x += 100
    if outlier:
        x[0, (18, 30), (39, 14)] = outlier
    monkeypatch.setattr(lax, "cond", recording)
    with references_for_kernels(), jax.disable_jit():
        jax.block_until_ready(ck.fuse(lambda x, w: normalized(conv(x, w), 0))(x, w))
    assert taken == [not rereads]


def test_the_moments_of_a_single_feature():
    def layer(x, w):
        y = conv(x, w)
        return y, normalized(y, 0)

    with emulate("gfx942"):
        y, (_, variance) = jax.jit(ck.fuse(layer))(*arrays((1, 300, 1, 8), (3, 1, 8, 1)))
    np.testing.assert_allclose(variance, f64(y).var(keepdims=True), rtol=3e-6)


def test_an_infinite_mean_stays_infinite():
    def layer(x, w):
        y = conv(x, w)
        return normalized(y, 0), y.mean((0, 1, 2), keepdims=True)

    x, w = arrays((2, 4, 4, 2), (1, 1, 2, 4))
    x[1, 2, 2, 0] = np.inf
    assert not takes_moments(ck.fuse(layer), x, w)
    assert_unchanged(lambda fuse: fuse(layer), x, w)


def test_a_float32_norm_of_a_float64_convolution():
    with jax.enable_x64():
        args = arrays((2, 4, 4, 2), (3, 3, 2, 4), dtype="float64")
        assert_unchanged(lambda fuse: fuse(lambda x, w: normalized(conv(x, w), 0)), *args)


@pytest.mark.parametrize("groups", [None, 2])
def test_a_norm_s_backward_sums_the_gradient_of_the_bias_before_it(groups):
    def layer(x, w, bias):
        y = conv(x, w) + bias
        return normalized(y, groups)[0] if groups else jax.nn.standardize(y)

    args = arrays((2, 4, 5, 3), (3, 3, 3, 4), (4,))
    assert_same_step(layer, *args, error=1e-4)
    assert "ck_elementwise" not in passes(gradients(ck.fuse(layer)), *args, size=1)


def test_a_residual_stream_s_gradients_meet_in_an_epilogue():
    def block(x, w, v):
        return x + conv(jax.nn.relu(conv(x, w)), v)

    def pulled(x, w, v, cotangent):
        return jax.vjp(ck.fuse(block), x, w, v)[1](cotangent)[0]

    args = arrays((2, 4, 4, 8), (1, 1, 8, 2), (3, 3, 2, 8))
    assert_same_step(block, *args)
    assert "add_any" not in passes(pulled, *args, args[0], size=256)


def test_a_shortcut_s_norm_meets_the_branch_s():
    def block(x, w, v, shortcut):
        h = normalized(conv(jax.nn.relu(normalized(conv(x, w), 0)[0]), v, (2, 2)), 0)[0]
        return jnp.tanh(h + normalized(conv(x, shortcut, (2, 2)), 0)[0])

    args = arrays((2, 6, 6, 3), (1, 1, 3, 4), (3, 3, 4, 5), (1, 1, 3, 5))
    assert_same_step(block, *args, error=1e-4)
    found = list(passes(ck.fuse(block), *args, size=1))
    assert (found.count("ck_conv"), found.count("ck_norm")) == (3, 2)
    assert not takes_moments(ck.fuse(block), *args)


@pytest.mark.parametrize(
    ("policy", "count"), [("dots_saveable", 3), ("dots_with_no_batch_dims_saveable", 4)]
)
def test_checkpoint_policies_see_a_convolution(policy, count):
    def layer(x, w):
        return jnp.sin(lax.optimization_barrier(conv(x, w)))

    saving = jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, policy))
    args = arrays((2, 4, 4, 3), (1, 1, 3, 3))
    for fn, name in ((saving, "conv_general_dilated"), (ck.fuse(saving), "ck_conv")):
        assert list(passes(gradients(fn), *args, size=1)).count(name) == count


def test_auto_leaves_a_convolution_as_written_on_a_cpu_and_on_untimed_chips():
    args = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((64, 56, 56, 64), (3, 3, 64, 64))]
    step = gradients(ck.fuse(lambda x, w: jax.nn.silu(conv(x, w))))
    for arch, reason in (("cpu", "left to XLA"), ("gfx942", "not been timed on gfx942")):
        with ck.backend("auto"):
            report = ck.explain(step, *args, arch=arch)
        assert not report.kernels
        assert reason in str(report)


def test_a_pass_that_falls_back_stays_in_16_bits():
    args = arrays((2, 5, 5, 4), (3, 3, 4, 4), dtype="bfloat16")
    with references_for_kernels():
        lowered = jax.jit(gradients(ck.fuse(lambda x, w: jax.nn.silu(conv(x, w))))).lower(*args)
    lines = [line for line in lowered.as_text().splitlines() if "stablehlo.convolution" in line]
    assert len(lines) == 3
    assert not any("xf32>" in line for line in lines)
