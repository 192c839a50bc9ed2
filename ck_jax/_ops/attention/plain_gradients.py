"""The gradients of what a score function closes over, in plain JAX, one tile at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._ops.attention import tables
from ck_jax._ops.attention.plain import Tile, for_each_tile, zeros
from ck_jax._plan.attention.spec import AttentionSpec
from ck_jax._programs.program import Result


def of_arrays(spec: AttentionSpec, shapes: Sequence[Any], *operands: jax.Array) -> list[jax.Array]:
    """The results of the "captured" pass, which have these shapes."""
    assert spec.score
    program, stored = spec.score, spec.score.results[1:]
    unsummed = tuple(Result(y.node, program.inputs[0]) for y in program.results)
    spec = replace(spec, score=replace(program, results=unsummed))

    def step(tile: Tile, totals: list[jax.Array]) -> list[jax.Array]:
        rows, columns = tile.rows, tile.columns
        corner, size = [rows.start, columns.start], [rows.size, columns.size]
        if spec.by_diagonal:
            corner = [0, columns.start - (rows.start + rows.size) + operands[0].shape[-3]]
            size = [1, rows.size + columns.size - 1]
        # Along a summed axis, the corner is clamped to 0.
        corner = [*map(jnp.int32, [0] * (operands[0].ndim - 2) + corner)]
        size = [1 if axis in stored[0].summed else n for axis, n in enumerate(size, -2)]
        parts = [lax.dynamic_slice(y, corner, (*y.shape[:-2], *size)) for y in totals]

        def added() -> list[jax.Array]:
            sums = (
                jnp.where(tile.visible, x, 0).sum(stored[0].summed, keepdims=True)
                for x in _results(tile)
            )
            return [
                y + (_diagonal_sums(x) if spec.by_diagonal else x)
                for x, y in zip(sums, parts, strict=True)
            ]

        updates = zip(totals, tile.unless_hidden(added, parts), strict=True)
        return [lax.dynamic_update_slice(total, part, corner) for total, part in updates]

    totals = for_each_tile(
        spec, operands, step, [zeros(s, program.inputs[0], operands[0]) for s in shapes]
    )
    return [total.astype(y.dtype) for total, y in zip(totals, stored, strict=True)]


def _diagonal_sums(x: jax.Array) -> jax.Array:
    """Read back in rows that are shorter by one, each padded row lies one further to the right."""
    *lead, m, n = x.shape
    padded = jnp.pad(jnp.flip(x, -2), [(0, 0)] * (x.ndim - 1) + [(0, m)])
    flat = padded.reshape(*lead, m * (m + n))[..., : m * (m + n - 1)]
    return flat.reshape(*lead, m, m + n - 1).sum(-2, keepdims=True)


def of_table(spec: AttentionSpec, shape: Any, axis: int, *operands: jax.Array) -> jax.Array:
    """The gradient of a table of this shape, which is gathered along `axis`."""
    assert spec.score
    *lead, _, _, rows, columns = shape
    start = zeros((math.prod(lead), rows * columns), spec.score.inputs[0], operands[0])

    def step(tile: Tile, total: jax.Array) -> jax.Array:
        def added() -> jax.Array:
            term, index = _results(tile)
            index = tables.clamped(index, shape[axis])
            index = index * columns + tile.columns.positions if axis == -2 else index
            shared = [axis for axis in range(-4, 0) if index.shape[axis] == 1]
            term = jnp.where(tile.visible, term, 0).sum(shared, keepdims=True)
            pairs = (jnp.broadcast_to(x, (*lead, *term.shape[-4:])) for x in (index, term))
            add = tables.add_in_order if spec.deterministic else tables.add
            return jax.vmap(add)(total, *(x.reshape(len(total), -1) for x in pairs))

        return tile.unless_hidden(added, total)

    return for_each_tile(spec, operands, step, start).reshape(shape)


def _results(tile: Tile) -> list[jax.Array]:
    """Those of the score program, after the score."""
    scaled = tile.scaled_products()
    return tile.evaluate("score", scaled, tile.cotangents(scaled)[1])[1:]
