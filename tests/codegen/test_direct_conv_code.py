"""The depthwise and patch convolutions, compiled for every GPU, and emulated for AMD's."""

import re

import jax
import pytest
from code_objects import AMD, NVIDIA, code_objects
from conv_oracle import Case, assert_passes
from support import emulate
from test_code_objects import assert_sound, bf16, on

CASES = {
    "depthwise": Case.of((128, 14, 14, 384), (7, 7), 384, padding=3, groups=384),
    "stem": Case.of((64, 224, 224, 3), (7, 7), 64, 2, padding=3),
    "groups": Case.of((256, 28, 28, 256), (3, 3), 256, padding=1, groups=32),
}


@pytest.mark.parametrize(("arch", "name"), [on(a, n) for a in (*AMD, *NVIDIA) for n in CASES])
def test_every_pass_compiles_soundly(arch, name):
    case = CASES[name]

    def step(image, kernel, cotangent):
        output, pull = jax.vjp(case.conv, image, kernel)
        return output, pull(cotangent)

    shapes = (bf16(*shape) for shape in (case.image, case.kernel, case.output))
    passes = [c for c in code_objects(step, *shapes, arch=arch) if "conv" in c.launch.name]
    assert len(passes) == 3
    for code in passes:
        assert_sound(code)
        assembly = code.disassemble()
        assert "flat_" not in assembly
        has_unit = name != "depthwise" and arch != "gfx1030"
        assert bool(re.search("v_mfma|v_wmma|HMMA", assembly)) == has_unit


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("gfx950", "bfloat16"),
        ("gfx1030", "float16"),
        ("gfx1100", "bfloat16"),
        ("gfx1201", "float16"),
    ],
)
def test_patches_on_each_layout_of_lanes(arch, dtype):
    with emulate(arch):
        assert_passes(Case.of((2, 9, 11, 6), (3, 3), 16, 2, padding=1, groups=2), dtype)
