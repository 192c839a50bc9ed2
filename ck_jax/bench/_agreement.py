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
        if got.shape != want.shape:
            raise ValueError(
                f"An actual array has shape {got.shape}, and the expected one {want.shape}. Give "
                "both lists in the same order."
            )
        wide = jnp.float64 if want.dtype == jnp.float64 else jnp.float32
        got, want = got.astype(wide), want.astype(wide)
        size = jnp.abs(want) + _typical_size(want)
        error = jnp.where(got == want, 0, jnp.abs(got - want) / size)
        return jnp.max(jnp.nan_to_num(error, nan=jnp.inf, posinf=jnp.inf), initial=0)

    return [largest(*pair) for pair in zip(actual, expected, strict=True)]


def _typical_size(x: jax.Array) -> jax.Array:
    """The root mean square of the finite elements. If it overflowed, every error would be 0."""
    sizes = jnp.where(jnp.isfinite(x), jnp.abs(x), 0)
    peak = jnp.max(sizes, initial=jnp.finfo(x.dtype).tiny)
    return peak * jnp.sqrt(jnp.mean((sizes / peak) ** 2))


def disagreement(
    results: Sequence[Any], errors: Sequence[jax.Array], tolerance: float = AGREEMENT
) -> str | None:
    """What is wrong, if `results` have `largest_errors` from plain JAX beyond rounding."""
    for result, error in zip(results, jax.device_get(errors), strict=True):
        floating = jnp.issubdtype(result.dtype, jnp.floating)
        if error > tolerance + (float(jnp.finfo(result.dtype).eps) if floating else 0):
            return f"its {result.dtype} {result.shape} differs from plain JAX's by {error:.3g}"
    return None
