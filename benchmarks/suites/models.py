"""Whole models with random weights. Attention and the optimizer are XLA's on both sides."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks import plain
from benchmarks.case import Case, Function, Prepared, Suite
from benchmarks.plain import exact_gelu, gelu_by_erf, wide
from benchmarks.suites.gemm import packed_swiglu, swiglu, weights
from ck_jax.bench import Input

Array = jax.Array
Parameters = dict[str, Any]

_BF16 = jnp.bfloat16
_TOLERANCE = 0.5  # both sides round to bfloat16 in every layer, and not in the same places


def _flat(fn: Function, inputs: Sequence[Any]) -> Function:
    """Returns `fn` as a function of the leaves of arguments that are like `inputs`."""
    tree = jax.tree.structure(inputs)
    return lambda *arrays: fn(*tree.unflatten(arrays))


# A vision transformer, trained in bfloat16 with float32 parameters. Like DeiT, it puts two tokens
# before the patches: cuDNN's attention trains only on an even number.

_PATCH, _VIT_HEAD = 16, 64


@dataclass(frozen=True)
class ViT:
    """The sizes of ViT-B/16."""

    side: int = 224
    width: int = 768
    depth: int = 12
    classes: int = 1000


def _dense(k: int, n: int, *layers: int) -> tuple[Input, Input]:
    return Input((*layers, k, n), "float32", k**-0.5), Input((*layers, n), "float32", 0.02)


def _affine(*shape: int) -> tuple[Input, Input]:
    return Input(shape, "float32", 0.1, mean=1.0), Input(shape, "float32", 0.02)


def _vit_parameters(model: ViT) -> Parameters:
    width, depth = model.width, model.depth
    return {
        "patches": _dense(_PATCH * _PATCH * 3, width),
        "positions": Input((2 + (model.side // _PATCH) ** 2, width), "float32", 0.1),
        "layers": {
            "norm1": _affine(depth, width),
            "qkv": _dense(width, 3 * width, depth),
            "out": _dense(width, width, depth),
            "norm2": _affine(depth, width),
            "up": _dense(width, 4 * width, depth),
            "down": _dense(4 * width, width, depth),
        },
        "norm": _affine(width),
        "head": _dense(width, model.classes),
    }


def _self_attention(qkv: Array) -> Array:
    q, k, v = (x.reshape(*x.shape[:2], -1, _VIT_HEAD) for x in jnp.split(qkv, 3, -1))
    fused = "cudnn" if "cuda" in jax.devices()[0].client.platform_version.lower() else None
    return jax.nn.dot_product_attention(q, k, v, implementation=fused).reshape(*q.shape[:2], -1)


def _linear(x: Array, w: Array, b: Array, epilogue: Function = lambda y: y) -> Array:
    return ck.gemm(x, w, dtype=_BF16, epilogue=lambda acc: epilogue(acc + b))


def _vit_layer(x: Array, p: Parameters) -> Array:
    h, x = ck.layer_norm(x, *p["norm1"], return_input=True)
    h = _linear(_self_attention(_linear(h, *p["qkv"])), *p["out"], lambda y: y + x)
    h, skip = ck.layer_norm(h, *p["norm2"], return_input=True)
    (w1, b1), (w2, b2) = p["up"], p["down"]
    return ck.mlp(
        h,
        w1,
        w2,
        dtype=_BF16,
        activation=lambda acc: exact_gelu(acc + b1),
        epilogue=lambda acc: acc + b2 + skip,
    )


def _embed(images: Array, w: Array, b: Array) -> Array:
    return _linear(ck.image_to_column(images, (_PATCH, _PATCH), strides=_PATCH), w, b)


def _plain_linear(x: Array, w: Array, b: Array) -> Array:
    return x @ w.astype(_BF16) + b.astype(_BF16)


def _plain_norm(x: Array, gamma: Array, beta: Array) -> Array:
    return (plain.layer_in_one_pass(wide(x)) * gamma + beta).astype(x.dtype)


def _plain_vit_layer(gelu: Function, x: Array, p: Parameters) -> Array:
    qkv = _plain_linear(_plain_norm(x, *p["norm1"]), *p["qkv"])
    x += _plain_linear(_self_attention(qkv), *p["out"])
    hidden = gelu(_plain_linear(_plain_norm(x, *p["norm2"]), *p["up"]))
    return x + _plain_linear(hidden, *p["down"])


def _plain_embed(images: Array, w: Array, b: Array) -> Array:
    return _plain_linear(plain.patches(images, (_PATCH, _PATCH), _PATCH, 0, False), w, b)


def _unrolled(layer: Function, x: Array, stacked: Parameters) -> Array:
    """Applies the layers with no checkpointing, and leaves it to XLA what to keep."""
    leaves, tree = jax.tree.flatten(stacked)
    traced_once = jax.jit(layer)
    for own in zip(*map(jnp.unstack, leaves), strict=True):
        x = traced_once(x, tree.unflatten(own))
    return x


def _scanned(layer: Function, x: Array, stacked: Parameters) -> Array:
    """Applies the layers in a loop that keeps only their products for the backward.

    With no checkpoint, a loop would store every intermediate of plain JAX's norms and GELU, and
    none of a fused op's.
    """
    layer = jax.checkpoint(layer, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
    return jax.lax.scan(lambda x, own: (layer(x, own), None), x, stacked)[0]


def _vit_step(
    embed: Function, layers: Function, p: Parameters, velocity: Parameters, images: Array
) -> Any:
    """Returns the loss, then the parameters and the velocity after a step of SGD with momentum."""
    batch = images.shape[0]

    def loss(p: Parameters) -> Array:
        x = embed(images, *p["patches"]).reshape(batch, -1, p["positions"].shape[1])
        x = jnp.pad(x, ((0, 0), (2, 0), (0, 0))) + p["positions"].astype(_BF16)
        x = layers(x, p["layers"])
        logits = wide(_plain_linear(_plain_norm(x[:, 0], *p["norm"]), *p["head"]))
        return -jnp.mean(jnp.diagonal(jax.nn.log_softmax(logits)))  # image i has the label i

    value, gradients = jax.value_and_grad(loss)(p)
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients)
    return value, jax.tree.map(lambda w, v: w - 0.01 * v, p, velocity), velocity


def vit_training(model: ViT, batch: int, scanned: bool) -> Case:
    parameters = _vit_parameters(model)
    velocity = jax.tree.map(lambda w: Input(w.shape, w.dtype, 1e-4), parameters)
    inputs = (parameters, velocity, Input((batch, model.side, model.side, 3)))

    def step(embed: Function, layer: Function) -> Function:
        layers = functools.partial(_scanned if scanned else _unrolled, layer)
        return _flat(functools.partial(_vit_step, embed, layers), inputs)

    plain_layers = (functools.partial(_plain_vit_layer, f) for f in (exact_gelu, gelu_by_erf))
    return Case(
        f"ViT-B training step, {batch} images, {'scan and checkpoint' if scanned else 'unrolled'}",
        tuple(jax.tree.leaves(inputs)),
        step(_embed, _vit_layer),
        tuple(step(_plain_embed, layer) for layer in plain_layers),
        tolerance=_TOLERANCE,
        is_deep=True,
    )


# Layers of Llama-8B's shape, decoding one token. They are unrolled, as in a server: `scan` would
# copy each layer's weights out of the stack before a custom call or cuBLAS could read them.

_HEAD = 128


@dataclass(frozen=True)
class Llama:
    """The sizes of Llama-8B, but for the number of layers."""

    width: int = 4096
    hidden: int = 14336
    key_heads: int = 8
    context: int = 1024
    layers: int = 4


def _rotate(x: Array, position: int) -> Array:
    angles = position * 5e5 ** -jnp.linspace(0, 1, _HEAD // 2, endpoint=False)
    a, b = jnp.split(wide(x), 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _cached_attention(qkv: Array, keys: Array, values: Array) -> Array:
    """Attends from the cache's last position."""
    last, heads = keys.shape[1] - 1, keys.shape[2]
    every_head = qkv.reshape(1, 1, -1, _HEAD)
    queries = every_head.shape[2] - 2 * heads
    q, k, v = jnp.split(every_head, (queries, queries + heads), 2)
    keys, values = keys.at[:, -1:].set(_rotate(k, last)), values.at[:, -1:].set(v)
    return jax.nn.dot_product_attention(_rotate(q, last), keys, values).reshape(1, -1)


def _llama_layer(x: Array, p: Parameters) -> Array:
    qkv, out, gate, up, down = p["weights"]
    attended = _cached_attention(ck.gemm(ck.rms_norm(x, p["norm1"]), qkv), *p["cache"])
    x = ck.gemm(attended, out, add_to=x)
    return ck.mlp(ck.rms_norm(x, p["norm2"]), (gate, up), down, activation=swiglu, add_to=x)


def _plain_llama_layer(x: Array, p: Parameters) -> Array:
    qkv, out, *w_in, down = p["weights"]
    h = plain.rms(wide(x)).astype(x.dtype) * p["norm1"]
    x += _cached_attention(h @ qkv, *p["cache"]) @ out
    h = plain.rms(wide(x)).astype(x.dtype) * p["norm2"]
    hidden = packed_swiglu(h, *w_in) if len(w_in) == 1 else swiglu(h @ w_in[0], h @ w_in[1])
    return x + hidden @ down


def _packed(x: Array, layers: list[Parameters]) -> tuple[Array, list[Parameters]]:
    """Returns the inputs with gate and up in one matrix."""

    def pack(p: Parameters) -> Parameters:
        qkv, out, gate, up, down = p["weights"]
        return p | {"weights": [qkv, out, jnp.concatenate([gate, up], -1), down]}

    return x, [pack(p) for p in layers]


def llama_decoding(model: Llama) -> Case:
    width, hidden = model.width, model.hidden
    gamma = Input((width,), scale=0.1, mean=1.0)
    shapes = [(width, n) for n in (width + 2 * model.key_heads * _HEAD, width, hidden, hidden)]
    layer = {
        "norm1": gamma,
        "norm2": gamma,
        "weights": [weights(*shape) for shape in (*shapes, (hidden, width))],
        "cache": [Input((1, model.context, model.key_heads, _HEAD))] * 2,
    }
    inputs = (Input((1, width)), [layer] * model.layers)
    packed_inputs = (inputs[0], [layer | {"weights": [0] * 4}] * model.layers)

    def decode(layer: Function, like: Sequence[Any]) -> Function:
        return _flat(lambda x, layers: functools.reduce(layer, layers, x), like)

    in_jax = decode(_plain_llama_layer, inputs)
    packed = Prepared(_flat(_packed, inputs), decode(_plain_llama_layer, packed_inputs))
    return Case(
        f"Llama-8B token, {model.layers} layers, bfloat16 weights",
        tuple(jax.tree.leaves(inputs)),
        decode(_llama_layer, inputs),
        (in_jax, packed),
        tolerance=_TOLERANCE,
    )


def flax_cases(*, small: bool = False) -> tuple[Case, ...]:
    from benchmarks.suites import fuse  # the other suites run without Flax

    return fuse.small_cases() if small else fuse.cases()


FUSED = Suite(
    "Training steps of unchanged Flax models under ck.fuse",
    (),
    backend="auto",
    memory_bound=False,
    reports_memory=True,
    build=flax_cases,
)

FUSED_ON_CPU = Suite(
    "Small Flax models under ck.fuse on the CPU, by wall time",
    (),
    backend="auto",
    platform="cpu",
    memory_bound=False,
    build=lambda: flax_cases(small=True),
)

SUITE = Suite(
    "Whole models, under auto",
    (
        vit_training(ViT(), 128, scanned=False),
        vit_training(ViT(), 128, scanned=True),
        llama_decoding(Llama()),
    ),
    backend="auto",
    memory_bound=False,
    reports_memory=True,
)
