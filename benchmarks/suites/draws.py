"""Draws a random case of each kind of op, with the shapes and types that real models have."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import TypeAlias

import jax.numpy as jnp

from benchmarks.case import Case
from benchmarks.plain import INT4_BLOCK
from benchmarks.suites import attention, conv, elementwise, experts, gemm, loss, norm, quantized
from benchmarks.suites.rearrange import Geometry
from ck_jax.bench import size_in_bytes

_SHARE_OF_ODD_SIZES = 0.12
_CONV_EPILOGUES = ("plain", "bias", "bias + ReLU", "bias + SiLU", "bias + SiLU", "bias + residual")
_FORMATS = (
    quantized.INT4,
    quantized.ZERO_POINTS,
    quantized.FLOAT4,
    quantized.INT8,
    quantized.Format("int4 per 32", "int4", (32, 1)),
    quantized.Format("float4 per 16", "float4_e2m1fn", (16, 1), "float32"),
    quantized.Format("fp8 per 128x128", "float8_e4m3fn", (128, 128), "float32"),
)


@dataclass(frozen=True)
class Draw:
    """A candidate. Most are dropped for their size, so its case is made only on demand."""

    make: Callable[[], Case]
    moved: int  # the forward's bytes
    flops: int  # of the forward
    is_step: bool = False
    groups: int = 1  # of a convolution


Kind: TypeAlias = Callable[[Random, str, bool], Draw]  # takes a type, and whether to draw a step


def _drawn(case: Case, flops: int = 0) -> Draw:
    moved = size_in_bytes([*case.inputs, case.result or case.inputs[0]])
    return Draw(lambda: case, moved, flops, case.backward is not None)


def log_uniform(rng: Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _size(rng: Random, low: int, high: int) -> int:
    """Draws a size. As in real models, most are multiples of 64 or of 8."""
    size = log_uniform(rng, low, high)
    multiple = 1 if rng.random() < _SHARE_OF_ODD_SIZES else rng.choice((8, 64, 64))
    while multiple > size:
        multiple //= 8
    return round(size / multiple) * multiple


def _sizes(rng: Random) -> gemm.Sizes:
    return _size(rng, 1, 65536), _size(rng, 32, 16384), _size(rng, 16, 16384)


def _rows(rng: Random) -> tuple[int, int]:
    return _size(rng, 1, 2**20), _size(rng, 16, 32768)


def _maybe_step(case: Case, step: bool) -> Case:
    return case.step() if step else case


def _named(op: str, case: Case) -> Case:
    return replace(case, name=f"{op} {case.name}")


def _product(rng: Random, dtype: str, step: bool) -> Draw:
    sizes = _sizes(rng)
    case = gemm.product(rng.choice(list(gemm.EPILOGUES)), sizes, dtype)
    return _drawn(_maybe_step(case, step), 2 * math.prod(sizes))


def _batched(rng: Random, dtype: str, step: bool) -> Draw:
    batch = _size(rng, 2, 1024)
    sizes = _size(rng, 8, 2048), _size(rng, 16, 2048), _size(rng, 16, 2048)
    epilogue = rng.choice(("plain", "scaled", "scaled", "bias + tanh GELU"))
    case = gemm.product(epilogue, sizes, dtype, batch)
    return _drawn(_maybe_step(case, step), 2 * batch * math.prod(sizes))


def _gated(rng: Random, dtype: str, step: bool) -> Draw:
    sizes = _sizes(rng)
    return _drawn(_maybe_step(gemm.gated(sizes, dtype), step), 4 * math.prod(sizes))


def _mlp(rng: Random, dtype: str, step: bool) -> Draw:
    width = _size(rng, 32, 4096)
    sizes = _size(rng, 1, 65536), width, width * rng.choice((2, 4))
    case = gemm.mlp(rng.choice(list(gemm.ACTIVATIONS)), sizes, dtype)
    return _drawn(_maybe_step(case, step), 4 * math.prod(sizes))


def _quantized_weights(rng: Random, dtype: str, step: bool) -> Draw:
    sizes = _size(rng, 1, 4096), INT4_BLOCK * _size(rng, 1, 128), _size(rng, 64, 16384)
    make = rng.choice((gemm.int8_weights, gemm.int4_weights))
    return _drawn(make(sizes, dtype), 2 * math.prod(sizes))


def _quantized_form(rng: Random, dtype: str, step: bool) -> Draw:
    sizes = m, k, n = _size(rng, 1, 8192), 128 * _size(rng, 2, 128), _size(rng, 128, 16384)
    stored = rng.choice(_FORMATS)
    make = partial(quantized.input_gradient if step else quantized.product, stored, sizes)
    return Draw(make, 2 * m * (k + n) + k * n // 2, 2 * math.prod(sizes))


def _both_quantized(rng: Random, dtype: str, step: bool) -> Draw:
    sizes = m, k, n = _size(rng, 1, 16384), 128 * _size(rng, 2, 128), 128 * _size(rng, 1, 128)
    makers = (
        partial(quantized.block_scaled_fp8, sizes),
        partial(quantized.block_scaled_fp8, sizes),
        partial(gemm.both_quantized, "fp8", sizes, "float8_e4m3fn"),
        partial(gemm.both_quantized, "int8", sizes, "int8"),
    )
    return Draw(rng.choice(makers), (m + n) * k + 2 * m * n, math.prod(sizes))


def _image(rng: Random, rank: int, channels: int) -> tuple[int, ...]:
    """Draws a batch of sequences, pictures or clips."""
    side = _size(rng, *{1: (64, 16384), 2: (7, 512), 3: (8, 128)}[rank])
    frames = [_size(rng, 4, 32)] * (rank == 3)
    return _size(rng, 1, 256), *frames, *[side] * min(rank, 2), channels


def _dense_layer(rng: Random, rank: int) -> conv.Layer:
    channels, taps = _size(rng, 16, 1280), rng.choice((1, 3, 3, 3, 3, 5, 7 if rank < 3 else 3))
    features = rng.choice((channels, channels, 2 * channels, _size(rng, 16, 1280)))
    stride, dilation = rng.choice(((1, 1), (1, 1), (1, 1), (2, 1), (1, rng.choice((2, 4)))))
    dilation = dilation if taps > 1 else 1
    return conv.Layer(_image(rng, rank, channels), (taps,) * rank, features, stride, dilation)


def _outer_layer(rng: Random, rank: int) -> conv.Layer:
    """Draws a model's first or last layer, one side of which has few channels."""
    few, many = rng.choice((1, 3, 3, 3, 4)), _size(rng, 16, 512)
    if rng.random() < 0.25:
        return conv.Layer(_image(rng, rank, many), (3,) * rank, few)
    taps, stride = rng.choice(((3, 1), (3, 2), (7, 2), (4, 4), (16, 16) if rank < 3 else (2, 2)))
    batch, *spatial, _ = _image(rng, rank, few)
    image = batch, *(-(-n // stride) * stride for n in spatial), few
    return conv.Layer(image, (taps,) * rank, many, stride)


def _depthwise_layer(rng: Random, rank: int) -> conv.Layer:
    channels = _size(rng, 16, 4096 if rank == 1 else 1536)
    taps = rng.choice({1: (3, 4, 4, 15, 31), 2: (3, 3, 5, 7), 3: (3,)}[rank])
    image, stride = _image(rng, rank, channels), rng.choice((1, 1, 2))
    return conv.Layer(image, (taps,) * rank, channels, stride, groups=channels)


def _grouped_layer(rng: Random, rank: int) -> conv.Layer:
    groups = rng.choice((2, 4, 8, 16, 32, 32))
    channels = groups * rng.choice((4, 8, 16, 24, 32, 48, 64))
    image, stride = _image(rng, rank, channels), rng.choice((1, 1, 2))
    return conv.Layer(image, (3,) * rank, channels, stride, groups=groups)


def _transposed_layer(rng: Random, rank: int) -> conv.Layer:
    channels = _size(rng, 32, 1024)
    features = rng.choice((channels, channels // 2, channels // 2, 3))
    taps, stride = rng.choice(((2, 2), (3, 2), (4, 2), (16, 8) if rank == 1 else (4, 2)))
    image = _image(rng, rank, channels)
    return conv.Layer(image, (taps,) * rank, features, stride, is_transposed=True)


def _convolution(layer: Callable[[Random, int], conv.Layer]) -> Kind:
    def draw(rng: Random, dtype: str, step: bool) -> Draw:
        drawn = replace(
            layer(rng, rng.choice((1, 2, 2, 2, 2, 3))),
            channels_first=rng.random() < 0.15,
            epilogue=rng.choice(_CONV_EPILOGUES),
            dtype=dtype,
        )
        case = _maybe_step(_named("conv", drawn.case()), step)
        return replace(_drawn(case, drawn.flops), groups=drawn.groups)

    return draw


def _attention(rng: Random, dtype: str, step: bool) -> Draw:
    dtype = "bfloat16" if dtype == "float16" else dtype  # JAX's own refuses float16 on a CPU
    batch, keys = _size(rng, 1, 256), _size(rng, 32, 16384)
    width = rng.choice((32, 64, 64, 64, 72, 80, 96, 128, 128, 128, 256))
    key_heads, group = rng.choice((1, 2, 4, 8, 8, 12, 16)), rng.choice((1, 1, 1, 4, 8))
    queries = rng.choice((keys, keys, keys, _size(rng, 16, 4096), keys if step else 1))
    is_causal = queries == keys and rng.random() < 0.6
    window = _size(rng, 16, keys) if is_causal and rng.random() < 0.2 else None
    q, k = (batch, queries, key_heads * group, width), (batch, keys, key_heads, width)
    case = attention.general(q, k, dtype, is_causal=is_causal, window=window, step=step)
    return _drawn(_named("attention", case), 4 * math.prod(q) * keys)


def _loss(rng: Random, dtype: str, step: bool) -> Draw:
    sizes = _size(rng, 16, 32768), _size(rng, 64, 4096), _size(rng, 100, 262144)
    capped, smoothing = rng.random() < 0.15, rng.choice((0, 0, 0, 0.1))
    case = _named("loss", loss.loss(*sizes, dtype, capped=capped, smoothing=smoothing))
    return _drawn(loss.step(case) if step else case, 2 * math.prod(sizes))


def _experts(rng: Random, dtype: str, step: bool) -> Draw:
    count = rng.choice((4, 8, 8, 16, 32, 64, 128))
    top = min(rng.choice((1, 2, 2, 4, 8)), count // 2)
    tokens, width, hidden = _size(rng, 1, 32768), _size(rng, 128, 4096), _size(rng, 128, 4096)
    shape = experts.Experts(tokens, width, hidden, count, top, dtype=dtype)
    form = experts.step if step else rng.choice((experts.product, experts.layer))
    products, rows = 1 if form is experts.product else 3, tokens * top

    def make() -> Case:
        case = _named("experts", form(shape))
        # `lax.ragged_dot` multiplies every row by every expert, which few rows can afford.
        return replace(case, plain=(*case.plain, *case.on_request.values())) if rows < 256 else case

    # The rival reads every expert's weights, whether or not a row needs them.
    moved = jnp.dtype(dtype).itemsize * products * (count * width * hidden + rows * hidden)
    return Draw(make, moved, 2 * products * rows * width * hidden, step)


def _of_norm(op: norm.Norm, step: bool) -> Draw:
    return _drawn(op.step() if step else op.forward())


def _row_norm(rng: Random, dtype: str, step: bool) -> Draw:
    make = rng.choice((norm.simple, norm.simple, norm.with_residual))
    return _of_norm(make(rng.choice(("layer", "rms")), _rows(rng), dtype), step)


def _modulated_norm(rng: Random, dtype: str, step: bool) -> Draw:
    shape = _size(rng, 1, 256), _size(rng, 16, 4096), _size(rng, 64, 4096)
    return _of_norm(norm.modulated(shape, dtype), step)


def _group_norm(rng: Random, dtype: str, step: bool) -> Draw:
    groups, side = rng.choice((8, 16, 32, 32)), _size(rng, 4, 256)
    shape = _size(rng, 1, 128), side, side, groups * _size(rng, 2, 64)
    return _of_norm(norm.group(shape, dtype, groups, silu=rng.random() < 0.7), step)


def _elementwise(rng: Random, dtype: str, step: bool) -> Draw:
    case = elementwise.function(rng.choice(list(elementwise.FORMULAS)), _rows(rng), dtype)
    return _drawn(_maybe_step(_named("elementwise", case), step))


def _rearrange(rng: Random, dtype: str, step: bool) -> Draw:
    rank = rng.choice((1, 2, 2, 2))
    window, stride = rng.choice(((3, 1), (3, 1), (3, 2), (5, 1), (7, 2), (2, 2), (4, 4)))
    side = _size(rng, 8, 4096 if rank == 1 else 256)
    tiles = window == stride
    side -= side % stride if tiles else 0
    image = (_size(rng, 1, 128), *[side] * rank, _size(rng, 3, 512))
    geometry = Geometry(image, (window,) * rank, stride, 0 if tiles else window // 2)
    return _drawn(rng.choice(geometry.cases(dtype, channels_first=rng.random() < 0.3)))


# How often each kind is drawn. Those that have no training step ignore the last argument.
KINDS: Mapping[Kind, int] = {
    _product: 15,
    _batched: 4,
    _gated: 3,
    _mlp: 3,
    _quantized_weights: 3,
    _quantized_form: 6,
    _both_quantized: 3,
    _convolution(_dense_layer): 8,
    _convolution(_outer_layer): 3,
    _convolution(_depthwise_layer): 4,
    _convolution(_grouped_layer): 2,
    _convolution(_transposed_layer): 3,
    _attention: 9,
    _loss: 4,
    _experts: 5,
    _row_norm: 11,
    _modulated_norm: 2,
    _group_norm: 4,
    _elementwise: 4,
    _rearrange: 4,
}
