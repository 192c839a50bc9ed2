"""The implicit GEMM of a convolution on every chip: its machine code, and AMD's source emulated."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from code_objects import code_objects
from conv.conv_oracle import Case
from support import assert_close, emulate, f64, run

from ck_jax._plan.conv import implicit, select

LAYER = Case.of((256, 28, 28, 256), (3, 3), 256, strides=2, padding=1)
SMALL = Case.of((2, 9, 10, 64), (3, 2), 72, strides=(2, 1), dilation=(1, 2), padding=1)
PASSES = ("forward", "image_gradient", "weight_gradient")


def one_pass(case, kind):
    def call(image, kernel, cotangent):
        output, pull = jax.vjp(case.conv, image, kernel)
        return (output, *pull(cotangent))[PASSES.index(kind)]

    return call


def main_launch(case, kind, arch):
    shapes = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in (case.image, case.kernel, case.output))
    code = code_objects(one_pass(case, kind), *shapes, arch=arch)[0]
    assert code.launch.name.startswith(f"conv_{kind}_") and code.scratch_bytes == 0
    return code


@pytest.mark.compilers("hiprtc", "clang")
@pytest.mark.parametrize(
    ("arch", "kind", "least_share"),
    [
        ("gfx942", "forward", 0.5),
        ("gfx942", "weight_gradient", 0.35),
        ("gfx950", "image_gradient", 0.3),
        ("gfx90a", "image_gradient", 0.5),
    ],
)
def test_windows_keep_the_interleaved_loop(arch, kind, least_share):
    loop = main_launch(LAYER, kind, arch).main_loop()
    names = Counter(text.split()[0] for text in loop)
    assert sum("mfma" in text for text in loop) / len(loop) >= least_share
    assert sum("branch" in text for text in loop) == 1  # padding is an offset out of range
    assert {name for name in names if "load" in name} == {"buffer_load_dwordx4"}
    if kind == "forward":  # the scalar unit finds the tap
        assert not [name for name in names if re.match("v_(mul|mad)", name)]


@pytest.mark.compilers("hiprtc", "clang", "nvrtc", "cuobjdump")
@pytest.mark.parametrize(
    ("arch", "kind", "instructions"),
    [
        ("gfx1030", "forward", "v_fmac_f32 buffer_load_dwordx4"),
        ("gfx1100", "weight_gradient", "v_wmma_f32 buffer_load_b128"),
        ("gfx1201", "image_gradient", "v_wmma_f32 buffer_load_b128"),
        ("sm_80", "forward", "HMMA LDGSTS"),
        ("sm_90", "forward", "HGMMA UTMALDG.4D.IM2COL UTMASTG"),
        ("sm_90", "image_gradient", "HGMMA UTMALDG.4D.IM2COL STG.E.128"),
    ],
)
def test_instructions(arch, kind, instructions):
    text = main_launch(LAYER, kind, arch).disassemble()
    assert [name for name in instructions.split() if name not in text] == []


@pytest.mark.compilers("nvrtc", "cuobjdump")
def test_a_split_weight_gradient_with_padded_channels_compiles():
    code = main_launch(Case.of((64, 56, 56, 96), (3, 3), 96), "weight_gradient", "sm_90")
    assert code.launch.grid[1] > 1 and "UTMALDG.4D.IM2COL" in code.disassemble()


@pytest.mark.parametrize(
    ("arch", "kind", "way"),
    [
        *(("gfx950", kind, "interleaved") for kind in PASSES),
        ("gfx942", "weight_gradient", "interleaved"),
        ("gfx90a", "image_gradient", "interleaved"),
        ("gfx1030", "weight_gradient", "phased"),
        ("gfx1100", "image_gradient", "phased"),
        ("gfx1201", "forward", "phased"),
        ("gfx942", "image_gradient", "64-bit"),
    ],
)
def test_emulated(arch, kind, way, monkeypatch):
    def plans(problem, chip):
        every = [*implicit.implicit_plans(problem, chip)]
        if way == "64-bit":  # the last plan serves arrays of any size
            assert "TileOffset = i64" in every[-1].launches[0].source
            return every[-1:]
        return [p for p in every if ("interleaved" in p.launches[0].source) == (way != "phased")]

    monkeypatch.setattr(select, "_PLANNERS", (plans,))
    arrays, position = SMALL.arrays("bfloat16"), PASSES.index(kind)
    with emulate(arch):
        actual = run(one_pass(SMALL, kind), *map(np.asarray, arrays), calls=1)
    magnitude = SMALL.passes(*map(np.abs, f64(arrays)))[position]
    assert_close(actual, SMALL.passes(*arrays)[position], magnitude=magnitude)
