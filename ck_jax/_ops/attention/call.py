"""One call of attention: its passes, and the derivative that joins them.

Reverse mode runs kernels. Forward mode, and the derivatives of a backward, are JAX's own, taken of
`whole`, which stores the scores.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._backend import Backend
from ck_jax._fusion.dtypes import accumulate_type
from ck_jax._fusion.program import Program
from ck_jax._fusion.region import NoKernelError
from ck_jax._fusion.trace import Function, free_values, needed
from ck_jax._ops.attention import captured, plain
from ck_jax._ops.attention.operation import Attention, TableGradient
from ck_jax._ops.attention.programs import Fused, fused
from ck_jax._plan.attention.spec import GIVEN, AttentionSpec, Saved
from ck_jax._rules.autodiff import Arrays, Derivative, Mapped, differentiable, of_active
from ck_jax._rules.checkpoint import DotOperand, as_product
from ck_jax._rules.primitives import bind


@dataclass(frozen=True, eq=False)
class Call:
    """All of a call but its arrays, which are q, k, v and the leaves of `function`.

    The results are the output and the two statistics of `Saved`. The second has the derivative of
    the log-sum-exp, and the first has none.
    """

    spec: AttentionSpec  # of the forward, with no programs
    function: Function  # from the scaled products and the leaves to a result for each of `names`
    names: tuple[str, ...]  # some of "score", "mask" and "dropout"
    backend: Backend

    def __call__(self, *args: jax.Array) -> Arrays:
        if any(x.size == 0 for x in args[:3]):
            return self.whole(*args)
        try:
            _ = self._programs
        except NoKernelError as error:
            self.backend.fall_back(f"attention: the scores are stored whole, since {error}")
            return self.whole(*args)
        results = differentiable(self._forward, self._linearize)(*args)
        # A checkpoint policy that would save p @ v saves all that the backward needs.
        q, k, v = args[:3]
        (batch, m, heads, _), (_, n, _, width) = q.shape, v.shape
        dot = (
            DotOperand((batch, heads, m, n), q.dtype, (3,), (0, 1)),
            DotOperand((batch, heads, n, width), v.dtype, (2,), (0, 1)),
        )
        return [as_product(y, dot, [q, k], [v]) for y in results]

    def whole(self, q: jax.Array, k: jax.Array, v: jax.Array, *leaves: jax.Array) -> Arrays:
        """The results, from all the scores at once. JAX can differentiate this."""
        spec = self.spec
        scaled = plain.products(spec, q, k) * spec.scale
        parts = dict(zip(self.names, self.function.arrays(scaled, *leaves), strict=True))
        scores = parts.get("score", scaled)
        if spec.is_causal:
            scores = jnp.where(jnp.tri(*scaled.shape[-2:], dtype=bool), scores, -jnp.inf)
        if "mask" in parts:
            scores = jnp.where(parts["mask"], scores, -jnp.inf)
        maximum = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
        p = jnp.exp(scores - plain.finite(maximum))
        kept = jnp.where(parts["dropout"], p, 0) if "dropout" in parts else p
        total = plain.over_keys(spec, kept, v)
        out, *statistics = plain.normalized(total, maximum, p.sum(-1, keepdims=True))
        return [(out * spec.dropout_scale).astype(spec.out_dtype), *statistics]

    def _part(self, name: str) -> Function:
        output = self.function.outputs[self.names.index(name)]
        return Function(self.function.inputs, needed(self.function.steps, [output]), [output])

    def _fused(self, fn: Any, name: str) -> Fused:
        scaled, *leaves = (value.aval for value in self.function.inputs)
        return fused(fn, scaled, GIVEN[name], leaves)

    @cached_property
    def _programs(self) -> dict[str, Fused]:
        def of(name: str, *args: jax.Array) -> Arrays:
            scaled = args[0] if name == "score" else None
            return self._part(name).arrays(scaled, *args[GIVEN[name] :])

        return {name: self._fused(partial(of, name), name) for name in self.names}

    def _with_filters(self, spec: AttentionSpec, leaves: Arrays) -> tuple[AttentionSpec, Arrays]:
        """Adds the programs of the mask and of dropout, and returns their operands too."""
        filters = {name: own for name, own in self._programs.items() if name != "score"}
        programs: dict[str, Any] = {name: own.program for name, own in filters.items()}
        return replace(spec, **programs), [x for f in filters.values() for x in f.operands(*leaves)]

    def _run(
        self, spec: AttentionSpec, first: Arrays, score: Fused | None, leaves: Arrays
    ) -> Arrays:
        spec, rest = self._with_filters(replace(spec, score=score and score.program), leaves)
        operands = *first, *(score.operands(*leaves) if score else ()), *rest
        return bind(Attention(spec), *operands, backend=self.backend)

    def _forward(self, *args: jax.Array) -> Arrays:
        return self._run(self.spec, args[:3], self._programs.get("score"), args[3:])

    def _linearize(self, args: Arrays, active: Sequence[bool]) -> tuple[Arrays, Arrays, Derivative]:
        results = self(*args)
        return results, [*args, *results], _Derivative(self, tuple(active))

    def backward(
        self, active: Sequence[bool], args: Arrays, results: Arrays, cotangents: Arrays
    ) -> Arrays:
        """The `active` arguments' cotangents, from those of the output and the log-sum-exp."""
        (q, k, v, *leaves), (out, maximum, log_sum), (d_out, d_lse) = args, results, cotangents
        d_out, wide = d_out.astype(q.dtype), accumulate_type(q.dtype.name)
        delta = plain.by_token((d_out.astype(wide) * out.astype(wide)).sum(-1, keepdims=True))
        first = q, k, v, *Saved(d_out, maximum, log_sum, delta - d_lse)
        spec = replace(self.spec, kind="backward", out_dtype=q.dtype.name)
        try:
            score = self._fused(self._pull_score, "score") if "score" in self.names else None
            of_leaves = self._of_leaves(spec, first, leaves, active[3:]) if any(active[3:]) else []
        except NoKernelError as error:
            self.backend.note(f"attention: the backward stores the scores whole, since {error}")
            return self.whole_backward(active, args, cotangents)
        own = map(captured.conformed, self._run(spec, first, score, leaves), args)
        return [*itertools.compress(own, active), *of_leaves]

    def whole_backward(self, active: Sequence[bool], args: Arrays, cotangents: Arrays) -> Arrays:
        moving = of_active(lambda *xs: self.whole(*xs)[::2], args, active)
        return list(jax.vjp(moving, *itertools.compress(args, active))[1](list(cotangents)))

    def _pull_score(self, scaled: jax.Array, cotangent: jax.Array, *leaves: jax.Array) -> Arrays:
        score, pull = jax.vjp(lambda x: self._part("score").arrays(x, *leaves)[0], scaled)
        return [score, *pull(cotangent)]

    def _of_leaves(
        self, spec: AttentionSpec, first: Arrays, leaves: Arrays, active: Sequence[bool]
    ) -> Arrays:
        score = self._part("score") if "score" in self.names else None
        read = free_values(score.steps, score.outputs) if score else []
        reaches = [
            has and x in read for has, x in zip(active, self.function.inputs[1:], strict=True)
        ]
        spec, rest = self._with_filters(replace(spec, kind="captured"), leaves)

        def run(program: Program, operands: Arrays, table: tuple[Any, int] | None) -> Arrays:
            own = replace(spec, score=program)
            operation = TableGradient(own, *table) if table else Attention(own)
            backend = replace(self.backend, is_lenient=True) if table else self.backend
            return bind(operation, *first, *operands, *rest, backend=backend)

        varying = partial(varying_like, other=first[0])
        found = iter(
            captured.gradients(score, leaves, reaches, run, varying)
            if score and any(reaches)
            else ()
        )
        pairs = itertools.compress(zip(leaves, reaches, strict=True), active)
        return [next(found) if has else jnp.zeros_like(x) for x, has in pairs]


def varying_like(x: jax.Array, other: Any) -> jax.Array:
    """`x`, typed as varying over all the Manual mesh axes over which `other` does."""
    own, theirs = (jax.typeof(y).manual_axis_type.varying for y in (x, other))
    return lax.pcast(x, tuple(sorted(theirs - own)), to="varying") if theirs - own else x


@dataclass(frozen=True, eq=False, repr=False)
class _Derivative(Derivative):
    """Its residuals are the call's arguments, and then its three results."""

    call: Call
    active: tuple[bool, ...]

    def push(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        args = residuals[:-3]
        moving = tuple(itertools.compress(args, self.active))
        return jax.jvp(of_active(self.call.whole, args, self.active), moving, tuple(tangents))[1]

    def pull(self, residuals: Arrays, cotangents: Sequence[jax.Array | None]) -> Arrays:
        call, active, args, results = self.call, self.active, residuals[:-3], residuals[-3:]

        @jax.custom_jvp
        def backward(args: Arrays, results: Arrays, cotangents: Arrays) -> Arrays:
            return call.backward(active, args, results, cotangents)

        @backward.defjvp
        def _(primals: Any, tangents: Any) -> Any:
            # The results follow from the arguments, so the arguments' tangents account for theirs.
            return jax.jvp(partial(call.whole_backward, active), primals[::2], tangents[::2])

        pairs = zip(cotangents[::2], results[::2], strict=True)
        return backward(args, results, [jnp.zeros_like(y) if c is None else c for c, y in pairs])

    def reached_from(self, marked: Sequence[bool]) -> Sequence[bool]:
        return [any(marked)] * 3

    def batched(self, axis: Any, has_axis: Sequence[bool]) -> Derivative:
        return Mapped(self, tuple(has_axis))
