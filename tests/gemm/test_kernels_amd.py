"""Every AMD matrix instruction and DPP tile, emulated, and the choice among them."""

import contextlib
import itertools
import mmap
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
import pytest
from support import assert_close, emulate
from support.gemm_cases import Case, problem_of

import ck_jax as ck
from ck_jax import _backend
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._plan.architectures import architecture
from ck_jax._plan.gemm.dpp import DPP_TILES, select_dpp_tile
from ck_jax._plan.gemm.problem import gemm_problem
from ck_jax._plan.gemm.tiled import tiled_plan
from ck_jax._plan.gemm.tiling import wave_tiling
from ck_jax._plan.gemm.units import matrix_unit
from ck_jax._rules import plan_choice
from ck_jax._rules.primitives import bind

OCP = ("float8_e4m3fn", "float8_e5m2")
FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")
CPP = dict(zip((*OCP, *FNUZ), ("e4m3", "e5m2", "e4m3_fnuz", "e5m2_fnuz"), strict=True))


def fp8_pairs(arch, family, unit):
    pairs = itertools.product(family, repeat=2)
    return [(arch, {"a": a, "b": b}, unit.format(f"{CPP[a]}, {CPP[b]}")) for a, b in pairs]


# architecture, operands, the unit that must multiply them
UNITS = [
    ("gfx90a", {"a": "float16"}, "Mfma<f16, f16, 4>"),
    ("gfx90a", {"a": "int8"}, "Mfma<i8, i8, 4>"),
    ("gfx90a", {"a": "float32", "tf32": True}, "Mfma<f32, f32, 1>"),
    ("gfx90a", {"a": "float64"}, "Mfma<f64, f64, 1>"),
    ("gfx90a", {"a": FNUZ[0]}, "Mfma<bf16, bf16, 4>"),
    ("gfx942", {"a": "int8"}, "Mfma<i8, i8, 8>"),
    ("gfx942", {"a": "float32", "tf32": True}, "Mfma<f32, f32, 2>"),
    ("gfx942", {"a": OCP[0], "b": FNUZ[0]}, "Mfma<bf16, bf16, 4>"),
    *fp8_pairs("gfx942", FNUZ, "Mfma<{}, 8>"),
    ("gfx950", {"a": "float16"}, "Mfma<f16, f16, 8>"),
    ("gfx950", {"a": FNUZ[1]}, "Mfma<bf16, bf16, 8>"),
    ("gfx950", {"a": "int8"}, "Mfma<i8, i8, 16>"),
    ("gfx950", {"a": "int8", "scales": (32, 32)}, "Mfma<i8, i8, 8>"),
    ("gfx950", {"a": OCP[0], "b": OCP[1]}, "Mfma<e4m3, e5m2, 8>"),
    ("gfx1030", {"a": OCP[1], "scales": (0, 32)}, "Dpp<8, 32>"),
    ("gfx1030", {"a": "bfloat16"}, "MultiplyAdd<bf16>"),
    ("gfx1030", {"a": "int8"}, "MultiplyAdd<i8>"),
    ("gfx1030", {"a": "float64"}, "MultiplyAdd<f64>"),
    ("gfx1100", {"a": "float16"}, "Wmma<f16, f16>"),
    ("gfx1100", {"a": OCP[0], "scales": (64, 32)}, "Wmma<bf16, bf16>"),
    ("gfx1100", {"a": "int8"}, "Wmma<i8, i8>"),
    ("gfx1100", {"a": "float16", "m": 3, "gating": "pair"}, "Dpp<4, 32>"),
    ("gfx1201", {"a": "float16"}, "Wmma<f16, f16>"),
    ("gfx1201", {"a": "bfloat16", "b": "int4", "scales": (0, 32)}, "Wmma<bf16, bf16>"),
    ("gfx1201", {"a": "int8"}, "Wmma<i8, i8>"),
    ("gfx1201", {"a": "float32", "tf32": True}, "MultiplyAdd<f32>"),
    *fp8_pairs("gfx1201", OCP, "Wmma<{}>"),
]


def check_on(arch, case, unit):
    with emulate(arch), plan_choice.watching() as calls:
        case.check()
    ((operation, operands, results, chip),) = calls
    assert matrix_unit(gemm_problem(operation.spec, operands, results), chip).cpp_type == unit


@pytest.mark.parametrize(("arch", "operands", "unit"), UNITS, ids=lambda x: str(x).replace(" ", ""))
def test_unit(arch, operands, unit):
    check_on(arch, Case(**{"m": 40, "k": 144, "n": 96, **operands}), unit)


@pytest.mark.parametrize(("rows", "columns"), DPP_TILES)
def test_dpp_tile(rows, columns):
    case = Case(rows, 70, columns, a="float16", layout="TN" if rows < 8 else "NT")
    if (rows, columns) == (16, 16):
        case = Case(140, 70, 136, a="float16")
    check_on("gfx1030", case, f"Dpp<{rows}, {columns}>")


# Tiles hang over the edges, and K takes from one step to four, the first of them ragged.
INTERLEAVED = [
    ("gfx942", Case(232, 200, 136, layout="TN", summed=(-2,), tile=(224, 256))),
    ("gfx942", Case(72, 32, 160, b="int4", gating="pair", tile=(256, 256))),
    ("gfx942", Case(48, 272, 144, a="int8", layout="TT", tile=(256, 128))),
    ("gfx90a", Case(40, 72, 72, a="float32", tile=(128, 128))),
    ("gfx950", Case(168, 200, 136, layout="TT", tile=(160, 256))),
    ("gfx950", Case(72, 136, 72, gating="halves", split_k=2, tile=(128, 128))),
    ("gfx950", Case(72, 176, 144, b="int8", tile=(128, 256))),
]


@pytest.mark.parametrize(("arch", "case"), INTERLEAVED, ids=str)
def test_the_interleaved_loop(arch, case):
    with emulate(arch):
        case.check()
    problem, chip = problem_of(case), architecture(arch)
    assert wave_tiling(problem, matrix_unit(problem, chip), chip, case.tile).is_interleaved


@dataclass(frozen=True)
class FirstColumns(Gemm):
    """Reads only the start of each row of `a` and of a transposed `b`. The rest must be zeros."""

    columns = 72

    def plans(self, operands, results, arch):
        problem = gemm_problem(self.spec, operands, results)
        a, b = (replace(matrix, columns=self.columns) for matrix in (problem.a, *problem.b))
        problem = replace(problem, k=self.columns, a=a, b=(b,))
        unit = matrix_unit(problem, arch)
        yield tiled_plan(problem, arch, unit, wave_tiling(problem, unit, arch, (256, 128)))


def sparse_rows(start, length):
    """Rows that begin with those of `start`. Only the pages that hold those are ever touched."""
    no_reserve = 0x4000
    memory = mmap.mmap(-1, len(start) * length * start.itemsize, mmap.MAP_PRIVATE | no_reserve)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    rows = np.frombuffer(memory, start.dtype).reshape(-1, length)
    rows[:, : start.shape[1]] = start
    return jax.dlpack.from_dlpack(rows, copy=False)


# The longest rows that a buffer load's offsets serve, and rows for which they would overflow.
@pytest.mark.parametrize(("arch", "length"), [("gfx950", 2**22 - 8), ("gfx942", 2**23 - 8)])
def test_a_factor_of_over_4_gib(arch, length):
    case = Case(520, FirstColumns.columns, 8, a="float16", layout="NT")
    a, b = case.operands()
    operation = FirstColumns(case.operation().spec)
    with emulate(arch):
        multiply = jax.jit(partial(bind, operation, backend=_backend.current()))
        (result,) = multiply(sparse_rows(a, length), sparse_rows(b, length))
    assert_close(result, *case.oracle([a, b]), magnitude=case.oracle([a, b], absolute=True)[0])


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"])
def test_fp8_values_mean_the_same_on_every_chip(arch):
    """Every e4m3 bit pattern, times one."""
    case = Case(m=256, k=16, n=16, a=OCP[0])
    a, b = (np.zeros(x.shape, x.dtype) for x in case.shapes())
    a[:, 0], b[0] = np.arange(256, dtype=np.uint8).view(a.dtype), 1
    with emulate(arch):
        (result,) = case.check([a, b])
    np.testing.assert_array_equal(result[:, 0], a[:, 0].astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "arch", "reason"),
    [
        ("bfloat16", "gfx1030", "only float16, not bfloat16"),
        ("float16", "gfx1201", "needs gfx103x or gfx11"),
        ("float16", "gfx90a", "needs gfx103x or gfx11"),
    ],
)
def test_the_dpp_selector_says_why_it_refuses(dtype, arch, reason):
    with pytest.raises(ck.UnsupportedError, match=reason):
        select_dpp_tile(dtype, 8, 32, architecture(arch))
