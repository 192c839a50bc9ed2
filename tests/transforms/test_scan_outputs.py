"""A result that a `scan` stacks is computed once, and its stack is not cleared first."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_close, custom_calls, f64, random_array

import ck_jax as ck

X, W = random_array((16, 64), "bfloat16"), random_array((3, 64, 64), "bfloat16", 1)


def product(x, w):
    return ck.gemm(x, w, out_dtype=jnp.float32)


def used_twice(x, w):
    y = product(x, w)
    return y[None], jnp.abs(y)


def beside_a_sum(x, w):
    y, total = ck.gemm(x, w, epilogue=lambda c: (c, c.sum(-1)), out_dtype=jnp.float32)
    return y, jnp.abs(total)


def stacked(layer):
    return lambda w: lax.map(lambda w: layer(X, w), w)


@pytest.mark.parametrize("layer", [used_twice, jax.jit(used_twice)], ids=["plain", "jit"])
def test_a_stacked_result_with_another_reader_is_computed_once(layer):
    program = jax.jit(stacked(layer)).lower(W).compile()
    calls = program.as_text().count('custom_call_target="ck_jax')
    assert calls == len(custom_calls(stacked(layer), W)) == 1
    exact, magnitude = f64(X) @ f64(W), abs(f64(X)) @ abs(f64(W))
    y, size = program(W)
    assert_close(y[:, 0], exact, magnitude=magnitude)
    assert_close(size, abs(exact), magnitude=magnitude)


def test_only_such_a_result_meets_a_barrier():
    def barriers(layer):
        lines = jax.jit(stacked(layer)).lower(W).as_text().splitlines()
        return sum("optimization_barrier" in line and "16x64xf32" in line for line in lines)

    assert barriers(used_twice) == barriers(jax.jit(used_twice)) == barriers(beside_a_sum) == 1
    assert barriers(product) == 0
    assert barriers(lambda x, w: (y := jnp.abs(product(x, w)), -y)) == 0


def test_a_scan_with_a_gemm_does_not_clear_its_stacks(requested):
    def model(x, weights):
        return lax.scan(lambda x, w: (y := ck.gemm(x, w), y), x, weights)

    x, weights = jnp.ones((256, 128), "bfloat16"), jnp.ones((3, 128, 128), "bfloat16")
    with ck.backend("kernel", arch="sm_90"):
        text = jax.jit(model).trace(x, weights).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"@AllocateBuffer.*-> tensor<3x256x128xbf16>", text)
