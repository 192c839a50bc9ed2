"""Which problems the GEMM for a few rows takes, and how it lays them out."""

import jax
import pytest
from support.gemm_cases import Case

from ck_jax._plan.architectures import architecture
from ck_jax._plan.gemm.problem import gemm_problem
from ck_jax._plan.gemm.select import gemm_plans
from ck_jax._plan.launch import Buffer

INT4 = {"b": "int4", "scales": (0, 128)}


def best_plan(case, arch):
    shapes = [*case.shapes(), jax.ShapeDtypeStruct((case.m, case.n), "bfloat16")]
    *operands, result = (Buffer(i, x.shape, x.dtype.name) for i, x in enumerate(shapes))
    problem = gemm_problem(case.operation().spec, operands, [result])
    return next(gemm_plans(problem, architecture(arch)))


@pytest.mark.parametrize(
    "case",
    [
        Case(1, 4096, 14336),
        Case(8, 4096, 4096),
        Case(1, 3072, 768),
        Case(32, 4096, 14336, gating="pair"),
        Case(4, 768, 50257, terms=((1, 50257),)),
        Case(2, 4096, 14336, **INT4),
    ],
    ids=str,
)
def test_hopper_fills_its_cores_in_one_launch(case):
    plan = best_plan(case, "sm_90")
    (launch,) = plan.launches
    assert launch.name.startswith("gemm_streaming")
    assert launch.grid[0] >= 96
    assert not plan.scratch and plan.slower_than_xla is None


def test_without_clusters_a_narrow_matrix_is_split_across_blocks():
    main, finish = best_plan(Case(8, 14336, 1024), "gfx942").launches
    assert main.name.startswith("gemm_streaming") and main.cluster == 1
    assert main.grid[1] > 1 and finish.name == "gemm_finish"


@pytest.mark.parametrize(
    ("arch", "case"),
    [
        ("gfx942", Case(65, 4096, 4096)),
        ("gfx942", Case(8, 4096, 4096, layout="TN")),
        ("gfx1030", Case(8, 4096, 4096, a="float16")),
        ("sm_90", Case(8, 4096, 4096, a="float32")),
        ("sm_90", Case(48, 4096, 4096)),
    ],
    ids=str,
)
def test_other_kernels_take_the_rest(arch, case):
    assert not best_plan(case, arch).launches[0].name.startswith("gemm_streaming")


@pytest.mark.parametrize(
    "case",
    [
        Case(64, 4096, 4104, b="int8"),
        Case(3, 4096, 4098, b="int8"),
        Case(4, 768, 50257),
        Case(16, 4096, 128256),
    ],
    ids=str,
)
def test_auto_leaves_to_xla_what_it_measured_faster_on(case):
    assert "XLA is faster" in best_plan(case, "sm_90").slower_than_xla
