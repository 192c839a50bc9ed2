"""What a report runs: small checks of every kind of kernel, and then large calls that are timed.

The checks' sizes are no multiples of a tile, so that each kernel meets its edges.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from ck_jax._cli import examples
from ck_jax._cli.examples import EXAMPLES, TRANSFORMATIONS, Array, Example, Scale, affine, linear
from ck_jax._cli.trial import TOLERANCES
from ck_jax.bench import Input

_M, _K, _N = 200, 328, 136


@dataclass(frozen=True)
class Case:
    make: Callable[[Scale], Example]
    transformation: str = "jit"
    dtype: str | None = None  # by default, that of the device's scale
    is_timed: bool = False

    def examples(self, backend: str) -> tuple[Example, Example | None, float]:
        """What to check, the rival to time it against if any, and the largest error allowed."""
        scale = examples.scale_for(backend)
        scale = replace(scale, dtype=self.dtype or scale.dtype)
        transform, example = TRANSFORMATIONS[self.transformation], self.make(scale)
        has_rival = self.is_timed and scale.is_timed
        tolerance = max(example.tolerance, TOLERANCES[scale.dtype])
        return transform(example), transform(example.rival) if has_rival else None, tolerance


def _check(
    fn: Callable[..., Any],
    *inputs: Input | tuple[int, ...],
    under: str = "jit",
    dtype: str = "bfloat16",
    **options: Any,
) -> Case:
    """An input that is given as a shape has the type `dtype`, which also sets the tolerance."""
    specs = tuple(x if isinstance(x, Input) else Input(x, dtype) for x in inputs)
    return Case(lambda _: Example(fn, specs, plain=fn, **options), under, dtype)


def _layer_norm(rows: int, width: int, dtype: str = "bfloat16") -> Case:
    return _check(ck.layer_norm, (rows, width), *affine(width, dtype), under="step", dtype=dtype)


def _group_norm(*shape: int, channels_first: bool = False) -> Case:
    def fn(x: Array, *parameters: Array) -> Any:
        return ck.group_norm(x, 8, *parameters, channels_first=channels_first, epilogue=jax.nn.silu)

    return _check(fn, shape, *affine(shape[1 if channels_first else -1], "bfloat16"), under="step")


def _to_fp8(x: Array) -> Any:
    return ck.rms_norm(x, epilogue=partial(ck.quantize, dtype=jnp.float8_e4m3fn))


_ROWS = {
    **{f"layer norm, {t}, step": _layer_norm(77, 768, t) for t in TOLERANCES},
    "layer norm of short rows, step": _layer_norm(1001, 24),
    "layer norm of odd rows, step": _layer_norm(77, 1001),
    "RMS norm of long rows, step": _check(ck.rms_norm, (5, 40000), (40000,), under="step"),
    "layer norm of rows beyond the chip": _check(ck.layer_norm, (2, 600_000)),
    "batch norm, step": _check(partial(ck.layer_norm, axis=0), (3000, 72), under="step"),
    "group norm, channels last, step": _group_norm(3, 14, 14, 80),
    "group norm, channels first, step": _group_norm(3, 80, 14, 14, channels_first=True),
    # A near tie may round the other way.
    "RMS norm to fp8": _check(_to_fp8, (77, 768), tolerance=0.15),
    "elementwise, vmap": _check(partial(ck.elementwise, jnp.hypot), (77, 99), (99,), under="vmap"),
}


def _columns(shape: tuple[int, ...], dtype: str, window: tuple[int, ...], **options: Any) -> Case:
    """The gradient runs `column_to_image`."""
    fn = partial(ck.image_to_column, window=window, padding="SAME", **options)
    return _check(fn, shape, under="step", dtype=dtype)


# All but the last are large enough to get a kernel that is compiled for their geometry.
_REARRANGEMENTS = {
    "columns of many channels, step": _columns((4, 29, 31, 40), "bfloat16", (3, 3)),
    "columns of 3 channels, step": _columns((4, 93, 95, 3), "float16", (7, 7), strides=2),
    "columns, channels first, step": _columns(
        (4, 24, 30, 32), "float32", (3, 3), channels_first=True
    ),
    "columns in 3D, dilated, step": _columns((1, 5, 6, 7, 16), "bfloat16", (2, 3, 3), dilation=2),
}


def _product(
    layout: str, dtype: str, sizes: tuple[int, ...] = (_M, _K, _N), **options: Any
) -> Case:
    """In `layout`, a T stands for a transposed operand."""
    m, k, n = sizes
    flip_a, flip_b = (letter == "T" for letter in layout)
    a, b = Input((k, m) if flip_a else (m, k), dtype), Input((n, k) if flip_b else (k, n), dtype)
    fn = partial(ck.gemm, transpose_a=flip_a, transpose_b=flip_b, **options)
    if dtype not in TOLERANCES:  # it has 8 bits. Hopper adds fp8 products in fewer bits than 32
        return _check(
            fn, a, b, dtype="float32" if dtype == "int8" else "float16", widens_integers=True
        )
    is_rounded = dtype == "float32" and "precision" not in options
    return _check(fn, a, b, dtype=dtype, tolerance=2**-8 * is_rounded)


def _scales(*shape: int, dtype: str = "float32") -> Input:
    return Input(shape, dtype, scale=0.001, mean=0.01)


def _quantized(
    rows: int,
    dtype: str,
    block: int,
    scales: str = "float32",
    *,
    is_indexed: bool = False,
    with_gradient: bool = False,
) -> Case:
    """Unsigned values get zero points. The gradient is that of the input."""

    def fn(x: Array, values: Array, scale: Array, zero_point: Array | None = None) -> Any:
        index = jnp.arange(512) * 37 % 512 // block if is_indexed else None
        weights = ck.Quantized(values, scale, (block, 1), x.dtype, zero_point, index)
        y, pull_back = jax.vjp(lambda x: ck.gemm(x, weights), x)
        return (y, pull_back(x[:, :_N])) if with_gradient else y

    blocks = 512 // block, _N
    zero_points = [Input(blocks, dtype)] * dtype.startswith("uint")
    stored = Input((512, _N), dtype, scale=2), _scales(*blocks, dtype=scales), *zero_points
    return _check(fn, (rows, 512), *stored)


def _block_scaled_fp8(a: Array, a_scales: Array, b: Array, b_scales: Array) -> Any:
    left, right = ck.Quantized(a, a_scales, (1, 128)), ck.Quantized(b, b_scales, (128, 128))
    return ck.gemm(left, right, transpose_b=True)


def _dense_step(dtype: str) -> Case:
    return _check(examples.dense, (_M, _K), *linear(_K, _N, dtype), under="step", dtype=dtype)


def _swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def _gated(x: Array, gate: Array, up: Array) -> Any:
    return ck.gemm(x, (gate, up), epilogue=_swiglu)


def _rotated_heads(x: Array, weights: Array, cos: Array, sin: Array) -> Any:
    def rotate(product: Array) -> Array:
        first, second = jnp.split(product.reshape(_M, -1, 64), 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    return ck.gemm(x, weights, epilogue=rotate)


def _scanned(x: Array, stack: Array) -> Any:
    return jax.lax.scan(lambda _, weights: (None, ck.gemm(x, weights)), None, stack)[1]


def _experts(x: Array, gate: Array, up: Array, down: Array, gates: Array) -> Any:
    # Expert 3 gets no token, and 4 is out of range.
    experts = jnp.arange(gates.size).reshape(gates.shape) ** 2 % 7
    return ck.moe(x, (gate, up), down, experts, gates, activation=_swiglu)


_WEIGHTS = linear(_K, _N, "bfloat16")[0]
_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz")

_QUANTIZED = {
    "int8 weights": partial(_quantized, dtype="int8", block=512),
    "int4 weights": partial(_quantized, dtype="int4", block=128),
    "uint4 weights, step": partial(_quantized, dtype="uint4", block=128, with_gradient=True),
    "uint4 weights with a group index": partial(
        _quantized, dtype="uint4", block=64, is_indexed=True
    ),
    "float4 weights": partial(_quantized, dtype="float4_e2m1fn", block=32, scales="float8_e8m0fnu"),
}

_GEMMS = {
    **{f"GEMM {x}, bfloat16": _product(x, "bfloat16") for x in ("NN", "NT", "TN", "TT")},
    "GEMM NN, float16, odd sizes": _product("NN", "float16", (131, 77, 203)),
    "GEMM TN, float32": _product("TN", "float32"),
    "GEMM NT, float32, highest precision": _product("NT", "float32", precision="highest"),
    "GEMM NN, float64": _product("NN", "float64"),
    **{f"GEMM {x}, int8": _product(x, "int8", (_M, 336, 144)) for x in ("NN", "NT")},
    **{f"GEMM NT, {t}": _product("NT", t, (_M, 336, 144)) for t in _FP8},
    "GEMM, split K": _product("NN", "bfloat16", (72, 2056, _N), split_k=4),
    "GEMM, split K, atomic": _product("NT", "float16", split_k=2, deterministic=False),
    "GEMM of 1 row, NN, bfloat16": _product("NN", "bfloat16", (1, 2056, 520)),
    "GEMM of 7 rows, NT, float16": _product("NT", "float16", (7, 2056, 520)),
    **{
        f"GEMM of {rows} rows, {name}": make(rows)
        for rows in (3, _M)
        for name, make in _QUANTIZED.items()
    },
    "GEMM NT, fp8 with scales for blocks": _check(
        _block_scaled_fp8,
        *(Input((_M, 384), _FP8[0]), _scales(_M, 3), Input((_N, 384), _FP8[0]), _scales(2, 3)),
        dtype="float16",
    ),
    "GEMM of a batch, einsum": _check(
        partial(ck.einsum, "bhtk,bhsk->bhts"), (2, 3, 72, 64), (2, 3, 88, 64)
    ),
    **{f"GEMM + bias + GELU, {t}, step": _dense_step(t) for t in ("bfloat16", "float16")},
    "GEMM + SwiGLU, step": _check(_gated, (_M, _K), _WEIGHTS, _WEIGHTS, under="step"),
    "GEMM + rotary embedding": _check(
        _rotated_heads, (_M, _K), (_K, 128), (_M, 1, 32), (_M, 1, 32)
    ),
    "GEMM on a scan's weights": _check(_scanned, (_M, _K), (3, _K, _N)),
    "mixture of experts, step": _check(
        _experts,
        (_M, _K),
        *[Input((4, _K, _K), scale=_K**-0.5)] * 3,
        (_M, 2),
        under="step",
        tolerance=2 * TOLERANCES["bfloat16"],
    ),
}


def _convolution(image: tuple[int, ...], kernel: tuple[int, ...], stride: int = 1) -> Case:
    fn = partial(ck.conv, strides=stride, padding="SAME", groups=image[-1] // kernel[-2])
    return _check(fn, image, kernel, under="step")


_CONVOLUTIONS = {
    "convolution, step": _convolution((2, 13, 15, 64), (3, 3, 64, 64), stride=2),
    "convolution, depthwise, step": _convolution((2, 13, 15, 40), (7, 7, 1, 40)),
    "convolution of 3 channels, step": _convolution((2, 37, 39, 3), (7, 7, 3, 32), stride=2),
    "convolution in small groups, step": _convolution((2, 13, 15, 64), (3, 3, 8, 64)),
}


def _attention(
    queries: int, keys: int, width: int, dtype: str = "bfloat16", **options: Any
) -> Case:
    def fn(q: Array, k: Array, v: Array) -> Any:
        return ck.attention(q, k, v, precision="highest", **options)

    shapes = (2, queries, 4, width), *[(2, keys, 2, width)] * 2
    under, tolerance = "step" if queries > 1 else "jit", 4 * TOLERANCES[dtype]
    return _check(fn, *shapes, under=under, dtype=dtype, tolerance=tolerance)


_ATTENTION = {
    "attention, causal, step": _attention(_M, _M, 128, is_causal=True),
    "attention, float16, capped, in a window, step": _attention(
        _M, _K, 40, "float16", score=jnp.tanh, mask=lambda i, j: abs(i - j) < 70
    ),
    "attention, float32, step": _attention(_N, _M, 64, "float32"),
    "attention of 1 query": _attention(1, 2056, 64),
}


def _plain_block(x: Array, gamma: Array, beta: Array, up: Array, bias: Array, down: Array) -> Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    normalized = (jax.nn.standardize(wide) * gamma + beta).astype(x.dtype)
    return x + jax.nn.gelu(normalized @ up + bias) @ down


def _fused_block(scale: Scale) -> Example:
    width, dtype = scale.width // 2, scale.dtype
    layers = (*linear(width, 4 * width, dtype), linear(4 * width, width, dtype)[0])
    inputs = (Input((scale.rows, width), dtype), *affine(width, dtype), *layers)
    # The roundings of two layers add up, in plain JAX too.
    return Example(ck.fuse(_plain_block), inputs, _plain_block, tolerance=2 * TOLERANCES[dtype])


def _square_product(layout: str, scale: Scale) -> Example:
    flip_a, flip_b = (letter == "T" for letter in layout)
    fn = partial(ck.gemm, transpose_a=flip_a, transpose_b=flip_b)
    matrix = Input((2 * scale.width,) * 2, scale.dtype)
    return Example(fn, (matrix,) * 2, lambda a, b: (a.T if flip_a else a) @ (b.T if flip_b else b))


def _large_gated(scale: Scale) -> Example:
    weights = linear(scale.width, scale.width, scale.dtype)[0]
    inputs = (Input((scale.rows, scale.width), scale.dtype), weights, weights)
    return Example(_gated, inputs, lambda x, gate, up: _swiglu(x @ gate, x @ up))


_timed = partial(Case, is_timed=True)

_TIMED = {
    "large ck.fuse block, step": _timed(_fused_block, "step"),
    **{
        f"large {name}, step": _timed(EXAMPLES[name][0], "step")
        for name in ("GEMM + bias + GELU", "add + layer norm", "group norm + SiLU")
    },
    **{f"large GEMM {x}": _timed(partial(_square_product, x)) for x in ("NN", "NT", "TN")},
    "large GEMM + SwiGLU": _timed(_large_gated),
    **{f"large {name}": _timed(make) for name, (make, _) in EXAMPLES.items()},
}

CASES = _ROWS | _REARRANGEMENTS | _GEMMS | _CONVOLUTIONS | _ATTENTION | _TIMED

# The CPU has no kernel for these, so there they run in the emulator.
ONLY_FOR_GPUS = {*_ATTENTION, "large attention"}
