"""Attention's passes as operations: their signatures, their plain JAX references and plans."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ck_jax._errors import UnsupportedError
from ck_jax._ops.attention import cudnn, plain, plain_gradients
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.problem import attention_problem
from ck_jax._plan.attention.select import attention_plans
from ck_jax._plan.attention.spec import AttentionSpec
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._programs.dtypes import accumulate_type
from ck_jax._rules.operation import Labels, Library, Operation, ResultType, Shape, Signature

# The last four axes of the arrays. Each device needs all queries and all keys of its heads.
_OF_TOKENS = ("batch", None, "heads", None)
_OF_SCORES = ("batch", "heads", None, None)

_EVEN_SPLITS = 0  # as a number of blocks: any count of devices divides it, but must divide the axis


@dataclass(frozen=True)
class Attention(Operation):
    """One pass of attention. `AttentionSpec` gives the order and the shapes of the operands."""

    spec: AttentionSpec

    name: ClassVar[str] = "attention"
    has_kernels: ClassVar[bool] = True  # or else XLA runs it under every backend

    def signature(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Signature:
        roles = self.spec.by_role(shapes)
        sizes = zip(*(shape[:-4] for shape in shapes), strict=True)
        lead = tuple(next((n for n in along if n != 1), 1) for along in sizes)

        def labels(shape: Shape, last: Labels) -> Labels:
            names = (*range(len(lead)), *last)
            return tuple(None if n == 1 else name for n, name in zip(shape, names, strict=True))

        of_q = labels((*lead, *roles.q[-4:]), _OF_TOKENS)

        def result(shape: Shape, dtype: str, last: Labels) -> ResultType:
            own = labels((*lead, *shape), last)
            return ResultType((*lead, *shape), dtype, own, frozenset(of_q) - {None, *own})

        tokens = [roles.q, roles.k, roles.v, *(roles.saved or ())[:2]]
        operands = [labels(shape, _OF_TOKENS) for shape in tokens]
        operands += (labels(shape, _OF_SCORES) for shape in shapes[len(tokens) :])
        results = self._results(
            roles.q[-4:], roles.k[-4:], roles.v[-4:], accumulate_type(dtypes[0])
        )
        types = tuple(result(*own) for own in results)
        blocks: dict[Hashable, int] = {label: _EVEN_SPLITS for y in types for label in y.summed}
        return Signature(tuple(operands), types, blocks)

    def _results(self, q: Shape, k: Shape, v: Shape, wide: str) -> list[tuple[Shape, str, Labels]]:
        spec, (batch, m, heads, _) = self.spec, q
        if spec.kind == "forward":
            statistic = (batch, heads, m, 1), wide, _OF_SCORES
            return [((batch, m, heads, v[-1]), spec.out_dtype, _OF_TOKENS), statistic, statistic]
        if spec.kind == "backward":
            return [(shape, spec.out_dtype, _OF_TOKENS) for shape in (q, k, v)]
        assert spec.score
        lengths = (1, m + k[1] - 1) if spec.by_diagonal else (m, k[1])
        axes = list(enumerate((batch, heads, *lengths), -4))
        return [
            (tuple(1 if axis in y.summed else n for axis, n in axes), y.dtype, _OF_SCORES)
            for y in spec.score.results[1:]
        ]

    def inner_types(self) -> set[str]:
        return {node.dtype for program in self.spec.programs.values() for node in program.nodes}

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return _reference(self, *operands)

    def tiled(self, shapes: Sequence[Shape], *operands: jax.Array) -> list[jax.Array]:
        """The results, which have these shapes."""
        passes = {
            "forward": plain.forward,
            "backward": plain.backward,
            "captured": plain_gradients.of_arrays,
        }
        return passes[self.spec.kind](self.spec, shapes, *operands)

    def plans(
        self, operands: Sequence[Buffer], results: Sequence[Buffer], arch: Architecture
    ) -> Iterator[Plan]:
        return attention_plans(attention_problem(self.spec, operands, results), arch)

    def library(self, avals: Sequence[Any], arch: Architecture) -> Library | None:
        if not cudnn.serves(self.spec, avals, arch):
            return None
        return Library("cuDNN", partial(cudnn.run, self.spec, self.reference))

    def with_wide_sums(self, trailing: int | None = None) -> "Attention":
        spec = self.spec
        if spec.kind == "backward":
            return Attention(replace(spec, out_dtype=accumulate_type(spec.out_dtype)))
        if spec.kind == "forward" or spec.score is None:
            return self
        results = tuple(replace(y, dtype=spec.score.inputs[0]) for y in spec.score.results)
        return replace(self, spec=replace(spec, score=replace(spec.score, results=results)))


@dataclass(frozen=True)
class TableGradient(Attention):
    """The gradient of a table that the score function gathers from, by any index.

    That function's results are the score, the gradient's term, and the index that it is added at.
    """

    table: Shape  # its last two axes; those before have size 1
    axis: int  # along which it is gathered

    has_kernels: ClassVar[bool] = False

    def _results(self, q: Shape, k: Shape, v: Shape, wide: str) -> list[tuple[Shape, str, Labels]]:
        return [((1, 1, *self.table), wide, _OF_SCORES)]

    def tiled(self, shapes: Sequence[Shape], *operands: jax.Array) -> list[jax.Array]:
        return [plain_gradients.of_table(self.spec, shapes[0], self.axis, *operands)]

    def plans(
        self, operands: Sequence[Buffer], results: Sequence[Buffer], arch: Architecture
    ) -> Iterator[Plan]:
        raise UnsupportedError("the gradient of a table is XLA's scatter, tile by tile")

    def with_wide_sums(self, trailing: int | None = None) -> "Attention":
        return self


@partial(jax.jit, static_argnums=0)  # so that an eager call does not compile its loops again
def _reference(operation: Attention, *operands: jax.Array) -> list[jax.Array]:
    types = [x.shape for x in operands], [x.dtype.name for x in operands]
    results = operation.signature(*types).results
    if any(x.size == 0 for x in operands[:3]):  # only under `vmap`, or along a symbolic size
        return [jnp.zeros(y.shape, y.dtype) for y in results]
    return operation.tiled([y.shape for y in results], *operands)
