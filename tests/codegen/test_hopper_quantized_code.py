"""Hopper's loops for quantized factors, planned for real layers and compiled for sm_90a."""

import re

import pytest
from code_objects import code_objects
from support.scaled_cases import E4M3, E8M0, FLOAT4, Scaled

pytestmark = pytest.mark.compilers("nvrtc", "cuobjdump")


def layer(rows, **options):
    return Scaled(
        **{"m": rows, "k": 4096, "n": 14336, "scales": (0, 128), **options}, out="bfloat16"
    )


LAYERS = {
    "int4, 64 rows": layer(64, b="int4", scale="float32"),
    "float16": layer(2048, a="float16", b="int4", scale="float32"),
    "zero points, gated": layer(2048, zero="uint4", scale="float16", gating="halves"),
    "float4 experts": layer(1024, b=FLOAT4, scale=E8M0, scales=(0, 32), sizes=(128,) * 8),
    "uint8, N x K": layer(256, b="uint8", zero="uint8", scale="float32", layout="NT"),
    "input's gradient": layer(2048, zero="uint4", scales=(0, 1), columns=128, layout="NT"),
}


def main_loop(case):
    """The instructions of the loop around the last product, in a call that copies nothing."""
    codes = code_objects(case, *case.shapes(), arch="sm_90")
    (main,) = (code for code in codes if code.launch.name != "gemm_groups")
    assert main.scratch_bytes == 0 and main.shared_bytes <= main.arch.shared_bytes
    lines = re.findall(r"^(\.L\w+):|\*/\s+(?:@\S+ )?(.*?) ;", main.disassemble(), re.MULTILINE)
    labels = {label: i for i, (label, _) in enumerate(lines)}
    *_, last = (i for i, (_, text) in enumerate(lines) if "GMMA." in text)
    for end, (_, text) in enumerate(lines[last:], last):
        if (branch := re.match(r"BRA.*\((.*)\)", text)) and labels[branch[1]] < last:
            return [text for _, text in lines[labels[branch[1]] : end] if text]
    raise AssertionError("the products are in no loop")


@pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)
def test_weights_are_dequantized_while_earlier_products_run(case):
    loop = main_loop(case)
    # Each piece of two steps waits for the last but one. A block's sums may need one more wait.
    waits = [text[-3:] for text in loop if "WARPGROUP.DEPBAR" in text]
    assert waits.count("0x1") == 4 and len(waits) == 4 + any("FFMA" in text for text in loop)
    assert not any(text.startswith(("LDG", "STS", "I2F")) for text in loop)

    # No instruction writes the weights of a group of products that may still be running.
    groups = [set()]
    for text in loop * 2:
        if weights := re.match(r"HGMMA\S* R\d+, R(\d+),", text):
            groups[-1] |= set(range(int(weights[1]), int(weights[1]) + 4))
            groups += [set()] * text.endswith("gsb0")
        elif "WARPGROUP.DEPBAR" in text:
            groups = groups[-2:] if text.endswith("0x1") else [set()]
        elif written := re.match(r"(\S+) R(\d+),", text):
            count = 4 if written[1].endswith((".4", ".128")) else 2 if ".64" in written[1] else 1
            registers = range(int(written[2]), int(written[2]) + count)
            assert set().union(*groups).isdisjoint(registers), text
    assert any(groups)


def test_a_block_of_fp8_costs_one_instruction_for_each_sum():
    options = {"scales": (128, 128), "columns": 128, "scale": "float32", "layout": "NT"}
    loop = main_loop(layer(8192, a=E4M3, b=E4M3, **options))
    widths = [int(found[1]) for text in loop if (found := re.match(r"QGMMA\.64x(\d+)", text))]
    sums = sum(widths) // 4 // 2  # a block takes four instructions, and a lane has half their width
    assert sums <= sum(text.startswith(("FFMA", "FMUL")) for text in loop) <= 1.15 * sums
    assert 4 * sum("WARPGROUP.DEPBAR" in text for text in loop) == len(widths)
