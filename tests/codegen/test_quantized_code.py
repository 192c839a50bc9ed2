"""The few-rows and portable loops on quantized weights, planned for a real layer and compiled."""

import pytest
from code_objects import code_objects
from support.scaled_cases import E4M3, E8M0, FLOAT4, Scaled

AMD = pytest.mark.compilers("hiprtc", "clang")
NVIDIA = pytest.mark.compilers("nvrtc", "cuobjdump")

FORMS = {
    "zero points": {"zero": "uint4", "scales": (0, 128)},
    "mxfp4": {"b": FLOAT4, "scale": E8M0, "scales": (0, 32)},
    "fp8 tiles": {"b": E4M3, "scale": "float32", "scales": (0, 128), "columns": 128},
    "index": {"zero": "uint4", "index": "k", "scales": (0, 1)},
    "gradient": {"zero": "uint4", "scales": (0, 1), "columns": 128},
}


@pytest.mark.parametrize(
    ("arch", "form", "rows", "layout"),
    [
        pytest.param("gfx90a", "fp8 tiles", 4, "NT", marks=AMD),
        pytest.param("gfx942", "zero points", 16, "NN", marks=AMD),
        pytest.param("gfx942", "gradient", 512, "NT", marks=AMD),
        pytest.param("gfx950", "mxfp4", 4, "NT", marks=AMD),
        pytest.param("gfx1030", "zero points", 4, "NN", marks=AMD),
        pytest.param("gfx1100", "mxfp4", 512, "NN", marks=AMD),
        pytest.param("gfx1201", "index", 4, "NN", marks=AMD),
        pytest.param("sm_80", "zero points", 512, "NN", marks=NVIDIA),
        pytest.param("sm_90", "mxfp4", 16, "NN", marks=NVIDIA),
    ],
)
def test_a_form_keeps_to_its_registers(arch, form, rows, layout):
    case = Scaled(rows, 4096, 14336, layout=layout, out="bfloat16", **FORMS[form])
    for code in code_objects(case, *case.shapes(), arch=arch):
        assert code.scratch_bytes == 0 and code.shared_bytes <= code.arch.shared_bytes
