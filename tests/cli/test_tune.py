"""`python -m ck_jax tune`, and what lowering makes of its file."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support import assert_close, f64, has_gpu, random_array, run
from support.float64 import assert_like_float64

import ck_jax as ck
from ck_jax._cli import race
from ck_jax._cli.main import main
from ck_jax._plan.architectures import architecture
from ck_jax._plan.launch import Buffer
from ck_jax._rules import plan_choice
from ck_jax._runtime import ranking, tuning
from ck_jax.bench import _timing as timing

A, B = random_array((72, 32), "bfloat16"), random_array((32, 40), "bfloat16", 1)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """A file of the test's own, beside the suite's warm cache of kernels."""
    path = tmp_path / "winners" / "tuning.json"
    monkeypatch.setattr(tuning, "path", lambda: path)
    monkeypatch.setattr(race, "_MOST_CANDIDATES", 2)
    return path


@pytest.fixture
def last_plan_wins(monkeypatch):
    def measure(calls):
        return {name: timing.Timing(100.0 - 10 * i) for i, name in enumerate(calls)}

    monkeypatch.setattr(timing, "measure", measure)


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path / "model.py"


def _sources(fn, *arguments, arch=None):
    return [kernel.source for kernel in ck.explain(fn, *arguments, arch=arch).kernels]


@pytest.mark.usefixtures("last_plan_wins")
def test_the_winner_runs_on_the_tuned_shape_and_on_a_neighbour(capsys):
    far = jax.ShapeDtypeStruct((150, 32), "bfloat16")
    untuned, far_untuned = _sources(ck.gemm, A, B), _sources(ck.gemm, far, B)
    assert main(["tune", "72x32x40"]) == 0
    assert "plan 2" in capsys.readouterr().out
    assert _sources(ck.gemm, A, B) != untuned
    assert _sources(ck.gemm, A[:70], B) == _sources(ck.gemm, A, B)
    assert _sources(ck.gemm, far, B) == far_untuned
    assert not ck.explain(ck.gemm, A, B).advice
    assert "neighbouring shape, bfloat16[72,32]" in ck.explain(ck.gemm, A[:70], B).advice[0]
    for a in (A, A[:70]):
        assert_close(run(ck.gemm, a, B), f64(a) @ f64(B), magnitude=abs(f64(a)) @ abs(f64(B)))


MODEL = """
import jax, jax.numpy as jnp, numpy as np, ck_jax as ck

def loss(w, x):
    return jnp.sum(jnp.sin(jax.nn.relu(x @ w)).astype(jnp.float32))

step = jax.value_and_grad(ck.fuse(loss))
if __name__ == "__main__":
    with ck.backend("auto"):
        jax.jit(step).lower(np.ones((32, 40), "bfloat16"), np.ones((72, 32), "bfloat16"))
"""


@pytest.mark.skipif(has_gpu(), reason="the CPU stands for a chip on which `auto` prefers XLA")
@pytest.mark.usefixtures("last_plan_wins")
def test_a_fused_model_is_tuned_with_its_backward_and_then_runs_in_kernels(script, monkeypatch):
    monkeypatch.setenv("CK_JAX_BACKEND", "auto")
    script.write_text(MODEL)
    exec(MODEL, model := {})
    assert ck.explain(model["step"], B, A).kernel_flops == 0
    assert main(["tune", "--script", str(script)]) == 0
    for x in (A, A[:64]):
        report = ck.explain(model["step"], B, x)
        assert report.kernel_flops == report.flops == 2 * (2 * len(x) * 32 * 40)
        assert ("neighbouring shape" in str(report)) == (x is not A)
    plain = jax.value_and_grad(model["loss"])
    assert_like_float64(jax.jit(model["step"])(B, x), plain, B, x, error=2**-6)


def test_a_wrong_plan_is_reported_and_nothing_is_stored(monkeypatch, capsys, file):
    bind = race.bind
    monkeypatch.setattr(race, "_MOST_CANDIDATES", 1)
    monkeypatch.setattr(race, "bind", lambda *x, **k: [bind(*x, **k)[0].at[3, 5].add(4)])
    assert main(["tune", "72x32x40"]) == 1
    assert "is WRONG" in " ".join(capsys.readouterr().out.split())
    assert not file.exists()


def planned(m, k, n, arch="gfx942", dtype="bfloat16", fn=ck.gemm):
    """A call, and its plans before and after tuning. Nothing is compiled."""
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((m, k), (k, n)))
    with ck.backend("auto", arch=arch):
        (eqn,) = gemm_equations(jax.make_jaxpr(fn)(*shapes).jaxpr)
    operation, chip = eqn.params["operation"], architecture(arch)
    arrays = enumerate(x.aval for x in (*eqn.invars, *eqn.outvars))
    buffers = [Buffer(i, x.shape, x.dtype.name) for i, x in arrays]
    plans = list(operation.plans(buffers[:2], buffers[2:], chip))
    return buffers, plans, next(ranking.winner_first(iter(plans), buffers, chip, operation.plans))


def gemm_equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield from [eqn] * (eqn.primitive.name == "ck_gemm")
        for body in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from gemm_equations(body)


def store(shape, ours, xla, position=0):
    buffers, plans, _ = planned(*shape)
    call, name = tuning.describe(buffers[:2], buffers[2:]), tuning.fingerprint(plans[position])
    key = tuning.key(plans[0], buffers, architecture("gfx942"))
    tuning.add({key: tuning.Winner(call, name, ours, xla)})
    return plans[position]


def test_a_measurement_serves_only_like_calls_of_nearby_sizes():
    def takes_kernel(*shape, **options):
        return planned(*shape, **options)[2].slower_than_xla is None

    tuning.add({"foreign": tuning.Winner("int3[4,0] bfloat16[] -> ?", "", 1.0, 2.0)})
    store((4096, 1024, 2048), ours=10, xla=20)
    assert takes_kernel(4000, 1024, 2048)
    assert takes_kernel(8192, 1024, 2048)
    assert takes_kernel(4096, 1280, 2560)
    assert not takes_kernel(8200, 1024, 2048)
    assert not takes_kernel(6144, 1024, 1280)  # each is near, but together they are not
    assert not takes_kernel(4096, 1023, 2048)
    assert not takes_kernel(4000, 1024, 2048, arch="gfx950")
    assert not takes_kernel(4000, 1024, 2048, dtype="float16")
    assert not takes_kernel(4000, 1024, 2048, fn=partial(ck.gemm, epilogue=jnp.tanh))

    store((6144, 1024, 2048), ours=20, xla=10)
    assert takes_kernel(4400, 1024, 2048)
    assert "neighbouring shape, bfloat16[6144," in planned(6000, 1024, 2048)[2].slower_than_xla


def test_a_close_race_or_a_threshold_between_the_shapes_leaves_the_planner_s_verdict():
    store((4096, 1024, 2048), ours=10, xla=10.2)
    store((48, 1024, 2048), ours=20, xla=10)
    for rows in (4000, 32):
        _, plans, first = planned(rows, 1024, 2048)
        assert first == plans[0]


def test_a_winner_is_not_forced_on_a_neighbour_that_it_fits_worse():
    def configurations(rows):
        return [[x.name for x in plan.launches] for plan in planned(rows, 1024, 2048)[1]]

    winner = [x.name for x in store((2048, 1024, 2048), ours=10, xla=20, position=1).launches]
    places = {rows: configurations(rows).index(winner) for rows in range(1536, 4096, 256)}
    assert min(places.values()) <= 1 < max(places.values())
    for rows, place in places.items():
        _, plans, first = planned(rows, 1024, 2048)
        assert first.launches == plans[place if place <= 1 else 0].launches
        assert (first.slower_than_xla is None) == (place <= 1)


def test_a_script_s_own_calls_are_timed_and_added_to_the_file(script, tmp_path, file):
    earlier = tuning.Winner("an earlier call", "its plan", 1.0, 2.0)
    tuning.add({"earlier": earlier})
    (tmp_path / "model_sizes.py").write_text("N = 40")
    script.write_text(
        "import sys, jax, numpy as np, ck_jax as ck\n"
        "from model_sizes import N\n"
        "a, b = np.ones((int(sys.argv[1]), 32), 'bfloat16'), np.ones((32, N), 'bfloat16')\n"
        "ck.gemm(ck.rms_norm(a), b, epilogue=jax.nn.relu)\n"
        "sys.exit(0)\n"
    )
    assert main(["tune", "--script", str(script), "73"]) == 0
    kept, added = tuning.read(file).values()
    assert kept == earlier
    assert "bfloat16[73,32]" in added.call
    assert added.microseconds > 0


def test_a_script_s_own_error_keeps_its_traceback(script):
    script.write_text("int('many')")
    with pytest.raises(RuntimeError, match="py failed") as failure:
        main(["tune", "--script", str(script)])
    assert "many" in str(failure.value.__cause__)


@pytest.mark.compilers("nvrtc")
def test_auto_leaves_to_xla_what_it_won_and_kernel_does_not():
    a = jax.ShapeDtypeStruct((4096, 4096), "bfloat16")
    with plan_choice.watching() as calls:
        sources = _sources(ck.gemm, a, a, arch="sm_90")
    (call,) = calls
    plan = next(call.operation.plans(call.operands, call.results, call.arch))
    key = tuning.key(plan, call.operands + call.results, call.arch)

    tuning.add({key: tuning.Winner("", tuning.fingerprint(plan), 200.0, 170.0)})
    assert _sources(ck.gemm, a, a, arch="sm_90") == sources
    with ck.backend("auto"):
        report = ck.explain(ck.gemm, a, a, arch="sm_90")
        assert not report.kernels
        assert "XLA at 170 us" in report.fallbacks[0]
        tuning.add({key: tuning.Winner("", tuning.fingerprint(plan), 160.0, 170.0)})
        assert _sources(ck.gemm, a, a, arch="sm_90") == sources


def test_a_kernel_that_won_overrides_the_planner_s_verdict_whatever_its_words():
    with ck.backend("auto"):
        with plan_choice.watching() as calls:
            assert not _sources(ck.gemm, A, B, arch="cpu")
        (call,) = calls
        plan = next(call.operation.plans(call.operands, call.results, call.arch))
        reworded = replace(plan, slower_than_xla="another reason")
        key = tuning.key(reworded, call.operands + call.results, call.arch)
        tuning.add({key: tuning.Winner("", tuning.fingerprint(reworded), 1.0, 2.0)})
        assert _sources(ck.gemm, A, B, arch="cpu") == [plan.launches[0].source]


def test_another_process_knows_a_call_by_the_same_key():
    program = (
        "from ck_jax._cli import tune\n"
        "from ck_jax._rules.plan_choice import watching\n"
        "from ck_jax._runtime.tuning import key\n"
        "with watching() as calls: tune.lower_products([(72, 32, 40)], 'bfloat16', False, False)\n"
        "(c,) = calls\n"
        "found = key(next(c.operation.plans(*c[1:])), c.operands + c.results, c.arch)\n"
    )
    here = {}
    exec(program, here)
    command = [sys.executable, "-c", program + "print(found)"]
    assert subprocess.check_output(command, text=True).strip() == here["found"]


def with_winner(**fields):
    entry = {"call": "", "plan": "", "microseconds": 1, "xla_microseconds": 2} | fields
    return json.dumps({"version": 1, "winners": {"a": entry}}).encode()


BAD_FILES = {
    "empty": b"",
    "truncated": with_winner()[:40],
    "a list": b"[]",
    "nested deeply": b"[" * 100_000,
    "not UTF-8": with_winner().replace(b'"a"', b'"\xff"'),
    "a field missing": b'{"version": 1, "winners": {"a": {"call": ""}}}',
    "winners as a list": b'{"version": 1, "winners": []}',
    "a version of NaN": b'{"version": NaN, "winners": {}}',
    "a version of 0": b'{"version": 0, "winners": {}}',
    "400 digits": with_winner(microseconds=10**400),
    "NaN": with_winner(xla_microseconds=float("nan")),
    "infinity": with_winner(microseconds=float("inf")),
    "a negative time": with_winner(microseconds=-1),
    "a time as text": with_winner(microseconds="1"),
    "a time as a truth value": with_winner(microseconds=True),
    "a plan as a list": with_winner(plan=[]),
}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        *(pytest.param(content, "cannot be read", id=name) for name, content in BAD_FILES.items()),
        pytest.param(b'{"version": %d}' % (tuning.VERSION + 1), "Upgrade ck_jax", id="too new"),
    ],
)
def test_a_bad_file_is_ignored_with_a_warning_and_never_overwritten(content, words, file, capsys):
    untuned = _sources(ck.gemm, A, B)
    file.parent.mkdir()
    file.write_bytes(content)
    with pytest.warns(RuntimeWarning, match=words):
        assert _sources(ck.gemm, A, B) == untuned
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "72x32x40"])
    assert words in capsys.readouterr().err
    assert file.read_bytes() == content


def test_a_folder_in_the_file_s_place_is_ignored_with_a_warning(file):
    untuned = _sources(ck.gemm, A, B)
    file.mkdir(parents=True)
    with pytest.warns(RuntimeWarning, match="cannot be read"):
        assert _sources(ck.gemm, A, B) == untuned
