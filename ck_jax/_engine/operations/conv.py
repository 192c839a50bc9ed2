"""A pass of a convolution as an operation: a GEMM whose factors are read through windows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import jax

from ck_jax._engine import plain
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.problem import conv_problem
from ck_jax._plan.conv.select import conv_plans
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._programs.commuting import on_rounded_product
from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.interpret import interpret
from ck_jax._programs.program import identity
from ck_jax._rules.operation import Labels, Shape, Signature


@dataclass(frozen=True)
class Convolution(Gemm):
    """One pass with its epilogue. Its spec has `windows`."""

    name: ClassVar[str] = "conv"

    def signature(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Signature:
        windows = self.spec.windows
        assert windows is not None
        matrices = windows.as_matrices(*shapes[:2])
        gemm = Gemm(replace(self.spec, windows=None)).signature([*matrices, *shapes[2:]], dtypes)
        # Devices can share out the images, and the groups or else the forward's features.
        k, blocks = f"k{self.spec.contracted_batch}", dict(gemm.blocks)
        columns: Labels
        if windows.group_size:
            columns = "n", "n"
            blocks["n"] = math.gcd(blocks.get("n", 0), windows.groups(shapes[1]))
        elif windows.kind == "image_gradient":
            columns = (gemm.operands[0][-1],) * 2
        else:
            columns = None, "n"
        whole = {"m", "n", k}.difference(columns)

        def own(labels: Labels) -> Labels:
            return tuple(None if label in whole else label for label in labels)

        factors = [
            (*labels[:-2], None, None if shape[-1] == 1 else column)
            for labels, shape, column in zip(gemm.operands, shapes, columns, strict=False)
        ]
        return Signature(
            (*factors, *map(own, gemm.operands[2:])),
            tuple(replace(y, labels=own(y.labels), summed=y.summed - whole) for y in gemm.results),
            {label: count for label, count in blocks.items() if label not in whole},
        )

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        spec = self.spec
        if spec.multiply not in HALVES or spec.sum_dtype != spec.multiply:
            return super().reference(*operands)
        # The library's 16-bit convolution, as in the program that `fuse` was given.
        (rounded,) = plain.accumulators(replace(spec, epilogue=identity(spec.multiply)), operands)
        return interpret(spec.epilogue, rounded.astype(spec.accumulate), *operands[2:])

    def plans(
        self, operands: Sequence[Buffer], results: Sequence[Buffer], arch: Architecture
    ) -> Iterator[Plan]:
        problem = conv_problem(self._on_shard(operands), operands, results)
        return conv_plans(problem, arch, rival_widens=self._rival_widens())

    def expansion(self) -> None:
        return None

    def _rival_widens(self) -> bool:
        """Whether the reference must convolve 16-bit factors in float32, to round only once."""
        spec = self.spec
        may_round = spec.sum_dtype == spec.multiply or on_rounded_product(
            spec.epilogue, spec.multiply
        )
        return spec.multiply in HALVES and not may_round
