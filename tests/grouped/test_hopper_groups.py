"""Hopper's kernel on groups, in each of its tilings and over several waves."""

from dataclasses import dataclass, replace

import pytest
from support.grouped_cases import LARGEST, Grouped

from ck_jax._plan.gemm import hopper, hopper_search, select
from ck_jax._plan.gemm.hopper_tiling import WarpgroupTiling

pytestmark = pytest.mark.hopper


@pytest.fixture(autouse=True)
def hopper_with_few_cores(monkeypatch):

    def plans(problem, arch):
        return hopper.hopper_plans(problem, replace(arch, cores=4))

    monkeypatch.setattr(select, "_PLANNERS", (plans,))


@dataclass(frozen=True)
class Hopper(Grouped):
    m: int = 712
    k: int = 200
    n: int = 464
    out: str = "bfloat16"
    sizes: tuple[int, ...] = (130, 0, 1, 300, -5, 64, 70)
    loop: str = "any"


def along_k(**options):
    return Hopper(**{"layout": "TN", "m": 200, "k": 712} | options)


@pytest.mark.parametrize("width", [256, 224, 160, 96, 32])
@pytest.mark.parametrize("ping_pong", [False, True])
def test_every_tiling(width, ping_pong, monkeypatch):
    tiling = WarpgroupTiling(64, width, ping_pong=ping_pong)
    monkeypatch.setattr(hopper_search, "TILINGS", (tiling,))
    gathers = "a" if width % 3 else None
    Hopper(gathers=gathers, summed=(-2,), sizes=(130, 0, 1, 70, *[29] * 14)).check()
    along_k(gathers=gathers).check()


@pytest.mark.parametrize(
    "case",
    [
        Hopper(),
        Hopper(layout="NT", a="float16", out="float32"),
        Hopper(gathers="a", gating="pair"),
        Hopper(gathers="a", gating="halves", layout="NT"),
        Hopper(gathers="a", k=333, n=461, terms=((712, 461),)),
        Hopper(gathers="a", a="float32", multiply="bfloat16"),
        Hopper(gathers="a", a="float8_e4m3fn", layout="NT", k=208),
        Hopper(a="int8", out="int32"),
        Hopper(b="int4", scales=(0, 64), gathers="a"),
        Hopper(terms=((712, 464), (712, 1), (1, 464)), summed=(-1,)),
        Hopper(terms=((712, 464),), in_place=True, out="float32"),
        Hopper(n=461, summed=(-2,)),
        Hopper(sizes=(0, 0, 0)),
        Hopper(sizes=(5, LARGEST, LARGEST, -LARGEST), gathers="a"),
        Hopper(sizes=(3,) * 150),
        Hopper(m=3400, sizes=(1100, 2049, 130), terms=((3400, 464),), summed=(-2,)),
        Hopper(m=3400, sizes=(1100, 2049, 130), gathers="a", gating="pair"),
        Hopper(k=72, n=4104, sizes=(300, 411), gathers="a", gating="pair"),
        Hopper(batched="r", gathers="a"),
        Hopper(batched="ab"),
        along_k(),
        along_k(m=512, n=512, out="float32"),
        along_k(gathers="b", n=512),
        along_k(gathers="a", m=512),
        along_k(gathers="b", m=197, n=461),
        along_k(m=197, n=461),
        along_k(sizes=(0, 0)),
        along_k(sizes=(-LARGEST, 5, LARGEST, LARGEST), gathers="b"),
        along_k(m=264, n=8200, gathers="a"),
        along_k(m=8200, n=72, gathers="b"),
        along_k(batched="abr"),
        along_k(batched="r", gathers="a"),
    ],
    ids=str,
)
def test_problem(case):
    case.check()
