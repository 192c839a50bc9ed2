"""The statistics of each row of `epilogue(x @ w)`, and their derivative.

A cotangent for each token arrives after the forward, so the backward computes the logits again. But
if the statistics only feed a sum whose coefficients are known, the forward makes its gradients
while it has each chunk at hand, and the backward only scales those.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._backend import Backend
from ck_jax._internals import zeros_like_aval
from ck_jax._ops.loss import passes
from ck_jax._ops.loss.passes import Coefficients
from ck_jax._ops.loss.products import Cotangents, Head, Statistics
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.shards import entries, reshape, resharded, varying_like, without
from ck_jax._rules.autodiff import Arrays, Derivative, differentiable, of_active
from ck_jax._rules.sharding import mesh_of


def prepared(
    head: Head,
    x: jax.Array,
    w: jax.Array,
    labels: jax.Array,
    leaves: Sequence[Any],
    scaling: Sequence[jax.Array] = (),
) -> tuple[Head, list[jax.Array]]:
    """Returns a call and its arguments, for leaves that are scalars or have the logits' rank.

    `scaling` holds the factors that follow a quantized `w` in the spec's order.
    """
    spec = head.spec
    x, w = placed(x, w, spec.transpose_b)
    of_classes = entries(jax.typeof(w))[0 if spec.transpose_b else 1]
    by_token = [any(size != 1 for size in jnp.shape(leaf)[:-1]) for leaf in leaves]
    place = partial(resharded, mesh=mesh_of([jax.typeof(x), jax.typeof(w)]))

    def laid_out(leaf: jax.Array, has_tokens: bool) -> jax.Array:
        width = leaf.shape[-1] if leaf.ndim else 1
        along = [*entries(jax.typeof(x))[:-1] * has_tokens, of_classes if width != 1 else None]
        if not has_tokens:
            return place(reshape(leaf, (width,)), along)
        spanned = [None if n == 1 else entry for n, entry in zip(leaf.shape, along, strict=True)]
        return place(jnp.broadcast_to(place(leaf, spanned), (*x.shape[:-1], width)), along)

    # A leaf's gradient is added up in the accumulate type.
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    leaves = [y.astype(spec.accumulate) if is_float(y.dtype) else y for y in leaves]
    head = replace(head, by_token=(True, False, True, *by_token, *[False] * len(scaling)))
    return head, [x, w, labels, *map(laid_out, leaves, by_token), *scaling]


def placed(x: jax.Array, w: jax.Array, is_transposed: bool) -> tuple[jax.Array, jax.Array]:
    """Returns both with whole rows of the contracted axis, and no mesh axis in common."""
    of_tokens = entries(jax.typeof(x))[:-1]
    of_classes = entries(jax.typeof(w))[0 if is_transposed else 1]
    for entry in of_tokens:
        of_classes = without(of_classes, entry)
    along = [None, of_classes][:: -1 if is_transposed else 1]
    return resharded(x, [*of_tokens, None]), resharded(w, along)


def per_token(head: Head, args: Arrays) -> Statistics:
    """Returns the statistics, whose step takes four products."""

    def linearize(args: Arrays, active: Sequence[bool]) -> tuple[Arrays, Arrays, Derivative]:
        rows = passes.forward(head, args)
        return rows, [*args, *rows], _Derivative(head, tuple(active))

    op = differentiable(lambda *args: passes.forward(head, args), linearize)
    return Statistics(*op(*_varying_alike(args)))


def for_a_sum(
    head: Head, args: Arrays, coefficients: Coefficients
) -> tuple[Statistics, Statistics, jax.Array]:
    """Returns the statistics, the same as constants, and a zero that has a sum's derivative.

    Make the sum with these `coefficients` of the constants, and add the zero. A step then takes
    three products, unless a cotangent reaches the statistics too. `stop_gradient` could not make
    those constants, since it would also hide them from a second derivative.
    """
    count = len(args)
    given, tree = jax.tree.flatten(coefficients)

    def results(rows: Statistics, given: Arrays) -> list[jax.Array]:
        # It reads all that its tangent does, so that `vmap` maps both or neither.
        return [*rows, *rows, jnp.where(False, sum([*rows, *given]), 0).sum()]

    def linearize(arrays: Arrays, active: Sequence[bool]) -> tuple[Arrays, Arrays, Derivative]:
        args, own = arrays[:count], jax.tree.unflatten(tree, arrays[count:])
        if any(active[:count]):
            rows, gradients = passes.forward_and_backward(head, args, active[:count], own)
        else:
            rows, gradients = passes.forward(head, args), []
        cotangents, kinds = jax.tree.flatten(own.cotangents(rows))
        residuals = [*args, *rows, *cotangents, *jax.tree.leaves(gradients)]
        return results(rows, arrays[count:]), residuals, _Derivative(head, tuple(active), kinds)

    def forward(*arrays: jax.Array) -> Arrays:
        return results(passes.forward(head, arrays[:count]), arrays[count:])

    *rows, zero = differentiable(forward, linearize)(*_varying_alike([*args, *given]))
    return Statistics(*rows[:4]), Statistics(*rows[4:]), zero


def _sum(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    return b if a is None else a if b is None else a + b


def _varying_alike(arrays: Arrays) -> list[jax.Array]:
    """Under `shard_map`, JAX then adds up the gradient of a shared array, and does so once."""
    return [reduce(varying_like, arrays, x) for x in arrays]


@dataclass(frozen=True, eq=False, repr=False)
class _Derivative(Derivative):
    """Its residuals are the arguments and the statistics.

    For a sum, the statistics' cotangents and the arguments' gradients follow.
    """

    head: Head
    active: tuple[bool, ...]  # for a sum, of the coefficients too, which contribute nothing
    kinds: Any = None  # for a sum, the structure of its `Cotangents`
    mapped: tuple[Sequence[bool], ...] = ()  # for each `vmap` from the outermost, which inputs

    def reached_from(self, marked: Sequence[bool]) -> Sequence[bool]:
        moves = any(marked) and any(self._active_arguments)
        rows = [False, moves, moves, moves and self.head.has_mean]
        return rows if self.kinds is None else [*rows, *[False] * len(rows), moves]

    def batched(self, axis: Any, has_axis: Sequence[bool]) -> Derivative:
        return replace(self, mapped=(has_axis, *self.mapped))

    def push(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        if self.mapped:
            inner, has_axis = replace(self, mapped=self.mapped[1:]), self.mapped[0]
            arrays, count = [*residuals, *tangents], len(residuals)
            push = of_active(lambda *xs: inner.push(xs[:count], xs[count:]), arrays, has_axis)
            axes = [0 if has else None for has in self.reached_from(has_axis)]
            return jax.vmap(push, out_axes=axes)(*itertools.compress(arrays, has_axis))
        args, rows, cotangents, _ = self._parts(residuals)
        head, active = replace(self.head, backend=Backend("xla")), self._active_arguments
        forward = of_active(lambda *xs: passes.forward(head, xs), args, active)
        primals = [*itertools.compress(args, active)]
        pushed = jax.jvp(forward, primals, list(tangents[: len(primals)]))[1]
        zero = zeros_like_aval(jax.typeof(rows.peak))
        of_rows = [zero, pushed.log_sum, pushed.chosen, pushed.mean if head.has_mean else zero]
        if cotangents is None:
            return of_rows
        pairs = zip(cotangents, pushed[1:], strict=True)
        terms = (jnp.where(c == 0, 0, c * t).sum() for c, t in pairs if c is not None)
        return [*of_rows, *[zero] * len(rows), jnp.asarray(sum(terms))]

    def pull(self, residuals: Arrays, cotangents: Sequence[Any]) -> Arrays:
        args, _, own, early = self._parts(residuals)
        if own is not None and not self.mapped and all(c is None for c in cotangents[:-1]):
            gradients = [cotangents[-1] * g for g in early]
        else:
            gradients = self._computed_again(residuals, cotangents)
        wanted = itertools.compress(args, self.active)
        rounded = [g.astype(x.dtype) for g, x in zip(gradients, wanted, strict=True)]
        return [*rounded, *[None] * (sum(self.active) - len(rounded))]  # type: ignore[list-item]

    def _computed_again(self, residuals: Arrays, cotangents: Sequence[Any]) -> list[jax.Array]:
        """Under `vmap`, gradients from the forward would be one for each member, and go unused."""
        depth, count = len(self.mapped), len(residuals)
        # For each input, the axes of those `vmap`s that do not map it.
        lacking = [
            [axis for axis, has_axis in enumerate(self.mapped) if not has_axis[k]]
            for k in range(count + sum(self.active))
        ]
        args, rows, own, _ = self._parts([*map(lax.expand_dims, residuals, lacking)])
        given = Cotangents(*cotangents[1:4])
        if own is not None and cotangents[-1] is not None:
            scale = lax.expand_dims(cotangents[-1], range(depth, rows.peak.ndim))
            given = Cotangents(*map(_sum, given, jax.tree.map(lambda c: c * scale, own)))
        by_token = [*itertools.compress(self.head.by_token, self.active)]
        inputs = [
            *zip(self.head.by_token, lacking, strict=False),
            *zip(by_token, lacking[count:], strict=False),
        ]
        # Members that share the weights are only more tokens.
        joins = all(has_tokens or len(axes) == depth for has_tokens, axes in inputs)
        members = jax.typeof(jax.tree.leaves(given)[0])

        def of_all(x: jax.Array) -> jax.Array:
            along = [*entries(members)[:depth], *entries(jax.typeof(x))[depth:]]
            spread = jnp.broadcast_to(x, (*members.shape[:depth], *x.shape[depth:]))
            return resharded(spread, along, members.sharding.mesh)

        def backward(args: Arrays, rows: Statistics, given: Cotangents) -> list[jax.Array]:
            active = self._active_arguments
            return jax.tree.leaves(passes.backward(self.head, args, active, rows, given))

        for _ in range(0 if joins else depth):
            backward = jax.vmap(backward)
        pairs = zip(args, self.head.by_token, strict=True)
        args = [of_all(x) if has or not joins else lax.squeeze(x, range(depth)) for x, has in pairs]
        gradients = backward(args, *jax.tree.map(of_all, (rows, given)))
        triples = zip(gradients, by_token, lacking[count:], strict=False)
        return [g.sum(axes) if has or not joins else g for g, has, axes in triples]

    @property
    def _active_arguments(self) -> Sequence[bool]:
        return self.active[: len(self.head.by_token)]

    def _parts(self, residuals: Arrays) -> tuple[Arrays, Statistics, Cotangents | None, Arrays]:
        rest = iter(residuals)
        args = [next(rest) for _ in self.head.by_token]
        rows = Statistics(*(next(rest) for _ in Statistics._fields))
        if self.kinds is None:
            return args, rows, None, []
        return (
            args,
            rows,
            self.kinds.unflatten(itertools.islice(rest, self.kinds.num_leaves)),
            [*rest],
        )
