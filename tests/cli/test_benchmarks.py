"""The benchmarks' harness and rivals, on tiny cases. Speed itself is not tested."""

import contextlib
import functools
import inspect
import re
import weakref
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import SUITE_BACKEND, f64

import ck_jax as ck
from benchmarks import chart, programs, report, result, training
from benchmarks.__main__ import main
from benchmarks.case import LOOSE_AGREEMENT, Case, Prepared, Suite
from benchmarks.flax_models.vit import ViT
from benchmarks.result import BARE, OURS, PLAIN, TORCH, UNQUANTIZED, Result, Table
from benchmarks.suites import (
    SUITES,
    attention,
    blocks,
    conv,
    cpu,
    elementwise,
    experts,
    fuse,
    gemm,
    heads,
    loss,
    models,
    norm,
    quantized,
    sampled,
    stacked,
)
from benchmarks.suites.rearrange import Geometry
from ck_jax.bench import _timing as timing

_SIZES = (9, 128, 24)
_VIT = models.ViT(side=32, width=64, depth=2, classes=8)
_LLAMA = models.Llama(width=256, hidden=128, key_heads=1, context=4, layers=1)

# One case from each builder, and from each entry of the builders' tables.
TINY = (
    *(gemm.product(name, _SIZES) for name in gemm.EPILOGUES),
    gemm.product("scaled", _SIZES, batch=3).step(),
    gemm.product("bias + exact GELU", _SIZES, "float16").step(),
    gemm.product("bias + ReLU", _SIZES, "float32").step(),
    gemm.mlp("exact GELU", _SIZES, "float16").step(),
    gemm.gated(_SIZES),
    gemm.both_quantized("fp8", _SIZES, "float8_e4m3fn"),
    gemm.both_quantized("int8", _SIZES, "int8"),
    gemm.int8_weights(_SIZES),
    gemm.int4_weights((9, 256, 24), "float16"),
    gemm.weight_gradient(*_SIZES),
    quantized.product(quantized.FLOAT4, _SIZES),
    quantized.input_gradient(quantized.ZERO_POINTS, _SIZES),
    quantized.block_scaled_fp8((9, 256, 136)),
    norm.simple("rms", (9, 96)).step(),
    cpu.backward(norm.simple("layer", (9, 96), "float32")),
    norm.with_residual("layer", (9, 96)).step(),
    norm.quantized((9, 96)).forward(),
    norm.modulated((2, 5, 96)).forward(),
    norm.group((2, 3, 3, 32), groups=8).forward(),
    norm.group((2, 3, 3, 32), "float32", groups=4, silu=False).forward(),
    norm.over_axes("instance", (2, 4, 4, 8), (1, 2)).forward(),
    norm.chain(norm.simple("rms", (9, 96)), 3, queued=1, rotates=True),
    *(elementwise.function(name, (9, 96)) for name in elementwise.FORMULAS),
    *Geometry((2, 7, 7, 3), (3, 3), 2, 1).cases(),
    *Geometry((2, 8, 3), (4,), 4, 0).cases(channels_first=True),
    conv.Layer((2, 7, 6, 4), (3, 3), 8, dilation=2, groups=2).case().step(),
    conv.Layer((2, 5, 4), (4,), 8, stride=2, is_transposed=True).case(),
    conv.Layer((2, 5, 4), (3,), 8, channels_first=True, epilogue="bias + residual").case(),
    blocks.vit(9, 32)[0],
    blocks.dit(2, 5, 32)[0],
    blocks.unet(1, 4, 64)[0],
    blocks.llama(9, 32, 64)[0],
    models.vit_training(_VIT, 2, scanned=False),
    models.vit_training(_VIT, 2, scanned=True),
    models.llama_decoding(_LLAMA),
    quantized.llama(_LLAMA, quantized.INT4, tokens=1),
    fuse.classifier("ViT", ViT(width=16, heads=2, layers=1, classes=4), 2, side=16),
    heads.projection((2, 5, 32), 8, interleaved=True),
    attention.standard((1, 9, 2, 8), is_causal=True)[0],
    attention.general((1, 9, 4, 8), (1, 9, 2, 8), "float32", is_causal=True, window=3, step=True),
    attention.with_function((1, 9, 2, 8), "packed documents")[0],
    heads.heads_first((2, 5, 32), 8),
    heads.norm_and_projection((2, 5, 32), 8)[1],
    heads.qk_norm((2, 5, 3, 8))[1],
    heads.skip_norm((2, 3, 3), 40, 24)[0],
    stacked.in_scan(9, "int8", width=32),
    stacked.apart(9, width=32),
    experts.product(experts.Experts(8, 16, 24, 4, 2)),
    experts.layer(experts.Experts(8, 16, 24, 4, 2, crowded=True)),
    loss.loss(9, 32, 21, capped=True),
)


def _rivals(case):
    others = {**case.beside, **case.on_request}
    return [*case.plain, *(rival for name, rival in others.items() if name != BARE)]


def _cases(suite):
    return suite.all_cases(0, sampled.COUNT)


def _random(spec, rng):
    if spec.values:
        return np.reshape(spec.values, spec.shape).astype(spec.dtype)
    if spec.dtype.startswith("uint"):
        return rng.integers(0, 16, spec.shape).astype(spec.struct.dtype)
    if spec.dtype.startswith("int"):
        return rng.integers(-4, 5, spec.shape).astype(spec.struct.dtype)
    return rng.normal(spec.mean, spec.scale, spec.shape).astype(spec.struct.dtype)


def _ours_in_plain_jax(case):
    """The inputs and results. Other tests hold the kernels to the ops' plain form."""
    rng = np.random.default_rng(0)
    arrays = [_random(spec, rng) for spec in case.all_inputs]
    with ck.backend("xla"):
        return arrays, jax.jit(programs.timed_function(case, case.ours))(*arrays)


def _assert_agree(actual, expected, case):
    """Each element may be off by a few roundings of the case's type, or of TensorFloat-32."""
    dtype = case.result.dtype if case.result else "bfloat16"
    rounding = max(float(jnp.finfo(dtype).eps), 2**-10)
    if case.tolerance > LOOSE_AGREEMENT:  # a whole model, whose layers add up their roundings
        rounding *= 4
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape
        tolerance = 6 * rounding + float(jnp.finfo(want.dtype).eps)
        typical = np.sqrt(np.mean(f64(want) ** 2))
        np.testing.assert_allclose(f64(got), f64(want), rtol=tolerance, atol=tolerance * typical)


@pytest.mark.parametrize("case", TINY, ids=lambda case: case.name)
def test_each_rival_has_our_values(case):
    arrays, ours = _ours_in_plain_jax(case)
    for rival in _rivals(case):
        program = programs.compile_plain(case, rival)
        theirs = program.run(*program.arguments(arrays))
        assert [x.dtype for x in theirs] == [x.dtype for x in ours]
        _assert_agree(theirs, ours, case)


@pytest.mark.parametrize("case", [c for c in TINY if c.torch], ids=lambda case: case.name)
def test_pytorch_has_our_values(case):
    torch = pytest.importorskip("torch")
    case = replace(case, backward=None)
    arrays, ours = _ours_in_plain_jax(case)
    tensors = [torch.tensor(f64(x)).to(getattr(torch, x.dtype.name)) for x in arrays]
    theirs = jax.tree.leaves(case.torch(torch, *tensors))
    _assert_agree([y.double().numpy() for y in theirs], ours, case)


def _kind(function):
    """What tells one piece of code from another, whatever sizes it closes over."""
    if isinstance(function, Prepared):
        return _kind(function.fn)
    if isinstance(function, functools.partial):
        return _kind(function.func)
    return getattr(function, "__code__", function)


@pytest.mark.parametrize("name", SUITES)
def test_the_tiny_cases_cover_a_suite_s_kinds_of_case(name):
    cases = _cases(SUITES[name])
    assert len({case.name for case in cases}) == len(cases)
    covered = {_kind(fn) for case in TINY for fn in (case.ours, *_rivals(case))}
    for case in cases:
        assert {_kind(fn) for fn in (case.ours, *_rivals(case))} <= covered, case.name


@pytest.mark.parametrize("name", [name for name in SUITES if not SUITES[name].build])
def test_no_rival_of_a_suite_holds_a_custom_call(name):
    """Even under a backend that demands kernels. Cases that differ only in size count as one."""
    cases = {re.sub(r"\b\d[\dx]*", "", case.name): case for case in _cases(SUITES[name])}
    if SUITES[name].draw:  # and so do random ones that share their code
        cases = {tuple(map(_kind, case.plain)): case for case in cases.values()}
    for case in cases.values():
        for rival in (*case.plain, *case.beside.values(), *case.on_request.values()):
            fn, prepare = programs.rival_functions(replace(case, backward=None), rival)
            structs = [spec.struct for spec in case.inputs]
            with ck.backend(SUITE_BACKEND):
                lowered = jax.jit(fn).lower(
                    *(jax.eval_shape(prepare, *structs) if prepare else structs)
                )
            assert "custom_call @ck_jax" not in lowered.as_text(), case.name


def test_the_flax_models_know_nothing_of_ck_jax():
    paths = list(Path(inspect.getfile(ViT)).parent.glob("*.py"))
    assert len(paths) > 7
    for path in paths:
        assert not re.search(r"(import|from) ck_jax", path.read_text()), path


def _run(cases, tmp_path, monkeypatch, measuring=contextlib.nullcontext):
    monkeypatch.setitem(SUITES, "tiny", Suite("Tiny", cases, SUITE_BACKEND))
    status = main(["tiny", "--json", str(tmp_path / "tiny.json")], measuring)
    return status, result.load(tmp_path / "tiny.json")["tiny"].results


def test_a_case_is_timed_only_if_it_agrees_with_plain_jax(tmp_path, monkeypatch):
    right = norm.simple("rms", (9, 96)).step()
    wrong = replace(right, name="wrong", plain=(lambda x, gamma: 1.2 * right.plain[0](x, gamma),))
    entered = []

    def measuring():
        entered.append(True)
        return contextlib.nullcontext()

    status, (failed, timed) = _run((wrong, right), tmp_path, monkeypatch, measuring)
    assert "differs from plain JAX" in failed.error
    assert not failed.microseconds
    assert (status, timed.custom_calls, entered) == (1, 2, [True])
    assert timed.microseconds[PLAIN] == min(timed.ways)
    assert timed.of_copy > 0


def test_a_step_with_a_kink_must_agree_too():
    right = gemm.product("bias + ReLU", (40, 32, 24)).step()
    programs.compile_case(right, "xla", ()).check()

    def with_no_kink_in_the_backward(a, b, bias):
        h = a @ b + bias
        return h + jax.lax.stop_gradient(jax.nn.relu(h) - h)

    wrong = replace(right, plain=(with_no_kink_in_the_backward,))
    with pytest.raises(ValueError, match="differs from plain JAX"):
        programs.compile_case(wrong, "xla", ()).check()


def test_a_rival_that_holds_a_custom_call_fails_its_case(tmp_path, monkeypatch):
    def insists(*arrays):
        with ck.backend(SUITE_BACKEND):
            return ck.rms_norm(*arrays)

    inputs = norm.simple("rms", (9, 96)).inputs
    cases = (
        Case("insists", inputs, ck.rms_norm, (insists,)),
        Case("is put under xla", inputs, ck.rms_norm, (ck.rms_norm,)),
    )
    status, (failed, timed) = _run(cases, tmp_path, monkeypatch)
    assert "rival holds 1 of ck_jax's custom calls" in failed.error
    assert (status, timed.error, timed.custom_calls) == (1, None, 1)


def test_a_seed_draws_the_same_varied_cases():
    def names(seed, count):
        return [case.name for case in SUITES["random"].draw(seed, count)]

    drawn = names(0, 200)
    assert len(drawn) == 200
    assert names(0, 10) == drawn[:10] != names(1, 10)
    for word in (
        "float16",
        "float32",
        "step",
        "products",
        "SwiGLU",
        "mlp",
        "int4",
        "group",
        "col2im",
        "conv",
        "attention",
        "loss",
        "experts",
        "fp8",
    ):
        assert any(word in name for name in drawn), word


def test_races_share_a_profile_and_hold_their_inputs_in_turn(monkeypatch):
    """On a pretended device, whose every kernel takes as long as it is told to."""
    events, alive = [], weakref.WeakSet()

    def launch(microseconds, module="rival"):
        start = events[-1].end + 1 if events else 0
        events.append(timing._Event(start, start + microseconds, "kernel", module))
        return jnp.zeros(())

    @contextlib.contextmanager
    def trace(*_, **__):
        events.clear()
        yield

    def race(**times):
        assert not alive
        launch(1000)  # makes the inputs
        calls = {name: functools.partial(launch, time) for name, time in times.items()}
        alive.update(calls.values())
        return calls

    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    monkeypatch.setattr(timing, "_separator", lambda _: launch(1, "jit__separator"))
    monkeypatch.setattr(timing, "_device_events", lambda _: events)
    monkeypatch.setattr(jax.profiler, "trace", trace)
    timings = timing.measure_each([lambda: race(a=3, b=5), lambda: race(a=7)])
    times = [{name: t.microseconds for name, t in race.items()} for race in timings]
    assert times == [{"a": 3, "b": 5}, {"a": 7}]


def test_overlapping_kernels_count_once_and_gaps_not_at_all():
    events = [
        timing._Event(start, end, "", "") for start, end in [(0, 10), (4, 12), (5, 6), (20, 23)]
    ]
    assert timing._busy(events) == 15


def _page(name, table):
    page = f"Above.\n<!-- benchmark {name} -->\nstale\n<!-- end -->\nBelow.\n"
    return report.update(page, {name: table})


def test_results_become_a_page_s_table():
    row = Result("ViT-B, step", {OURS: 1000.0, PLAIN: 1500.0}, custom_calls=8)
    page = _page("blocks", Table("Blocks", "a GPU", "blocks", results=[row]))
    assert "| case | ck_jax, µs | XLA, µs | speedup |\n" in page
    assert "| ViT-B, step | 1000 | 1500 | 1.50x |\n<!-- end -->\nBelow." in page
    assert "stale" not in page


def test_a_speedup_is_over_the_best_rival_which_the_chart_gives_beside_xla():
    rows = [
        Result("int4 weights", {OURS: 100, PLAIN: 700, UNQUANTIZED: 250}),
        Result("bias + exact GELU", {OURS: 200, PLAIN: 500, BARE: 150, TORCH: 300}),
        Result("plain", {OURS: 100, PLAIN: 110, TORCH: 120}),
    ]
    table = Table("GEMM", "a GPU", "gemm", results=rows)
    found = re.findall(r"\| ([\d.]+x) \| (.*) \|", _page("gemm", table))
    assert found == [("2.50x", UNQUANTIZED), ("1.50x", TORCH), ("1.10x", PLAIN)]
    texts = set(ElementTree.fromstring(chart.draw(table)).itertext())
    assert {f"7.00x (2.50x over {UNQUANTIZED})", f"2.50x (1.50x over {TORCH})", "1.10x"} <= texts


def test_random_cases_are_summed_up_with_the_ten_worst():
    times = [400] * 6 + [100] * 5 + [25]
    rows = [
        Result(f"case {i}", {OURS: 100, PLAIN: time}, custom_calls=int(time != 100))
        for i, time in enumerate(times)
    ]
    rows.append(Result("broken", error="It differs."))
    page = _page("random", Table("Random", "a GPU", "random --seed 3", True, rows))
    assert "`python -m benchmarks random --seed 3`" in page
    assert "13 cases, of which 1 failed. Median speedup 2.50x, geometric mean 1.78x." in page
    assert "Below 0.97x: 1. Left to XLA: 5." in page
    shown = re.findall(r"^\| (case \d+|broken) ", page, re.MULTILINE)
    assert (len(shown), shown[:3]) == (10, ["broken", "case 11", "case 6"])


def test_a_bar_that_would_dwarf_the_others_is_cut_and_keeps_its_figure():
    rows = [Result(str(time), {OURS: 100, PLAIN: time}) for time in (100, 200, 1500)]
    svg = ElementTree.fromstring(chart.draw(Table("Models", "a GPU", "fuse", results=rows)))
    lengths = [float(bar.get("width")) for bar in svg if bar.get("class") in ("faster", "level")]
    assert lengths[1] == pytest.approx(2 * lengths[0], abs=0.2)
    assert lengths[1] < lengths[2] < 2 * lengths[1]
    assert "15.00x" in svg.itertext()


def test_a_model_learns_under_fuse_as_it_does_without(capsys):
    sizes = "--steps 12 --batch 2 --length 16 --width 32 --heads 2 --layers 1"
    curves = training.main(sizes.split())
    np.testing.assert_allclose(curves["ck.fuse"], curves["plain JAX"], rtol=2e-3)
    assert curves["ck.fuse"][-1] < 0.98 * curves["ck.fuse"][0]
    assert "has 0 of our kernels" not in capsys.readouterr().out
