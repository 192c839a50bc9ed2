"""One call of attention: its functions, their programs, and the passes that run them."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._backend import Backend
from ck_jax._ops.attention import plain
from ck_jax._ops.attention.operation import Attention
from ck_jax._ops.attention.programs import Fused, fused
from ck_jax._plan.attention.spec import GIVEN, AttentionSpec
from ck_jax._programs.function import Function, needed
from ck_jax._rules.autodiff import Arrays
from ck_jax._rules.primitives import bind


@dataclass(frozen=True, eq=False)
class Call:
    """All of a call but its arrays, which are q, k, v and the leaves of `function`.

    The results are the output and the two statistics of `Saved`. The second has the derivative of
    the log-sum-exp, and the first has none.
    """

    spec: AttentionSpec  # of the forward, with no programs
    function: Function  # from the scaled products and the leaves to a result for each of `names`
    names: tuple[str, ...]  # some of "score", "mask", "dropout" and "filling"
    backend: Backend

    def part(self, name: str) -> Function:
        """`function`, with only that result."""
        output = self.function.outputs[self.names.index(name)]
        return Function(self.function.inputs, needed(self.function.steps, [output]), [output])

    @cached_property
    def programs(self) -> dict[str, Fused]:
        """Those of the forward. Raises `NoKernelError` if a function does not fuse."""
        scaled, *leaves = (value.aval for value in self.function.inputs)

        def result(name: str, *args: jax.Array) -> Arrays:
            return self.part(name).arrays(args[0] if GIVEN[name] else None, *args[GIVEN[name] :])

        return {x: fused(partial(result, x), scaled, GIVEN[x], leaves) for x in self.names}

    def run(self, operation: Attention, operands: Arrays, leaves: Arrays) -> Arrays:
        """Runs a pass. It is given the score function. The others are the same in each."""
        filters = {name: own for name, own in self.programs.items() if name != "score"}
        programs: dict[str, Any] = {name: own.program for name, own in filters.items()}
        operation = replace(operation, spec=replace(operation.spec, **programs))
        rest = [x for own in filters.values() for x in own.operands(*leaves)]
        backend = self.backend if operation.has_kernels else replace(self.backend, is_lenient=True)
        return bind(operation, *operands, *rest, backend=backend)

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array, *leaves: jax.Array) -> Arrays:
        score = self.programs.get("score")
        operation = Attention(replace(self.spec, score=score.program if score else None))
        return self.run(operation, [q, k, v, *(score.operands(*leaves) if score else ())], leaves)

    def whole(self, q: jax.Array, k: jax.Array, v: jax.Array, *leaves: jax.Array) -> Arrays:
        """The results of `forward`, from all the scores at once. JAX can differentiate this."""
        spec = self.spec
        scaled = plain.products(spec, q, k) * spec.scale
        parts = dict(zip(self.names, self.function.arrays(scaled, *leaves), strict=True))
        scores, filling = parts.get("score", scaled), parts.get("filling", -jnp.inf)
        if spec.is_causal:
            scores = jnp.where(jnp.tri(q.shape[1], k.shape[1], dtype=bool), scores, filling)
        if "mask" in parts:
            scores = jnp.where(parts["mask"], scores, filling)
        maximum = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
        p = jnp.exp(scores - plain.finite(maximum))
        kept = jnp.where(parts["dropout"], p, 0) if "dropout" in parts else p
        total = plain.over_keys(spec, kept, v)
        return [*plain.normalized(spec, total, maximum, p.sum(-1, keepdims=True))]
