"""The CPU's native kernels, whatever the suite's backend is."""

from dataclasses import replace

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from index_map import Case, cases
from support import assert_close, random_array, run

import ck_jax as ck
from ck_jax._plan.rearrange import cpu


@pytest.fixture(autouse=True)
def _natively():
    with jax.default_device(jax.devices("cpu")[0]), ck.backend("kernel"):
        yield


@settings(max_examples=40)
@given(
    case=cases(),
    widening=st.sampled_from([1, 1, 5]),
    limit=st.sampled_from([1, 5, 23, 200, 8192]),
    reduce=st.sampled_from(["sum", "mean"]),
    streams=st.booleans(),
)
def test_any_geometry_in_pieces_of_any_size(case, widening, limit, reduce, streams):
    piece = cpu._piece
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_piece", lambda sizes, most: piece(sizes, min(most, limit)))
        patch.setattr(cpu, "_TASK_BYTES", 1000)
        patch.setattr(cpu, "_STREAMED_BYTES", range(2**30 if streams else 0))
        replace(case, channels=case.channels * widening).check("bfloat16", reduce)


@pytest.mark.parametrize(
    "case",
    [
        Case((60, 150), (7, 7), strides=2, padding=3),
        Case((60, 150), (7, 7), strides=2, padding=3, channels_first=True),
        Case((9001,), (3,), padding=1, channels_first=True),
        Case((3, 4), (2, 3), padding=1, channels=9003, groups=3),
    ],
    ids=["stem", "strided planes", "long rows", "wide pixels"],
)
def test_results_of_many_pieces(case, monkeypatch):
    monkeypatch.setattr(cpu, "_STREAMED_BYTES", range(2**30))
    case.check("bfloat16")


@pytest.mark.parametrize("channels_first", [False, True])
def test_gradient_of_a_mean(channels_first):
    case = Case((3, 7, 6), (2, 3, 3), (1, 2, 1), padding=1, channels_first=channels_first)
    cotangent = random_array(case.image_shape)
    columns = jax.ShapeDtypeStruct(case.columns_shape, "float32")
    (gradient,) = run(jax.linear_transpose(lambda c: case.fold(c, "mean"), columns), cotangent)
    assert_close(gradient, case.expected_columns(cotangent / case.coverage()))


@pytest.mark.parametrize(
    ("case", "unfold_reason", "fold_reason"),
    [
        (Case((224, 224), (7, 7), 2, padding=3), None, None),
        (Case((224, 224), (16, 16), 16), None, None),
        (Case((224, 224), (16, 16), 16, channels_first=True), "not overlap", "not overlap"),
        (Case((56, 56), (3, 3), channels=64, groups=64), "groups", "groups"),
        (Case((224, 224), (3, 3), channels=1), None, "runs"),
        (Case((3000,), (3,), channels=384), None, "one axis"),
        (Case((6, 6), (3, 3), channels=2048, channels_first=True), "few windows", "few windows"),
        (Case((32, 32), (3, 3)), "too small", "too small"),
    ],
)
def test_auto_takes_the_kernel_where_it_wins(case, unfold_reason, fold_reason, requested):
    image = jax.ShapeDtypeStruct(case.image_shape, "float32")
    columns = jax.eval_shape(case.unfold, image)
    for fn, x, reason in ((case.unfold, image, unfold_reason), (case.fold, columns, fold_reason)):
        with ck.backend("auto"):
            fallbacks = ck.explain(fn, x, arch="cpu").fallbacks
        assert reason in fallbacks[0] if reason else not fallbacks
