"""Hopper's GEMM kernel, planned for real layers and compiled for sm_90a with no GPU."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from code_objects import code_objects
from support.gemm_epilogues import qkv, reductions

import ck_jax as ck

pytestmark = pytest.mark.compilers("nvrtc", "cuobjdump")


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def bias_gelu(a, b, bias):
    return ck.gemm(a, b, epilogue=lambda acc: jax.nn.gelu(acc + bias, approximate=False))


def residual(a, b, bias, skip):
    return ck.gemm(a, b, epilogue=lambda acc: acc + bias + skip)


def swiglu(a, gate, up):
    return ck.gemm(a, (gate, up), epilogue=lambda gate, up: jax.nn.silu(gate) * up)


def weight_gradient(a, cotangent):
    return ck.gemm(a, cotangent, transpose_a=True)


def scaled(a, b, rows, columns):
    return ck.gemm(ck.Quantized(a, rows), ck.Quantized(b, columns), out_dtype=jnp.bfloat16)


def quantized(dtype):
    values = array(8192, 4096, dtype=dtype), array(4096, 14336, dtype=dtype)
    return scaled, *values, array(8192, 1, dtype="float32"), array(1, 14336, dtype="float32")


def flat(epilogue):
    return epilogue.function(), *epilogue.shapes()


X, W, BIAS = array(32768, 768), array(768, 3072), array(3072)

# The call, the instructions of its main launch, and the launches around that.
LAYERS = {
    "plain": ((ck.gemm, array(4096, 4096), array(4096, 4096)), r"HGMMA\.64x256\S*BF16", []),
    "bias + GELU": ((bias_gelu, X, W, BIAS), "HGMMA STSM UTMASTG", []),
    "residual": ((residual, X, W, BIAS, array(32768, 3072)), "HGMMA LDSM STSM UTMASTG", []),
    "SwiGLU": ((swiglu, X, W, W), r"HGMMA UTMALDG\S*MULTICAST UTMASTG", []),
    "weight gradient": ((weight_gradient, X, X), r"tnspA\b", ["gemm_finish"]),
    "unaligned": ((ck.gemm, array(8191, 1001), array(1001, 3001)), "STSM", ["gemm_repack"] * 2),
    "fp8": (quantized("float8_e4m3fn"), r"QGMMA\S*E4M3", ["gemm_repack"]),
    "int8": (quantized("int8"), "IGMMA", ["gemm_repack"]),
    "rotary embedding": (flat(qkv((8192,), (16, 4, 4), 128, k=2048)), "LDS STSM UTMASTG", []),
    "maxima of rows": (
        flat(reductions((8192, 3000), ("max", (-1,)))),
        "FMNMX.NAN SHFL",
        ["ck_max_finish"],
    ),
    "deep and small": (
        (residual, array(64, 2048), array(2048, 512), *[array(512)] * 2),
        "STAS",
        [],
    ),
}


@pytest.mark.parametrize(("call", "instructions", "others"), LAYERS.values(), ids=LAYERS)
def test_layer(call, instructions, others):
    codes = code_objects(*call, arch="sm_90")
    (main,) = (code for code in codes if code.launch.name.startswith("gemm_hopper"))
    assert [code.launch.name for code in codes if code is not main] == others
    assert [code.scratch_bytes for code in codes] == [0] * len(codes)
    assert main.shared_bytes <= main.arch.shared_bytes

    assembly = main.disassemble()
    for instruction in ("UTMALDG", "USETMAXREG", *instructions.split()):
        assert re.search(instruction, assembly), instruction
    # When the assembler cannot prove the products independent, it waits after each one.
    assert 2 * assembly.count("WARPGROUP.DEPBAR") <= assembly.count("GMMA.")


def scores(q, k):
    return ck.gemm(q, k, epilogue=lambda acc: acc / 8)


@pytest.mark.parametrize(
    ("call", "is_left_to_xla"),
    [
        ((scores, array(384, 197, 64), array(384, 64, 197)), True),
        ((scores, array(64, 512, 64), array(64, 64, 512)), False),
        ((scores, array(256, 64), array(64, 256)), True),
        ((bias_gelu, array(576, 12608), array(12608, 320), array(320)), True),
        ((bias_gelu, array(576, 12616), array(12616, 320), array(320)), False),
    ],
)
def test_auto_leaves_to_xla_the_fused_products_that_it_runs_faster(call, is_left_to_xla):
    with ck.backend("auto"):
        report = ck.explain(*call, arch="sm_90")
    assert (bool(report.fallbacks), bool(report.kernels)) == (is_left_to_xla, not is_left_to_xla)


def test_auto_keeps_a_product_whose_last_wave_is_cut_off():
    with ck.backend("auto"):
        report = ck.explain(weight_gradient, array(32768, 4608), array(32768, 1152), arch="sm_90")
    bulk, rest, finish = report.kernels
    assert bulk.grid[0] == 132 and math.prod(rest.grid) >= 120 and finish.name == "gemm_finish"


@pytest.mark.parametrize(
    ("call", "is_left_to_xla"),
    [
        ((ck.gemm, array(512, 768), W), True),
        *((LAYERS[name][0], False) for name in ("plain", "bias + GELU", "unaligned")),
    ],
)
def test_auto_leaves_small_plain_products_to_xla(call, is_left_to_xla):
    with ck.backend("auto"):
        report = ck.explain(*call, arch="sm_90")
    assert bool(report.kernels) != is_left_to_xla
    assert any("cuBLAS" in reason for reason in report.fallbacks) == is_left_to_xla
