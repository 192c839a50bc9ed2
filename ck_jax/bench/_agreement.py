"""Compares a function's results with plain JAX's, element by element."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

# Agreement is a check for a wrong kernel, not for its last bits: plain JAX rounds as it goes.
AGREEMENT = 2**-4


def largest_errors(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> list[jax.Array]:
    """For each pair of arrays, the worst element's error, over its size plus the typical size."""

    def largest(got: jax.Array, want: jax.Array) -> jax.Array:
        wide = jnp.float64 if want.dtype == jnp.float64 else jnp.float32
        got, want = got.astype(wide), want.astype(wide)
        size = jnp.abs(want) + jnp.sqrt(jnp.mean(want**2))
        error = jnp.where(got == want, 0, jnp.abs(got - want) / size)
        return jnp.max(jnp.nan_to_num(error, nan=jnp.inf, posinf=jnp.inf))

    return [largest(*pair) for pair in zip(actual, expected, strict=True)]


def disagreement(
    results: Sequence[Any], errors: Sequence[jax.Array], tolerance: float = AGREEMENT
) -> str | None:
    """What is wrong, if `results` have `largest_errors` from plain JAX beyond rounding."""
    for result, error in zip(results, jax.device_get(errors), strict=True):
        floating = jnp.issubdtype(result.dtype, jnp.floating)
        if error > tolerance + (float(jnp.finfo(result.dtype).eps) if floating else 0):
            return f"its {result.dtype} {result.shape} differs from plain JAX's by {error:.3g}"
    return None
