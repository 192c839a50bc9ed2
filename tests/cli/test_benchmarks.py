"""The benchmarks' harness, on tiny cases. Speed itself is not tested."""

import contextlib
from dataclasses import replace
from xml.etree import ElementTree

import jax
import pytest
from support import SUITE_BACKEND

import ck_jax as ck
from benchmarks import chart, report, result, runner
from benchmarks.__main__ import main
from benchmarks.case import Suite, of_copy, speedup
from benchmarks.result import OURS, PLAIN, Result, Table
from benchmarks.suites import SUITES, norm
from ck_jax._cli import timing


def test_a_case_is_timed_only_if_it_agrees_with_plain_jax(tmp_path, monkeypatch):
    right = norm.simple("rms", (9, 96)).step(speedup(1e-9))
    wrong = replace(right, name="wrong", plain=(lambda x, gamma: 1.2 * right.plain[0](x, gamma),))
    monkeypatch.setitem(SUITES, "tiny", Suite("Tiny", (wrong, right), SUITE_BACKEND))
    entered = []

    def measuring():
        entered.append(True)
        return contextlib.nullcontext()

    assert main(["tiny", "--json", str(tmp_path / "tiny.json")], measuring) == 1
    failed, timed = result.load(tmp_path / "tiny.json")["tiny"].results
    assert "differs from plain JAX" in failed.error
    assert not (failed.microseconds or failed.met)
    assert (timed.custom_calls, timed.met, entered) == (2, True, [True])
    assert timed.of_copy > 0


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_s_rivals_have_the_same_results_as_ours(name):
    cases = SUITES[name].cases
    assert len({case.name for case in cases}) == len(cases)
    for case in (cases[0], cases[len(cases) // 2], cases[-1]):
        structs = [spec.struct for spec in case.all_inputs]
        with ck.backend("xla"):
            ours, plain = (
                [
                    (y.shape, y.dtype)
                    for y in jax.eval_shape(runner.timed_function(case, f), *structs)
                ]
                for f in (case.ours, case.plain[-1])
            )
        assert ours == plain, case.name


def test_within_two_percent_meets_a_target():
    rows = [Result("", of_copy(0.9), of_copy=share) for share in (0.883, 0.881)]
    rows += [Result("", speedup(2), {OURS: 100, PLAIN: time}) for time in (197, 195)]
    assert [row.met for row in rows] == [True, False, True, False]


def test_overlapping_kernels_count_once_and_gaps_not_at_all():
    events = [
        timing._Event(start, end, "", "") for start, end in [(0, 10), (4, 12), (5, 6), (20, 23)]
    ]
    assert timing._busy(events) == 15


def test_results_become_a_page_s_table_and_a_chart():
    row = Result("ViT-B, step", speedup(1.45), {OURS: 1000.0, PLAIN: 1500.0}, custom_calls=8)
    tables = {"blocks": Table("Blocks", "a GPU", [row])}
    page = report.update("Above.\n<!-- benchmark blocks -->\nstale\n<!-- end -->\nBelow.\n", tables)
    assert "| ViT-B, step | 1000 | 1500 | 1.50x | 1.45x XLA | yes |\n<!-- end -->\nBelow." in page
    assert "stale" not in page
    assert "1.50x" in list(ElementTree.fromstring(chart.draw(tables)).itertext())


def test_the_chart_names_only_cases_that_exist():
    for suite, names in chart.HEADLINES.items():
        assert set(names) <= {case.name for case in SUITES[suite].cases}
