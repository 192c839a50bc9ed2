"""Gives a call of attention its derivative.

Reverse mode runs the backward passes. Forward mode, and the derivatives of a backward, are JAX's
own, taken of `Call.whole`, which stores the scores.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax._ops.attention import captured, float16, plain
from ck_jax._ops.attention.call import Call
from ck_jax._ops.attention.operation import Attention
from ck_jax._ops.attention.programs import fused
from ck_jax._plan.attention.spec import GIVEN, AttentionSpec, Saved
from ck_jax._programs.dtypes import accumulate_type
from ck_jax._programs.function import free_values
from ck_jax._programs.region import NoKernelError
from ck_jax._programs.shards import sharded_like
from ck_jax._rules.autodiff import Arrays, Derivative, Mapped, differentiable, of_active
from ck_jax._rules.checkpoint import DotOperand, as_product


def results_of(call: Call, *args: jax.Array) -> Arrays:
    """The call's results, which JAX can differentiate."""
    q, k, v = args[:3]
    if 0 in (*q.shape, *v.shape):
        return call.whole(*args)
    try:
        _ = call.programs
    except NoKernelError as error:
        call.backend.fall_back(f"attention: the scores are stored whole, since {error}")
        return call.whole(*args)

    def linearize(args: Arrays, active: Sequence[bool]) -> tuple[Arrays, Arrays, Derivative]:
        results = results_of(call, *args)
        return results, [*args, *results], _Derivative(call, tuple(active))

    # A checkpoint policy that would save p @ v saves all that the backward needs.
    (batch, m, heads, _), (_, n, _, width) = q.shape, v.shape
    dot = (
        DotOperand((batch, heads, m, n), q.dtype, (3,), (0, 1)),
        DotOperand((batch, heads, n, width), v.dtype, (2,), (0, 1)),
    )
    return [as_product(y, dot, [q, k], [v]) for y in differentiable(call.forward, linearize)(*args)]


@dataclass(frozen=True, eq=False, repr=False)
class _Derivative(Derivative):
    """Its residuals are the call's arguments, and then its three results."""

    call: Call
    active: tuple[bool, ...]

    def push(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        args = residuals[:-3]
        primals = tuple(itertools.compress(args, self.active))
        return jax.jvp(of_active(self.call.whole, args, self.active), primals, tuple(tangents))[1]

    def pull(self, residuals: Arrays, cotangents: Sequence[jax.Array | None]) -> Arrays:
        args, results = residuals[:-3], residuals[-3:]
        spec = replace(self.call.spec, kind="backward", has_d_logsumexp=cotangents[2] is not None)

        @jax.custom_jvp
        def backward(args: Arrays, results: Arrays, cotangents: Arrays) -> Arrays:
            try:
                return self._backward(spec, args, results, cotangents)
            except NoKernelError as error:
                self.call.backend.note(f"attention: the backward stores the scores, since {error}")
                return self._whole_backward(args, cotangents)

        @backward.defjvp
        def _(primals: Any, tangents: Any) -> Any:
            # The results follow from the arguments, so the arguments' tangents account for theirs.
            return jax.jvp(self._whole_backward, primals[::2], tangents[::2])

        pairs = zip(cotangents[::2], results[::2], strict=True)
        return backward(args, results, [jnp.zeros_like(y) if c is None else c for c, y in pairs])

    def reached_from(self, marked: Sequence[bool]) -> Sequence[bool]:
        return [any(marked)] * 3

    def batched(self, axis: Any, has_axis: Sequence[bool]) -> Derivative:
        return Mapped(self, tuple(has_axis))

    def _whole_backward(self, args: Arrays, cotangents: Arrays) -> Arrays:
        whole = of_active(lambda *xs: self.call.whole(*xs)[::2], args, self.active)
        return list(jax.vjp(whole, *itertools.compress(args, self.active))[1](list(cotangents)))

    def _backward(
        self, spec: AttentionSpec, args: Arrays, results: Arrays, cotangents: Arrays
    ) -> Arrays:
        """The active arguments' cotangents, from those of the output and the log-sum-exp."""
        (q, k, v, *leaves), (out, maximum, log_sum), (d_out, d_lse) = args, results, cotangents
        wide, unit = accumulate_type(q.dtype.name), None
        if q.dtype == jnp.float16:
            of_groups = float16.cotangent_unit(d_out, d_lse, v)
            unit = plain.by_token(float16.for_heads(of_groups, q.shape[2]))
            d_out, d_lse = d_out.astype(wide) / plain.by_token(unit), d_lse / unit
        d_out = d_out.astype(q.dtype)
        delta = plain.by_token((d_out.astype(wide) * out.astype(wide)).sum(-1, keepdims=True))
        if spec.nan_if_empty:  # then so are that row's probabilities
            log_sum = jnp.where(log_sum == jnp.inf, jnp.nan, log_sum)
        spec = replace(spec, out_dtype=q.dtype.name if unit is None else wide, nan_if_empty=False)
        first = [q, k, v, *Saved(d_out, out, maximum, log_sum, delta - d_lse)]
        passes = _Passes(self.call, spec, first, leaves, unit)

        of_leaves, own = passes.of_leaves(self.active[3:]), passes.of_inputs()
        if unit is not None:
            own = [(y * float16.for_heads(of_groups, y.shape[2])).astype(q.dtype) for y in own]
        return [*itertools.compress(map(sharded_like, own, args), self.active), *of_leaves]


@dataclass(frozen=True, eq=False)
class _Passes:
    call: Call
    spec: AttentionSpec
    first: Arrays  # q, k, v and `Saved`
    leaves: Arrays
    unit: jax.Array | None  # by which the cotangents have been divided, for each head

    def of_inputs(self) -> Arrays:
        """The cotangents of q, k and v, divided by `unit`."""
        if "score" not in self.call.names:
            return self.run(Attention(self.spec), [])
        function = self.call.part("score")

        def pulled(scaled: jax.Array, cotangent: jax.Array, unit: Any, *leaves: Any) -> Arrays:
            # A `custom_vjp` need not be linear, so it must see the true cotangent.
            scores, pull = jax.vjp(lambda x: function.arrays(x, *leaves)[0], scaled)
            return [scores, pull(cotangent * unit)[0] * (1 / unit)]

        others = list(self.leaves) if self.unit is None else [self.unit, *self.leaves]
        fn = pulled if self.unit is not None else lambda x, g, *leaves: pulled(x, g, 1, *leaves)
        score = fused(fn, function.inputs[0].aval, GIVEN["score"], others)
        return self.run(Attention(replace(self.spec, score=score.program)), score.operands(*others))

    def of_leaves(self, active: Sequence[bool]) -> Arrays:
        """The cotangents of the `active` leaves. Those that only the mask reads get zeros."""
        found: Iterator[jax.Array] = iter(())
        reaches = [False] * len(active)
        if "score" in self.call.names:
            score = self.call.part("score")
            read = free_values(score.steps, score.outputs)
            reaches = [has and x in read for has, x in zip(active, score.inputs[1:], strict=True)]
        if any(reaches):
            found = iter(captured.gradients(score, self.leaves, reaches, self))
        pairs = itertools.compress(zip(self.leaves, reaches, strict=True), active)
        return [next(found) if has else jnp.zeros_like(x) for x, has in pairs]

    def run(self, operation: Attention, operands: Arrays) -> Arrays:
        return self.call.run(operation, [*self.first, *operands], self.leaves)
