"""Every kernel family, compiled by the LLVM of ROCm 7.0: the oldest that a user can have."""

import pytest
from code_objects import AMD, code_objects
from support import compilers
from support.gemm_cases import Case
from support.rocm7_llvm import Rocm7Llvm
from test_code_objects import FAMILIES, assert_sound

pytestmark = [pytest.mark.rocm, pytest.mark.compilers("rocm7", "hiprtc", "clang")]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("arch", AMD)
def test_every_family_gets_its_usual_kernels_with_no_scratch(arch, family):
    """Lowering passes over a plan that spills, so another kernel is a sign of one too."""
    usual = code_objects(*FAMILIES[family], arch=arch)
    with compilers.only(Rocm7Llvm()):
        codes = code_objects(*FAMILIES[family], arch=arch)
    assert [code.launch for code in codes] == [code.launch for code in usual]
    for code in codes:
        assert b"clang version 20" in code.binary
        assert_sound(code)


IN_LDS = pytest.mark.xfail(
    reason="it keeps an array in LDS, and reads the dispatch packet to find it",
    raises=AssertionError,
    strict=True,
)


@pytest.mark.parametrize(
    ("arch", "a", "b"),
    [
        *((arch, a, "int8") for arch in ("gfx942", "gfx950") for a in ("int8", "bfloat16")),
        ("gfx942", "float32", "float32"),
        pytest.param("gfx950", "float32", "float32", marks=IN_LDS),
    ],
)
def test_large_products_of_other_types_compile_soundly(arch, a, b):
    case = Case(4096, 4096, 4096, a, b, tf32=a == "float32")
    with compilers.only(Rocm7Llvm()):
        (code,) = code_objects(case, *case.shapes(), arch=arch)
    assert_sound(code)
