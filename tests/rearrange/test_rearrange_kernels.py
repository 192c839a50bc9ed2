"""The kernels that are compiled for one geometry, and the rules that choose among them."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from index_map import Case, cases
from support import SUITE_BACKEND, assert_close, emulate, has_gpu, launches, random_array, run

import ck_jax as ck
from ck_jax._plan.rearrange import geometry, problem, select

pytestmark = pytest.mark.skipif(
    not (has_gpu() or SUITE_BACKEND.startswith("emulate")), reason="these are the GPU's kernels"
)

STEM = Case((21, 150), (7, 7), strides=2, padding=3)
PLANES = Case((9, 32), (3, 3), padding=1, channels_first=True)

# The case, its dtype, and the kernel that both ops get.
KERNELS = {
    "wide": (Case((6, 7), (3, 3), padding=1, channels=16, groups=2), "bfloat16", "direct"),
    "joined pixels": (Case((32, 48), (16, 16), strides=8), "bfloat16", "direct"),
    "stem": (STEM, "bfloat16", "narrow"),
    "video": (
        Case((4, 9, 11), (2, 3, 3), (1, 2, 3), (2, 1, 2), ((1, 0), (-1, 2), (4, 1)), 6, groups=2),
        "float32",
        "narrow",
    ),
    "signal": (Case((1500,), (5,), strides=2, padding=((4, 0),)), "float16", "narrow"),
    "planes": (PLANES, "bfloat16", "planar"),
    "strided planes": (
        Case((11, 24), (7, 7), strides=2, padding=3, channels_first=True),
        "float32",
        "planar",
    ),
    "odd volumes": (
        Case((4, 7, 13), (2, 3, 2), (1, 2, 3), (2, 2, 2), ((1, 0), (0, 2), (-1, 2)), 2, 2, True),
        "float16",
        "planar",
    ),
    "planar patches": (
        Case((28, 56), (14, 14), strides=14, channels_first=True),
        "bfloat16",
        "planar",
    ),
    "small planes": (
        Case((7, 7), (3, 3), padding=1, channels=7, channels_first=True),
        "bfloat16",
        "planar",
    ),
    "large odd planes": (
        Case((35, 35), (3, 3), padding=1, channels=1, channels_first=True),
        "bfloat16",
        "planar",
    ),
    "long frames": (Case((400,), (130,), strides=16, channels_first=True), "float32", "direct"),
}


@pytest.fixture
def specialised(monkeypatch):
    """Small problems get the kernels of large ones."""
    monkeypatch.setattr(select, "_SMALL_PER_CORE", 0)


def _launches(case, dtype):
    image = jax.ShapeDtypeStruct(case.image_shape, dtype)
    return launches(lambda x: case.fold(case.unfold(x)), image)


@pytest.mark.parametrize("name", KERNELS)
def test_specialised(name, specialised):
    case, dtype, kernel = KERNELS[name]
    assert _launches(case, dtype) == [
        f"ck_image_to_column_{kernel}",
        f"ck_column_to_image_{kernel}",
    ]
    case.check(dtype)


@given(case=cases())
def test_specialised_for_any_geometry(case, specialised):
    case.check("bfloat16")


@pytest.mark.parametrize("case", [STEM, PLANES], ids=["narrow", "planar"])
def test_specialised_mean_and_its_transpose(case, specialised):
    columns, cotangent = random_array(case.columns_shape), random_array(case.image_shape, seed=1)

    def both(c, g):
        image, pull_back = jax.vjp(lambda c: case.fold(c, "mean"), c)
        return image, *pull_back(g)

    image, gradient = run(both, columns, cotangent, calls=2)
    case.assert_sums(image, columns, "mean")
    assert_close(gradient, case.expected_columns(cotangent / case.coverage()))


def test_strides_far_longer_than_the_window(specialised):
    Case((3, 30000), (2, 3), strides=(10**9, 5000)).check()


def test_32_lane_waves(specialised):
    with emulate("gfx1100"):
        STEM.check("bfloat16")


@pytest.mark.parametrize("name", ["wide", "stem", "planes", "small planes", "large odd planes"])
def test_a_batch_beyond_32_bit_offsets_is_cut_into_chunks(name, specialised, monkeypatch):
    case, dtype, _ = KERNELS[name]
    case = replace(case, batch=(7,))
    limit = math.prod(case.columns_shape) // (16 if name == "wide" else 2)
    monkeypatch.setattr(problem, "_MAX_32_BIT_OFFSET", limit)
    (kernel,) = ck.explain(case.unfold, jax.ShapeDtypeStruct(case.image_shape, dtype)).kernels
    assert kernel.grid[1] == 3
    case.check(dtype)


def test_an_image_beyond_32_bit_offsets(monkeypatch):
    case = Case((7, 6), (3, 2), strides=(2, 1), dilation=(3, 2), padding=2)
    (narrow,) = ck.explain(case.unfold, random_array(case.image_shape)).kernels
    monkeypatch.setattr(problem, "_MAX_32_BIT_OFFSET", 10)
    (wide,) = ck.explain(case.unfold, random_array(case.image_shape)).kernels
    assert wide.code != narrow.code
    case.check()


def test_small_problems_share_one_source():
    def sources(case):
        image = random_array(case.image_shape)
        return [k.source for k in ck.explain(lambda x: case.fold(case.unfold(x)), image).kernels]

    assert sources(Case((5, 5), (3, 3))) == sources(Case((9,), (2,), 2, 3, 1, channels_first=True))


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 224, 641, 2**16 + 1, 2**30 - 1, 2**30])
def test_reciprocals_divide_exactly(divisor):
    reciprocal = geometry.Divisor(divisor).reciprocal
    multiples = np.linspace(1, (2**31 - 1) // divisor, 1000, dtype=np.int64) * divisor
    n = np.concatenate([multiples, multiples - 1, [0, 2**31 - 1]])
    np.testing.assert_array_equal(n * (reciprocal % 2**32) >> (reciprocal >> 32), n // divisor)
