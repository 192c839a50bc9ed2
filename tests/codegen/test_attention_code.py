"""The portable attention kernels, compiled for each kind of matrix unit."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from code_objects import code_objects, resident_blocks

import ck_jax as ck
from ck_jax._plan.attention import select
from ck_jax._plan.launch import Plan

pytestmark = pytest.mark.compilers("hiprtc", "clang", "nvrtc")

INSTRUCTIONS = {
    "gfx90a": "v_mfma_f32_16x16x16bf16_1k",
    "gfx942": "v_mfma_f32_16x16x16_bf16",
    "gfx950": "v_mfma_f32_16x16x32_bf16",
    "gfx1100": "v_wmma_f32_16x16x16_bf16",
    "gfx1201": "v_wmma_f32_16x16x16_bf16",
    "sm_80": "HMMA.16816.F32.BF16",
}


def forward(q, k, v):
    return ck.attention(q, k, v, score=jnp.tanh, is_causal=True)


def step(q, k, v):
    out, pull = jax.vjp(forward, q, k, v)
    return pull(out)


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_the_kernels_use_the_matrix_unit_and_fit(arch):
    q = jax.ShapeDtypeStruct((8, 1024, 16, 64), jnp.bfloat16)
    codes = code_objects(step if arch == "gfx942" else forward, q, q, q, arch=arch)
    for code in codes:
        text = code.disassemble()
        assert INSTRUCTIONS[arch] in text
        assert code.scratch_bytes == 0
        assert resident_blocks(code) >= 2
        if arch.startswith("gfx"):
            # Scores never pass through LDS, which only takes whole chunks and a tile's statistics.
            stores = Counter(re.findall(r"ds_(?:write|store)\w*_b(\d+)", text))
            assert stores["128"] and stores.keys() <= {"128", "32"} and stores["32"] <= 3
            assert not re.search(r"global_load_(ushort|u16|short)|atomic|flat_", text)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_a_filling_adds_a_launch_that_does_not_spill(arch, monkeypatch):
    """A spill in any launch would cost the whole pass its best plan. Only these are compiled."""

    def step(q, mask):
        attend = ck.fuse(lambda q: jax.nn.dot_product_attention(q, q, q, mask=mask, is_causal=True))
        return jax.value_and_grad(lambda q: attend(q).sum())(q)

    monkeypatch.setattr(select, "_PLANNERS", [lambda *_: [Plan(())]])
    q = jax.ShapeDtypeStruct((8, 1024, 16, 64), jnp.bfloat16)
    codes = code_objects(step, q, jax.ShapeDtypeStruct((8, 1, 1, 1024), bool), arch=arch)
    codes = {code.launch.name: code for code in codes if "attention" in code.launch.name}
    assert [*codes] == ["attention_fill_output", "attention_fill_value_gradient"]
    assert not any(code.scratch_bytes or code.reads_dispatch_packet for code in codes.values())
