"""Cuts the tokens into chunks, each of which takes as many from every device."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._plan.sizes import ceil_div
from ck_jax._programs.shards import entries, mesh_axes, meshes_of, reshape, resharded

# Each chunk reads and writes the weights' float32 gradient, which more rows than these do not feel.
_MOST_ROWS = 4096
_FEWEST_ROWS = 128
_LEAST_AT_ANY_COST = 1024  # rows, below which that traffic would take longer than the products
_MOST_BYTES = 1.6e9
_LEAST_BYTES = 2**27  # a smaller chunk would not repay its 20 launches
_TILE_ROWS = 64


@dataclass(frozen=True)
class Chunks:
    """A chunk has an axis for each token axis that Explicit mesh axes shard, and then its rows.

    So each device adds up its own gradient of the weights, and devices add those only once. Chunk k
    takes every `count`-th row from k on, which also keeps whatever sharding XLA gives the rows.
    """

    tokens: tuple[Any, ...]
    along: tuple[Any, ...]  # the entries of those axes in a `PartitionSpec`
    shards: tuple[int, ...]  # of each of them
    mesh: Any
    count: Any
    rows: int

    @staticmethod
    def of(x: jax.Array, vocabulary: Any, element_bytes: int) -> "Chunks":
        """Plans for a pass that stores `element_bytes` for each logit of a chunk."""
        aval = jax.typeof(x)
        (*tokens, depth), along = x.shape, entries(aval)[:-1]
        sizes = aval.sharding.mesh.shape
        shards = tuple(math.prod(sizes[name] for name in mesh_axes(entry)) for entry in along)
        total = math.prod(size // parts for size, parts in zip(tokens, shards, strict=True))
        rows = _LEAST_AT_ANY_COST
        if all(isinstance(size, int) for size in (total, depth, vocabulary)):
            devices = max(math.prod(m.shape[a] for a in m.auto_axes) for m in meshes_of([x]))
            rows = _rows(total, depth, vocabulary * element_bytes, element_bytes, devices)
        return Chunks(
            tuple(tokens), along, shards, aval.sharding.mesh, (total + rows - 1) // rows, rows
        )

    @property
    def batch(self) -> tuple[int, ...]:
        """The sizes of a chunk's axes ahead of its rows."""
        return tuple(parts for parts in self.shards if parts > 1)

    def cut(self, x: jax.Array, filling: Any = None) -> jax.Array:
        """Returns `(*tokens, ...)` as `(count, *batch, rows, ...)`.

        The padding holds `filling`, or else repeats a token, on which the epilogue is defined.
        """
        rank, axis = len(self.tokens), len(self.batch)
        rest = x.shape[rank:]
        x = resharded(x, [*self.along, *entries(jax.typeof(x))[rank:]], self.mesh)
        x = jnp.moveaxis(reshape(x, (*self._apart, *rest)), self._shard_axes, range(axis))
        x = reshape(x, (*self.batch, self._total, *rest))
        if self._total != self.count * self.rows:
            filling = lax.slice_in_dim(x, 0, 1, axis=axis) if filling is None else filling
            x = filled(x, axis, self.count * self.rows, filling)
        return jnp.moveaxis(reshape(x, (*self.batch, self.rows, self.count, *rest)), axis + 1, 0)

    def joined(self, y: jax.Array) -> jax.Array:
        """The reverse of `cut`."""
        axis = len(self.batch)
        rest, along = y.shape[axis + 2 :], entries(jax.typeof(y))[axis + 2 :]
        y = reshape(jnp.moveaxis(y, 0, axis + 1), (*self.batch, self.rows * self.count, *rest))
        local = (size // parts for size, parts in zip(self.tokens, self.shards, strict=True))
        y = reshape(_resized(y, axis, self._total), (*self.batch, *local, *rest))
        y = reshape(jnp.moveaxis(y, range(axis), self._shard_axes), (*self.tokens, *rest))
        return resharded(y, [*self.along, *along])

    @property
    def _total(self) -> Any:
        return math.prod(self.tokens) // math.prod(self.shards)

    @property
    def _apart(self) -> list[Any]:
        """The token axes, with each sharded one cut into its shards and their tokens."""
        pairs = zip(self.tokens, self.shards, strict=True)
        return [n for size, parts in pairs for n in [parts] * (parts > 1) + [size // parts]]

    @property
    def _shard_axes(self) -> list[int]:
        sharded = [axis for axis, parts in enumerate(self.shards) if parts > 1]
        return [axis + k for k, axis in enumerate(sharded)]


def _rows(total: int, depth: int, row_bytes: int, element_bytes: int, devices: int) -> int:
    """Returns the rows of a chunk, for `total` tokens that XLA may spread over `devices`.

    A chunk takes about a byte for each of all the logits, unless it would then be small beside
    the weights' gradient, which is needed anyway.
    """
    least = _LEAST_BYTES // row_bytes if devices == 1 else 0
    most = max(
        least, total // min(2 * element_bytes, 8), min(4 * depth, _MOST_ROWS // 2), _FEWEST_ROWS
    )
    affordable = max(int(_MOST_BYTES / row_bytes), _LEAST_AT_ANY_COST)
    count = ceil_div(total, min(most, devices * min(affordable, _MOST_ROWS)))
    return total if count == 1 else ceil_div(total, count * _TILE_ROWS) * _TILE_ROWS


def filled(x: jax.Array, axis: int, size: Any, filling: Any) -> jax.Array:
    """Pads an axis to `size` with `filling`. XLA's concatenation would take four times as long."""
    positions = lax.expand_dims(jnp.arange(size), range(1, x.ndim - axis))
    return jnp.where(positions < x.shape[axis], _resized(x, axis, size), filling)


def _resized(x: jax.Array, axis: int, size: Any) -> jax.Array:
    """Pads or trims an axis. A slice would have to prove that a symbolic size is small enough."""
    padding = [(0, size - x.shape[axis] if own == axis else 0, 0) for own in range(x.ndim)]
    return x if size == x.shape[axis] else lax.pad(x, jnp.zeros((), x.dtype), padding)
