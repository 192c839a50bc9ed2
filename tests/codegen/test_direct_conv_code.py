"""The depthwise and patch convolutions, compiled for the GPUs that have not run them."""

import re

import jax
import pytest
from code_objects import AMD, code_objects
from test_code_objects import assert_sound, bf16, on

import ck_jax as ck

# the image, the kernel and the stride
LAYERS = {
    "depthwise": ((8, 2, 2, 576), (3, 3, 1, 576), 1),
    "stem": ((64, 224, 224, 3), (7, 7, 3, 64), 2),
    "groups": ((256, 28, 28, 256), (3, 3, 8, 256), 1),
}
PAIRS = [
    # Patches need each chip's matrix unit. Between them, the chips compile both layers.
    *((arch, ("groups", "stem")[i % 2]) for i, arch in enumerate((*AMD, "sm_80"))),
    # A depthwise convolution needs none, so one chip stands for each wave size and compiler.
    *((arch, "depthwise") for arch in ("gfx942", "gfx950", "gfx1100", "sm_80")),
]


@pytest.mark.parametrize(("arch", "name"), [on(*pair) for pair in PAIRS])
def test_both_templates_compile_soundly(arch, name):
    image, kernel, stride = LAYERS[name]

    def conv(x, w):
        return ck.conv(x, w, strides=stride, padding="SAME", groups=image[-1] // kernel[-2])

    def with_weight_gradient(x, w):
        y, pull = jax.vjp(lambda w: conv(x, w), w)
        return pull(y)

    found = code_objects(with_weight_gradient, bf16(*image), bf16(*kernel), arch=arch)
    passes = [code for code in found if re.match("conv_(depthwise|patch)", code.launch.name)]
    assert len(passes) == 2
    for code in passes:
        assert_sound(code)
        assembly = code.disassemble()
        assert "flat_" not in assembly
        has_unit = name != "depthwise" and arch != "gfx1030"
        assert bool(re.search("v_mfma|v_wmma|HMMA", assembly)) == has_unit
