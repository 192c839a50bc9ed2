"""Training steps of unchanged Flax models, with `ck.fuse` and without. Only these need Flax."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

import ck_jax as ck
from benchmarks import torch_models
from benchmarks.case import Case, Function, label
from benchmarks.flax_models.common import cross_entropy, with_cudnn
from benchmarks.flax_models.convnext import ConvNeXt
from benchmarks.flax_models.dit import DiT
from benchmarks.flax_models.gpt2 import GPT2
from benchmarks.flax_models.llama import Llama
from benchmarks.flax_models.qwen import Qwen
from benchmarks.flax_models.resnet import ResNet
from benchmarks.flax_models.unet import UNet
from benchmarks.flax_models.vit import ViT
from ck_jax.bench import Input

_TOLERANCE = 0.5  # both sides round to bfloat16 in every layer, and not in the same places
# Batch norms cancel most of a gradient, so even plain JAX's is a tenth or more off in bfloat16.
_AFTER_BATCH_NORMS = 0.75


def _variables(model: Any, inputs: Sequence[Input]) -> tuple[Any, Any, Function]:
    """Returns the shapes of a model's parameters and state, and a function that applies it."""
    if isinstance(model, linen.Module):
        structs = [spec.struct for spec in inputs]
        state = jax.eval_shape(lambda *xs: model.init(jax.random.key(0), *xs), *structs)

        def apply(parameters: Any, state: Any, *xs: jax.Array) -> Any:
            return model.apply({"params": parameters, **state}, *xs, mutable=list(state))

        return state.pop("params"), state, apply
    graph, parameters = nnx.split(nnx.eval_shape(lambda: model(rngs=nnx.Rngs(0))))
    return nnx.to_pure_dict(parameters), {}, lambda p, state, *xs: (nnx.merge(graph, p)(*xs), state)


def _name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def _random(path: Sequence[Any], struct: Any) -> Input:
    """Returns a variable as it might be early in training, when each branch adds little."""
    name = _name(path)
    if name.endswith(("gain", "last/scale")):
        return Input(struct.shape, "float32", 0.02, mean=0.1)
    if name.endswith(("scale", "var")):
        return Input(struct.shape, "float32", 0.1, mean=1.0)
    return Input(struct.shape, "float32", 0.02)


def _with_vectors_joined(gradients: Any) -> list[jax.Array]:
    """Returns the gradients. Some, as of a key's bias, are too noisy to judge alone."""
    vectors, others = [], []
    for path, g in jax.tree.leaves_with_path(gradients):
        if g.ndim == 1 or "bias" in jax.tree_util.keystr(path):
            vectors.append(g.ravel())
        else:
            others.append(g)
    return [*others, jnp.concatenate(vectors)]


def _step(transform: Function, loss: Function, tree: Any, *arrays: jax.Array) -> Any:
    both = jax.value_and_grad(transform(loss), has_aux=True)
    results, gradients = both(*tree.unflatten(arrays))
    return results, _with_vectors_joined(gradients)


def _at_its_best(loss: Function) -> Function:
    """The rival has cuDNN's attention, while `ck.fuse` is given JAX's default."""

    def best(*args: Any) -> Any:
        with with_cudnn(True):
            return loss(*args)

    return best


def _in_torch(loss: Function, names: Sequence[str], torch: Any, *tensors: Any) -> Any:
    return loss(torch, dict(zip(names, tensors, strict=False)), *tensors[len(names) :])


def _training(
    name: str,
    loss: Function,
    parameters: Any,
    state: Any,
    *batch: Input,
    torch: Function | None = None,
) -> Case:
    inputs, tree = jax.tree.flatten((*jax.tree.map_with_path(_random, (parameters, state)), *batch))
    ours, plain = (functools.partial(_step, f, loss, tree) for f in (ck.fuse, _at_its_best))
    case = Case(name, tuple(inputs), ours, (plain,), tolerance=_TOLERANCE, is_deep=True)
    if torch:
        names = [_name(path) for path, _ in jax.tree.leaves_with_path(parameters)]
        case = replace(case, torch=functools.partial(_in_torch, torch, names), trained=len(names))
    return replace(case, typical_error=_AFTER_BATCH_NORMS) if state else case


def classifier(
    name: str, model: Any, batch: int, side: int = 224, torch: Function | None = None
) -> Case:
    images = Input((batch, side, side, 3))
    parameters, state, apply = _variables(model, [images])

    def loss(parameters: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        logits, state = apply(parameters, state, images)
        return cross_entropy(logits, labels % model.classes), state

    labels = Input((batch,), "int32")
    name = f"{name}, {batch} images"
    return _training(name, loss, parameters, state, images, labels, torch=torch)


def language_model(
    name: str, model: Any, batch: int, length: int, torch: Function | None = None
) -> Case:
    tokens = Input((batch, length), "int32")
    parameters, state, apply = _variables(model, [tokens])
    tables = {_name(path): x for path, x in jax.tree.leaves_with_path(parameters)}
    (vocabulary,) = (len(x) for k, x in tables.items() if re.match("(?!positions).*embedding", k))

    def loss(parameters: Any, state: Any, tokens: jax.Array, labels: jax.Array) -> Any:
        logits, state = apply(parameters, state, tokens % vocabulary)
        return cross_entropy(logits, labels % vocabulary), state

    name = f"{name}, {batch}x{length} tokens"
    return _training(name, loss, parameters, state, tokens, tokens, torch=torch)


def denoiser(name: str, model: Any, shape: tuple[int, ...]) -> Case:
    """Takes a batch of patches, or of latent images."""
    latents, times = Input(shape), Input(shape[:1], "float32", 100, mean=500)
    parameters, state, apply = _variables(model, [latents, times])

    def loss(parameters: Any, state: Any, x: jax.Array, t: jax.Array, noise: jax.Array) -> Any:
        predicted, state = apply(parameters, state, x + noise, t)
        return jnp.mean(jnp.square(predicted.astype(jnp.float32) - noise)), state

    name = f"{name}, {label(shape[:-1])} {'patches' if len(shape) == 3 else 'latents'}"
    return _training(name, loss, parameters, state, latents, times, latents)


@functools.cache
def cases() -> tuple[Case, ...]:
    base = {"heads": 12, "layers": 12}
    return (
        classifier("ViT-B/16", ViT(), 128, torch=functools.partial(torch_models.vit, **base)),
        language_model("GPT-2 small", GPT2, 16, 1024, functools.partial(torch_models.gpt2, **base)),
        denoiser("DiT-XL/2, 8 blocks", functools.partial(DiT, layers=8), (128, 256, 16)),
        language_model("Llama-3.2-1B, 4 layers", Llama(layers=4), 4, 2048),
        replace(classifier("ConvNeXt-T", ConvNeXt(), 128), compiles_alone=True),
        replace(classifier("ResNet-50", ResNet(), 256), compiles_alone=True),
        replace(denoiser("UNet", UNet(), (64, 32, 32, 4)), compiles_alone=True),
        # With more tokens, XLA's `ragged_dot` would not fit in an H100's memory.
        language_model("Qwen3-30B-A3B, 2 layers", Qwen(layers=2), 2, 1024),
    )


@functools.cache
def small_cases() -> tuple[Case, ...]:
    """Returns the same models, at sizes that suit a CPU."""
    size = {"width": 256, "heads": 8, "layers": 2}
    return (
        classifier("ViT", ViT(**size), 2),
        language_model("GPT-2", functools.partial(GPT2, **size, vocabulary=1000), 2, 128),
        denoiser("DiT", functools.partial(DiT, **size), (2, 256, 16)),
        language_model("Llama", Llama(**size, vocabulary=1000), 2, 128),
        classifier("ConvNeXt", ConvNeXt(32, (1, 1)), 2, side=64),
        classifier("ResNet", ResNet(32, (2, 1)), 4, side=64),
        # With one channel in a group, the time's gradient would be 0, and both sides' only noise.
        denoiser("UNet", UNet((64, 128), blocks=1), (2, 16, 16, 4)),
        language_model("Qwen3", Qwen(**size, experts=8, hidden=64, vocabulary=1000), 2, 64),
    )
