"""Grouped and gathered products on each chip: their machine code, and their emulated values."""

import itertools
import re
from dataclasses import replace

import pytest
from code_objects import AMD, code_objects, compiled_by
from support import emulate
from support.grouped_cases import LARGEST, Grouped
from support.rocm7_llvm import Rocm7Llvm
from test_code_objects import assert_sound, on

_LARGE = {"sizes": (0,) * 16, "stored_rows": 8192, "out": "bfloat16"}
CASES = {
    "along M": Grouped(16384, 2048, 2048, **_LARGE, gathers="a", gating="pair"),
    "along K": Grouped(2048, 16384, 2048, **_LARGE, gathers="a", layout="TN"),
    "few rows": Grouped(32, 2048, 768, **_LARGE, gathers="a", gating="pair", loop="any"),
}
UNITS = {"gfx9": "v_mfma", "gfx10": "v_fmac_f32", "gfx1": "v_wmma", "sm": "HMMA"}


def assert_is_lean(code, name):
    """Only a gather along K adds to the loop, by one lookup for each of its loads."""
    assert_sound(code)
    chip, assembly = code.arch.name, code.disassemble()
    assert next(unit for prefix, unit in UNITS.items() if chip.startswith(prefix)) in assembly
    assert "flat_" not in assembly
    if not chip.startswith("gfx9") or name == "few rows":
        return
    loop = code.main_loop()

    def count(pattern):
        return sum(bool(re.match(pattern, text)) for text in loop)

    assert count("s_c?branch") == 1  # and so no loop over the lanes around a load
    assert count("v_accvgpr") == 0
    assert count("v_mfma") / len(loop) >= (0.33 if chip == "gfx950" else 0.43)
    assert count("global_load") == (count("buffer_load") // 2 if name == "along K" else 0)
    assert min(map(int, re.findall(r"vmcnt\((\d+)\)", str(loop)))) >= 7


def launches(arch, name):
    table, product = code_objects(CASES[name], *CASES[name].shapes(), arch=arch)
    assert_sound(table)
    return product


# The slowest to compile are left to `make test-rocm`, which has them all.
_LEFT_OUT = [("gfx90a", "along K"), ("gfx1030", "along M"), ("gfx1030", "few rows")]
_PAIRS = [pair for pair in itertools.product((*AMD, "sm_80"), CASES) if pair not in _LEFT_OUT]


@pytest.mark.parametrize(("arch", "name"), [on(*pair) for pair in _PAIRS])
def test_the_main_loop(arch, name):
    assert_is_lean(launches(arch, name), name)


@pytest.mark.rocm
@pytest.mark.compilers("rocm7", "hiprtc", "clang")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("arch", AMD)
def test_the_main_loop_from_rocm_7(arch, name):
    assert_is_lean(compiled_by(Rocm7Llvm(), launches(arch, name)), name)


_ALONG_K = Grouped(128, 300, 128, layout="TN", sizes=(200, 0, 1, 70), gathers="b")
_ALONG_M = Grouped(200, 200, 128, sizes=(131, 0, 1, 60), gathers="a")
_FEW_ROWS = Grouped(40, 320, 72, sizes=(19, 0, 1, 17), gathers="a", loop="streaming")


@pytest.mark.parametrize(
    ("arch", "case"),
    [
        ("gfx90a", replace(_ALONG_M, tile=(128, 128))),
        ("gfx942", replace(_ALONG_K, tile=(128, 128))),
        ("gfx950", replace(_ALONG_M, tile=(128, 128))),
        ("gfx950", replace(_ALONG_K, tile=(128, 128))),
        ("gfx1030", replace(_ALONG_M, a="float16")),
        ("gfx1100", _FEW_ROWS),
        ("gfx1201", _ALONG_K),
    ],
    ids=str,
)
def test_emulated_values(arch, case):
    with emulate(arch):
        case.check_with((-1, LARGEST, LARGEST, 0))
