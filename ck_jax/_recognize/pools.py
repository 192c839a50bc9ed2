"""Gives a max pool a derivative that XLA runs in one pass each way.

On a GPU, XLA finds each window's maximum again with four 32-bit indices, and scatters into zeros.
Here the forward keeps a byte that names the winner, and each element of the gradient gathers.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import zero_from_primal

from ck_jax._programs.function import Step
from ck_jax._programs.trace import splice
from ck_jax._recognize.editor import FLOATS
from ck_jax._rules.sharding import spans_devices

_LARGEST_WINDOW = 16  # elements, once rounded up to whole strides; each is a step of the program


@dataclass(frozen=True)
class _Windows:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    counts: tuple[int, ...]

    @property
    def spans(self) -> list[int]:
        """How many strides a window reaches into, along each axis."""
        return [-(-size // stride) for size, stride in zip(self.shape, self.strides, strict=True)]

    @property
    def numbers(self) -> np.ndarray:
        """A number for each place in those strides."""
        shape = np.multiply(self.spans, self.strides)
        return np.arange(shape.prod(), dtype=np.int8).reshape(shape)


def with_gathered_gradient(pool: Step) -> list[Step]:
    """Returns the steps for `pool`, which stays if its windows are large or dilated."""
    params, (x,), (y,) = pool.eqn.params, pool.inputs, pool.outputs
    windows = _Windows(
        params["window_dimensions"], params["window_strides"], params["padding"], y.shape
    )
    sizes = *x.shape, *y.shape, *windows.shape, *windows.strides
    is_static = all(isinstance(size, int) and size for size in sizes)
    is_small = is_static and math.prod([*windows.spans, *windows.strides]) <= _LARGEST_WINDOW
    is_dense = set(params["base_dilation"] + params["window_dilation"]) == {1}
    is_plain = x.dtype in FLOATS and not (x.aval.weak_type or spans_devices(x.aval))
    if not (is_small and is_dense and is_plain):
        return [pool]
    return splice(functools.partial(_pool, pool, windows), [x], [y])[0]


def _pool(step: Step, windows: _Windows, x: jax.Array) -> list[jax.Array]:
    with step.source():
        return [_maxima_and_winners(windows, x)[0]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _maxima_and_winners(windows: _Windows, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    padded = lax.pad(x, np.array(-np.inf, x.dtype), [(*edges, 0) for edges in windows.padding])
    extent = (np.array(windows.counts) - 1) * windows.strides + 1
    maxima = best = jnp.full(windows.counts, -np.inf, x.dtype)
    winners = jnp.zeros(windows.counts, np.int8)
    for place in np.ndindex(windows.shape):
        candidate = lax.slice(padded, place, extent + place, windows.strides)
        stays = best >= candidate  # JAX's own comparison, so that ties and NaNs go the same way
        best = jnp.where(stays, best, candidate)
        winners = jnp.where(stays, winners, windows.numbers[place])
        maxima = lax.max(maxima, candidate)
    return maxima, winners


@_maxima_and_winners.defjvp
def _winners_tangents(windows: _Windows, primals: Any, tangents: Any) -> Any:
    """Cuts each axis into strides, so that the transpose needs neither a scatter nor a stride."""
    maxima, winners = _maxima_and_winners(windows, *primals)
    (tangent,), strides = tangents, np.array(windows.strides)
    blocks = np.add(windows.counts, windows.spans) - 1
    lows = [low for low, _ in windows.padding]
    highs = blocks * strides - tangent.shape - lows
    edges = [(low, int(high), 0) for low, high in zip(lows, highs, strict=True)]
    cut = lax.pad(tangent, np.zeros((), tangent.dtype), edges).reshape(_woven(blocks, strides))
    ones, inner = np.ones_like(strides), range(1, cut.ndim, 2)
    numbers = windows.numbers.reshape(_woven(windows.spans, strides))
    terms = []
    for shift in np.ndindex(*windows.spans):
        start = _woven(shift, 0 * ones)
        block = lax.slice(cut, start, _woven(np.add(shift, windows.counts), strides))
        places = numbers[tuple(_woven([slice(k, k + 1) for k in shift], [slice(None)] * len(ones)))]
        terms.append(jnp.where(lax.expand_dims(winners, inner) == places, block, 0))
    total = lax.reduce_sum(functools.reduce(lax.add, terms), inner)
    return (maxima, winners), (total, zero_from_primal(winners))


def _woven(outer: Any, inner: Any) -> list[Any]:
    return [*itertools.chain.from_iterable(zip(outer, inner, strict=True))]
