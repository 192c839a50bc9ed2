"""The CPU's native GEMM, whatever the suite's backend is."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, f64
from support.gemm_cases import Case
from support.scaled_cases import E4M3, E8M0, FLOAT4, Scaled

import ck_jax as ck
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._plan.architectures import CPU
from ck_jax._plan.launch import Buffer


class Native(Case):
    def operation(self):
        return Gemm(super().operation().spec)


@pytest.fixture(autouse=True)
def _natively():
    with jax.default_device(jax.devices("cpu")[0]), ck.backend("kernel"):
        yield


@pytest.mark.parametrize(
    "case",
    [
        Native(3, 301, 1100, a="float16", out="float16", terms=((1, 1100), (3, 1))),
        Native(19, 300, 161, b="int4", scales=(64, 96), gating="halves"),
        Native(5, 1025, 37, b="int4", scales=(0, 512), layout="NT", gating="pair"),
        Native(3, 2310, 70, b="int4", scales=(0, 96), layout="NT"),
        Native(3, 2310, 70, b="int4", scales=(0, 96)),
        Native(17, 260, 40, a="int8", layout="TN", a_batch=(2, 3), b_batch=(1, 3)),
        Native(4, 90, 33, a="float8_e4m3fn", b="float8_e5m2", scales=(32, 0), layout="TT"),
        Native(2, 70, 21, a="float64", layout="NT", terms=((2, 21),), in_place=True),
        Native(35, 40, 50, a="float32", multiply="bfloat16", summed=(-2,), split_k=3),
        Scaled(3, 352, 1100, zero="uint4", gating="halves"),
        Scaled(3, 2310, 70, b=FLOAT4, scale=E8M0, scales=(0, 32), layout="NT"),
        Scaled(3, 205, 77, zero="uint8", scales=(0, 7), columns=5),
        Scaled(
            3,
            2050,
            70,
            "float16",
            scale="float16",
            zero="uint4",
            index="k",
            layout="NT",
            scales=(0, 1),
        ),
    ],
    ids=str,
)
def test_features(case):
    case.check()


@pytest.mark.parametrize(("dtype", "count"), [(E4M3, 256), ("float8_e5m2", 256), (FLOAT4, 16)])
def test_every_code_of_a_narrow_float(dtype, count):
    codes = np.arange(count, dtype=np.uint8).view(jax.numpy.dtype(dtype))
    b = np.zeros((4, count), codes.dtype)  # a whole panel, which is read in vectors
    b[1] = codes
    (actual,) = jax.jit(Native(1, 4, count, b=dtype))(np.ones((1, 4), "bfloat16"), b)
    np.testing.assert_array_equal(actual[0], f64(codes))


@pytest.mark.parametrize("layout", ["NN", "NT"])
@given(m=st.integers(1, 40), k=st.integers(1, 2500), n=st.integers(1, 1200))
def test_any_shape(layout, m, k, n):
    Native(m, k, n, layout=layout).check()


def test_a_column_does_not_depend_on_how_tasks_divide_the_columns():
    wide = Native(3, 300, 2100)
    a, b = wide.operands()
    (narrow,) = replace(wide, n=50).check([a, b[:, :50]])
    assert_same_bits(wide.check([a, b])[0][:, :50], narrow)


@pytest.mark.parametrize(
    ("dtype", "mkn", "reason"),
    [
        ("float32", (8, 4096, 4096), None),
        ("bfloat16", (1, 768, 768), None),
        ("float32", (512, 4096, 4096), "32 rows"),
        ("int8", (8, 4096, 4096), "2 rows"),
        ("float32", (8, 64, 64), "compiling"),
        ("float32", (32, 1024, 1024), "compiling"),
        ("float32", (8, 2**18, 10), "K or N"),
        ("float32", (1, 4096, 4096), "one row"),
    ],
)
def test_auto_takes_the_kernel_where_it_wins(dtype, mkn, reason):
    m, k, n = mkn
    a, b, result = (Buffer(i, shape, dtype) for i, shape in enumerate([(m, k), (k, n), (m, n)]))
    (plan,) = Native(a=dtype).operation().plans([a, b], [result], CPU)
    assert plan.slower_than_xla is None if reason is None else reason in plan.slower_than_xla
