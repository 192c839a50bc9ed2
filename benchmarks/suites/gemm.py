"""GEMMs. A name gives the epilogue or the operands, then M x K x N."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks.case import Case, Function, Suite, label, speedup
from benchmarks.plain import INT4_BLOCK, dequantize, wide
from ck_jax._cli.data import Input


def weights(k: int, n: int, dtype: str = "bfloat16") -> Input:
    return Input((k, n), dtype, scale=k**-0.5)


def _bare(a: jax.Array, b: jax.Array, *_: jax.Array) -> jax.Array:
    return a @ b


def product(m: int, k: int, n: int, ratio: float, dtype: str = "bfloat16") -> Case:
    return Case(
        f"plain {label((m, k, n), dtype)}",
        (Input((m, k), dtype), weights(k, n, dtype)),
        ck.gemm,
        (_bare,),
        speedup(ratio),
        torch=lambda torch, a, b: a @ b,
    )


def _fused(name: str, mkn: tuple[int, int, int], fn: Function, *extra: Input, **rest: Any) -> Case:
    """`fn(a @ b, bias, *extra)`."""
    m, k, n = mkn
    return Case(
        f"{name} {label(mkn)}",
        (Input((m, k)), weights(k, n), Input((n,), scale=0.1), *extra),
        lambda a, b, *arrays: ck.gemm(a, b, epilogue=lambda acc: fn(acc, *arrays)),
        (lambda a, b, *arrays: fn(a @ b, *arrays),),
        beside={"bare": _bare},
        **rest,
    )


def bias_gelu(m: int, k: int, n: int, ratio: float, exact: bool = True) -> Case:
    return _fused(
        f"bias + {'exact' if exact else 'tanh'} GELU",
        (m, k, n),
        lambda acc, bias: jax.nn.gelu(acc + bias, approximate=not exact),
        target=speedup(ratio),
        torch=lambda torch, a, b, bias: torch.nn.functional.gelu(
            a @ b + bias, approximate="none" if exact else "tanh"
        ),
    )


def _bias_residual(m: int, k: int, n: int, ratio: float) -> Case:
    return _fused(
        "bias + residual",
        (m, k, n),
        lambda acc, bias, residual: acc + bias + residual,
        Input((m, n)),
        target=speedup(ratio),
        torch=lambda torch, a, b, bias, residual: a @ b + bias + residual,
    )


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def _gated(m: int, k: int, n: int, ratio: float) -> Case:
    """With two matrices of K x N."""
    return Case(
        f"SwiGLU {label((m, k, n))}",
        (Input((m, k)), weights(k, n), weights(k, n)),
        lambda a, gate, up: ck.gemm(a, (gate, up), epilogue=swiglu),
        (lambda a, gate, up: swiglu(a @ gate, a @ up),),
        speedup(ratio),
        torch=lambda torch, a, gate, up: torch.nn.functional.silu(a @ gate) * (a @ up),
    )


def _scales(*shape: int) -> Input:
    return Input(shape, "float32", scale=0.001, mean=0.01)


def _both_quantized(name: str, dtype: str, m: int, k: int, n: int, ratio: float) -> Case:
    """With a scale for each row and each column, and B transposed."""

    def ours(a: jax.Array, rows: jax.Array, b: jax.Array, columns: jax.Array) -> jax.Array:
        left, right = ck.Quantized(a, rows), ck.Quantized(b, columns)
        return ck.gemm(left, right, transpose_b=True, out_dtype=jnp.bfloat16)

    def in_jax(a: jax.Array, rows: jax.Array, b: jax.Array, columns: jax.Array) -> jax.Array:
        accumulator = jnp.int32 if dtype == "int8" else jnp.float32
        total = jnp.einsum("mk,nk->mn", a, b, preferred_element_type=accumulator)
        return (wide(total) * rows * columns.T).astype(jnp.bfloat16)

    inputs = (Input((m, k), dtype), _scales(m, 1), Input((n, k), dtype), _scales(n, 1))
    return Case(f"{name} {label((m, k, n))}", inputs, ours, (in_jax,), speedup(ratio))


def int8_weights(m: int, k: int, n: int, ratio: float, dtype: str = "bfloat16") -> Case:
    """With a scale for each column."""
    return Case(
        f"int8 weights {label((m, k, n), dtype)}",
        (Input((m, k), dtype), Input((k, n), "int8"), _scales(1, n)),
        lambda a, b, scale: ck.gemm(a, ck.Quantized(b, scale), out_dtype=dtype),
        (lambda a, b, scale: ((a @ b.astype(dtype)) * scale).astype(dtype),),
        speedup(ratio),
    )


def _int4_weights(m: int, k: int, n: int, ratio: float) -> Case:
    def ours(a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
        return ck.gemm(a, ck.Quantized(b, scale, block=(INT4_BLOCK, 1)), out_dtype=a.dtype)

    def in_jax(a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
        return a @ dequantize(b, scale)

    inputs = (Input((m, k)), Input((k, n), "int4"), _scales(k // INT4_BLOCK, n))
    return Case(f"int4 weights {label((m, k, n))}", inputs, ours, (in_jax,), speedup(ratio))


def _weight_gradient(m: int, k: int, n: int) -> Case:
    """Of an M x K x N product: its input, transposed, times its cotangent."""
    return Case(
        f"weight gradient of {label((m, k, n))}",
        (Input((m, k)), Input((m, n), scale=m**-0.5)),
        functools.partial(ck.gemm, transpose_a=True),
        (lambda a, cotangent: a.T @ cotangent,),
        speedup(0.95),
    )


MAIN = Suite(
    "GEMM",
    (
        product(4096, 4096, 4096, 0.97),
        product(8192, 8192, 8192, 0.97),
        product(8192, 14336, 4096, 0.97),
        product(8191, 1001, 3001, 2.0),
        bias_gelu(32768, 768, 3072, 2.0),
        bias_gelu(32768, 768, 3072, 1.55, exact=False),
        _bias_residual(32768, 768, 768, 1.1),
        _bias_residual(32768, 3072, 768, 1.0),
        _gated(8192, 4096, 14336, 1.06),
        _gated(32768, 1024, 2816, 1.3),
        product(1, 4096, 14336, 0.97),
        product(8, 4096, 4096, 1.06),
        product(32, 14336, 4096, 1.0),
        _gated(1, 4096, 14336, 1.0),
        _gated(16, 4096, 14336, 1.05),
        _both_quantized("fp8", "float8_e4m3fn", 8192, 4096, 14336, 1.05),
        _both_quantized("int8", "int8", 8192, 4096, 14336, 1.2),
        int8_weights(1, 4096, 14336, 1.8),
        _int4_weights(1, 4096, 14336, 6.0),
        _int4_weights(16, 4096, 14336, 5.0),
    ),
    memory_bound=False,
)

WEIGHT_GRADIENTS = Suite(
    "GEMM: weight gradients",
    (
        _weight_gradient(4096, 4096, 4096),
        _weight_gradient(8192, 8192, 8192),
        _weight_gradient(8192, 14336, 4096),
        _weight_gradient(8191, 1001, 3001),
        _weight_gradient(32768, 768, 3072),
        _weight_gradient(32768, 768, 768),
        _weight_gradient(32768, 3072, 768),
        _weight_gradient(8192, 4096, 14336),
        _weight_gradient(32768, 1024, 2816),
    ),
    memory_bound=False,
)

# By model: how to make a case, and its M, K and N.
_LAYERS: dict[str, tuple[tuple[Function, int, int, int], ...]] = {
    "ViT-B": (
        (product, 197, 768, 2304),
        (bias_gelu, 1576, 768, 3072),
        (product, 12608, 768, 2304),
        (_bias_residual, 50432, 3072, 768),
        (product, 256, 768, 1000),
    ),
    "ViT-L": ((bias_gelu, 16448, 1024, 4096), (_bias_residual, 16448, 1024, 1024)),
    "BERT": (
        (product, 128, 768, 768),
        (bias_gelu, 512, 768, 3072),
        (_bias_residual, 4096, 4096, 1024),
        (product, 65536, 1024, 1024),
        (product, 1024, 768, 30522),
    ),
    "GPT-2": (
        (product, 1, 768, 2304),
        (_bias_residual, 1, 3072, 768),
        (product, 4, 768, 50257),
        (bias_gelu, 64, 1600, 6400),
        (product, 1024, 1600, 4800),
        (_bias_residual, 8192, 6400, 1600),
    ),
    "Llama-8B": (
        (product, 1, 4096, 6144),
        (product, 2, 14336, 4096),
        (product, 16, 4096, 128256),
        (_gated, 64, 4096, 14336),
        (product, 128, 4096, 4096),
        (product, 256, 14336, 4096),
        (product, 2048, 4096, 1024),
    ),
    "Llama-70B": ((product, 48, 8192, 8192), (_gated, 512, 8192, 28672)),
    "DiT-XL": (
        (product, 32, 1152, 6912),
        (product, 512, 1152, 3456),
        (bias_gelu, 8192, 1152, 4608),
        (_bias_residual, 65536, 4608, 1152),
        (product, 32768, 1152, 32),
    ),
}

MODELS = Suite(
    "GEMM: layers of real models, under auto",
    tuple(
        replace(case, name=f"{model}: {case.name}", beside={})
        for model, layers in _LAYERS.items()
        for case in (make(*mkn, 0.97) for make, *mkn in layers)
    ),
    backend="auto",
    memory_bound=False,
)
