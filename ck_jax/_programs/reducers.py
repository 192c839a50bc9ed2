"""The ways in which partial results become one, within a device or across several."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.mlir.dialects import stablehlo


class Reducer(NamedTuple):
    identity: float
    over_axes: Callable[..., Any]
    over_devices: Callable[..., Any]
    in_stablehlo: Callable[..., Any]

    def keeping_nan(self, reduce: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Returns `reduce(x)`, which is this reduction and may run across devices.

        A collective's maximum or minimum of floats drops NaN. So it gets integers that are ordered
        as the floats are, with NaN beyond the infinity that wins.
        """
        if self.identity == 0 or not jnp.issubdtype(x.dtype, jnp.floating):
            return reduce(x)
        limits = jnp.iinfo(f"int{8 * x.dtype.itemsize}")

        def mirrored(bits: jax.Array) -> jax.Array:
            return jnp.where(bits < 0, bits ^ limits.max, bits)

        keys = mirrored(lax.bitcast_convert_type(x, limits.dtype))
        keys = jnp.where(jnp.isnan(x), limits.max if self.identity < 0 else limits.min, keys)
        return lax.bitcast_convert_type(mirrored(reduce(keys)), x.dtype)

    def along(self, x: jax.Array, axes: Any) -> jax.Array:
        """Reduces `axes`, which may be sharded, to size 1."""
        return self.keeping_nan(lambda y: self.over_axes(y, axes, keepdims=True), x)


def finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def sum_exp(x: jax.Array, axes: Any, keepdims: bool = False) -> jax.Array:
    """Returns the sum of `exp(x - peak)`. The peak is the maximum, or 0 if that is not finite."""
    peak = finite_or_zero(x.max(axes, keepdims=True, initial=-jnp.inf))
    return jnp.exp(x - peak).sum(axes, keepdims=keepdims)


REDUCERS = {
    "sum": Reducer(0, jnp.sum, lax.psum, stablehlo.add),
    "max": Reducer(-jnp.inf, jnp.max, lax.pmax, stablehlo.maximum),
    "min": Reducer(jnp.inf, jnp.min, lax.pmin, stablehlo.minimum),
    # Its partial results can be added only once they refer to one peak; see `completed`.
    "sum_exp": Reducer(-jnp.inf, sum_exp, lax.psum, stablehlo.add),
}


def completed(
    partials: Sequence[jax.Array],
    types: Sequence[Any],
    reduce: Callable[[int, jax.Array, str], jax.Array],
) -> list[jax.Array]:
    """Returns `reduce(position, partial result, reducer)` for each result of a call.

    Each of the `types` has a `reducer`, and for a "sum_exp" the position of its `peak`, which is an
    earlier result. `reduce` keeps the axes that it reduces, and is never asked for a "sum_exp".
    """
    results: list[jax.Array] = []
    for k, (y, kind) in enumerate(zip(partials, types, strict=True)):
        if kind.peak is not None:
            y = y * jnp.exp(partials[kind.peak] - finite_or_zero(results[kind.peak]))
        results.append(reduce(k, y, kind.reducer if kind.peak is None else "sum"))
    return results
