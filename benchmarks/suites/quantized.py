"""Quantized weights, beside the same weights in bfloat16. A name gives a format, then M x K x N."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks import plain
from benchmarks.case import Case, Function, Prepared, Suite, label
from benchmarks.flax_models.common import attention, rotary, with_cudnn
from benchmarks.result import UNQUANTIZED
from benchmarks.suites.gemm import Sizes, packed_swiglu
from benchmarks.suites.models import Llama
from ck_jax.bench import Input

Array = jax.Array

_HEAD = 128


@dataclass(frozen=True)
class Format:
    """How a matrix is stored, with the types that published checkpoints have."""

    name: str
    values: str
    block: tuple[int, int]
    scales: str = "bfloat16"
    has_zero_points: bool = False

    def inputs(self, rows: int, columns: int, deviation: float) -> tuple[Input, ...]:
        """Returns the arrays of a matrix whose elements have about this deviation."""
        counts = -(-rows // self.block[0]), -(-columns // self.block[1])
        step = deviation / (36 if self.values == "int8" else 2)
        values = Input((rows, columns), self.values, scale=2)
        zero_points = [Input(counts, self.values)] * self.has_zero_points
        return values, Input(counts, self.scales, scale=step / 10, mean=step), *zero_points

    def matrix(self, values: Array, scale: Array, *zero_point: Array) -> ck.Quantized:
        return ck.Quantized(values, scale, self.block, jnp.bfloat16, *zero_point)


INT4 = Format("int4 per 128", "int4", (128, 1))
ZERO_POINTS = Format("uint4 per 128 with zero points", "uint4", (128, 1), has_zero_points=True)
FLOAT4 = Format("float4 per 32", "float4_e2m1fn", (32, 1), "float8_e8m0fnu")
WIDE_SCALES = Format("int4 per 128 with float32 scales", "int4", (128, 1), "float32")
INT8 = Format("int8 per 128", "int8", (128, 1))
_FP8_ROWS = Format("1x128", "float8_e4m3fn", (1, 128), "float32")
_FP8_TILES = Format("128x128", "float8_e4m3fn", (128, 128), "float32")


def _case(
    name: str, inputs: tuple[Input, ...], operands: Function, ours: Function, rival: Function
) -> Case:
    """Both functions take the `operands` of the inputs; the rival takes them dequantized."""

    def dense(*arrays: Array) -> Any:
        return ck.dequantize(operands(*arrays))

    tree = jax.tree.structure(jax.eval_shape(dense, *(spec.struct for spec in inputs)))
    return Case(
        name,
        inputs,
        lambda *arrays: ours(*operands(*arrays)),
        (lambda *arrays: rival(*dense(*arrays)),),
        beside={UNQUANTIZED: Prepared(dense, lambda *arrays: rival(*tree.unflatten(arrays)))},
    )


def product(stored: Format, sizes: Sizes) -> Case:
    m, k, n = sizes
    return _case(
        f"{stored.name} {label(sizes)}",
        (Input((m, k)), *stored.inputs(k, n, k**-0.5)),
        lambda x, *w: (x, stored.matrix(*w)),
        ck.gemm,
        jnp.matmul,
    )


def input_gradient(stored: Format, sizes: Sizes) -> Case:
    """Returns the backward of a frozen layer, as in QLoRA."""
    m, k, n = sizes

    def pulled(multiply: Function, cotangent: Array, w: Any) -> Array:
        _, pull_back = jax.vjp(lambda x: multiply(x, w), jnp.zeros((m, k), cotangent.dtype))
        return pull_back(cotangent)[0]

    return _case(
        f"{stored.name} {label(sizes)}, the input's gradient",
        (Input((m, n)), *stored.inputs(k, n, n**-0.5)),
        lambda cotangent, *w: (cotangent, stored.matrix(*w)),
        functools.partial(pulled, ck.gemm),
        functools.partial(pulled, jnp.matmul),
    )


def block_scaled_fp8(sizes: Sizes) -> Case:
    """Returns a product in DeepSeek-V3's format, whose weights are stored as N x K."""
    m, k, n = sizes
    return _case(
        f"fp8 with {_FP8_ROWS.name} and {_FP8_TILES.name} scales {label(sizes)}",
        (*_FP8_ROWS.inputs(m, k, 1), *_FP8_TILES.inputs(n, k, k**-0.5)),
        lambda *arrays: (_FP8_ROWS.matrix(*arrays[:2]), _FP8_TILES.matrix(*arrays[2:])),
        functools.partial(ck.gemm, transpose_b=True),
        lambda a, b: a @ b.T,
    )


def _attend(qkv: Array, key_heads: int, cache: list[Array]) -> Array:
    """A prompt attends to itself, and a token to a cache. Neither side uses our kernel for that."""
    heads = qkv.reshape(1, len(qkv), -1, _HEAD)
    queries = heads.shape[2] - 2 * key_heads
    q, k, v = jnp.split(heads, (queries, queries + key_heads), 2)
    q, k = rotary(q, 5e5), rotary(k, 5e5)
    if cache:
        k, v = (old.at[:, -1:].set(new) for old, new in zip(cache, (k, v), strict=True))
    with ck.backend("xla"), with_cudnn(not cache):
        return attention(q, k, v, is_causal=not cache).reshape(len(qkv), -1)


def _layers(key_heads: int, x: Array, layers: list[Any]) -> Array:
    for (qkv, out, gate_and_up, down), (gamma1, gamma2), cache in layers:
        h = plain.rms(plain.wide(x)).astype(x.dtype) * gamma1
        x += _attend(h @ qkv, key_heads, cache) @ out
        h = plain.rms(plain.wide(x)).astype(x.dtype) * gamma2
        x += packed_swiglu(h, gate_and_up) @ down
    return x


def llama(model: Llama, stored: Format, tokens: int) -> Case:
    """Returns plain JAX layers, which `fuse` runs on their quantized weights."""
    width, hidden = model.width, model.hidden
    columns = width + 2 * model.key_heads * _HEAD, width, 2 * hidden
    shapes = [*((width, n) for n in columns), (hidden, width)]
    layer = (
        [stored.inputs(k, n, k**-0.5) for k, n in shapes],
        [Input((width,), scale=0.1, mean=1.0)] * 2,
        [Input((1, model.context, model.key_heads, _HEAD))] * 2 * (tokens == 1),
    )
    inputs, tree = jax.tree.flatten((Input((tokens, width)), [layer] * model.layers))

    def operands(*arrays: Array) -> tuple[Array, list[Any]]:
        x, layers = tree.unflatten(arrays)
        return x, [([stored.matrix(*w) for w in weights], *rest) for weights, *rest in layers]

    apply = functools.partial(_layers, model.key_heads)
    work = "token" if tokens == 1 else f"prompt of {tokens} tokens"
    case = _case(
        f"Llama-8B {work}, {model.layers} layers, {stored.name}",
        tuple(inputs),
        operands,
        ck.fuse(lambda x, layers: apply(x, ck.dequantize(layers))),
        apply,
    )
    return replace(case, tolerance=0.5, is_deep=True)


def _cases() -> tuple[Case, ...]:
    def up(rows: int) -> Sizes:
        return rows, 4096, 14336

    every_count, some = (1, 16, 64, 256, 2048), (1, 64, 2048)
    return (
        *(product(INT4, up(rows)) for rows in every_count),
        *(product(stored, up(rows)) for stored in (ZERO_POINTS, FLOAT4) for rows in every_count),
        *(product(stored, up(rows)) for stored in (WIDE_SCALES, INT8) for rows in some),
        block_scaled_fp8(up(8192)),
        *(input_gradient(stored, up(2048)) for stored in (INT4, ZERO_POINTS)),
        *(llama(Llama(), INT4, tokens) for tokens in (2048, 1)),
    )


SUITE = Suite("Quantized weights", (), memory_bound=False, reports_memory=True, build=_cases)
