"""Attention's passes in plain JAX, one tile of the scores at a time. It skips hidden tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._plan.attention.spec import GIVEN, AttentionSpec, Operands
from ck_jax._plan.sizes import ceil_div
from ck_jax._programs.dtypes import accumulate_type
from ck_jax._programs.interpret import interpret
from ck_jax._programs.shards import reshape, varying_like

T = TypeVar("T")

_TOKENS = -3  # the axis of q, k, v and their gradients that counts them


def products(spec: AttentionSpec, x: jax.Array, y: jax.Array) -> jax.Array:
    """(..., T, H, D) by (..., S, G, D), as (..., H, T, S)."""
    z = _einsum(spec, "...tgrd,...sgd->...grts", _grouped(x, -2, y.shape[-2]), y)
    return reshape(z, (*z.shape[:-4], x.shape[-2], *z.shape[-2:]))


def over_keys(spec: AttentionSpec, weights: jax.Array, y: jax.Array) -> jax.Array:
    """(..., H, T, S) by (..., S, G, D), as (..., T, H, D)."""
    grouped = _grouped(weights.astype(y.dtype), -3, y.shape[-2])
    z = _einsum(spec, "...grts,...sgd->...tgrd", grouped, y)
    return reshape(z, (*z.shape[:-3], weights.shape[-3], z.shape[-1]))


def _over_queries(spec: AttentionSpec, weights: jax.Array, x: jax.Array, groups: int) -> jax.Array:
    """(..., H, T, S) by (..., T, H, D), as (..., S, G, D)."""
    grouped = _grouped(weights.astype(x.dtype), -3, groups)
    return _einsum(spec, "...grts,...tgrd->...sgd", grouped, _grouped(x, -2, groups))


def _grouped(x: jax.Array, axis: int, groups: int) -> jax.Array:
    each = x.shape[axis] // groups if groups != 0 else 0
    return reshape(x, (*x.shape[:axis], groups, each, *x.shape[axis + 1 :]))


def _einsum(spec: AttentionSpec, subscripts: str, x: jax.Array, y: jax.Array) -> jax.Array:
    is_exact = x.dtype.itemsize > 2 and not spec.tf32
    precision = lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT
    wide = accumulate_type(x.dtype.name)
    return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=wide)


def by_token(x: jax.Array) -> jax.Array:
    """Swaps (..., H, T, 1) and (..., T, H, 1)."""
    return jnp.swapaxes(x, -3, -2)


def normalized(
    spec: AttentionSpec, total: jax.Array, maximum: jax.Array, weight: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output and the statistics, from the sums of weighted values and of their weights."""
    is_empty = weight == 0
    weight = weight if spec.nan_if_empty else jnp.where(is_empty, 1, weight)
    out = (total / by_token(weight) * spec.dropout_scale).astype(spec.out_dtype)
    return out, finite(maximum), jnp.where(is_empty, jnp.inf, jnp.log(weight))


def finite(maximum: jax.Array) -> jax.Array:
    return jnp.where(maximum == -jnp.inf, 0, maximum)


def zeros(shape: Sequence[Any], dtype: Any, q: jax.Array) -> jax.Array:
    """The start of a loop's sum. Under `shard_map` it must vary as the sum will."""
    return varying_like(jnp.zeros(shape, dtype), q)


class Span(NamedTuple):
    """A tile's queries or keys. The last tile moves back to fit, and hides what it repeats."""

    start: Any
    size: Any
    first_new: Any

    @property
    def is_whole(self) -> bool:
        return isinstance(self.start, int)

    @property
    def positions(self) -> jax.Array:
        return self.start + lax.iota(jnp.int32, self.size)

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        if x.shape[axis] in (1, self.size):
            return x
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def added(self, total: jax.Array, term: jax.Array, axis: int) -> jax.Array:
        updated = self.of(total, axis) + term
        return lax.dynamic_update_slice_in_dim(total, updated, self.start, axis)


def _loop(length: Any, most: int, body: Callable[[Span, T], T], start: T) -> T:
    if not isinstance(length, int) or length <= most:
        return body(Span(0, length, 0), start)
    count = ceil_div(length, most)
    size = ceil_div(length, count)

    def step(i: jax.Array, carry: T) -> T:
        return body(Span(jnp.minimum(i * size, length - size), size, i * size), carry)

    return lax.fori_loop(jnp.int32(0), jnp.int32(count), step, start)


@dataclass(frozen=True)
class Tile:
    spec: AttentionSpec
    operands: Operands[jax.Array]
    rows: Span
    columns: Span

    def evaluate(self, name: str, *given: jax.Array) -> list[jax.Array]:
        """The results of one of the spec's programs."""
        program, counters = self.spec.programs[name].reading_in_place_of("index")
        arrays = list(given)
        for k, x in enumerate(self.operands.captured[name], GIVEN[name]):
            for axis, span in ((-2, self.rows), (-1, self.columns)):
                x = x if program.gathered.get(k) == axis else span.of(x, axis)
            arrays.append(x)
        arrays += (self._row if node.param == -2 else self._column for node in counters)
        return interpret(program, *arrays, self._row)  # which tells a constant program its rank

    @cached_property
    def is_new(self) -> jax.Array:
        is_new = jnp.ones((), bool)
        for span, positions in (self.rows, self._row), (self.columns, self._column):
            is_new = is_new if span.is_whole else is_new & (positions >= span.first_new)
        return is_new

    @cached_property
    def visible(self) -> jax.Array:
        visible = self.is_new
        if self.spec.is_causal:
            visible &= self._column <= self._row
        return visible & self.evaluate("mask")[0] if self.spec.mask else visible

    def unless_hidden(self, compute: Callable[[], T], otherwise: T, maximum: Any = None) -> T:
        """Skips a hidden tile, unless a filling counts beside the `maximum` of one of its rows."""
        is_whole = self.rows.is_whole and self.columns.is_whole
        if is_whole or not (self.spec.mask or self.spec.is_causal):
            return compute()
        counts = self.visible.any()
        if self.spec.filling and maximum is not None:
            counts |= (self.filling_weights(maximum) > 0).any()
        return lax.cond(counts, compute, lambda: otherwise)

    def filling_weights(self, maximum: jax.Array) -> jax.Array:
        return jnp.exp(self.evaluate("filling")[0] - maximum)

    def scaled_products(self) -> jax.Array:
        q, k = self.rows.of(self.operands.q, _TOKENS), self.columns.of(self.operands.k, _TOKENS)
        return products(self.spec, q, k) * self.spec.scale

    def scores(self, scaled: jax.Array) -> jax.Array:
        scores = self.evaluate("score", scaled, scaled)[0] if self.spec.score else scaled
        if not self.spec.filling:
            return jnp.where(self.visible, scores, -jnp.inf)
        (filling,) = self.evaluate("filling")
        return jnp.where(self.visible, scores, jnp.where(self.is_new, filling, -jnp.inf))

    def dropped(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.evaluate("dropout")[0], x, 0) if self.spec.dropout else x

    def cotangents(self, scaled: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The probabilities, and the cotangents of the scores."""
        assert self.operands.saved
        d_out, _, *statistics = self.operands.saved
        maximum, log_sum, delta = (self.rows.of(x, -2) for x in statistics)
        p = jnp.exp(self.scores(scaled) - maximum - log_sum)
        v = self.columns.of(self.operands.v, _TOKENS)
        d_p = self.dropped(products(self.spec, self.rows.of(d_out, _TOKENS), v))
        return p, jnp.where(self.visible, p * (d_p * self.spec.dropout_scale - delta), 0)

    @property
    def _row(self) -> jax.Array:
        return self.rows.positions.reshape(*[1] * (self.operands.q.ndim - 2), self.rows.size, 1)

    @property
    def _column(self) -> jax.Array:
        return self.columns.positions.reshape(*[1] * (self.operands.q.ndim - 1), self.columns.size)


def _tile_shape(queries: Any) -> tuple[int, int]:
    """The most queries and keys of a tile. On a GPU, each tile costs some twenty launches."""
    side = 256 if jax.default_backend() == "cpu" else 512
    return side, side * max(side // queries, 1) if isinstance(queries, int) else side


def may_weigh_hidden_keys(
    spec: AttentionSpec, operands: Sequence[jax.Array], maximum: jax.Array
) -> jax.Array:
    """Whether the filling has a weight beside any query's `maximum`, or that is NaN."""
    rows, first_key = Span(0, maximum.shape[-2], 0), Span(0, 1, 0)
    return (Tile(spec, spec.by_role(operands), rows, first_key).filling_weights(maximum) != 0).any()


def for_each_tile(
    spec: AttentionSpec, operands: Sequence[jax.Array], body: Callable[[Tile, T], T], start: T
) -> T:
    roles = spec.by_role(operands)
    m, n = roles.q.shape[_TOKENS], roles.k.shape[_TOKENS]
    tile_m, tile_n = _tile_shape(m)

    def band(rows: Span, carry: T) -> T:
        return _loop(n, tile_n, lambda c, x: body(Tile(spec, roles, rows, c), x), carry)

    return _loop(m, tile_m, band, start)


def forward(spec: AttentionSpec, shapes: Sequence[Any], *operands: jax.Array) -> list[jax.Array]:
    """The results of the "forward" pass, which have these shapes."""
    roles = spec.by_role(operands)
    wide = accumulate_type(roles.q.dtype.name)
    *lead, m, heads, width = shapes[0]
    tile_m, tile_n = _tile_shape(m)

    def step(rows: Span, columns: Span, carry: Any) -> Any:
        tile = Tile(spec, roles, rows, columns)
        total, maximum, weight = carry

        def updated() -> Any:
            scores = tile.scores(tile.scaled_products())
            highest = jnp.maximum(maximum, scores.max(-1, keepdims=True))
            p, fading = (jnp.exp(x - finite(highest)) for x in (scores, maximum))
            term = over_keys(spec, tile.dropped(p), columns.of(roles.v, _TOKENS))
            if columns.is_whole:
                return term, highest, p.sum(-1, keepdims=True)
            return (
                total * by_token(fading) + term,
                highest,
                weight * fading + p.sum(-1, keepdims=True),
            )

        return tile.unless_hidden(updated, carry, maximum)

    def band(rows: Span, results: list[jax.Array]) -> list[jax.Array]:
        weight = zeros((*lead, heads, rows.size, 1), wide, roles.q)
        start = zeros((*lead, rows.size, heads, width), wide, roles.q), weight - jnp.inf, weight
        every_row = rows._replace(first_new=0)
        sums = _loop(roles.k.shape[_TOKENS], tile_n, partial(step, every_row), start)
        parts = normalized(spec, *sums)
        return [
            lax.dynamic_update_slice_in_dim(y, part, rows.start, axis)
            for y, part, axis in zip(results, parts, (_TOKENS, -2, -2), strict=True)
        ]

    types = zip(shapes, (spec.out_dtype, wide, wide), strict=True)
    return _loop(m, tile_m, band, [zeros(*own, roles.q) for own in types])


def backward(spec: AttentionSpec, shapes: Sequence[Any], *operands: jax.Array) -> list[jax.Array]:
    """The results of the "backward" pass, which have these shapes."""
    roles = spec.by_role(operands)
    wide, groups = accumulate_type(roles.q.dtype.name), roles.k.shape[-2]
    assert roles.saved
    d_outs, maxima = roles.saved.d_out, roles.saved.maximum

    def step(tile: Tile, totals: list[jax.Array]) -> list[jax.Array]:
        spans = tile.rows, tile.columns, tile.columns
        empty = [jnp.zeros_like(span.of(y, _TOKENS)) for span, y in zip(spans, totals, strict=True)]

        def terms() -> list[jax.Array]:
            scaled = tile.scaled_products()
            p, d_scores = tile.cotangents(scaled)
            if spec.score:
                d_scores = jnp.where(tile.visible, tile.evaluate("score", scaled, d_scores)[1], 0)
            q, d_out = (tile.rows.of(x, _TOKENS) for x in (roles.q, d_outs))
            found = (
                over_keys(spec, d_scores, tile.columns.of(roles.k, _TOKENS)),
                _over_queries(spec, d_scores, q, groups),
                _over_queries(spec, tile.dropped(p), d_out, groups),
            )
            return [jnp.broadcast_to(y, zero.shape) for y, zero in zip(found, empty, strict=True)]

        added = tile.unless_hidden(terms, empty, tile.rows.of(maxima, -2))
        parts = zip(spans, totals, added, strict=True)
        return [span.added(total, term, _TOKENS) for span, total, term in parts]

    totals = for_each_tile(spec, operands, step, [zeros(shape, wide, roles.q) for shape in shapes])
    factors = spec.scale, spec.scale, spec.dropout_scale
    return [(y * factor).astype(spec.out_dtype) for y, factor in zip(totals, factors, strict=True)]
