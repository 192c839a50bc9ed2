"""What the models share."""

from typing import Any

import jax
import jax.numpy as jnp

DTYPE = jnp.bfloat16

# Within `with_cudnn(True)`, attention takes the fastest way that JAX offers on NVIDIA's GPUs.
with_cudnn = jax.make_user_context(False)


def attention(
    query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool = False, **_: Any
) -> jax.Array:
    has_cudnn = with_cudnn.value and "cuda" in jax.devices()[0].client.platform_version.lower()
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=is_causal, implementation="cudnn" if has_cudnn else None
    )


def rotary(x: jax.Array, base: float) -> jax.Array:
    """Rotates the halves of each head of `x`, which is (batch, tokens, heads, depth)."""
    frequencies = base ** -jnp.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return jnp.mean(jax.nn.logsumexp(logits.astype(jnp.float32), -1) - chosen)
