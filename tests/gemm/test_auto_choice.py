"""What `auto` runs: on sm_90 what was measured to win, and on an untimed chip what must win."""

import jax
import jax.numpy as jnp
import pytest

import ck_jax as ck


def struct(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def dense(m, k, n, epilogue=None):
    return lambda a, b: ck.gemm(a, b, epilogue=epilogue), struct(m, k), struct(k, n)


def quantized(m, dtype, block=None, a="bfloat16"):
    scale = struct(4096 // block[0] if block else 1, 4096, dtype="float32")
    weights = ck.Quantized(struct(4096, 4096, dtype=dtype), scale, block)
    return ck.gemm, struct(m, 4096, dtype=a), weights


CALLS = {
    "plain": (False, dense(4096, 4096, 4096)),
    "long K, heavy epilogue": (False, dense(4096, 1024, 4096, jax.nn.gelu)),
    "short K, light epilogue": (False, dense(4096, 128, 4096, jax.nn.relu)),
    "64 rows": (False, dense(64, 4096, 4096)),
    "int8 weights, many rows": (False, quantized(4096, jnp.int8)),
    "int4 weights, many float32 rows": (False, quantized(1024, jnp.int4, (128, 1), "float32")),
    "short K, heavy epilogue": (True, dense(4096, 128, 4096, jax.nn.gelu)),
    "few rows": (True, dense(8, 4096, 4096)),
    "int8 weights": (True, quantized(128, jnp.int8)),
    "int4 weights": (True, quantized(64, jnp.int4, (128, 1))),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("arch", ["gfx942", "sm_89"])
def test_what_auto_runs(arch, name, requested):
    is_ours, (fn, *args) = CALLS[name]
    with ck.backend("auto"):
        report = ck.explain(fn, *args, arch=arch)
    assert bool(report.kernels) == is_ours
    assert any("python -m ck_jax tune" in reason for reason in report.fallbacks) != is_ours


ON_HOPPER = {
    "light epilogue, K under a stage": (False, dense(65536, 16, 64, lambda c: c / 8)),
    "plain, few rows, short K": (False, dense(16, 24, 24)),
    "plain logits": (False, dense(8192, 2048, 128256)),
    "thin, even unaligned rows": (False, dense(65536, 218, 24, jax.nn.gelu)),
    "thin, odd rows": (True, dense(65536, 217, 24, jax.nn.gelu)),
    "wide, even unaligned rows": (True, dense(65536, 218, 1024, jax.nn.gelu)),
    "a pass that stays in the L2": (False, dense(1152, 3328, 264, jax.nn.gelu)),
    "a float32 product beyond the L2": (True, dense(6064, 1224, 2616, jax.nn.gelu)),
    "int8 weights, 192 rows": (True, quantized(192, jnp.int8)),
    "int8 weights, 2048 rows": (True, quantized(2048, jnp.int8)),
    "int4 weights, many float32 rows": (False, quantized(1024, jnp.int4, (128, 1), "float32")),
    "int4 weights, few float32 rows": (True, quantized(16, jnp.int4, (128, 1), "float32")),
}


@pytest.mark.parametrize("name", ON_HOPPER)
def test_what_auto_runs_on_hopper(name, requested):
    is_ours, (fn, *args) = ON_HOPPER[name]
    with ck.backend("auto"):
        report = ck.explain(fn, *args, arch="sm_90")
    assert (bool(report.kernels), bool(report.fallbacks)) == (is_ours, not is_ours)
