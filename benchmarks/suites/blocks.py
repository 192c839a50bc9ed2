"""Whole residual blocks, where a custom call also costs XLA its fusions around it."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks import plain
from benchmarks.case import LOOSE_AGREEMENT, Case, Function, Prepared, Rival, Suite
from benchmarks.plain import exact_gelu, gelu_by_erf, wide
from benchmarks.suites.gemm import packed_swiglu, swiglu, weights
from benchmarks.suites.norm import group, modulate
from ck_jax.bench import Input

Array = jax.Array


def _gamma(width: int) -> Input:
    return Input((width,), scale=0.1, mean=1.0)


def _small(*shape: int) -> Input:
    return Input(shape, scale=0.1)


def _mlp_inputs(width: int, hidden: int) -> tuple[Input, ...]:
    return weights(width, hidden), _small(hidden), weights(hidden, width), _small(width)


def _vit(x: Array, gamma: Array, beta: Array, *mlp: Array) -> Array:
    w1, b1, w2, b2 = mlp
    h, x = ck.layer_norm(x, gamma, beta, return_input=True)  # the backward adds both gradients
    return ck.mlp(
        h, w1, w2, activation=lambda acc: exact_gelu(acc + b1), epilogue=lambda acc: acc + b2 + x
    )


def _plain_vit(gelu: Function, x: Array, gamma: Array, beta: Array, *mlp: Array) -> Array:
    w1, b1, w2, b2 = mlp
    h = (plain.layer_in_one_pass(wide(x)) * gamma + beta).astype(x.dtype)
    return x + (gelu(h @ w1 + b1) @ w2 + b2)


def _torch_mlp(torch: Any, h: Any, approximate: str, *mlp: Any) -> Any:
    (w1, b1, w2, b2), nn = mlp, torch.nn.functional
    return nn.linear(nn.gelu(nn.linear(h, w1.T, b1), approximate=approximate), w2.T, b2)


def _torch_vit(torch: Any, x: Any, gamma: Any, beta: Any, *mlp: Any) -> Any:
    h = torch.nn.functional.layer_norm(x, x.shape[-1:], gamma, beta)
    return x + _torch_mlp(torch, h, "none", *mlp)


def _dit(x: Array, scale: Array, shift: Array, gate: Array, *mlp: Array) -> Array:
    w1, b1, w2, b2 = mlp
    h, x = ck.layer_norm(x, epilogue=lambda y: modulate(y, scale, shift), return_input=True)
    return ck.mlp(
        h,
        w1,
        w2,
        activation=lambda acc: jax.nn.gelu(acc + b1),
        epilogue=lambda acc: x + gate[:, None] * (acc + b2),
    )


def _plain_dit(x: Array, scale: Array, shift: Array, gate: Array, *mlp: Array) -> Array:
    w1, b1, w2, b2 = mlp
    h = modulate(plain.layer_in_one_pass(wide(x)), scale, shift).astype(x.dtype)
    return x + gate[:, None] * (jax.nn.gelu(h @ w1 + b1) @ w2 + b2)


def _torch_dit(torch: Any, x: Any, scale: Any, shift: Any, gate: Any, *mlp: Any) -> Any:
    h = torch.nn.functional.layer_norm(x, x.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]
    return x + gate[:, None] * _torch_mlp(torch, h, "tanh", *mlp)


def _convolve(x: Array, kernel: Array) -> Array:
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layouts)


def _unet(x: Array, *parameters: Array) -> Array:
    h, x = ck.group_norm(x, 32, *parameters[:2], epilogue=jax.nn.silu, return_input=True)
    h = ck.group_norm(_convolve(h, parameters[2]), 32, *parameters[3:5], epilogue=jax.nn.silu)
    return x + _convolve(h, parameters[5])


def _plain_unet(norm: Function, x: Array, *parameters: Array) -> Array:
    h = x
    for gamma, beta, kernel in (parameters[:3], parameters[3:]):
        h = _convolve(norm(h, gamma, beta), kernel)
    return x + h


def _llama(x: Array, gamma: Array, gate: Array, up: Array, down: Array) -> Array:
    h, x = ck.rms_norm(x, gamma, return_input=True)
    return ck.mlp(h, (gate, up), down, activation=swiglu, epilogue=lambda acc: acc + x)


def _plain_rms(x: Array, gamma: Array) -> Array:
    return plain.rms(wide(x)).astype(x.dtype) * gamma


def _plain_llama(x: Array, gamma: Array, gate: Array, up: Array, down: Array) -> Array:
    h = _plain_rms(x, gamma)
    return x + swiglu(h @ gate, h @ up) @ down


_PACKED_LLAMA = Prepared(
    lambda x, gamma, gate, up, down: (x, gamma, jnp.concatenate([gate, up], -1), down),
    lambda x, gamma, packed, down: x + packed_swiglu(_plain_rms(x, gamma), packed) @ down,
)


def _block(
    name: str, inputs: tuple[Input, ...], ours: Function, *ways: Rival, **options: Any
) -> tuple[Case, Case]:
    case = Case(name, inputs, ours, ways, result=inputs[0], tolerance=LOOSE_AGREEMENT, **options)
    return replace(case, name=f"{name}, forward"), case.step()


def vit(tokens: int, width: int) -> tuple[Case, Case]:
    inputs = (Input((tokens, width)), _gamma(width), _small(width), *_mlp_inputs(width, 4 * width))
    ways = (functools.partial(_plain_vit, gelu) for gelu in (exact_gelu, gelu_by_erf))
    return _block("ViT-B", inputs, _vit, *ways, torch=_torch_vit)


def dit(batch: int, tokens: int, width: int) -> tuple[Case, Case]:
    per_sample = [_small(batch, width)] * 3
    inputs = (Input((batch, tokens, width)), *per_sample, *_mlp_inputs(width, 4 * width))
    return _block("DiT-XL", inputs, _dit, _plain_dit, torch=_torch_dit)


def unet(batch: int, side: int, channels: int) -> tuple[Case, Case]:
    norm = group((batch, side, side, channels))
    x, *affine = norm.inputs
    kernel = Input((3, 3, channels, channels), scale=(9 * channels) ** -0.5)
    ways = (functools.partial(_plain_unet, way) for way in norm.plain[1:])
    return _block("UNet", (x, *(*affine, kernel) * 2), _unet, *ways, compiles_alone=True)


def llama(tokens: int, width: int, hidden: int) -> tuple[Case, Case]:
    matrices = (weights(width, hidden), weights(width, hidden), weights(hidden, width))
    inputs = (Input((tokens, width)), _gamma(width), *matrices)
    return _block("Llama-8B", inputs, _llama, _plain_llama, _PACKED_LLAMA)


SUITE = Suite(
    "Whole blocks, under auto",
    (*vit(32768, 768), *dit(32, 1024, 1152), *unet(32, 64, 320), *llama(8192, 4096, 14336)),
    backend="auto",
    memory_bound=False,
)
