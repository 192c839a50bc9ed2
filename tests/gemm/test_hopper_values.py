"""Hopper's GEMM kernel against float64, in each of its tilings. Sizes leave every tile ragged."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_bits, f64, launches, random_array, run
from support.gemm_cases import Case
from support.gemm_epilogues import (
    ALL_REDUCERS,
    lookups,
    qkv,
    reductions,
    rolled,
    rows_by_number,
    windows,
)

import ck_jax as ck
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._plan.gemm import hopper, hopper_search, hopper_tiling, hopper_waves, select
from ck_jax._plan.gemm.hopper_search import TILINGS
from ck_jax._plan.gemm.hopper_tiling import WarpgroupTiling

pytestmark = pytest.mark.hopper

SHARED = WarpgroupTiling(64, 256)
PING_PONG = WarpgroupTiling(128, 128, ping_pong=True)
LAYOUTS = ["NN", "NT", "TN", "TT"]


@pytest.fixture(autouse=True)
def only_hopper(monkeypatch):
    monkeypatch.setattr(select, "_PLANNERS", (hopper.hopper_plans,))


@pytest.fixture
def few_cores(monkeypatch):
    """Makes small problems take several waves, as large ones do."""

    def plans(problem, arch):
        return hopper.hopper_plans(problem, replace(arch, cores=4))

    monkeypatch.setattr(select, "_PLANNERS", (plans,))


@pytest.fixture
def tiling(request, monkeypatch):
    monkeypatch.setattr(hopper_search, "TILINGS", (request.param,))
    return request.param


def in_tilings(*tilings):
    def name(t):
        return f"{t.consumers}x{t.rows}x{t.width}{'-ping-pong' * t.ping_pong}"

    return pytest.mark.parametrize("tiling", tilings, indirect=True, ids=name)


@dataclass(frozen=True)
class HopperCase(Case):
    m: int = 392
    k: int = 336
    n: int = 464
    split_k: int | None = 1

    def operation(self):
        return Gemm(super().operation().spec)


@in_tilings(*TILINGS)
def test_every_tiling_over_several_waves(tiling, few_cores):
    layout = LAYOUTS[TILINGS.index(tiling) % 4]
    m, n = 5 * tiling.tile_m + 40, 2 * tiling.width + 24
    HopperCase(m=m, k=200, n=n, layout=layout, out="bfloat16").check()


@pytest.mark.parametrize(
    "case",
    [
        HopperCase(a="float16", out="float16", layout="TN", m=128, k=8, n=64),
        HopperCase(gating="pair", out="bfloat16"),
        HopperCase(gating="halves"),
        HopperCase(gating="halves", layout="NT", a_batch=(2,), b_batch=(2,)),
        HopperCase(a_batch=(2, 1, 3), b_batch=(1, 2, 3), terms=((2, 2, 1, 392, 464),)),
        HopperCase(a_batch=(3,), terms=((3, 1, 464), (1, 392, 1), (1, 1, 1))),
        HopperCase(terms=((392, 464),), in_place=True),
        HopperCase(summed=(-2,), terms=((1, 464),), out="bfloat16"),
        HopperCase(a_batch=(3,), summed=(-2,), n=461),
        HopperCase(split_k=3, terms=((1, 464),), summed=(-2,)),
        HopperCase(split_k=3, gating="pair", a_batch=(2, 1), b_batch=(2, 3)),
        HopperCase(split_k=2, a="int8", layout="NT"),
        HopperCase(split_k=2, n=461),
        HopperCase(split_k=5, gating="pair", deterministic=False),
        HopperCase(m=256, k=9000, n=264, layout="TN", split_k=7),
        HopperCase(m=391, k=333, n=461, out="bfloat16", terms=((391, 461),)),
        HopperCase(m=391, k=333, n=461, layout="TT", gating="halves", a_batch=(2,), b_batch=(2,)),
        HopperCase(n=462, gating="halves", out="bfloat16"),
        HopperCase(a="int8", layout="NT"),
        HopperCase(a="int8", layout="TN", m=391, k=333, n=462),
        HopperCase(a="float8_e4m3fn", b="float8_e5m2", layout="NT", out="bfloat16"),
        HopperCase(a="float8_e5m2", b="float8_e4m3fn"),
        HopperCase(b="int8"),
        HopperCase(m=197, terms=((3, 197, 464), (1, 197, 1)), a_batch=(3,), out="bfloat16"),
        HopperCase(b="int4", n=462),
        HopperCase(b="int4", scales=(0, 128), out="bfloat16"),
        HopperCase(b="int4", scales=(0, 32), layout="NT", k=333, n=461),
        HopperCase(a="float16", b="int8", scales=(0, 96), gating="halves"),
        HopperCase(b="int4", scales=(0, 64), gating="pair", split_k=4),
        HopperCase(a="float32", multiply="bfloat16", layout="TN"),
    ],
    ids=str,
)
def test_problem(case, few_cores):
    case.check()


@pytest.mark.parametrize(
    "case",
    [
        HopperCase(m=304, n=392, layout="TN", out="bfloat16"),
        HopperCase(m=392, n=300, layout="NT", terms=((392, 300), (392, 1), (1, 300))),
        HopperCase(m=120, n=2392, terms=((120, 2392), (1, 2392)), in_place=True),
        HopperCase(m=120, n=1192, gating="halves", layout="NT", a_batch=(3,), b_batch=(3,)),
        HopperCase(m=1025, n=120, gating="pair", terms=((1025, 120),), deterministic=False),
        HopperCase(m=56, n=1064, layout="TN", terms=((56, 1064), (1, 1064)), out="bfloat16"),
    ],
    ids=str,
)
def test_a_problem_cut_into_whole_waves_and_a_rest(case, few_cores, monkeypatch):
    monkeypatch.setattr(hopper_waves, "_LEAST_GAIN", -1e6)
    monkeypatch.setattr(hopper_waves, "_LEAST_SHARE", -1e6)
    case = replace(case, k=8200, split_k=None)
    assert sum(name.startswith("gemm_hopper") for name in launches(case, *case.shapes())) == 2
    case.check()


@pytest.fixture
def cluster_k(request, monkeypatch):
    monkeypatch.setattr(hopper_search, "splits_of_k", lambda *_: [(1, request.param)])
    monkeypatch.setattr(hopper, "cut_into_waves", lambda *_: None)
    return request.param


@pytest.mark.parametrize(
    ("tiling", "cluster_k", "case"),
    [
        (SHARED, 2, HopperCase(terms=((1, 464), (392, 464)), out="bfloat16")),
        (SHARED, 3, HopperCase(layout="TN", a_batch=(2,), b_batch=(2,))),
        (WarpgroupTiling(64, 128), 8, HopperCase(k=1200, gating="pair", out="bfloat16")),
        (WarpgroupTiling(64, 128, consumers=3), 6, HopperCase(a="int8", layout="NT", k=1000)),
        (
            WarpgroupTiling(128, 128),
            4,
            HopperCase(m=391, k=333, n=461, terms=((391, 461),), in_place=True),
        ),
        (WarpgroupTiling(64, 128), 2, HopperCase(a="float8_e4m3fn", layout="NT")),
        (WarpgroupTiling(64, 32, ping_pong=True), 4, HopperCase(n=16, k=72)),
        (PING_PONG, 3, HopperCase(layout="TT", out="bfloat16")),
    ],
    indirect=["tiling", "cluster_k"],
    ids=str,
)
def test_a_cluster_splits_k_in_one_launch(tiling, cluster_k, case):
    kernels = ck.explain(case, *case.shapes()).kernels
    assert kernels[-1].name.startswith("gemm_hopper") and kernels[-1].grid[0] % cluster_k == 0
    case.check()


@pytest.mark.parametrize(("down", "across"), [(1, 1), (2, 2), (1, 4), (4, 1)])
@pytest.mark.parametrize("layout", ["NN", "TT"])
def test_a_cluster_shares_its_loads(down, across, layout, monkeypatch):
    monkeypatch.setattr(hopper_search, "_sharings", lambda *_: [(down, across)])
    HopperCase(layout=layout, terms=((1, 464),), summed=(-2,), out="bfloat16").check()


def gelu(x):
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


@in_tilings(SHARED, WarpgroupTiling(128, 192, ping_pong=True))
def test_rolled_epilogue_with_a_pair_and_a_sum(tiling, few_cores, monkeypatch):
    monkeypatch.setattr(hopper_tiling, "_LONGEST_UNROLLED", 0)
    HopperCase(gating="pair", terms=((1, 464),), summed=(-2,), out="bfloat16").check()


@pytest.mark.parametrize("n", [528, 525])
@in_tilings(PING_PONG, WarpgroupTiling(128, 192, ping_pong=True))
def test_long_epilogue_with_whole_operands_and_several_results(tiling, n, few_cores):
    m, k = 1000, 72
    a, b = random_array((m, k), "bfloat16", 0), random_array((k, n), "bfloat16", 1, scale=k**-0.5)
    bias, residual = random_array((n,), "float32", 2), random_array((m, n), "bfloat16", 3)
    keep = random_array((m, n), "float32", 4) > 0

    def fused(a, b, bias, residual, keep):
        def epilogue(acc):
            hidden = jax.nn.gelu(acc + bias, approximate=False)
            return jnp.where(keep, hidden, 0) + residual, acc > residual

        return ck.gemm(a, b, epilogue=epilogue, split_k=1)

    y, greater = run(fused, a, b, bias, residual, keep, calls=1)
    product, magnitude = f64(a) @ f64(b), np.abs(f64(a)) @ np.abs(f64(b)) + 4
    assert_close(y, keep * gelu(product + bias) + f64(residual), magnitude=magnitude)
    is_clear = np.abs(product - f64(residual)) > 1e-4
    np.testing.assert_array_equal(greater[is_clear], (product > f64(residual))[is_clear])


def test_fp8_sums_keep_their_small_terms():
    a = np.ones((128, 16384), jnp.float8_e4m3fn)
    a[:, 0] = 256
    y = run(lambda a: ck.gemm(a, a, transpose_b=True, split_k=1), a, calls=1)
    assert np.abs(y - 81919).max() <= 128


@pytest.mark.parametrize(
    ("tiling", "split_k"), [(SHARED, 1), (SHARED, 4), (PING_PONG, 1)], indirect=["tiling"]
)
def test_repeats_bit_for_bit(tiling, split_k):
    case = HopperCase(m=3000, k=1000, n=2000, terms=((3000, 2000),), summed=(-2,), split_k=split_k)
    operands = jax.device_put(case.operands())
    assert any(name.startswith("gemm_hopper") for name in launches(case, *operands))
    fn = jax.jit(case)
    first = fn(*operands)
    for _ in range(10):
        for result, expected in zip(fn(*operands), first, strict=True):
            assert_same_bits(result, expected)


EPILOGUES = {
    "rotary halves": qkv((2, 200), (4, 2, 2), 128),
    "half tables": qkv((328,), (5, 1, 2), 64, half_tables=True),
    "rotary pairs": qkv((328,), (4, 2, 1), 64, interleaved=True, half_tables=True),
    "bfloat16 pairs": qkv(
        (200,), (2, 2, 1), 64, interleaved=True, half_tables=True, tables="bfloat16"
    ),
    "heads of 96": qkv((200,), (2, 1, 1), 96, out="float32"),
    "roll by one": rolled(200, 320, 1, 16),
    "boxes": windows(208, 320, (16, 160), (64, 256)),
    "windows": windows(201, 270, (2, 150), (3, 141)),
    "lookups": lookups((2, 200, 275)),
    "rows by number": rows_by_number((3, 100, 384), 64),
    "reductions": reductions((2, 200, 333), *ALL_REDUCERS, nans=True),
}


@in_tilings(SHARED, PING_PONG, WarpgroupTiling(64, 192, consumers=3))
@pytest.mark.parametrize("name", EPILOGUES)
def test_maps_partners_gathers_and_reducers(name, tiling, few_cores):
    EPILOGUES[name].check(split_k=1)


@in_tilings(WarpgroupTiling(128, 192, ping_pong=True))
@pytest.mark.parametrize("name", ["rotary halves", "half tables", "rotary pairs", "reductions"])
def test_the_large_ping_pong_tile_either_way_up(name, tiling, few_cores):
    EPILOGUES[name].check(split_k=1)


@pytest.mark.parametrize("split_k", [None, 3])
def test_rotary_embedding_of_a_deep_product(split_k):
    qkv((64,), (2, 1, 1), 64, k=2048).check(split_k=split_k)
