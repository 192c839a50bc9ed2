"""The GEMM's problem description and planners, with nothing compiled."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import f64
from support.gemm_cases import Case, problem_of

from ck_jax._plan.architectures import architecture
from ck_jax._plan.gemm.hopper_costs import CostModel
from ck_jax._plan.gemm.hopper_search import ranked_configurations
from ck_jax._plan.gemm.hopper_waves import cut_into_waves
from ck_jax._plan.gemm.tiled import tiled_plans

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "sm_80", "sm_89", "sm_90")


def gather(array, matrix, batch):
    """The values that a kernel reads through `matrix`."""
    shape = (*batch, matrix.rows, matrix.columns)
    strides = (*matrix.batch_strides, matrix.row_stride, 1)
    return array.ravel()[matrix.offset + np.tensordot(strides, np.indices(shape), 1)]


@settings(max_examples=200)
@given(st.data())
def test_merging_axes_keeps_the_product(data):
    space = data.draw(st.lists(st.integers(1, 3), min_size=2, max_size=5))

    def part_of(shape):
        return tuple(data.draw(st.sampled_from([size, 1])) for size in shape)

    *batch, m, n = space
    case = Case(
        *(m, 2, n, "float64"),
        layout=data.draw(st.sampled_from(["NN", "TT"])),
        a_batch=part_of(batch),
        b_batch=part_of(batch),
        terms=(part_of(space),),
    )
    problem, operands = problem_of(case), case.operands()
    matrices = (problem.a, problem.b[0], problem.operands[0])
    a, b, term = (gather(*pair, problem.batch) for pair in zip(operands, matrices, strict=True))
    result = (a.mT @ b.mT if case.layout == "TT" else a @ b) + term
    assert result.shape == (*problem.batch, problem.m, problem.n)
    np.testing.assert_allclose(result.ravel(), case.oracle(operands)[0].ravel())


@pytest.mark.parametrize(
    ("case", "batch", "m"),
    [
        (Case(m=5, a_batch=(2, 3), terms=((1, 1, 1, 96),)), (1,), 30),
        (Case(m=5, a_batch=(2, 3), terms=((2, 1, 1, 96),)), (2,), 15),
        (Case(m=1, a_batch=(7,), terms=((7, 1, 96),)), (1,), 7),
        (Case(m=5, a_batch=(2, 3), b_batch=(2, 3)), (6,), 5),
        (Case(m=5, a_batch=(2,), summed=(-3, -2)), (1,), 10),
        (Case(m=5, a_batch=(2,), summed=(-2,)), (2,), 5),
    ],
    ids=str,
)
def test_batches_of_a_alone_join_the_rows(case, batch, m):
    problem = problem_of(case)
    assert (problem.batch, problem.m) == (batch, m)


@settings(max_examples=40)
@given(st.data())
def test_hoppers_search_prunes_no_faster_configuration(data):
    m, k, n = (int(2 ** data.draw(st.floats(3, 12))) * 8 for _ in range(3))
    terms = data.draw(st.sampled_from([(), ((1, n),), ((m, n), (m, n))]))
    gating = data.draw(st.sampled_from([None, "pair"]))
    problem = problem_of(Case(m, k, n, terms=terms, gating=gating))
    costs = CostModel(problem, architecture("sm_90"))
    times, configs = zip(*ranked_configurations(costs), strict=True)
    assert all(costs.lower_bound(c) < t for c, t in zip(configs, times, strict=True))
    assert list(times) == sorted(times)


@pytest.mark.parametrize(
    "case",
    [
        Case(520, 8, 72, layout="TN", terms=((520, 1),)),
        Case(40, 8, 1104, layout="NT", terms=((1, 1, 1104),), a_batch=(2,), b_batch=(2,)),
        Case(40, 8, 1104, terms=((40, 1104),)),
    ],
    ids=str,
)
def test_the_parts_of_a_cut_give_each_result_once(case):
    arch = replace(architecture("sm_90"), cores=4)
    cut = cut_into_waves(problem_of(case), arch, uncut_time=1e6)
    operands = case.operands()
    expected = case.oracle(operands)[0]
    result = np.zeros(expected.size)
    for problem, _ in (cut.bulk, cut.rest):
        matrices = (problem.a, problem.b[0], problem.operands[0])
        a, b, term = (
            gather(f64(x), m, problem.batch) for x, m in zip(operands, matrices, strict=True)
        )
        a, b = (x.mT if form == "T" else x for x, form in zip((a, b), case.layout, strict=True))
        result[gather(np.arange(result.size), problem.results[0], problem.batch)] += a @ b + term
    np.testing.assert_allclose(result, expected.ravel())


def code_of(plan):
    """Plans with equal code share one compilation."""
    return tuple(launch.source for launch in plan.launches)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_problem_has_a_tuned_and_a_general_plan(arch):
    types = ("float64", "float32", "float16", "bfloat16", "int8", "float8_e4m3fn")
    for dtype, gating, scales in itertools.product(types, (None, "pair"), ((0, 0), (32, 128))):
        cases = (Case(m, 1024, 1024, dtype, gating=gating, scales=scales) for m in (3, 1000))
        few, many = (list(tiled_plans(problem_of(case), architecture(arch))) for case in cases)
        assert code_of(few[-1]) == code_of(many[-1])
        assert code_of(few[0]) != code_of(few[-1]) != code_of(many[0])


@pytest.mark.parametrize("arch", ARCHS)
def test_the_last_plan_is_compiled_once_for_all_shapes(arch):
    cases = [
        Case(*shape, "float16", out="float16", a_batch=batch, b_batch=batch)
        for shape in ((1, 1, 1), (4, 4096, 64), (1001, 77, 3), (4096, 4096, 4096))
        for batch in ((), (3,), (2, 3))
    ]
    plans = [list(tiled_plans(problem_of(case), architecture(arch)))[-1] for case in cases]
    assert len({code_of(plan) for plan in plans}) == 1


@pytest.mark.parametrize(("m", "k", "is_split"), [(256, 65536, True), (4096, 4096, False)])
def test_k_is_split_only_to_fill_the_chip(m, k, is_split):
    plan = next(tiled_plans(problem_of(Case(m, k, m)), architecture("gfx942")))
    assert (plan.launches[0].grid[1] > 1) == is_split
