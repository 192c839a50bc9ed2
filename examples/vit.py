"""Classifies an image with a vision transformer: `python examples/vit.py photo.jpg`.

The patch embedding, a strided convolution, is `image_to_column` and a GEMM.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ck_jax as ck

try:
    from huggingface_hub import hf_hub_download
    from PIL import Image
    from safetensors.numpy import load_file
except ModuleNotFoundError as error:
    error.add_note("This example needs more packages: run `pip install '.[examples]'`.")
    raise

MODEL = "google/vit-base-patch16-224"

Tree = dict[str, Any]


def load() -> tuple[Tree, Tree]:
    """The published configuration and parameters. Matrices are stored as (outputs, inputs)."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    arrays = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return config, {name.removeprefix("vit."): jnp.asarray(x) for name, x in arrays.items()}


def preprocess(config: Tree, image: Image.Image) -> np.ndarray:
    """(height, width, 3), from -1 to 1."""
    resized = image.convert("RGB").resize((config["image_size"],) * 2, Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32) / 127.5 - 1


def norm(config: Tree, p: Tree, name: str, x: jax.Array) -> jax.Array:
    return ck.layer_norm(x, p[f"{name}.weight"], p[f"{name}.bias"], eps=config["layer_norm_eps"])


def linear(p: Tree, name: str, x: jax.Array, add_to: jax.Array | None = None) -> jax.Array:
    weight, bias = p[f"{name}.weight"], p[f"{name}.bias"]
    return ck.gemm(x, weight, transpose_b=True, epilogue=lambda y: y + bias, add_to=add_to)


def embed(config: Tree, p: Tree, images: jax.Array) -> jax.Array:
    size, width = config["patch_size"], config["hidden_size"]
    patches = ck.image_to_column(images, (size, size), strides=size)
    kernel = p["patch_embeddings.projection.weight"].transpose(2, 3, 1, 0)  # OIHW to HWIO
    bias, positions = p["patch_embeddings.projection.bias"], p["position_embeddings"]
    tokens = ck.gemm(
        patches.reshape(len(images), -1, patches.shape[-1]),
        kernel.reshape(-1, width),
        epilogue=lambda y: y + bias + positions[:, 1:],
    )
    first = jnp.broadcast_to(p["cls_token"] + positions[:, :1], (len(images), 1, width))
    return jnp.concatenate([first, tokens], 1)


def layer(config: Tree, p: Tree, x: jax.Array) -> jax.Array:
    h = norm(config, p, "layernorm_before", x)
    heads = (*x.shape[:2], config["num_attention_heads"], -1)
    q, k, v = (
        linear(p, f"attention.attention.{name}", h).reshape(heads)
        for name in ("query", "key", "value")
    )
    h = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
    x = linear(p, "attention.output.dense", h, add_to=x)
    return ck.mlp(
        norm(config, p, "layernorm_after", x),
        p["intermediate.dense.weight"],
        p["output.dense.weight"],
        transpose_w=True,
        activation=lambda y: jax.nn.gelu(y + p["intermediate.dense.bias"], approximate=False),
        epilogue=lambda y: y + p["output.dense.bias"],
        add_to=x,
    )


def forward(config: Tree, params: Tree, images: jax.Array) -> jax.Array:
    """The logits of a batch of preprocessed images."""

    def under(prefix: str) -> Tree:
        return {name.removeprefix(prefix): array for name, array in params.items()}

    x = embed(config, under("embeddings."), images)
    for i in range(config["num_hidden_layers"]):
        x = layer(config, under(f"encoder.layer.{i}."), x)
    return linear(params, "classifier", norm(config, params, "layernorm", x[:, 0]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Prints an image's five likeliest classes.")
    parser.add_argument("image", type=Path)
    image = Image.open(parser.parse_args(argv).image)
    config, params = load()
    logits = jax.jit(functools.partial(forward, config))(params, preprocess(config, image)[None])
    for probability, label in zip(*jax.lax.top_k(jax.nn.softmax(logits[0]), 5), strict=True):
        print(f"{probability:6.1%}  {config['id2label'][str(label)]}")


if __name__ == "__main__":
    main()
