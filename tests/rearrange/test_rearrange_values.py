"""Both ops against the index map and against `lax`, on whichever kernels small problems get."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from index_map import Case, cases
from jax import lax
from support import assert_close, assert_same_bits, f64, random_array, run

import ck_jax as ck

UNEVEN = Case((7, 6), (3, 2), strides=(2, 1), dilation=(1, 2), padding=((2, 0), (1, 3)))


@settings(max_examples=40)
@given(cases())
def test_any_geometry(case):
    case.check()


@given(cases())
def test_any_geometry_in_xla(case):
    with ck.backend("xla"):
        case.check("bfloat16", reduce="mean", calls=0)


@given(cases())
def test_mean(case):
    case.check(reduce="mean")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
@pytest.mark.parametrize("channels", [3, 8])
def test_floats(dtype, channels, x64):
    Case((6, 5), (3, 3), padding=1, channels=channels).check(dtype)


@pytest.mark.parametrize("backend", [None, "xla"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "complex64", "complex128"])
def test_other_types(dtype, backend, x64):
    """Integers wrap, bools are or-ed, and small integers in complex numbers sum exactly."""
    case = Case((5, 4), (3, 2), padding=1, channels_first=dtype in ("int8", "complex128"))

    def data(shape):
        if not dtype.startswith("complex"):
            return random_array(shape, dtype)
        return (random_array(shape, "int8", 1) + 1j * random_array(shape, "int8", 2)).astype(dtype)

    def both(image, columns):
        with ck.backend(backend) if backend else contextlib.nullcontext():
            return case.unfold(image), case.fold(columns)

    image, columns = data(case.image_shape), data(case.columns_shape)
    unfolded, folded = run(both, image, columns, calls=0 if backend else 2)
    assert_same_bits(unfolded, case.expected_columns(image))
    assert_same_bits(folded, case.expected_image(columns))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float8_e3m4"])
def test_every_bit_pattern_is_copied(dtype):
    width = jnp.dtype(dtype).itemsize
    image = np.arange(256**width, dtype=f"u{width}").view(jnp.dtype(dtype)).reshape(-1, 64)
    case = Case((len(image),), (1,), channels=64, batch=())
    assert_same_bits(run(case.unfold, image), image)


def test_sums_are_rounded_once():
    """In bfloat16, 256 + 1 is 256."""
    columns = np.ones((5, 5), jnp.bfloat16)
    columns[0, 4] = 256
    assert run(lambda c: ck.column_to_image(c, (9,), (5,)), columns)[4, 0] == 260


def test_fp8_sums_saturate():
    columns = np.full((2, 2), 448, jnp.float8_e4m3fn)

    def fold(c):
        return ck.column_to_image(c, (3,), (2,))

    np.testing.assert_array_equal(f64(run(fold, columns)), 448)
    with ck.backend("xla"):
        np.testing.assert_array_equal(f64(fold(columns)), 448)


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(2, 0), (-1, 3)]])
def test_channels_first_is_lax_patches(padding):
    image = random_array((2, 3, 9, 8))

    def ours(x):
        return ck.image_to_column(
            x, (3, 2), strides=(2, 3), dilation=(1, 2), padding=padding, channels_first=True
        )

    theirs = lax.conv_general_dilated_patches(
        image, (3, 2), (2, 3), padding, rhs_dilation=(1, 2), precision=lax.Precision.HIGHEST
    )
    assert_close(run(ours, image), theirs)


@pytest.mark.parametrize("groups", [None, 2])
def test_columns_times_kernel_is_a_convolution(groups):
    count = groups or 1
    image, kernel = random_array((2, 7, 6, 8)), random_array((3, 3, 8 // count, 6), seed=1)

    def ours(x, w):
        columns = ck.image_to_column(x, (3, 3), strides=2, padding="SAME", groups=groups)
        if groups is None:
            return ck.gemm(columns, w.reshape(-1, 6), precision="highest")
        weights = w.reshape(-1, groups, 6 // groups).transpose(1, 0, 2)
        y = ck.gemm(columns[..., None, :], weights, precision="highest")
        return y.reshape(*y.shape[:3], 6)

    def theirs(x, w):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(
            x, w, (2, 2), "SAME", None, None, layout, count, precision="highest"
        )

    magnitude = theirs(abs(image), abs(kernel))
    assert_close(run(ours, image, kernel, calls=2), theirs(image, kernel), magnitude=magnitude)


@pytest.mark.parametrize(
    "case",
    [
        Case((4, 4), (3, 3), batch=(0,)),
        Case((4, 4), (3, 3), channels=0, channels_first=True),
        Case((4, 4), (3, 3), channels=0, groups=2),
        Case((4, 2), (3, 3)),
        Case((0,), (2,), padding=2),
    ],
    ids=["no images", "no planes", "no channels", "no windows", "only padding"],
)
def test_empty(case):
    case.check(calls=0)


def test_eager_calls():
    image = random_array(UNEVEN.image_shape)
    columns = np.asarray(UNEVEN.unfold(image))
    assert_same_bits(columns, UNEVEN.expected_columns(image))
    UNEVEN.assert_sums(np.asarray(UNEVEN.fold(columns)), columns)


def test_an_inf_stays_one_inf():
    image = np.ones((4, 4, 1), np.float32)
    image[0, 0] = np.inf
    columns = run(lambda x: ck.image_to_column(x, (3, 3)), image)
    assert np.isinf(columns).sum() == 1
    assert not np.isnan(columns).any()


def _there_and_back(size, window, stride, reduce):
    def both(x):
        columns = ck.image_to_column(x, window, strides=stride)
        return ck.column_to_image(columns, (size, size), window, strides=stride, reduce=reduce)

    return run(both, np.ones((size, size, 1), np.float32), calls=2)[..., 0]


def test_overlaps_add_up():
    counts = [1, 2, 2, 1]
    np.testing.assert_array_equal(_there_and_back(4, (3, 3), 1, "sum"), np.outer(counts, counts))
    np.testing.assert_array_equal(_there_and_back(4, (3, 3), 1, "mean"), np.ones((4, 4)))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_pixels_under_no_window_are_zero(reduce):
    covered = [1, 1, 0, 1, 1]
    np.testing.assert_array_equal(_there_and_back(5, (2, 2), 3, reduce), np.outer(covered, covered))


@pytest.mark.gpu
def test_one_batch_of_over_2_to_the_31_elements():
    """96 images of 224x224x64, image n filled with n."""

    @jax.jit
    def last_patch():
        image = lax.broadcasted_iota(jnp.uint8, (96, 224, 224, 64), 0)
        return ck.image_to_column(image, (3, 3), padding="SAME")[-1, -1, -1]

    expected = np.zeros((3, 3, 64), np.uint8)
    expected[:2, :2] = 95
    assert_same_bits(last_patch(), expected.ravel())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case((2**14, 2**14), (3, 3), padding=1, channels=2, batch=()),
        Case((224, 224), (3, 3), padding=1, channels=3, batch=(3200,)),
        Case((224, 224), (3, 3), padding=1, channels=3, batch=(3200,), channels_first=True),
    ],
    ids=["one image", "channels last", "channels first"],
)
def test_over_2_to_the_32_elements(case):
    """There and back, every pixel is multiplied by the number of windows over it."""
    assert math.prod(case.image_shape) * 9 > 2**32

    @jax.jit
    def is_right(rows, columns):
        image = (jnp.arange(math.prod(case.image_shape)) % 251).astype("u1")
        image = image.reshape(case.image_shape)
        coverage = rows[:, None] * columns
        coverage = coverage if case.channels_first else coverage[..., None]
        return (case.fold(case.unfold(image)) == image * coverage).all()

    assert is_right(*(np.r_[2, [3] * (size - 2), 2].astype("u1") for size in case.spatial))
