"""Ragged and gathered problems in the portable, the few-rows and the CPU's main loop."""

from dataclasses import replace

import jax
import pytest
from support.gemm_cases import problem_of
from support.grouped_cases import LARGEST, Grouped

import ck_jax as ck
from ck_jax._plan.architectures import CPU, architecture
from ck_jax._plan.gemm.select import gemm_plans
from ck_jax._plan.gemm.tiling import has_32_bit_offsets

K_FIRST = {"layout": "TN", "m": 72, "k": 200, "n": 40, "sizes": (131, 0, 1, 64)}
FEW_ROWS = {"loop": "streaming", "m": 40, "k": 320, "n": 72, "sizes": (19, 0, 1, 17)}

# Those that run everywhere. One of each kind has every feature that combines with the others.
CHOSEN = [
    Grouped(gathers="a", gating="pair", terms=((80, 1),), summed=(-2,), batched="r"),
    Grouped(b="int4", scales=(0, 32), layout="NT", summed=(-1,), split_k=2),
    Grouped(**K_FIRST, gathers="a", summed=(-2,)),
    Grouped(**K_FIRST, gathers="b", split_k=2, batched="br"),
    Grouped(**FEW_ROWS, gathers="a", gating="pair", summed=(-2,), batched="ar"),
    Grouped(**FEW_ROWS, gathers="a", a="int8", b="int4", scales=(32, 64), split_k=2),
]
MORE = [
    Grouped(),
    Grouped(gathers="a", a="float32", tile="general", summed=(-2,)),
    Grouped(gathers="a", a="float32", tf32=True, k=77, n=45, summed=(-2,), split_k=2),
    Grouped(gathers="a", a="float64", layout="NT"),
    Grouped(gathers="a", a="int8", scales=(32, 64), gating="halves"),
    Grouped(gathers="a", a="int4", b="bfloat16", multiply="bfloat16", k=75),
    Grouped(b="int8", out="bfloat16", terms=((1, 96), (80, 96)), batched="b"),
    Grouped(700, 256, 384, sizes=(300, 0, 129, 255), gathers="a", tile=(128, 128), summed=(-2,)),
    Grouped(**K_FIRST),
    Grouped(**K_FIRST, gathers="a", a="float32", tile="general"),
    Grouped(**K_FIRST, gathers="b", a="float32", tf32=True),
    Grouped(**K_FIRST, gathers="b", b="int4", gating="pair"),
    Grouped(**K_FIRST | {"m": 37, "n": 45}, gathers="a", split_k=3, deterministic=False),
    Grouped(**K_FIRST | {"m": 256, "n": 256}, gathers="b", tile=(128, 128)),
    Grouped(**FEW_ROWS, tile="wide"),
    Grouped(**FEW_ROWS, gathers="a", tile="shared", summed=(-2,)),
    Grouped(**FEW_ROWS, gathers="a", tile="narrow", layout="NT", summed=(-1,)),
    Grouped(**FEW_ROWS | {"k": 333, "n": 45}, gathers="a", a="float16", terms=((40, 45),)),
    Grouped(**FEW_ROWS, gathers="a", b="int4", scales=(0, 64), gating="halves"),
    Grouped(**FEW_ROWS, b="int8", layout="NT", batched="b"),
]
BAD_SIZES = [
    (0, 0, 0, 0),
    (-5, 3, -LARGEST - 1, 9),
    (LARGEST, LARGEST, LARGEST, 5),
    (2, LARGEST - 1, 4, 0),
    (0, 0, 0, 1000),
    (15, 16, 17, 1000),
]


def cases(*values):
    return pytest.mark.parametrize("case", values, ids=str)


@cases(*CHOSEN)
def test_any_sizes_and_row_numbers(case):
    case.check_with(*BAD_SIZES)


@pytest.mark.gpu
@cases(*MORE)
def test_types_layouts_and_tilings(case):
    case.check_with(*BAD_SIZES)


def test_more_groups_than_a_block_has_threads():
    Grouped(300, 64, 32, sizes=(1, 2, 0) * 90).check_with((0,) * 269 + (LARGEST,), (LARGEST,) * 270)


@cases(
    Grouped(gathers="a", b="int4", scales=(0, 32), gating="pair", summed=(-2,), batched="r"),
    Grouped(gathers="a", a="int8", scales=(32, 64), layout="NT", summed=(-1,)),
    Grouped(**K_FIRST, gathers="a", a="float32", summed=(-2,)),
    Grouped(**K_FIRST, gathers="b", batched="br"),
)
def test_the_cpu(case):
    with jax.default_device(jax.devices("cpu")[0]), ck.backend("kernel"):
        replace(case, loop="any").check_with(*BAD_SIZES)


def first_plan(case, arch):
    problem = problem_of(replace(case, loop="any"))
    return next(gemm_plans(problem, CPU if arch == "cpu" else architecture(arch)))


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize(("rows", "streams"), [(8, True), (512, True), (32768, False)])
def test_the_rows_of_a_group_choose_the_loop(arch, rows, streams):
    plan = first_plan(Grouped(rows, 2048, 768, sizes=(0,) * 128), arch)
    assert plan.launches[1].name.startswith("gemm_streaming") == streams
    assert not plan.slower_than_xla


@pytest.mark.parametrize(("size", "is_taken"), [(64, False), (512, True)])
def test_auto_takes_the_cpu_kernel_unless_the_product_is_tiny(size, is_taken):
    for layout in ("NN", "TN"):
        plan = first_plan(Grouped(size, size, size, a="float32", layout=layout), "cpu")
        assert (plan.slower_than_xla is None) == is_taken


def test_a_gather_from_a_large_matrix_takes_wide_positions():
    """AMD's buffer loads would read zeros from 2 GiB on."""
    for rows, is_near in ((2**18 - 1, True), (2**18, False)):
        problem = problem_of(Grouped(k=4096, gathers="a", stored_rows=rows))
        assert has_32_bit_offsets(problem, architecture("gfx942")) == is_near
