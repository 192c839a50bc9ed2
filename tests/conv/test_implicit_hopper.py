"""The implicit GEMM on Hopper's main loop against float64. Sizes leave every tile ragged."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from conv_oracle import Case, assert_passes, step_of
from implicit_cases import assert_epilogues, random_cases
from support import assert_close, f64, launches, run

from ck_jax._plan.conv import hopper, select
from ck_jax._plan.gemm import hopper_search
from ck_jax._plan.gemm.hopper_tiling import WarpgroupTiling

pytestmark = pytest.mark.hopper

SAME = Case.of((5, 19, 23, 64), (3, 3), 136, padding=1)
STRIDED = Case.of((5, 19, 22, 128), (3, 3), 72, strides=2, padding=((1, 1), (0, 1)))
GEOMETRIES = {
    "same": SAME,
    "strided": STRIDED,
    "phases without taps": Case.of((6, 15, 14, 64), (1, 1), 128, strides=2),
    "uneven": Case.of((4, 21, 25, 72), (2, 4), 40, (3, 2), (2, 3), ((-1, 4), (5, -2))),
    "common factor": Case.of((4, 21, 25, 64), (3, 2), 64, strides=(2, 4), dilation=2, padding=2),
    "dilated": Case.of((3, 20, 31, 96), (3, 3), 96, dilation=(2, 6), padding=(2, 6)),
    "valid": Case.of((3, 20, 31, 64), (2, 5), 64),
    "more padding than taps": Case.of((3, 9, 13, 64), (3, 3), 64, padding=((4, 0), (3, 5))),
    "cropped": Case.of((3, 19, 23, 64), (3, 3), 64, padding=((0, -2), (-2, -1))),
    "1-D": Case.of((3, 301, 80), (7,), 200, padding=((6, 0),)),
    "1-D, strided": Case.of((3, 301, 64), (16,), 64, strides=8, padding=4),
    "3-D": Case.of((2, 5, 9, 11, 64), (3, 3, 3), 64, padding=1),
    "3-D, strided": Case.of((2, 6, 9, 11, 64), (2, 3, 3), 64, strides=(2, 1, 2), padding=(0, 1, 1)),
    "groups": Case.of((3, 14, 15, 192), (3, 3), 384, strides=(2, 1), padding=1, groups=3),
    "rows that TMA cannot read": Case.of((3, 14, 15, 36), (3, 3), 44, padding=1),
    "three features": Case.of((4, 14, 15, 128), (3, 3), 3, padding=1),
    "groups of 32": Case.of((3, 7, 50, 96), (3, 3), 96, padding=1, groups=3),
    "wide": Case.of((2, 3, 150, 64), (3, 3), 72, padding=1),
    "patches": Case.of((128, 32, 48, 3), (16, 16), 64, strides=16),
}


def plan_with(monkeypatch, shares_pixels, cores=4):
    """Leaves only Hopper's kernel. On few cores, small problems take several waves."""
    every = hopper.hopper_gemms
    monkeypatch.setattr(hopper, "hopper_gemms", lambda p: [every(p)[-1 if shares_pixels else 0]])

    def plans(problem, arch):
        return hopper.hopper_conv_plans(problem, replace(arch, cores=cores))

    monkeypatch.setattr(select, "_PLANNERS", (plans,))


@pytest.fixture(params=[False, True], ids=["each tap", "halo"])
def loads(request, monkeypatch):
    plan_with(monkeypatch, request.param)
    return request.param


@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometries(name, loads):
    assert_passes(GEOMETRIES[name], "bfloat16")


def test_random_geometries(loads, monkeypatch):
    monkeypatch.setattr(hopper_search, "TILINGS", ())
    monkeypatch.setattr(hopper_search, "TALL_TILINGS", (WarpgroupTiling(64, 64, ping_pong=True),))
    for case in random_cases(16, channels=64, features=64):
        assert_passes(case, "bfloat16")


@pytest.mark.parametrize("per_image", [False, True])
@pytest.mark.parametrize("name", ["same", "wide", "strided", "phases without taps"])
def test_epilogues(name, per_image, loads):
    assert_epilogues(GEOMETRIES[name], per_image=per_image)


def test_an_epilogue_in_groups(loads):
    assert_epilogues(GEOMETRIES["groups"])


@pytest.mark.parametrize(
    "tiling",
    [*hopper_search.TALL_TILINGS, WarpgroupTiling(64, 256), WarpgroupTiling(64, 128, consumers=3)],
    ids=lambda tiling: tiling.name,
)
def test_tilings(tiling, loads, monkeypatch):
    monkeypatch.setattr(hopper_search, "TILINGS", ())
    monkeypatch.setattr(hopper_search, "TALL_TILINGS", (tiling,))
    *_, name = launches(SAME.conv, *SAME.arrays("float16")[:2])
    assert name == f"conv_forward_hopper_{tiling.name}{'_halo' * loads}"
    assert_passes(SAME, "float16")


@pytest.mark.parametrize("strides", [1, 2])
def test_few_pixels_split_k(strides, monkeypatch):
    plan_with(monkeypatch, False, cores=132)
    assert_passes(Case.of((2, 9, 9, 448), (3, 3), 448, strides=strides, padding=1), "bfloat16")


def test_an_infinity_reaches_only_the_windows_over_it(loads):
    """Neighbouring rows and images follow one another in a box."""
    image, kernel, cotangent = SAME.arrays("bfloat16")
    image = np.array(image)
    image[1, 0, 0, 0] = image[2, -1, -1, 5] = image[3, 7, 0, 9] = image[3, 12, -1, 63] = np.inf
    expected = SAME.passes(image, kernel, cotangent)[0]
    magnitude = SAME.passes(*map(np.abs, f64([image, kernel, cotangent])))[0]
    assert_close(run(SAME.conv, image, kernel), expected, magnitude=magnitude)


def test_a_nan_stays_in_its_group(loads):
    """A box of 64 channels reaches into the next group."""
    case = Case.of((3, 9, 11, 144), (3, 3), 144, padding=1, groups=3)
    image, kernel, cotangent = arrays = [np.array(x) for x in case.arrays("bfloat16")]
    image[1, 4, 4, 48] = cotangent[2, 3, 3, 48] = kernel[1, 1, 0, 96] = np.nan
    expected, magnitudes = case.passes(*arrays), case.passes(*map(np.abs, f64(arrays)))
    for y, z, size in zip(run(step_of(case), *arrays), expected, magnitudes, strict=True):
        assert_close(y, z, magnitude=size)


def test_vmap_gives_each_image_its_own_kernel(loads):
    image, kernel, cotangent = SAME.arrays("bfloat16")
    images, kernels = np.stack([image, image[::-1]]), np.stack([kernel, kernel[::-1]])
    outputs = run(jax.vmap(SAME.conv), images, kernels, calls=1)
    for output, x, w in zip(outputs, images, kernels, strict=True):
        magnitude = SAME.passes(*map(np.abs, f64([x, w, cotangent])))[0]
        assert_close(output, SAME.passes(x, w, cotangent)[0], magnitude=magnitude)
