"""The depthwise and patch kernels, in all three passes, on the suite's backend."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_oracle import Case, assert_passes, step_of
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import assert_close, assert_same_bits, emulate, f64, launches, random_array, run

import ck_jax as ck

PASSES = ("forward", "image_gradient", "weight_gradient")


def assert_runs_as(family, case, dtype):
    names = launches(step_of(case, precision="highest"), *case.arrays(dtype))
    assert {f"conv_{family}_{name}" for name in PASSES} <= {n.rpartition("_")[0] for n in names}
    assert_passes(case, dtype)


def depthwise(image, window, *geometry, **options):
    return Case.of(image, window, image[-1], *geometry, groups=image[-1], **options)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (depthwise((2, 9, 10, 12), (7, 7), padding=3), "bfloat16"),
        (depthwise((2, 150, 16), (4,), padding=[(3, 0)]), "float16"),
        (depthwise((1, 4, 9, 8, 3), (2, 3, 3), (2, 1, 3), (1, 2, 2), (1, (-1, 2), 3)), "float32"),
        *(
            on_gpu(depthwise((3, size, size, 96), (7, 7), padding=3), "bfloat16")
            for size in (56, 7)
        ),
        on_gpu(depthwise((3, 1001, 520), (4,), padding=[(3, 0)]), "bfloat16"),
        on_gpu(depthwise((3, 500, 64), (31,), padding=15), "float16"),
        on_gpu(depthwise((5, 57, 55, 144), (3, 3), padding=1), "float32"),
        on_gpu(depthwise((5, 56, 56, 72), (5, 5), 2, padding=[(1, 2), (1, 2)]), "bfloat16"),
        on_gpu(depthwise((2, 33, 33, 67), (3, 3), 1, 6, 6), "bfloat16"),
        on_gpu(depthwise((2, 8, 14, 14, 48), (3, 3, 3), (1, 2, 2), padding=1), "bfloat16"),
    ],
)
def test_depthwise(case, dtype):
    assert_runs_as("depthwise", case, dtype)


def test_depthwise_in_float64(x64):
    assert_runs_as("depthwise", depthwise((2, 7, 9, 4), (3, 3), 2, padding=1), "float64")


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case.of((2, 19, 22, 3), (7, 7), 24, 2, padding=3), "bfloat16"),
        (Case.of((2, 9, 11, 32), (3, 3), 32, padding=1, groups=4), "float16"),
        on_gpu(Case.of((3, 224, 224, 3), (7, 7), 64, 2, padding=3), "bfloat16"),
        on_gpu(Case.of((3, 56, 60, 3), (4, 4), 96, 4), "float16"),
        on_gpu(Case.of((3, 33, 35, 3), (3, 3), 32, padding=1), "float32"),
        on_gpu(Case.of((3, 28, 28, 1), (5, 5), 6, padding=2), "bfloat16"),
        on_gpu(Case.of((2, 4000, 1), (10,), 128, 5), "bfloat16"),
        on_gpu(Case.of((2, 6, 20, 20, 4), (3, 3, 3), 16, (1, 2, 2), (2, 1, 1), 1), "bfloat16"),
        on_gpu(Case.of((2, 17, 17, 16), (3, 3), 48, padding=1, groups=16), "bfloat16"),
        *(
            on_gpu(Case.of((3, size, size, c), (3, 3), c, stride, 1, 1, 32), "bfloat16")
            for size, c, stride in ((56, 128, 1), (56, 256, 2), (14, 512, 1), (7, 512, 1))
        ),
    ],
)
def test_patches(case, dtype):
    assert_runs_as("patch", case, dtype)


@st.composite
def geometries(draw, channels, features):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([2, 3, 8]))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    image = (2, *each(1, 40 // rank), groups * draw(channels))
    padding = tuple(zip(each(-1, 3), each(-1, 3), strict=True))
    case = Case(image, each(1, 3), groups * draw(features), each(1, 3), each(1, 3), padding, groups)
    assume(min(case.output) > 0 and np.gcd(case.strides, case.dilation).max() == 1)
    return case


@pytest.mark.gpu
@settings(max_examples=20)
@given(geometries(st.just(1), st.just(1)), st.sampled_from(["bfloat16", "float32"]))
def test_any_depthwise_geometry(case, dtype):
    assert_runs_as("depthwise", case, dtype)


@pytest.mark.gpu
@settings(max_examples=20)
@given(geometries(st.integers(1, 8), st.integers(2, 9)), st.sampled_from(["bfloat16", "float32"]))
def test_any_geometry_of_small_groups(case, dtype):
    assert_runs_as("patch", case, dtype)


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx950", "bfloat16"), ("gfx1030", "float16"), ("gfx1100", "bfloat16")]
)
def test_patches_on_other_layouts_of_lanes(arch, dtype):
    with emulate(arch):
        assert_passes(Case.of((2, 9, 11, 6), (3, 3), 16, 2, padding=1, groups=2), dtype)


@pytest.mark.compilers("nvrtc")
@pytest.mark.parametrize(("channels", "kernels"), [(256, 1), (1024, 0)])
def test_auto_takes_only_the_groups_on_which_it_wins(channels, kernels):
    case = Case.of((128, 7, 7, channels), (3, 3), channels, padding=1, groups=32)
    shapes = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in (case.image, case.kernel))
    with ck.backend("auto"):
        assert len(ck.explain(case.conv, *shapes, arch="sm_90").kernels) == kernels


# No tile divides these images, and their last rows and columns lie under no window.
RAGGED = {
    "depthwise": depthwise((2, 14, 24, 8), (3, 3), 2),
    "patch": Case.of((2, 14, 24, 6), (3, 3), 8, 2, groups=2),
}
each_family = pytest.mark.parametrize("case", RAGGED.values(), ids=RAGGED)


@each_family
def test_a_nan_reaches_only_the_results_whose_sums_hold_it(case):
    image, kernel, cotangent = case.arrays("bfloat16")
    image[:, -1], image[:, :, -1] = np.nan, np.inf
    image[0, -2, -2, 0] = image[1, 3, 5, 1] = cotangent[1, 2, 3, -1] = np.nan
    arrays = image, kernel, cotangent
    expected, magnitudes = case.passes(*arrays), case.passes(*map(np.abs, f64(arrays)))
    for y, z, size in zip(run(step_of(case), *arrays), expected, magnitudes, strict=True):
        assert 0 < np.isnan(z).mean() < 0.5
        assert_close(y, z, magnitude=size)


@each_family
@pytest.mark.parametrize("axes", [(0, 1, 2), (3,)], ids=["over pixels", "over channels"])
def test_an_epilogue_with_operands_and_a_sum(case, axes):
    image, kernel, residual = case.arrays("bfloat16")
    images, *_, features = case.output
    bias = random_array((images, 1, 1, features) if axes == (3,) else (features,), seed=3)

    @ck.fuse
    def layer(image, kernel, bias, residual):
        y = case.conv(image, kernel, out_dtype="float32", epilogue=lambda y: y + bias + residual)
        return y, y.sum(axes)

    y, total = run(layer, image, kernel, bias, residual, calls=1)
    expected = case.passes(image, kernel, residual)[0] + f64(bias) + f64(residual)
    assert_close(y, expected)
    assert_close(total, expected.sum(axes), magnitude=np.abs(expected).sum(axes))


@each_family
def test_each_kernel_of_a_mapped_axis_has_its_own_gradient(case):
    image, kernel, cotangent = case.arrays("bfloat16")
    kernels, cotangents = np.stack([kernel, -kernel[::-1]]), np.stack([cotangent, cotangent[::-1]])
    results = run(jax.vmap(step_of(case), (None, 0, 0)), image, kernels, cotangents)
    for i in range(2):
        for y, z in zip(results, case.passes(image, kernels[i], cotangents[i]), strict=True):
            assert_close(y[i], z)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        depthwise((64, 56, 56, 96), (7, 7), padding=3),
        Case.of((32, 224, 224, 3), (7, 7), 64, 2, padding=3),
    ],
    ids=RAGGED,
)
def test_gradients_are_repeatable(case):
    step, arrays = jax.jit(step_of(case)), jax.device_put(case.arrays("bfloat16"))
    for first, again in zip(step(*arrays), step(*arrays), strict=True):
        assert_same_bits(again, first)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [64, 8], ids=RAGGED)
def test_one_image_of_more_than_2_to_the_31_elements(groups):
    """All is zero but for the last corner, whose results are those of a small image."""
    side, corner = 5800, np.s_[:, -12:, -12:]
    small = Case.of((1, 12, 12, 64), (3, 3), 64, padding=1, groups=groups)
    image, kernel, cotangent = small.arrays("bfloat16")
    image[:, 0] = image[:, :, 0] = cotangent[:, 0] = cotangent[:, :, 0] = 0

    def grown(x):
        return jnp.pad(x, [(0, 0), (side - 12, 0), (side - 12, 0), (0, 0)])

    def one_pass(i, image, kernel, cotangent):
        result = step_of(small)(grown(image), kernel, grown(cotangent))[i]
        return result if i == 2 else result[corner]

    # One at a time, so that only two such images exist at once.
    for i, expected in enumerate(small.passes(image, kernel, cotangent)):
        assert_close(run(partial(one_pass, i), image, kernel, cotangent, calls=1), expected)
