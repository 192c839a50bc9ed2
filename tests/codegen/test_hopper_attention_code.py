"""Hopper's attention kernels, planned for real layers and compiled for sm_90a with no GPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from code_objects import code_objects

import ck_jax as ck

pytestmark = pytest.mark.compilers("nvrtc", "cuobjdump")

CAUSAL = partial(ck.attention, is_causal=True)


def arrays(batch, queries, heads, width, keys=None, groups=None):
    of_keys = batch, keys or queries, groups or heads, width
    shapes = (batch, queries, heads, width), of_keys, of_keys
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


def step(attend):
    return lambda q, k, v: jax.vjp(attend, q, k, v)[1](q)


def capped_window(q, k, v):
    return CAUSAL(q, k, v, score=lambda s: 50 * jnp.tanh(s / 50), mask=lambda i, j: i - j < 1024)


# The call, its arrays, and its launches.
LAYERS = {
    "repeatable step": (
        step(CAUSAL),
        arrays(2, 8192, 32, 128),
        "clear_counters forward_128x128 "
        "prepare_backward query_gradient_128x128 key_gradients_128x80",
    ),
    "atomic step": (
        step(partial(ck.attention, deterministic=False)),
        arrays(1, 2048, 32, 128, groups=1),
        "forward_128x128 "
        "prepare_backward gradients_128x64 ck_sum_finish ck_sum_finish round_query_gradient",
    ),
    "many short heads": (
        step(ck.attention),
        arrays(128, 256, 16, 72),
        "forward_128x128 prepare_backward gradients_128x64",
    ),
    "soft cap in a window": (
        capped_window,
        arrays(1, 4096, 16, 256, groups=8),
        "clear_counters classify list forward_128x80",
    ),
    "decoding": (ck.attention, arrays(1, 1, 32, 128, 32768, 8), "forward_64x32 merge"),
}


def test_the_backward_does_not_wait_for_xla_s_deltas(requested):
    with ck.backend("kernel", arch="sm_90"):
        traced = jax.jit(step(CAUSAL)).trace(*arrays(2, 256, 4, 64))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    operands = re.findall(r"@ck_jax_attention\w*\((.*?)\)", text)[-1].split(", ")
    *_, log_sum, delta = operands
    assert delta == log_sum


@pytest.mark.parametrize(("call", "args", "launches"), LAYERS.values(), ids=LAYERS)
def test_layer(call, args, launches):
    codes = code_objects(call, *args, arch="sm_90")
    names = [re.sub("attention_(hopper_)?", "", code.launch.name) for code in codes]
    assert names == launches.split()
    assert [code.scratch_bytes for code in codes] == [0] * len(codes)
    for code in (code for code in codes if "hopper" in code.launch.name):
        assert code.shared_bytes <= code.arch.shared_bytes
        assembly = code.disassemble()
        assert "UTMALDG.4D" in assembly
        assert re.search(r"HGMMA\S+ R\d+, R\d+, gdesc", assembly), "weights are not in registers"
        # When the assembler cannot prove the products independent, it waits after each one.
        assert 3 * assembly.count("WARPGROUP.DEPBAR") <= assembly.count("HGMMA.")
