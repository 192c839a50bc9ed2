"""Quantized weights of every form, each with the float64 array that NumPy makes of its parts."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from support import assert_close, f64, random_array

import ck_jax as ck


@dataclass(frozen=True)
class Form:
    values: str
    scale: str = "float32"
    block: tuple = (32, 1)  # along K and N; None for the whole axis
    zero_point: str | None = None
    is_indexed: bool = False

    def weights(self, shape, seed=0):
        """Returns a (..., K, N) `Quantized`, and what it stands for. That is about 1 / sqrt(K)."""
        rng, (*batch, k, n) = np.random.default_rng(seed), shape
        block = [size or length for size, length in zip(self.block, (k, n), strict=True)]
        rows, columns = (
            np.arange(length) // size for length, size in zip((k, n), block, strict=True)
        )
        counts = (*batch, rows[-1] + 1, columns[-1] + 1)
        values = random_array(shape, self.values, seed, scale=2)
        scale = 2.0 ** rng.uniform(-1.5, 1.5, counts) / np.abs(f64(values)).max() / k**0.5
        scale = scale.astype(jnp.dtype(self.scale))
        zero = self.zero_point and random_array(counts, self.zero_point, seed + 1, scale=3)
        # Groups of unequal sizes, in no order.
        index = rng.integers(0, counts[-2], (*batch, k), np.int32) if self.is_indexed else None
        rows = np.broadcast_to(rows if index is None else index, (*batch, k))[..., None]

        def each(x):
            return np.take_along_axis(f64(x), rows, -2)[..., columns]

        dense = (f64(values) - (0 if zero is None else each(zero))) * each(scale)
        is_blocked = any(size not in (None, 1) for size in self.block)
        block = (*[1] * len(batch), *block) if is_blocked else None
        return ck.Quantized(values, scale, block, jnp.float32, zero, index), dense


FORMS = {
    "int4": Form("int4"),
    "awq": Form("uint4", "float16", (32, 1), "uint4"),
    "activation order": Form("uint4", "float16", (32, 1), "uint4", is_indexed=True),
    "symmetric activation order": Form("int4", "bfloat16", is_indexed=True),
    "mxfp4": Form("float4_e2m1fn", "float8_e8m0fnu"),
    "float4 in blocks of 16": Form("float4_e2m1fn", "float32", (16, 1)),
    "fp8 tiles": Form("float8_e4m3fn", "float32", (32, 32)),
    "ragged tiles": Form("uint8", "bfloat16", (64, 20), "uint8"),
    "channels": Form("int8", "bfloat16", (None, 1)),
    "channels with zero points": Form("uint8", "float32", (None, 1), "uint8"),
    "one zero point": Form("int8", "float32", (None, None), "int8"),
    "float zero points": Form("int4", "float32", (32, 1), "float32"),
    "distant zero points": Form("uint8", "float32", (32, 1), "int8"),
    "unsigned": Form("uint4", "float8_e8m0fnu", (None, 1)),
}


def assert_product(actual, a, b, *, rounds_to=None):
    """`actual` is `a @ b`, whose factors may each have been rounded once to `rounds_to`."""
    a, b = f64(a), f64(b)
    # Roundings are independent, so their errors add in quadrature.
    spread = np.sqrt(np.square(a) @ np.square(b))
    atol = 0 if rounds_to is None else 3 * float(jnp.finfo(rounds_to).eps) * spread
    assert_close(actual, a @ b, magnitude=abs(a) @ abs(b), atol=atol)
