"""Classifies an image with ResNet-50: `python examples/resnet.py photo.jpg`.

The model is plain JAX. `ck.fuse` finds its convolutions, and gives each the batch norm, the
shortcut and the ReLU that follow it.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import ck_jax as ck

try:
    from huggingface_hub import hf_hub_download
    from PIL import Image
    from safetensors.numpy import load_file
except ModuleNotFoundError as error:
    error.add_note("This example needs more packages: run `pip install '.[examples]'`.")
    raise

MODEL = "microsoft/resnet-50"
SIDE, SHORTER_SIDE = 224, 256
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

Tree = dict[str, Any]


def load() -> tuple[Tree, Tree]:
    """The published configuration and parameters, with each kernel turned from OIHW to HWIO."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    arrays = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return config, {
        name.removeprefix("resnet."): jnp.asarray(x.transpose(2, 3, 1, 0) if x.ndim == 4 else x)
        for name, x in arrays.items()
        if x.dtype == np.float32
    }


def preprocess(image: Image.Image) -> np.ndarray:
    """The middle of the image as (224, 224, 3), in standard deviations from ImageNet's mean."""
    width, height = (size * SHORTER_SIDE // min(image.size) for size in image.size)
    resized = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    top, left = (height - SIDE) // 2, (width - SIDE) // 2
    middle = np.asarray(resized, np.float32)[top : top + SIDE, left : left + SIDE]
    return (middle / 255 - MEAN) / DEVIATION


def conv_and_norm(p: Tree, name: str, x: jax.Array, stride: int = 1) -> jax.Array:
    kernel = p[f"{name}.convolution.weight"]
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    y = lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    mean, variance, gamma, beta = (
        p[f"{name}.normalization.{own}"]
        for own in ("running_mean", "running_var", "weight", "bias")
    )
    return (y - mean) * (gamma * lax.rsqrt(variance + 1e-5)) + beta


def bottleneck(p: Tree, name: str, x: jax.Array, stride: int) -> jax.Array:
    h = jax.nn.relu(conv_and_norm(p, f"{name}.layer.0", x))
    h = jax.nn.relu(conv_and_norm(p, f"{name}.layer.1", h, stride))
    if f"{name}.shortcut.convolution.weight" in p:
        x = conv_and_norm(p, f"{name}.shortcut", x, stride)
    return jax.nn.relu(conv_and_norm(p, f"{name}.layer.2", h) + x)


@ck.fuse
def forward(depths: list[int], params: Tree, images: jax.Array) -> jax.Array:
    """The logits of a batch of preprocessed images."""
    x = jax.nn.relu(conv_and_norm(params, "embedder.embedder", images, stride=2))
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage, depth in enumerate(depths):
        for layer in range(depth):
            stride = 2 if stage and not layer else 1
            x = bottleneck(params, f"encoder.stages.{stage}.layers.{layer}", x, stride)
    return x.mean((1, 2)) @ params["classifier.1.weight"].T + params["classifier.1.bias"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Prints an image's five likeliest classes.")
    parser.add_argument("image", type=Path)
    image = Image.open(parser.parse_args(argv).image)
    config, params = load()
    logits = jax.jit(functools.partial(forward, config["depths"]))(params, preprocess(image)[None])
    for probability, label in zip(*lax.top_k(jax.nn.softmax(logits[0]), 5), strict=True):
        print(f"{probability:6.1%}  {config['id2label'][str(label)]}")


if __name__ == "__main__":
    main()
