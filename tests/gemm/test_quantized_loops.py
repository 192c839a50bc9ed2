"""Every form of quantized weights in the few-rows and portable loops.

A GPU runs each form in each layout. The emulator runs a chosen few.
"""

from dataclasses import replace

import numpy as np
import pytest
from support import emulate, gpu_sweep
from support.scaled_cases import E4M3, E8M0, FLOAT4, Scaled

from ck_jax._plan.gemm.spec import ONE_BLOCK

GRADIENT = {"scales": (0, 1), "columns": 32}
FORMS = {
    "zero points": Scaled(zero="uint4"),
    "float16": Scaled(a="float16", scale="float16", zero="int8", gating="pair"),
    "uint8": Scaled(b="uint8", zero="uint8", scale="float32", gating="halves"),
    "int8 a": Scaled(a="int8", multiply="bfloat16", b="int4", zero="int8", scales=(32, 96)),
    "per channel": Scaled(b="int8", zero="int8", scales=(0, ONE_BLOCK)),
    "per tensor": Scaled(zero="uint4", scales=(0, ONE_BLOCK), columns=ONE_BLOCK),
    "mxfp4": Scaled(b=FLOAT4, scale=E8M0, scales=(0, 32)),
    "mxfp4 float16": Scaled(a="float16", b=FLOAT4, scale=E8M0, scales=(0, 32)),
    "nvfp4": Scaled(b=FLOAT4, scale=E4M3, scales=(0, 16)),
    "float4 a": Scaled(a=FLOAT4, multiply="bfloat16", b=FLOAT4, scales=(32, 32)),
    "fp8 weights": Scaled(b=E4M3, scale="float32", scales=(0, 128), columns=128),
    "fp8": Scaled(a=E4M3, b=E4M3, scale="float32", scales=(128, 128), columns=32),
    "odd blocks": Scaled(zero="uint8", scales=(0, 7), columns=5),
    "odd columns": Scaled(zero="uint4", columns=12),
    "far zero points": Scaled(b="uint8", zero="int8", first=True),
    "float zero points": Scaled(zero="float16", scale="float32", first=True, scales=(64, 32)),
    "float32": Scaled(a="float32", zero="uint4", tf32=True),
    "gradient": Scaled(zero="uint4", **GRADIENT),
    "gradient float16": Scaled(a="float16", b="int8", scale="float16", **GRADIENT),
    "gradient float32 scales": Scaled(b="int4", scale="float32", scales=(0, 1), columns=128),
    "gradient mxfp4": Scaled(b=FLOAT4, scale=E8M0, sizes=(4, 0, 7), m=11, **GRADIENT),
    "index": Scaled(zero="uint4", index="k", scales=(0, 1), gating="pair"),
    "index gradient": Scaled(zero="uint4", index="n", scales=(0, 1), gating="halves"),
    "experts": Scaled(zero="uint4", sizes=(4, 0, 7), m=11, gating="halves"),
}
# K and N: both in whole vectors but with ragged blocks, and then odd.
SIZES = {"even": (352, 160), "odd": (205, 77)}


def case_of(form, layout, sizes, loop):
    case, (k, n) = FORMS[form], SIZES[sizes]
    m = case.m if case.sizes else 70 if loop == "tiled" else 5
    exact = case.index == "k" and layout == "NN" and loop == "streaming"
    return replace(case, m=m, k=k, n=n, layout=layout, loop=loop, exact=exact)


def chosen(*everywhere):
    every = gpu_sweep(everywhere, FORMS, ("NN", "NT"), SIZES)
    return pytest.mark.parametrize(("form", "layout", "sizes"), every)


@chosen(
    ("zero points", "NN", "even"),
    ("uint8", "NT", "odd"),
    ("fp8", "NN", "even"),
    ("gradient", "NT", "even"),
    ("index", "NN", "odd"),
)
def test_few_rows(form, layout, sizes):
    case_of(form, layout, sizes, "streaming").check()


@chosen(
    ("float16", "NN", "odd"),
    ("fp8", "NT", "odd"),
    ("odd blocks", "NN", "odd"),
    ("gradient mxfp4", "NT", "even"),
    ("index gradient", "NT", "odd"),
)
def test_portable(form, layout, sizes):
    case_of(form, layout, sizes, "tiled").check()


@pytest.mark.parametrize(
    ("arch", "form", "layout", "loop"),
    [
        ("gfx90a", "mxfp4", "NN", "streaming"),
        ("gfx950", "zero points", "NT", "streaming"),
        ("gfx1100", "float16", "NN", "any"),
        ("gfx1201", "nvfp4", "NT", "streaming"),
        ("gfx1030", "float16", "NT", "tiled"),
    ],
)
def test_other_amd_chips(arch, form, layout, loop):
    with emulate(arch):
        case_of(form, layout, "even", loop).check()


@pytest.mark.parametrize(
    ("m", "k", "index"),
    gpu_sweep(
        [(11, 640, "equal"), (11, 640, "one")], (1, 11, 32), (640, 4100, 20480), ("equal", "one")
    ),
)
def test_a_sorted_index_with_no_padding_or_with_empty_blocks(m, k, index):
    case = replace(case_of("index", "NN", "even", "streaming"), m=m, k=k, gating=None)
    *operands, _ = case.operands()
    blocks = np.random.default_rng(0).permutation(k) % 5 if index == "equal" else np.full(k, 3)
    case.check([*operands, blocks.astype(np.int32).reshape(1, k, 1)])


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("form", "pick"),
    gpu_sweep(
        [("zero points", "long ring"), ("uint8", "ring"), ("index", "ahead")],
        ("zero points", "uint8", "float16", "mxfp4", "nvfp4", "fp8 weights", "index"),
        ("ahead", "ring", "long ring"),
    ),
)
def test_reading_ahead(form, pick):
    k = 4160 if "ring" in pick else 4170  # waves take unequal numbers of steps
    replace(case_of(form, "NN", "even", "streaming"), k=k, n=256, tile=pick).check()


@pytest.mark.hopper
@pytest.mark.parametrize("layout", ["NN", "NT"])
def test_float4_whose_scales_are_mostly_small(layout):
    """A step with no scale above 1 takes a shorter way."""
    case = case_of("mxfp4", layout, "even", "streaming")
    a, b, scales = case.operands()
    scales = (scales.astype("float32") / 8).astype(scales.dtype)
    scales[0, 1, 1] = 2
    case.check([a, b, scales])
