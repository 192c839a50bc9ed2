"""GEMMs. A name gives the epilogue or the operands, then M x K x N."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks.case import Case, Function, Prepared, Suite, label
from benchmarks.plain import INT4_BLOCK, dequantize, exact_gelu, gelu_by_erf, wide
from benchmarks.result import BARE, UNQUANTIZED
from ck_jax.bench import Input

Sizes = tuple[int, int, int]  # M, K and N


@dataclass(frozen=True)
class Activation:
    ways: tuple[Function, ...]  # ck_jax gets the first
    torch: Function  # takes `torch.nn.functional`, then the tensor
    has_kink: bool = False


ACTIVATIONS: Mapping[str, Activation] = {
    "ReLU": Activation((jax.nn.relu,), lambda nn, x: nn.relu(x), has_kink=True),
    "exact GELU": Activation((exact_gelu, gelu_by_erf), lambda nn, x: nn.gelu(x)),
    "tanh GELU": Activation((jax.nn.gelu,), lambda nn, x: nn.gelu(x, approximate="tanh")),
    "SiLU": Activation((jax.nn.silu,), lambda nn, x: nn.silu(x)),
}


@dataclass(frozen=True)
class Epilogue:
    ways: tuple[Function, ...]  # of the product and the operands; ck_jax gets the first
    operands: tuple[str, ...] = ()
    torch: Function | None = None  # the whole case, as `Case.torch`
    has_kink: bool = False


def _after_bias(activation: Activation) -> Epilogue:
    def apply(way: Function, acc: jax.Array, bias: jax.Array) -> Any:
        return way(acc + bias)

    return Epilogue(
        tuple(functools.partial(apply, way) for way in activation.ways),
        ("bias",),
        lambda torch, a, b, bias: activation.torch(torch.nn.functional, torch.addmm(bias, a, b)),
        activation.has_kink,
    )


EPILOGUES: Mapping[str, Epilogue] = {
    "plain": Epilogue((lambda acc: acc,)),
    "scaled": Epilogue((lambda acc: acc * 0.125,)),
    "bias": Epilogue((jnp.add,), ("bias",)),
    **{f"bias + {name}": _after_bias(activation) for name, activation in ACTIVATIONS.items()},
    "bias + residual": Epilogue(
        (lambda acc, bias, residual: acc + bias + residual,),
        ("bias", "residual"),
        lambda torch, a, b, bias, residual: torch.addmm(bias, a, b) + residual,
    ),
}


def weights(k: int, n: int, dtype: str = "bfloat16") -> Input:
    return Input((k, n), dtype, scale=k**-0.5)


def _bias(n: int, dtype: str) -> Input:
    return Input((n,), dtype, scale=0.1)


def _bare(a: jax.Array, b: jax.Array, *_: jax.Array) -> jax.Array:
    return a @ b


def product(name: str, sizes: Sizes, dtype: str = "bfloat16", batch: int | None = None) -> Case:
    """Returns one product, or a batch of them, with the epilogue called `name`."""
    (m, k, n), epilogue = sizes, EPILOGUES[name]
    leading = (batch,) if batch else ()
    result = Input((*leading, m, n), dtype)
    operands = {"bias": _bias(n, dtype), "residual": result}
    inputs = (
        Input((*leading, m, k), dtype),
        Input((*leading, k, n), dtype, scale=k**-0.5),
        *(operands[operand] for operand in epilogue.operands),
    )

    def ours(a: jax.Array, b: jax.Array, *rest: jax.Array) -> Any:
        return ck.gemm(a, b, epilogue=lambda acc: epilogue.ways[0](acc, *rest))

    def in_jax(way: Function, a: jax.Array, b: jax.Array, *rest: jax.Array) -> Any:
        return way(a @ b, *rest)

    return Case(
        f"{name} {f'{batch} products of ' if batch else ''}{label(sizes, dtype)}",
        inputs,
        ck.gemm if name == "plain" else ours,
        tuple(functools.partial(in_jax, way) for way in epilogue.ways),
        result,
        beside={} if name == "plain" else {BARE: _bare},
        torch=None if batch else epilogue.torch,
        has_kink=epilogue.has_kink,
    )


def mlp(name: str, sizes: Sizes, dtype: str = "bfloat16") -> Case:
    """Returns two layers with biases, from K to N and back, around the activation `name`."""
    (m, k, n), activation = sizes, ACTIVATIONS[name]

    def ours(x: jax.Array, w1: jax.Array, b1: jax.Array, w2: jax.Array, b2: jax.Array) -> Any:
        way = activation.ways[0]
        return ck.mlp(x, w1, w2, activation=lambda acc: way(acc + b1), epilogue=lambda y: y + b2)

    def in_jax(way: Function, x: jax.Array, *parameters: jax.Array) -> Any:
        w1, b1, w2, b2 = parameters
        return way(x @ w1 + b1) @ w2 + b2

    def in_torch(torch: Any, x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
        return torch.addmm(b2, activation.torch(torch.nn.functional, torch.addmm(b1, x, w1)), w2)

    x = Input((m, k), dtype)
    return Case(
        f"mlp with {name} {label(sizes, dtype)}",
        (x, weights(k, n, dtype), _bias(n, dtype), weights(n, k, dtype), _bias(k, dtype)),
        ours,
        tuple(functools.partial(in_jax, way) for way in activation.ways),
        x,
        torch=in_torch,
        has_kink=activation.has_kink,
    )


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def packed_swiglu(x: jax.Array, gate_and_up: jax.Array) -> jax.Array:
    return swiglu(*jnp.split(x @ gate_and_up, 2, -1))


def gated(sizes: Sizes, dtype: str = "bfloat16") -> Case:
    """Returns SwiGLU of two matrices of K x N, which a rival may keep packed in one."""
    m, k, n = sizes
    return Case(
        f"SwiGLU {label(sizes, dtype)}",
        (Input((m, k), dtype), weights(k, n, dtype), weights(k, n, dtype)),
        lambda a, gate, up: ck.gemm(a, (gate, up), epilogue=swiglu),
        (
            lambda a, gate, up: swiglu(a @ gate, a @ up),
            Prepared(lambda a, *pair: (a, jnp.concatenate(pair, -1)), packed_swiglu),
        ),
        Input((m, n), dtype),
    )


def _scales(*shape: int) -> Input:
    return Input(shape, "float32", scale=0.001, mean=0.01)


def both_quantized(name: str, sizes: Sizes, dtype: str) -> Case:
    """Returns a product with a scale for each row and each column, and B transposed."""
    m, k, n = sizes

    def ours(a: jax.Array, rows: jax.Array, b: jax.Array, columns: jax.Array) -> jax.Array:
        left, right = ck.Quantized(a, rows), ck.Quantized(b, columns)
        return ck.gemm(left, right, transpose_b=True, out_dtype=jnp.bfloat16)

    def in_jax(stored: str, *operands: jax.Array) -> jax.Array:
        a, rows, b, columns = operands
        total = jnp.einsum("mk,nk->mn", a, b, preferred_element_type=stored)
        return (wide(total) * rows * columns.T).astype(jnp.bfloat16)

    inputs = (Input((m, k), dtype), _scales(m, 1), Input((n, k), dtype), _scales(n, 1))
    stored_as = ("int32",) if dtype == "int8" else ("float32", "bfloat16")
    ways = tuple(functools.partial(in_jax, stored) for stored in stored_as)
    return Case(f"{name} {label(sizes)}", inputs, ours, ways)


def int8_weights(sizes: Sizes, dtype: str = "bfloat16") -> Case:
    """Returns a product whose weights have a scale for each column."""
    m, k, n = sizes
    return Case(
        f"int8 weights {label(sizes, dtype)}",
        (Input((m, k), dtype), Input((k, n), "int8"), _scales(1, n)),
        lambda a, b, scale: ck.gemm(a, ck.Quantized(b, scale), out_dtype=dtype),
        (lambda a, b, scale: (a @ b.astype(dtype)) * scale.astype(dtype),),
        Input((m, n), dtype),
        beside={UNQUANTIZED: Prepared(lambda a, b, scale: (a, (b * scale).astype(dtype)), _bare)},
    )


def int4_weights(sizes: Sizes, dtype: str = "bfloat16") -> Case:
    """Returns a product whose weights have a scale for each `INT4_BLOCK` along K."""
    m, k, n = sizes

    def ours(a: jax.Array, b: jax.Array, scale: jax.Array) -> jax.Array:
        return ck.gemm(a, ck.Quantized(b, scale, block=(INT4_BLOCK, 1)), out_dtype=dtype)

    return Case(
        f"int4 weights {label(sizes, dtype)}",
        (Input((m, k), dtype), Input((k, n), "int4"), _scales(k // INT4_BLOCK, n)),
        ours,
        (lambda a, *w: a @ dequantize(*w, dtype=dtype),),
        Input((m, n), dtype),
        beside={UNQUANTIZED: Prepared(lambda a, *w: (a, dequantize(*w, dtype=dtype)), _bare)},
    )


def weight_gradient(m: int, k: int, n: int) -> Case:
    """Of an M x K x N product: its input, transposed, times its cotangent."""
    return Case(
        f"weight gradient of {label((m, k, n))}",
        (Input((m, k)), Input((m, n), scale=m**-0.5)),
        functools.partial(ck.gemm, transpose_a=True),
        (lambda a, cotangent: a.T @ cotangent,),
    )


_plain = functools.partial(product, "plain")
_gelu = functools.partial(product, "bias + exact GELU")
_residual = functools.partial(product, "bias + residual")
_VIT_UP = (32768, 768, 3072)

MAIN = Suite(
    "GEMM",
    (
        _plain((4096, 4096, 4096)),
        _plain((8192, 8192, 8192)),
        _plain((8192, 14336, 4096)),
        _plain((8191, 1001, 3001)),
        _gelu(_VIT_UP),
        product("bias + tanh GELU", _VIT_UP),
        _residual((32768, 768, 768)),
        _residual((32768, 3072, 768)),
        gated((8192, 4096, 14336)),
        gated((32768, 1024, 2816)),
        _plain((1, 4096, 14336)),
        _plain((8, 4096, 4096)),
        _plain((32, 14336, 4096)),
        gated((1, 4096, 14336)),
        gated((16, 4096, 14336)),
        both_quantized("fp8", (8192, 4096, 14336), "float8_e4m3fn"),
        both_quantized("int8", (8192, 4096, 14336), "int8"),
        _gelu(_VIT_UP).step(),
        product("bias + ReLU", _VIT_UP).step(),
        _gelu(_VIT_UP, "float16").step(),
        mlp("exact GELU", _VIT_UP, "float16").step(),
    ),
    memory_bound=False,
)

WEIGHT_GRADIENTS = Suite(
    "GEMM: weight gradients",
    (
        weight_gradient(4096, 4096, 4096),
        weight_gradient(8192, 8192, 8192),
        weight_gradient(8192, 14336, 4096),
        weight_gradient(8191, 1001, 3001),
        weight_gradient(32768, 768, 3072),
        weight_gradient(32768, 768, 768),
        weight_gradient(32768, 3072, 768),
        weight_gradient(8192, 4096, 14336),
        weight_gradient(32768, 1024, 2816),
    ),
    memory_bound=False,
)

# By model: how to make a case, and its M, K and N.
_LAYERS: dict[str, tuple[tuple[Function, int, int, int], ...]] = {
    "ViT-B": (
        (_plain, 197, 768, 2304),
        (_gelu, 1576, 768, 3072),
        (_plain, 12608, 768, 2304),
        (_residual, 50432, 3072, 768),
        (_plain, 256, 768, 1000),
    ),
    "ViT-L": ((_gelu, 16448, 1024, 4096), (_residual, 16448, 1024, 1024)),
    "BERT": (
        (_plain, 128, 768, 768),
        (_gelu, 512, 768, 3072),
        (_residual, 4096, 4096, 1024),
        (_plain, 65536, 1024, 1024),
        (_plain, 1024, 768, 30522),
    ),
    "GPT-2": (
        (_plain, 1, 768, 2304),
        (_residual, 1, 3072, 768),
        (_plain, 4, 768, 50257),
        (_gelu, 64, 1600, 6400),
        (_plain, 1024, 1600, 4800),
        (_residual, 8192, 6400, 1600),
    ),
    "Llama-8B": (
        (_plain, 1, 4096, 6144),
        (_plain, 2, 14336, 4096),
        (_plain, 16, 4096, 128256),
        (gated, 64, 4096, 14336),
        (_plain, 128, 4096, 4096),
        (_plain, 256, 14336, 4096),
        (_plain, 2048, 4096, 1024),
    ),
    "Llama-70B": ((_plain, 48, 8192, 8192), (gated, 512, 8192, 28672)),
    "DiT-XL": (
        (_plain, 32, 1152, 6912),
        (_plain, 512, 1152, 3456),
        (_gelu, 8192, 1152, 4608),
        (_residual, 65536, 4608, 1152),
        (_plain, 32768, 1152, 32),
    ),
}


def _layer(model: str, make: Function, *sizes: int) -> Case:
    case: Case = make(sizes)
    # PyTorch is slow to compile, and is the rival to beat only where there is a GELU.
    torch = case.torch if make is _gelu else None
    return replace(case, name=f"{model}: {case.name}", beside={}, torch=torch)


MODELS = Suite(
    "GEMM: layers of real models, under auto",
    tuple(_layer(model, *layer) for model, layers in _LAYERS.items() for layer in layers),
    backend="auto",
    memory_bound=False,
)
