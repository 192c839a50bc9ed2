"""The portable kernels on each AMD chip's matrix unit, emulated, and on random problems."""

from dataclasses import replace

import pytest
from attention_cases import CASES, CAUSAL, alibi, by_bucket, documents, scattered, soft_cap, window
from attention_oracle import Case, run_and_check
from hypothesis import given, settings
from hypothesis import strategies as st
from support import emulate, has_gpu

import ck_jax as ck

SMALL = Case(batch=1, queries=70, keys=45, heads=1, width=40, value_width=64, options=CAUSAL)


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx950", "bfloat16"), ("gfx1100", "float16"), ("gfx1201", "bfloat16")]
)
def test_a_step(arch, dtype):
    with emulate(arch):
        run_and_check(replace(SMALL, dtype=dtype), calls=2)


@pytest.mark.parametrize(
    ("arch", "precision"), [("gfx90a", None), ("gfx942", None), ("gfx1030", "highest")]
)
def test_a_float32_forward(arch, precision):
    with emulate(arch):
        case = replace(SMALL, dtype="float32", options={"precision": precision})
        run_and_check(case, gradients=False, calls=1)


def test_every_feature_at_once():
    with emulate("gfx942"):
        run_and_check(replace(CASES["everything"], queries=70, keys=80, heads=2, groups=1), calls=5)


def test_a_table_by_distance_over_several_folds():
    with emulate("gfx942"):
        run_and_check(replace(CASES["table"], batch=1, queries=260, keys=20), calls=3)


FUNCTIONS = [
    {},
    {"score": soft_cap},
    {"score": alibi, "arrays": (("H", 1, 1),)},
    {"score": by_bucket, "arrays": ((9, "H"),)},
    *({"score": lambda s, b: s + b, "arrays": (tuple(axes),)} for axes in ("BHTS", "HTS", "S")),
]


@st.composite
def cases(draw):
    groups, lengths = draw(st.integers(1, 2)), st.integers(1, 20) | st.integers(50, 300)
    widths = st.integers(1, 256) | st.sampled_from([32, 64, 128])
    return Case(
        batch=draw(st.integers(1, 2)),
        queries=draw(lengths),
        keys=draw(lengths),
        heads=groups * draw(st.integers(1, 3)),
        groups=groups,
        width=draw(widths),
        value_width=draw(st.none() | widths),
        dtype=draw(st.sampled_from(["bfloat16", "float16", "float32"])),
        mask=draw(st.sampled_from([None, window, documents, scattered])),
        options={
            "is_causal": draw(st.booleans()),
            "deterministic": draw(st.booleans()),
            "dropout_rate": draw(st.sampled_from([0.0, 0.0, 0.2])),
        },
        **draw(st.sampled_from(FUNCTIONS)),
    )


@settings(max_examples=40 if has_gpu() else 3)
@given(cases())
def test_random_problems(case):
    with ck.backend("kernel" if has_gpu() else "xla"):
        run_and_check(case, calls=None if has_gpu() else 0)
