"""What `python -m ck_jax` runs: a use of each family of kernels, sized for the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from ck_jax.bench._inputs import Input, uneven_sizes
from ck_jax.bench._timing import on_gpu

Array = jax.Array


@dataclass(frozen=True)
class Scale:
    dtype: str
    rows: int
    width: int
    images: int
    side: int  # of an image
    is_timed: bool = True


GPU = Scale("bfloat16", rows=16384, width=2048, images=32, side=64)
CPU = Scale("float32", rows=1024, width=1024, images=2, side=48)
EMULATED = Scale("bfloat16", rows=24, width=128, images=2, side=8, is_timed=False)


def scale_for(backend: str) -> Scale:
    return EMULATED if backend.startswith("emulate") else GPU if on_gpu() else CPU


@dataclass(frozen=True)
class Example:
    fn: Callable[..., Any]
    inputs: tuple[Input, ...]
    # What a user of plain JAX would write. The ops' own plain form widens more than a user would.
    plain: Callable[..., Any]
    plain_inputs: tuple[Input, ...] | None = None  # if they are not the same
    tolerance: float = 0.0  # if the op itself rounds more coarsely than its inputs' type
    widens_integers: bool = False  # whether the oracle is `fn` of those in float64 too

    @property
    def structs(self) -> list[jax.ShapeDtypeStruct]:
        return [spec.struct for spec in self.inputs]

    @property
    def rival(self) -> "Example":
        return Example(self.plain, self.plain_inputs or self.inputs, self.plain)


def _vmap(example: Example) -> Example:
    """Over a new axis of the first input."""
    first, *shared = example.inputs
    batched = replace(first, shape=(2, *first.shape))
    fn = jax.vmap(example.fn, (0, *[None] * len(shared)))
    return replace(example, fn=fn, inputs=(batched, *shared))


def _step(example: Example) -> Example:
    """The result, and every input's gradient for a random cotangent."""
    with ck.backend("xla"):
        result = jax.eval_shape(example.fn, *example.structs)

    def step(cotangent: Array, *inputs: Array) -> Any:
        value, pull_back = jax.vjp(example.fn, *inputs)
        return value, pull_back(cotangent.astype(value.dtype))

    cotangent = Input(result.shape, result.dtype.name)
    return replace(example, fn=step, inputs=(cotangent, *example.inputs))


def _grad(example: Example) -> Example:
    step = _step(example)
    return replace(step, fn=lambda *inputs: step.fn(*inputs)[1])


TRANSFORMATIONS: dict[str, Callable[[Example], Example]] = {
    "jit": lambda example: example,
    "vmap": _vmap,
    "grad": _grad,
    "step": _step,
}


def _rows(scale: Scale) -> Input:
    return Input((scale.rows, scale.width), scale.dtype)


def _images(scale: Scale, channels: int) -> Input:
    return Input((scale.images, scale.side, scale.side, channels), scale.dtype)


def affine(width: int, dtype: str) -> tuple[Input, Input]:
    return Input((width,), dtype, scale=0.1, mean=1.0), Input((width,), dtype, scale=0.1)


def linear(depth: int, width: int, dtype: str) -> tuple[Input, Input]:
    return Input((depth, width), dtype, scale=depth**-0.5), Input((width,), dtype, scale=0.1)


def _standardize(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """Returns `x` with mean 0 and variance 1, in float32."""
    return jax.nn.standardize(x.astype(jnp.float32), axis)


def _plain_add_and_norm(x: Array, residual: Array, gamma: Array, beta: Array) -> Array:
    return (_standardize(x + residual) * gamma + beta).astype(x.dtype)


def _add_and_norm(scale: Scale) -> Example:
    return Example(
        lambda x, residual, gamma, beta: ck.layer_norm((x, residual), gamma, beta),
        (_rows(scale), _rows(scale), *affine(scale.width, scale.dtype)),
        _plain_add_and_norm,
    )


def _norm_to_int8(scale: Scale) -> Example:
    def fn(x: Array) -> Any:
        return ck.rms_norm(x, epilogue=functools.partial(ck.quantize, dtype=jnp.int8))

    def plain(x: Array) -> Any:
        wide = x.astype(jnp.float32)
        # The norm's factor changes only the scale, so the values need not wait for it.
        step = jnp.max(jnp.abs(wide), -1, keepdims=True) / 127
        factor = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
        return jnp.round(wide / step).astype(jnp.int8), step * factor

    # A near tie may round the other way.
    return Example(fn, (_rows(scale),), plain, tolerance=0.05)


def _group_norm(scale: Scale) -> Example:
    def plain(x: Array, gamma: Array, beta: Array) -> Array:
        grouped = x.reshape(x.shape[0], -1, 16, x.shape[-1] // 16)
        y = _standardize(grouped, (1, 3)).reshape(x.shape)
        return jax.nn.silu(y * gamma + beta).astype(x.dtype)

    channels = scale.width // 4
    return Example(
        lambda x, gamma, beta: ck.group_norm(x, 16, gamma, beta, epilogue=jax.nn.silu),
        (_images(scale, channels), *affine(channels, scale.dtype)),
        plain,
    )


def _image_to_column(scale: Scale) -> Example:
    def plain(x: Array) -> Array:
        padded, side = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), scale.side
        taps = [padded[:, i : i + side, j : j + side] for i in range(3) for j in range(3)]
        return jnp.concatenate(taps, -1)

    fn = functools.partial(ck.image_to_column, window=(3, 3), padding="SAME")
    return Example(fn, (_images(scale, 32),), plain)


def _column_to_image(scale: Scale) -> Example:
    def fn(columns: Array) -> Array:
        return ck.column_to_image(columns, (2 * scale.side,) * 2, (7, 7), strides=2, padding=3)

    # JAX has no such op, so the rival is the op's own plain form.
    return Example(fn, (_images(scale, 7 * 7 * 3),), plain=fn)


def _elementwise(scale: Scale) -> Example:
    def fn(x: Array, bias: Array) -> Any:
        return ck.elementwise(lambda x, bias: ck.unary_divide(jax.nn.gelu(x + bias), 3), x, bias)

    inputs = (_rows(scale), Input((scale.width,), scale.dtype))
    return Example(fn, inputs, lambda x, bias: jax.nn.gelu(x + bias) / 3)


def dense(x: Array, weights: Array, bias: Array) -> Any:
    return ck.gemm(x, weights, epilogue=lambda acc: jax.nn.gelu(acc + bias))


def _plain_dense(x: Array, weights: Array, bias: Array) -> Array:
    return jax.nn.gelu(x @ weights + bias)


def _many_rows(scale: Scale, dtype: str) -> Input:
    """Too many for the decoding kernel, even at the emulator's scale."""
    return Input((max(scale.rows, 72), scale.width), dtype)


def _gemm(scale: Scale) -> Example:
    rows = _many_rows(scale, scale.dtype)
    return Example(dense, (rows, *linear(scale.width, scale.width, scale.dtype)), _plain_dense)


def _decoding(scale: Scale) -> Example:
    depth = 2 * scale.width
    inputs = (Input((4, depth), scale.dtype), *linear(depth, depth, scale.dtype))
    return Example(dense, inputs, _plain_dense)


def _int4_decoding(scale: Scale) -> Example:
    def fn(x: Array, values: Array, scales: Array) -> Any:
        return ck.gemm(x, ck.Quantized(values, scales, block=(128, 1)), out_dtype=x.dtype)

    depth = 2 * scale.width
    scales = Input((depth // 128, depth), "float32", scale=0.001, mean=0.01)
    x, unquantized = Input((1, depth), scale.dtype), linear(depth, depth, scale.dtype)[0]
    # XLA is slower on int4 weights than on wide ones, so a user would not quantize them.
    return Example(fn, (x, Input((depth, depth), "int4"), scales), jnp.matmul, (x, unquantized))


def _int8_gemm(scale: Scale) -> Example:
    fn = functools.partial(ck.gemm, transpose_b=True)
    plain = functools.partial(jnp.einsum, "mk,nk->mn", preferred_element_type=jnp.int32)
    return Example(fn, (_many_rows(scale, "int8"), Input((scale.width,) * 2, "int8")), plain)


def _grouped_gemm(scale: Scale) -> Example:
    rows = _many_rows(scale, scale.dtype)
    sizes = uneven_sizes(rows.shape[0], 8)

    def fn(x: Array, weights: Array) -> Any:
        return ck.grouped_gemm(x, weights, sizes, epilogue=jax.nn.gelu)

    inputs = (rows, Input((8, scale.width, scale.width), scale.dtype, scale.width**-0.5))
    return Example(fn, inputs, lambda x, w: jax.nn.gelu(jax.lax.ragged_dot(x, w, jnp.array(sizes))))


def _convolution(scale: Scale, *, is_depthwise: bool = False) -> Example:
    channels = scale.width // 16
    groups = channels if is_depthwise else 1

    def fn(image: Array, kernel: Array, bias: Array) -> Any:
        options: dict[str, Any] = {"padding": "SAME", "groups": groups}
        return ck.conv(image, kernel, **options, epilogue=lambda y: jax.nn.silu(y + bias))

    def plain(image: Array, kernel: Array, bias: Array) -> Array:
        layout: dict[str, Any] = {
            "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
            "feature_group_count": groups,
        }
        return jax.nn.silu(
            jax.lax.conv_general_dilated(image, kernel, (1, 1), "SAME", **layout) + bias
        )

    weights, bias = linear(9 * channels // groups, channels, scale.dtype)
    kernel = replace(weights, shape=(3, 3, channels // groups, channels))
    return Example(fn, (_images(scale, channels), kernel, bias), plain)


def _block(scale: Scale) -> Example:
    """A vision transformer's first layer."""

    def fn(image: Array, weights: Array, bias: Array, position: Array, *affine: Array) -> Any:
        tokens = dense(ck.image_to_column(image, (4, 4), strides=4), weights, bias)
        return ck.layer_norm((tokens, position), *affine)

    def plain(image: Array, weights: Array, bias: Array, *rest: Array) -> Array:
        tiles = image.reshape(-1, grid, 4, grid, 4, 4).swapaxes(2, 3).reshape(-1, grid, grid, 64)
        return _plain_add_and_norm(_plain_dense(tiles, weights, bias), *rest)

    width, dtype, grid = scale.width // 2, scale.dtype, scale.side // 4
    position = Input((scale.images, grid, grid, width), dtype)
    inputs = (_images(scale, 4), *linear(64, width, dtype), position, *affine(width, dtype))
    return Example(fn, inputs, plain)


def _attention(scale: Scale) -> Example:
    q = Input((scale.images // 2, 16 * scale.side, scale.width // 128, 64), scale.dtype)
    fn, plain = (
        functools.partial(attend, is_causal=True)
        for attend in (ck.attention, jax.nn.dot_product_attention)
    )
    # The probabilities are rounded, and the first queries' outputs are far above the typical size.
    return Example(fn, (q,) * 3, plain, tolerance=2**-3)


# By name: how to make an example, and the transformations to run it under.
EXAMPLES: dict[str, tuple[Callable[[Scale], Example], tuple[str, ...]]] = {
    "add + layer norm": (_add_and_norm, ("jit", "vmap", "grad")),
    "RMS norm to int8": (_norm_to_int8, ("jit",)),
    "group norm + SiLU": (_group_norm, ("jit", "grad")),
    "image to column": (_image_to_column, ("jit", "vmap", "grad")),
    "column to image": (_column_to_image, ("jit",)),
    "elementwise": (_elementwise, ("jit", "grad")),
    "GEMM + bias + GELU": (_gemm, ("jit", "vmap", "grad")),
    "GEMM of 4 rows": (_decoding, ("jit",)),
    "GEMM, int4 weights": (_int4_decoding, ("jit",)),
    "GEMM, int8": (_int8_gemm, ("jit",)),
    "grouped GEMM + GELU": (_grouped_gemm, ("jit",)),
    "convolution + SiLU": (_convolution, ("jit",)),
    "depthwise + SiLU": (functools.partial(_convolution, is_depthwise=True), ("jit",)),
    "attention": (_attention, ("jit",)),
    "patches, GEMM, norm": (_block, ("vmap",)),
}
