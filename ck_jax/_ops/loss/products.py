"""One chunk's kernels: the product with each row's statistics, and the gradients' products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._backend import Backend
from ck_jax._engine import anchors, fused, placement, plain
from ck_jax._engine.contract import contract, input_gradient_spec
from ck_jax._ops.loss.pointwise import Pointwise, spread_like
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._programs.markers import with_tangent_of
from ck_jax._programs.reducers import finite_or_zero
from ck_jax._programs.shards import entries
from ck_jax._programs.space import Space
from ck_jax._programs.trace import trace


class Statistics(NamedTuple):
    """Describes each row of logits. Its log-sum-exp is `peak + log_sum`."""

    peak: jax.Array  # the maximum, which counts as a constant
    log_sum: jax.Array  # of the exponentials about the peak, or about 0 if that is not finite
    chosen: jax.Array  # the logit of the label, or 0 if there is no such class
    mean: jax.Array  # of the logits, less that same peak or 0. It is 0 if it was not asked for

    @property
    def log_sum_exp(self) -> jax.Array:
        return finite_or_zero(self.peak) + self.log_sum


class Cotangents(NamedTuple):
    """Those of the statistics. None stands for zeros."""

    log_sum: jax.Array | None
    chosen: jax.Array | None
    mean: jax.Array | None


def statistics_of(logits: jax.Array, labels: jax.Array) -> Statistics:
    """Returns all statistics but the mean. This is the first product's epilogue."""
    peak = lax.stop_gradient(logits.max(-1, initial=-jnp.inf))
    log_sum = jnp.log(jnp.exp(logits - finite_or_zero(peak)[..., None]).sum(-1))
    return Statistics(peak, log_sum, at_labels(logits, labels), jnp.zeros_like(peak))


def below_peak(logits: jax.Array, peak: jax.Array) -> jax.Array:
    """Returns the logits less their row's maximum, if that is finite."""
    return at_most(logits, peak) - finite_or_zero(peak)[..., None]


def at_labels(x: jax.Array, labels: jax.Array) -> jax.Array:
    """Picks by a sum, which a tile can take and devices can add."""
    return jnp.where(is_label(x, labels), x, 0).sum(-1)


def at_most(logits: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns the logits, which lie within their rows' `bounds`, rounded as those were.

    A compiler would fuse their last product into the subtraction that follows. That leaves a huge
    logit its rounding error, whose exponential overflows.
    """
    return with_tangent_of(jnp.minimum(logits, bounds[..., None]), logits)


def is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return _classes(logits) == spread_like(labels[..., None], logits)


def _classes(logits: jax.Array) -> jax.Array:
    return spread_like(lax.iota(jnp.int32, logits.shape[-1]), logits)


@dataclass(frozen=True, eq=False)
class Head:
    """All that is static about a call, whose arguments are x, w, the labels and the leaves.

    Any scales, zero points and group index of `w` come last.
    """

    spec: GemmSpec
    backward: GemmSpec  # the same, with the type that the gradients' products multiply in
    epilogue: Pointwise
    has_mean: bool
    backend: Backend
    by_token: tuple[bool, ...] = ()  # for each argument, whether it leads with the token axes


@dataclass(frozen=True)
class Chunk:
    """The arguments for some tokens, all of one rank but the labels."""

    head: Head
    classes: Any  # the vocabulary, beyond which `w` and the leaves are padding
    x: jax.Array
    w: jax.Array
    labels: jax.Array
    leaves: Sequence[jax.Array]
    scaling: Sequence[jax.Array] = ()
    is_first: jax.Array | None = None  # if given and true, the weights' total holds no values yet

    def run(self, fn: Callable[[], Any]) -> Any:
        """Returns the results of `fn`, with its products fused."""
        backend = self.head.backend
        return fn() if backend.name == "xla" else fused.run_backward(trace(fn), backend)

    def product(self) -> jax.Array:
        spec = self.head.spec
        sharding = self._sharding(entries(jax.typeof(self.w))[-2 if spec.transpose_b else -1])
        multiply = plain.accumulators if self.head.backend.name == "xla" else contract
        return multiply(spec, [self.x, self.w, *self.scaling], sharding)[0]

    def logits(self, product: jax.Array, *leaves: jax.Array) -> jax.Array:
        return self.without_padding(self.head.epilogue(product, *leaves), -jnp.inf)

    def without_padding(self, x: jax.Array, filling: float) -> jax.Array:
        return (
            x if x.shape[-1] == self.classes else jnp.where(_classes(x) < self.classes, x, filling)
        )

    def mean(self, x: jax.Array) -> jax.Array:
        """Divides first, since a sum of logits that are masked by a huge number would overflow."""
        return self.without_padding(x * (1 / self.classes), 0).sum(-1)

    def statistics(self, stores: bool = False) -> tuple[Statistics, jax.Array | None]:
        """Returns the statistics, and the product's accumulators if it `stores` them.

        No tile knows its row's peak, so the mean has the rounding errors of a sum about 0.
        """

        def reduced() -> Any:
            logits = self.logits(product := self.product(), *self.leaves)
            mean = self.mean(logits) if self.head.has_mean else None
            return statistics_of(logits, self.labels), mean, product if stores else None

        rows, mean, stored = self.run(reduced)
        if mean is not None:
            rows = rows._replace(mean=mean - finite_or_zero(rows.peak))
        return rows, stored

    def mean_about(self, peak: jax.Array) -> jax.Array:
        """Returns the statistics' mean from one more product, as exact as the logits are."""
        return self.run(
            lambda: self.mean(below_peak(self.logits(self.product(), *self.leaves), peak))
        )

    def gradients(
        self,
        rows: Statistics,
        cotangents: Cotangents,
        sums: Sequence[jax.Array | None],
        active: Sequence[bool],
        stored: jax.Array | None = None,
    ) -> list[jax.Array | None]:
        """Returns the gradient of each `active` argument, added to its entry of `sums` if any.

        The logits' cotangent comes from a rows kernel on the `stored` accumulators, or else from
        the epilogue of the same product, run again.
        """
        peak, scale = finite_or_zero(rows.peak)[..., None], cotangents.log_sum
        if scale is not None:  # a token that does not count may have a row of -inf
            scale = (scale * jnp.exp(-jnp.where(rows.log_sum == -jnp.inf, 0, rows.log_sum)))[
                ..., None
            ]

        def backward() -> list[jax.Array | None]:
            if stored is None:
                product = self.product()
            else:
                (product,) = anchors.rows([stored], Space(stored.shape, sums=True))
            logits, pull = jax.vjp(self.logits, product, *self.leaves)
            terms = [] if scale is None else [jnp.exp(at_most(logits, rows.peak) - peak) * scale]
            if cotangents.chosen is not None:
                chosen = spread_like(cotangents.chosen[..., None], logits)
                terms.append(jnp.where(is_label(logits, self.labels), chosen, 0))
            if cotangents.mean is not None:
                terms.append(spread_like(cotangents.mean[..., None] / self.classes, logits))
            cotangent, *of_leaves = pull(sum(terms[1:], terms[0]))
            return [
                self.x_gradient(cotangent) if active[0] else None,
                self.w_gradient(self.x, cotangent, sums[1]) if active[1] else None,
                None,
                *(
                    g if is_active else None
                    for g, is_active in zip(of_leaves, active[3:], strict=True)
                ),
            ]

        gradients = self.run(backward)
        pairs = zip(gradients[3:], sums[3:], strict=True)
        return [*gradients[:3], *(g if total is None else total + g for g, total in pairs)]

    def x_gradient(self, cotangent: jax.Array) -> jax.Array:
        factors = [cotangent, self.w, *self.scaling]
        spec = input_gradient_spec(self.head.backward, factors)
        return contract(spec, factors, self._sharding(None), plain.Sides(a=True))[0]

    def w_gradient(self, x: jax.Array, cotangent: jax.Array, total: Any, scale: Any = None) -> Any:
        """Returns `total`, with these rows' share added in place."""
        spec, aval = (
            replace(self.head.backward, transpose_a=True, transpose_b=False),
            jax.typeof(total),
        )
        order = -1 if self.head.spec.transpose_b else 1
        sharding = placement.explicit_sharding(aval.sharding.mesh, entries(aval))
        total = anchors.overwritable(total)
        total = total if self.is_first is None else jnp.where(self.is_first, 0, total)
        sides = plain.Sides(*(False, True)[::order])
        (share,) = contract(spec, [x, cotangent][::order], sharding, sides)
        return total + (share if scale is None else share * scale)

    def _sharding(self, of_columns: Any) -> Any:
        aval = jax.typeof(self.x)
        return placement.explicit_sharding(aval.sharding.mesh, [*entries(aval)[:-1], of_columns])
