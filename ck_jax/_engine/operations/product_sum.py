"""`a @ b + c @ d` as one operation, so that devices add both partial products at once.

It is the gradient of a gated layer's input. As two GEMMs, that would take two all-reduces under
tensor parallelism, where XLA makes one of plain JAX's.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax

from ck_jax._engine.operations.gemm import Gemm
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._programs.program import Builder, Node, Result
from ck_jax._rules.operation import Operation, Run, Shape, Signature, Stages


@dataclass(frozen=True)
class ProductSum(Operation):
    """Its operands are those of two products. Either is a `term`, whose epilogue only rounds."""

    term: Gemm

    name: ClassVar[str] = "gemm"
    has_large_weights: ClassVar[bool] = True

    @property
    def spec(self) -> GemmSpec:
        """For reports: the GEMM that does as much work, which is one with a pair of weights."""
        return replace(self.term.spec, gating="pair")

    def signature(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Signature:
        first, second = map(self.term.signature, _by_term(shapes), _by_term(dtypes))
        return replace(first, operands=first.operands + second.operands)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        (first,), (second,) = (self.term.reference(*own) for own in _by_term(operands))
        return [first + second]

    def plans(
        self, operands: Sequence[Buffer], results: Sequence[Buffer], arch: Architecture
    ) -> Iterator[Plan]:
        return self.term.plans(_by_term(operands)[0], results, arch)

    def pairs(self) -> Sequence[Sequence[int]]:
        return list(zip(*_by_term(range(2 * self.term.spec.factor_count)), strict=True))

    def with_wide_sums(self, trailing: int | None = None) -> "ProductSum":
        return ProductSum(self.term.with_wide_sums(trailing))

    def stages(self) -> Stages:
        return Stages(self.with_wide_sums(), 2 * self.term.spec.factor_count, None)

    def expansion(self) -> Callable[[Run, Sequence[jax.Array]], list[jax.Array]]:
        spec, builder = self.term.spec, Builder()
        wide, dtype = spec.accumulate, spec.epilogue.results[0].dtype
        product, earlier = builder.input(wide), builder.input(dtype)
        if dtype != wide:
            earlier = builder.add(Node("convert", wide, (earlier,)))
        total = Result(builder.add(Node("add", wide, (product, earlier))), dtype)
        adding = Gemm(replace(spec, epilogue=builder.finish([total]), in_place=(0, 0)))

        def in_turn(run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
            first, second = _by_term(operands)
            return run(adding, [*second, *run(self.term, first)])

        return in_turn


def _by_term(operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    return operands[: len(operands) // 2], operands[len(operands) // 2 :]
