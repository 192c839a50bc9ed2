"""Continues a text with GPT-2: `python examples/gpt2.py "The capital of France is" --weights int8`.

The model is plain JAX, and knows nothing of quantization. `load` quantizes its weights, and
`forward` runs it under `ck.fuse` on `ck.dequantize` of those, which widens them inside the kernels.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck

try:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer
except ModuleNotFoundError as error:
    error.add_note("This example needs more packages: run `pip install '.[examples]'`.")
    raise

MODEL = "distilbert/distilgpt2"
MATRICES = ("c_attn.weight", "c_proj.weight", "c_fc.weight")  # stored as (inputs, outputs)
FORMATS = {
    "int8": lambda w: ck.quantize(w, jnp.int8, axis=0),
    "int4": lambda w: ck.quantize(w, jnp.int4, axis=0, block=32),
}

Tree = dict[str, Any]


def load(repository: str = MODEL, weights: str = "float32") -> tuple[Tree, Tree]:
    """The published configuration and parameters, with the layers' matrices in that format."""
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    arrays = load_file(hf_hub_download(repository, "model.safetensors"))
    params: Tree = {name.removeprefix("transformer."): jnp.asarray(x) for name, x in arrays.items()}
    if weights in FORMATS:
        params |= {
            name: FORMATS[weights](w) for name, w in params.items() if name.endswith(MATRICES)
        }
        # The table of words is also the last layer, which needs 8 bits.
        params["wte.weight"] = ck.quantize(params["wte.weight"], jnp.int8, block=32)
    return config, params


def empty_cache(config: Tree, length: int) -> list[jax.Array]:
    """For each layer, the keys and values of `length` tokens."""
    shape = (length, 2, config["n_head"], config["n_embd"] // config["n_head"])
    return [jnp.zeros(shape) for _ in range(config["n_layer"])]


def norm(config: Tree, p: Tree, name: str, x: jax.Array) -> jax.Array:
    y = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
    return y * p[f"{name}.weight"] + p[f"{name}.bias"]


def dense(p: Tree, name: str, x: jax.Array) -> jax.Array:
    return x @ p[f"{name}.weight"] + p[f"{name}.bias"]


def layer(
    config: Tree, p: Tree, x: jax.Array, cache: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    qkv = dense(p, "attn.c_attn", norm(config, p, "ln_1", x))
    qkv = qkv.reshape(len(x), 3, config["n_head"], -1)
    cache = cache.at[positions].set(qkv[:, 1:])
    visible = jnp.arange(len(cache)) <= positions[:, None]
    h = jax.nn.dot_product_attention(qkv[:, 0], cache[:, 0], cache[:, 1], mask=visible)
    x += dense(p, "attn.c_proj", h.reshape(x.shape))
    h = jax.nn.gelu(dense(p, "mlp.c_fc", norm(config, p, "ln_2", x)))
    return x + dense(p, "mlp.c_proj", h), cache


def model(
    config: Tree, params: Tree, tokens: jax.Array, cache: list[jax.Array], start: int
) -> tuple[jax.Array, list[jax.Array]]:
    """The logits after each of `tokens`, which follow `start` cached ones; and the new cache."""
    positions = start + jnp.arange(len(tokens))
    x = params["wte.weight"][tokens] + params["wpe.weight"][positions]
    cache = list(cache)
    for i in range(config["n_layer"]):
        own = {name.removeprefix(f"h.{i}."): array for name, array in params.items()}
        x, cache[i] = layer(config, own, x, cache[i], positions)
    return norm(config, params, "ln_f", x) @ params["wte.weight"].T, cache


@ck.fuse
def forward(
    config: Tree, params: Tree, tokens: jax.Array, cache: list[jax.Array], start: int = 0
) -> tuple[jax.Array, list[jax.Array]]:
    """`model`, whose products and lookups read quantized parameters as they are stored."""
    return model(config, ck.dequantize(params), tokens, cache, start)


def generate(config: Tree, params: Tree, prompt: list[int], count: int) -> list[int]:
    """`prompt`, then the likeliest next token, `count` times."""
    if not prompt or not 0 <= count <= config["n_positions"] - len(prompt):
        raise ValueError(
            f"Cannot add {count} tokens to a prompt of {len(prompt)}: the model needs at least "
            f"one, and holds {config['n_positions']} in all."
        )
    step = jax.jit(functools.partial(forward, config), donate_argnames="cache")
    tokens, start, cache = list(prompt), 0, empty_cache(config, len(prompt) + count)
    for _ in range(count):
        logits, cache = step(params, jnp.array(tokens[start:]), cache, start)
        start = len(tokens)
        tokens.append(int(logits[-1].argmax()))
    return tokens


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Continues a text with GPT-2, which the first run downloads.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add")
    parser.add_argument(
        "--weights", choices=["float32", *FORMATS], default="float32", help="of the layers"
    )
    parser.add_argument("--model", default=MODEL, help="a GPT-2 on the Hugging Face hub")
    options = parser.parse_args(argv)
    tokenizer = Tokenizer.from_file(hf_hub_download(options.model, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0, only a compiled one encodes
        tokenizer = tokenizer.compile()
    config, params = load(options.model, options.weights)
    prompt = tokenizer.encode(options.prompt).ids
    print(tokenizer.decode(generate(config, params, prompt, options.tokens)))


if __name__ == "__main__":
    main()
