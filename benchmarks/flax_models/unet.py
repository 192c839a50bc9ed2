"""A latent diffusion model's UNet in Linen, with Stable Diffusion's widths and no text."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.flax_models.common import DTYPE, attention

Conv = functools.partial(nn.Conv, kernel_size=(3, 3), dtype=DTYPE)
Dense = functools.partial(nn.Dense, dtype=DTYPE)
Norm = functools.partial(nn.GroupNorm, num_groups=32, dtype=DTYPE)


class Block(nn.Module):
    width: int
    attends: bool

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        h = Conv(self.width)(nn.silu(Norm()(x))) + Dense(self.width)(nn.silu(time))[:, None, None]
        h = Conv(self.width)(nn.silu(Norm()(h)))
        x = h + (x if x.shape == h.shape else Dense(self.width)(x))
        if not self.attends:
            return x
        pixels = Norm()(x).reshape(len(x), -1, self.width)
        heads = nn.MultiHeadDotProductAttention(self.width // 64, DTYPE, attention_fn=attention)
        return x + heads(pixels).reshape(x.shape)


class UNet(nn.Module):
    widths: tuple[int, ...] = (320, 640, 1280)
    blocks: int = 2

    @nn.compact
    def __call__(self, latents: jax.Array, times: jax.Array) -> jax.Array:
        """Predicts the noise in `latents`."""
        angles = times[:, None] * 1e4 ** -jnp.linspace(0, 1, 160, endpoint=False)
        time = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
        time = Dense(self.widths[-1])(nn.silu(Dense(self.widths[-1])(time)))

        skips = [x := Conv(self.widths[0])(latents)]
        for level, width in enumerate(self.widths):
            if level:
                skips.append(x := Conv(x.shape[-1], strides=2)(x))
            for _ in range(self.blocks):
                skips.append(x := Block(width, attends=level > 0)(x, time))
        for attends in (True, False):
            x = Block(self.widths[-1], attends)(x, time)
        for level, width in reversed(list(enumerate(self.widths))):
            for _ in range(self.blocks + 1):
                x = Block(width, attends=level > 0)(jnp.concatenate([x, skips.pop()], -1), time)
            if level:
                x = Conv(width)(x.repeat(2, 1).repeat(2, 2))
        return Conv(latents.shape[-1])(nn.silu(Norm()(x)))
