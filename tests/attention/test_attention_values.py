"""Attention's values and gradients, element by element, against float64."""

import re
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import CASES, CAUSAL, distance, soft_cap
from attention_oracle import Case, check, run_and_check
from support import assert_close, assert_same_bits, custom_calls, f64, random_array, run
from support.compiling import take_code_from

import ck_jax as ck
from ck_jax._ops.attention import cudnn, tables
from ck_jax._rules import plan_choice


def test_kernels_of_a_step():
    run_and_check(
        Case(batch=1, queries=60, keys=75, groups=1, score=soft_cap, options=CAUSAL), calls=2
    )


def test_kernels_of_decoding():
    case = replace(CASES["decoding"], batch=1, keys=600, heads=4, width=32)
    names = [kernel.name for kernel in ck.explain(case.attend, *case.inputs()).kernels]
    assert any("merge" in name for name in names)
    run_and_check(case, gradients=False, calls=1)


def test_the_tiled_loop():
    with ck.backend("xla"):
        run_and_check(
            replace(CASES["everything"], queries=259, keys=261, heads=2, groups=1), calls=0
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_portable_kernels_on_a_gpu(name, portable):
    run_and_check(CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [24, 128])
def test_float64_on_a_gpu(width, x64):
    run_and_check(replace(CASES["everything"], dtype="float64", width=width, options=CAUSAL))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["everything", "causal", "table", "buckets", "decoding"])
def test_bits_repeat(name):
    case = replace(CASES[name], batch=8)
    step, args = jax.jit(case.step), (case.cotangents(), *case.inputs())
    first = step(*args)
    for _ in range(5):
        jax.tree.map(assert_same_bits, step(*args), first)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [4, 2])
def test_cudnn_runs_what_it_can_do_as_promised(groups, monkeypatch):
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        pytest.skip("needs an NVIDIA GPU")
    monkeypatch.setattr(cudnn, "FAMILIES", (*cudnn.FAMILIES, "hopper"))
    jax.clear_caches()
    for deterministic, own_calls in (True, 1), (False, 0):
        options = {"deterministic": deterministic, **CAUSAL}
        case = Case(queries=130, keys=130, heads=4, groups=groups, width=64, options=options)
        d_out, d_lse = case.cotangents()

        def step(*inputs, case=case, d_out=d_out):
            out, pull, logsumexp = jax.vjp(case.attend, *inputs, has_aux=True)
            return out, logsumexp, *pull(d_out)

        with ck.backend("auto"):
            check(case, run(step, *case.inputs(), calls=own_calls), cotangents=(d_out, 0 * d_lse))
            assert len(custom_calls(case.step, case.cotangents(), *case.inputs())) == 1
    jax.clear_caches()


@pytest.mark.parametrize(
    ("arch", "options", "expected"),
    [
        ("sm_80", {"deterministic": False}, {"fmhaSoftmax", "fmhaSoftmaxBackward"}),
        ("sm_100", {}, {"fmhaSoftmax", "ck_jax_attention"}),
        ("sm_80", {"mask": np.True_, "deterministic": False}, {"ck_jax_attention"}),
        ("gfx1030", {}, set()),
    ],
)
def test_what_auto_lowers_to(arch, options, expected, monkeypatch):
    """JAX's checks for cuDNN pass here, and no kernel is compiled."""
    module = sys.modules[cudnn.cudnn_attention.__module__]
    monkeypatch.setattr(module, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(module, "check_compute_capability", lambda _: True)
    take_code_from(lambda *_: b"code", monkeypatch)
    monkeypatch.setattr(plan_choice, "spills", lambda *_: False)
    step = jax.grad(lambda q: ck.attention(q, q, q, **options).astype(float).sum())
    with ck.backend("auto", arch=arch):
        traced = jax.jit(step).trace(jax.ShapeDtypeStruct((1, 128, 2, 64), jnp.bfloat16))
    text = traced.lower(lowering_platforms=("rocm" if "gfx" in arch else "cuda",)).as_text()
    assert set(re.findall(r"fmhaSoftmax(?:Backward)?|ck_jax_attention", text)) == expected


@pytest.mark.gpu
def test_more_than_two_to_the_31_scores():
    """The last head's rows and columns lie beyond a 32-bit index into the scores, and the mask."""
    length, heads = 24_000, 4
    q, k, v, d_out = (random_array((1, length, heads, 64), "bfloat16", seed) for seed in range(4))

    @jax.jit
    def step(q, k, v):
        h, i, j = jnp.ogrid[:heads, :length, :length]
        mask = jax.lax.optimization_barrier((i + h >= j) & ((i + j) % 7 != h))
        out, pull = jax.vjp(lambda *qkv: ck.attention(*qkv, mask=mask), q, k, v)
        return out, *pull(d_out)

    # With this mask, the last keys are seen by the last queries alone.
    out, d_q, d_k, d_v = (np.asarray(y[0, -50:, -1]) for y in step(q, k, v))
    q, k, v, d_out = (f64(x[0, :, -1]) for x in (q, k, v, d_out))
    i, j = np.ogrid[length - 53 : length, :length]
    p = np.exp(q[-53:] @ k.T / 8) * (i + heads - 1 >= j) * ((i + j) % 7 != heads - 1)
    p /= p.sum(-1, keepdims=True)
    d_p = d_out[-53:] @ v.T
    d_s = p * (d_p - (p * d_p).sum(-1, keepdims=True)) / 8
    expected = p @ v, d_s @ k, d_s.T @ q[-53:], p.T @ d_out[-53:]
    for y, z in zip((out, d_q, d_k, d_v), expected, strict=True):
        assert_close(y, z[-50:], atol=2**-5 * np.abs(z[-50:]).mean(-1, keepdims=True))


def column(*values, dtype=jnp.float32):
    return jnp.array(values, dtype).reshape(1, -1, 1, 1)


@pytest.mark.usefixtures("quickest")
class TestKnownValues:
    def test_a_query_that_sees_no_key(self):
        zeros, mask = column(0, 0), np.array([[True], [False]])

        def first(*qkv):
            out, logsumexp = ck.attention(*qkv, mask=mask, return_logsumexp=True)
            return out[0, 0].sum(), (out, logsumexp)

        gradient = jax.jit(jax.grad(first, (0, 1, 2), has_aux=True))
        (d_q, d_k, d_v), (out, logsumexp) = gradient(zeros, zeros, column(1, 3))
        assert_close(jnp.stack([out, d_v]), np.stack([column(2, 0), column(0.5, 0.5)]))
        assert_close(logsumexp.ravel(), [np.log(2), -np.inf])
        assert not d_q.any() and not d_k.any()

    def test_scores_far_beyond_the_range_of_exp(self):
        zeros = jnp.zeros((1, 257, 1, 8), jnp.bfloat16)

        @jax.jit
        def step(*qkv):
            out, pull = jax.vjp(
                lambda *xs: ck.attention(*xs, score=lambda s: s + distance(s), is_causal=True), *qkv
            )
            return out, *pull(out)

        out, d_q, d_k, d_v = step(zeros, zeros, zeros + 1)
        assert (out == 1).all() and not d_q.any() and not d_k.any()
        np.testing.assert_allclose(f64(d_v).sum(1), 257, rtol=2**-8)

    def test_the_mask_comes_after_the_score_function(self):
        zeros = column(0, 0)
        out = ck.attention(zeros, zeros, column(0, 1), score=jnp.tanh, is_causal=True)
        assert_close(out, column(0, 0.5))

    @pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
    def test_a_huge_bias_on_a_whole_row_keeps_its_weights(self, dtype):
        zeros, lowest = jnp.zeros((1, 4, 1, 8), dtype), np.finfo(np.float32).min

        def total(v):
            return ck.attention(zeros, zeros, v, score=lambda s: s + lowest).astype(float).sum()

        value, d_v = jax.jit(jax.value_and_grad(total))(zeros + 1)
        assert_close(value, 32)
        assert_close(d_v, np.ones(d_v.shape))

    def test_a_slope_that_is_nan_where_keys_are_hidden(self):
        case = Case(
            queries=9, keys=9, score=lambda s: s * jnp.sqrt(distance(s) + 0.5), options=CAUSAL
        )
        check(case, jax.jit(case.step)(case.cotangents(), *case.inputs()))

    @pytest.mark.parametrize("size", [2.0**-30, 2.0**20])
    def test_float16_cotangents_beyond_its_range(self, size):
        """The values' gradient is out of range too, but those of q and k are not."""
        case = Case(queries=9, keys=40, dtype="float16", options={"out_dtype": "float32"})
        q, k, v = case.inputs()
        inputs = [q, k, (f64(v) * np.clip(1 / size, 2**-10, 2**13)).astype(v.dtype)]
        cotangents = [x * np.float32(size) for x in case.cotangents()]
        cotangents[1] *= 0
        check(case, jax.jit(case.step)(tuple(cotangents), *inputs)[:4], inputs, cotangents)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("score", [None, lambda s: s * 1.1], ids=["plain", "score"])
def test_enormous_scores_pick_one_key(dtype, score):
    q, k, v = (
        random_array((1, 90, 2, 64), dtype, seed, scale=s) for seed, s in enumerate((1e5, 1e5, 1))
    )

    def attend(v):
        return ck.attention(q, k, v, score=score, precision="highest")

    out, pull = jax.vjp(attend, v)
    best = np.einsum("bthd,bshd->bths", f64(q), f64(k)).argmax(-1)
    assert_close(out, np.take_along_axis(v, best[..., None], 1))
    counts = (best[:, None] == np.arange(90)[:, None, None]).sum(2)
    assert_close(pull(jnp.ones_like(out))[0], np.broadcast_to(counts[..., None], v.shape))


def test_dropout_keeps_its_share_with_no_pattern():
    rate = 0.3
    kept = Case(batch=2, queries=256, keys=256, options={"dropout_rate": rate}).kept() * (1 - rate)
    centred = (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))
    assert abs(centred.mean()) < 4 / np.sqrt(kept.size)
    for axis in range(4):
        assert abs((centred * np.roll(centred, 1, axis)).mean()) < 5 / np.sqrt(kept.size)
    for lines in centred, centred.mT:
        assert np.abs(lines @ lines.mT / 256 - np.eye(256)).max() < 6 / np.sqrt(256)


@pytest.mark.parametrize("add", [tables.add_sorted, tables.add_by_comparing])
def test_a_repeatable_scatter_adds_every_term(add):
    index, terms = np.random.default_rng(0).integers(0, 9, 100), random_array((100,))
    assert_close(
        jax.jit(add)(np.ones(11, np.float32), index, terms),
        1 + np.bincount(index, terms, 11),
    )


def test_memory_grows_with_the_lengths():
    length = 2**14

    def loss(q, slopes, table, documents):
        def score(scores):
            return scores * slopes + table[distance(scores) // 4]

        mask = lambda i, j: documents[i] == documents[j]  # noqa: E731
        return ck.attention(q, q, q, score=score, mask=mask).astype(float).sum()

    shapes = (
        ((1, length, 1, 16), "bfloat16"),
        ((), "float32"),
        ((99,), "float32"),
        ((length,), "int32"),
    )
    with ck.backend("auto"):
        lowered = jax.jit(jax.grad(loss, (0, 1, 2))).lower(
            *(jax.ShapeDtypeStruct(*x) for x in shapes)
        )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < length**2 / 8
