"""Which probabilities dropout keeps. It is integer arithmetic, so all backends agree on it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Odd constants. The last two are those of MurmurHash3's finalizer.
_ROW, _COLUMN, _FIRST, _SECOND = map(np.uint32, (0x9E3779B1, 0x27D4EB2F, 0x85EBCA6B, 0xC2B2AE35))


def kept(key: jax.Array, rate: float, shape: tuple[int, ...]) -> jax.Array:
    """A bool for each score. Each head draws two words from `key`, and hashes positions with them.

    A counter-based generator such as Threefry would take more instructions than the softmax does.
    """
    batch, heads, queries, keys = shape
    seeds = jax.random.bits(key, (2, batch, heads, 1, 1), jnp.uint32)
    i = lax.broadcasted_iota(jnp.int32, (1, 1, queries, 1), 2).astype(jnp.uint32)
    j = lax.broadcasted_iota(jnp.int32, (1, 1, 1, keys), 3).astype(jnp.uint32)
    full = (lax.broadcast_in_dim(x, shape, range(4)) for x in (*seeds, i * _ROW, j * _COLUMN))
    row_seed, column_seed, row, column = full  # or XLA would store a word for each query and key
    x = (row_seed + row) ^ (column_seed + column)
    x = (x ^ x >> 16) * _FIRST
    x = (x ^ x >> 13) * _SECOND
    return (x >= np.uint32(min(round(rate * 2**32), 2**32 - 1))) & (rate < 1)
