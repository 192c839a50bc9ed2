"""Hopper's attention kernels against float64. With few cores, each block takes several tiles."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import (
    CASES,
    CAUSAL,
    alibi,
    cache_lengths,
    documents,
    scattered,
    soft_cap,
    window,
)
from attention_oracle import Case, check
from support import assert_same_bits, launches, run

import ck_jax as ck
from ck_jax._plan.attention import hopper, hopper_tiling, select

pytestmark = pytest.mark.hopper

ATOMIC = {"deterministic": False}
LONG = {"queries": 700, "keys": 700}


def far_below(scores):
    """The first query's scores are all equal, and too large for their rounding to be harmless."""
    i, j = jnp.arange(scores.shape[-2])[:, None], jnp.arange(scores.shape[-1])
    return jnp.where((i > 0) & (j >= 150), scores, jnp.finfo(jnp.float32).min)


OWN_CASES = {
    "long causal": Case(**LONG, heads=3, width=128, options=CAUSAL),
    "long atomic": Case(**LONG, heads=4, groups=2, width=128, options=ATOMIC | CAUSAL),
    "split queries": Case(queries=1500, keys=77, heads=3, groups=1, width=64),
    "split, masked": Case(batch=1, queries=900, keys=100, heads=4, groups=1, mask=scattered),
    "atomic, ragged": Case(
        queries=197, keys=333, width=120, value_width=64, dtype="float16", options=ATOMIC
    ),
    "atomic, masked": Case(**LONG, width=128, mask=documents, options=ATOMIC),
    "atomic, capped": Case(queries=150, width=128, score=soft_cap, options=ATOMIC | CAUSAL),
    "atomic, narrow": Case(**LONG, heads=4, groups=2, width=64, options=ATOMIC | CAUSAL),
    "atomic, narrow and masked": Case(
        queries=333, keys=300, width=40, mask=documents, options=ATOMIC
    ),
    "many heads": Case(batch=4, queries=197, keys=197, heads=5, width=64),
    "many causal heads": Case(batch=5, queries=250, keys=300, heads=4, width=56, options=CAUSAL),
    "many grouped heads": Case(batch=5, queries=100, keys=400, heads=4, groups=2, width=32),
    "long and narrow": Case(batch=1, queries=4200, keys=4100, heads=1, width=64),
    "ALiBi": Case(queries=300, keys=420, width=64, score=alibi, arrays=(("H", 1, 1),)),
    "width 72": Case(queries=300, keys=450, width=72),
    "width 72, odd heads": Case(queries=200, keys=200, heads=3, width=72),
    "width 72, decoding": Case(queries=1, keys=3000, width=72, value_width=40),
    "width 200": Case(queries=150, keys=150, width=200),
    "width 80": Case(queries=300, keys=300, width=80, dtype="float16", options=CAUSAL),
    "width 96": Case(queries=200, keys=500, heads=4, groups=2, width=96),
    "width 112": Case(queries=200, keys=400, width=112),
    "width 8": Case(queries=200, keys=400, width=8),
    "width 176": Case(queries=200, keys=300, width=176),
    "width 256": Case(queries=400, keys=400, heads=4, groups=2, width=256, options=CAUSAL),
    "masks by head": Case(queries=260, keys=300, heads=4, groups=2, width=64, mask=scattered),
    "grouped window": Case(**LONG, heads=4, groups=1, width=128, mask=window),
    "lowest bias": Case(queries=140, keys=400, width=64, score=far_below),
    "split keys": Case(batch=1, queries=1, keys=5000, heads=7, groups=1, width=128),
    "wide decoding": Case(queries=1, keys=1500, heads=4, groups=2, width=256),
    "few queries": Case(queries=40, keys=197, width=64),
    "few wide keys": Case(queries=100, keys=50, width=160),
    "empty splits": Case(queries=2, keys=3000, heads=4, groups=1, width=64, mask=cache_lengths),
    "packed tiles": Case(queries=50, keys=900, heads=12, groups=2, width=64),
    "packed causal": Case(queries=60, keys=60, heads=6, groups=2, width=128, options=CAUSAL),
}


def is_for_hopper(case):
    widths = case.width, case.value_width or case.width
    return case.dtype in ("bfloat16", "float16") and all(width % 8 == 0 for width in widths)


ALL_CASES = OWN_CASES | {name: case for name, case in CASES.items() if is_for_hopper(case)}


@pytest.fixture(autouse=True)
def atomics_at_any_length(monkeypatch):
    monkeypatch.setattr(hopper_tiling, "_LEAST_KEYS_FOR_ATOMICS", 0)


def step(case, cotangents, *inputs):
    """The results, and the gradients of q, k and v alone. The log-sum-exp may lack a cotangent."""

    def attend(*qkv):
        results = case.attend(*qkv, *inputs[3:])
        return results[: len(cotangents)], results

    _, pull, results = jax.vjp(attend, *inputs[:3], has_aux=True)
    return *results, *pull(cotangents)


@pytest.mark.parametrize("name", ALL_CASES)
@pytest.mark.parametrize("cores", [5, 132])
def test_values_and_gradients(name, cores, monkeypatch):
    def plans(problem, arch):
        return hopper.hopper_attention_plans(problem, replace(arch, cores=cores))

    monkeypatch.setattr(select, "_PLANNERS", (plans,))
    case = ALL_CASES[name]
    # With no cotangent for the log-sum-exp, the kernels find the deltas themselves.
    (d_out, d_lse), has_both = case.cotangents(), (len(name) + cores) % 2 == 1
    actual = run(partial(step, case), (d_out, d_lse)[: 1 + has_both], *case.inputs())
    check(case, actual, cotangents=(d_out, d_lse * has_both))


@pytest.mark.gpu
def test_gradients_repeat_whichever_block_takes_a_tile():
    case = Case(batch=4, queries=2048, keys=2048, heads=8, groups=2, width=128, options=CAUSAL)
    args = case.cotangents(), *case.inputs()
    assert any("hopper_query_gradient" in name for name in launches(case.step, *args))
    compiled = jax.jit(case.step)
    first = compiled(*args)
    for _ in range(10):
        for actual, wanted in zip(compiled(*args), first, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("name", ["width 72", "long atomic", "split keys"])
def test_a_nan_stays_in_its_batch_entry(name):
    case = replace(OWN_CASES[name], batch=2)
    clean = case.inputs()
    dirty = [np.array(x) for x in clean]
    for x in dirty:
        x[1, 0] = np.nan
    compiled = jax.jit(case.step)
    actual, wanted = (compiled(case.cotangents(), *inputs) for inputs in (dirty, clean))
    assert_same_bits(actual[0][0], wanted[0][0])
    assert all(np.isfinite(np.float32(y[0])).all() for y in actual)
    assert np.isnan(np.float32(actual[0][1])).all()


def test_an_export_serves_any_batch():
    case = Case(queries=300, keys=300, heads=4, groups=2, width=64, options=CAUSAL)
    (batch,) = jax.export.symbolic_shape("batch")
    args = case.cotangents(), *case.inputs()
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), args)
    exported = jax.export.export(jax.jit(case.step), disabled_checks=ck.export_safety_checks())(
        *types
    )
    for own in case, replace(case, batch=31):
        check(own, exported.call(own.cotangents(), *own.inputs()))
