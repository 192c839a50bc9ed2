"""The gradients of what a score function closes over, in plain JAX, one tile at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._fusion.program import Result
from ck_jax._ops.attention.plain import Tile, for_each_tile, zeros
from ck_jax._plan.attention.spec import AttentionSpec


def of_arrays(spec: AttentionSpec, shapes: Sequence[Any], *operands: jax.Array) -> list[jax.Array]:
    """The results of the "captured" pass, which have these shapes."""
    assert spec.score
    program, stored = spec.score, spec.score.results[1:]
    unsummed = tuple(Result(y.node, program.inputs[0]) for y in program.results)
    spec = replace(spec, score=replace(program, results=unsummed))

    def step(tile: Tile, totals: list[jax.Array]) -> list[jax.Array]:
        bands = [tile.rows.of(total, -2) for total in totals]
        empty = [jnp.zeros_like(tile.columns.of(band, -1)) for band in bands]

        def sums() -> list[jax.Array]:
            terms = (jnp.where(tile.visible, term, 0) for term in _results(tile))
            return [
                jnp.broadcast_to(term.sum(y.summed, keepdims=True), zero.shape)
                for term, y, zero in zip(terms, stored, empty, strict=True)
            ]

        return list(map(tile.added, totals, tile.unless_hidden(sums, empty)))

    totals = for_each_tile(
        spec, operands, step, [zeros(s, program.inputs[0], operands[0]) for s in shapes]
    )
    return [total.astype(y.dtype) for total, y in zip(totals, stored, strict=True)]


def of_table(spec: AttentionSpec, shape: Any, axis: int, *operands: jax.Array) -> jax.Array:
    """The gradient of a table of this shape, which is gathered along `axis`."""
    assert spec.score
    *lead, _, _, rows, columns = shape
    start = zeros((math.prod(lead), rows * columns), spec.score.inputs[0], operands[0])

    def step(tile: Tile, total: jax.Array) -> jax.Array:
        def added() -> jax.Array:
            term, index = _results(tile)
            index = jnp.clip(index.astype(int), 0, shape[axis] - 1).astype(jnp.int32)
            index = index * columns + tile.columns.positions if axis == -2 else index
            shared = [axis for axis in range(-4, 0) if index.shape[axis] == 1]
            term = jnp.where(tile.visible, term, 0).sum(shared, keepdims=True)
            pairs = (jnp.broadcast_to(x, (*lead, *term.shape[-4:])) for x in (index, term))
            add = _add_in_order if spec.deterministic else _add
            return jax.vmap(add)(total, *(x.reshape(len(total), -1) for x in pairs))

        return tile.unless_hidden(added, total)

    return for_each_tile(spec, operands, step, start).reshape(shape)


def _results(tile: Tile) -> list[jax.Array]:
    """Those of the score program, after the score."""
    scaled = tile.scaled_products()
    return tile.evaluate("score", scaled, tile.cotangents(scaled)[1])[1:]


def _add(total: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    return total.at[index].add(terms, mode="drop")


def _add_in_order(total: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    return lax.platform_dependent(total, index, terms, cpu=_add, default=add_sorted)


def add_sorted(total: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    """A GPU's scatter adds atomically, in any order. So each entry gets one finished sum."""
    index, terms = lax.sort((index, terms), num_keys=1, is_stable=True)

    def running(left: Any, right: Any) -> Any:
        return right[0], jnp.where(left[0] == right[0], left[1] + right[1], right[1])

    _, sums = lax.associative_scan(running, (index, terms))
    is_last = jnp.append(index[1:] != index[:-1], True)
    return _add(total, jnp.where(is_last, index, len(total)), sums)
