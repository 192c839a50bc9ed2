"""A call as XLA's partitioner sees it: arrays with a label for each axis that may be split.

An einsum merges axes into a GEMM's M, N and K, and XLA could shard only the first of each. Here
they are apart again. XLA cancels that reshape against the einsum's, and each device merges its own
tile.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ck_jax._plan.gemm.spec import cut
from ck_jax._programs.dtypes import bits
from ck_jax._rules.auto_axes.splits import AxisSplit
from ck_jax._rules.operation import Labels, Operation, Shape, Stages, sizes_of
from ck_jax._rules.sharding import signature_of

Placement = Mapping[Hashable, AxisSplit]  # a label that it lacks is whole


class Array(NamedTuple):
    shape: Shape
    dtype: str
    labels: Labels
    ranks: tuple[int, ...]  # for each axis that the operation has, how many of these it merges
    reducer: str = "sum"  # of a result's partial results
    peak: int | None = None  # as in `ResultType`

    def splits(self, placement: Placement, devices: int) -> list[AxisSplit]:
        return [placement.get(label) or AxisSplit.whole(devices) for label in self.labels]

    def tile(self, splits: Sequence[AxisSplit]) -> Shape:
        return tuple(map(AxisSplit.tile_size, splits, self.shape))

    def tile_bytes(self, splits: Sequence[AxisSplit]) -> float:
        return math.prod(self.tile(splits)) * bits(self.dtype) / 8

    def grouped(self, entries: Iterable[Any]) -> list[tuple[Any, ...]]:
        """An entry for each axis, grouped by the operation's axes."""
        rest = iter(entries)
        return [tuple(next(rest) for _ in range(rank)) for rank in self.ranks]

    def merged(self, tile: Any) -> Any:
        """A tile of this array, as the operation takes it."""
        return tile.reshape(tuple(map(math.prod, self.grouped(tile.shape))))


@dataclass(frozen=True)
class LabelledCall:
    """An operation, and the labelled types of all its arrays."""

    operation: Operation
    stages: Stages  # with no factors, if it contracts nothing
    operands: Sequence[Array]
    totals: Sequence[Array]  # the product's results
    results: Sequence[Array]
    space: Sequence[Labels]  # for each axis of the terms of its sums, the labels of its parts
    contracted: frozenset[Hashable]
    summed: Sequence[frozenset[Hashable]]  # for each result, the other labels it is summed over
    reduced: frozenset[Hashable]  # as in the signature
    blocks: Mapping[Hashable, int]  # likewise
    devices: int

    @staticmethod
    def of(operation: Operation, avals: Sequence[Any], devices: int) -> "LabelledCall":
        stages = operation.stages() or Stages(operation, 0, operation)
        whole = signature_of(operation, avals)
        product = signature_of(stages.product, avals[: stages.factors] or avals)
        labels = (*product.operands[: stages.factors], *whole.operands[stages.factors :])
        totals = product.results if stages.factors else ()
        shapes = [x.shape for x in (*avals, *whole.results)]

        def leading_sizes(label: Hashable, leading: Shape) -> Shape:
            """Scales and slices have other sizes along the axis, and must be cut alike."""
            sizes = sizes_of(label, [*labels, *(y.labels for y in whole.results)], shapes)
            common = math.gcd(*sizes, whole.blocks.get(label, 0)) if sizes else 1
            while common % math.prod(leading):
                leading = leading[:-1]
            return leading

        merged = {x: leading_sizes(x, own) for x, own in product.merged.items() if x is not None}

        def parts(labels: Iterable[Hashable]) -> list[Hashable]:
            """The last part of a merged axis keeps its label."""
            counts = ((x, len(merged.get(x, ()))) for x in labels)
            return [part for x, n in counts for part in (*((x, k) for k in range(n)), x)]

        def array(shape: Shape, dtype: str, labels: Labels, *reduction: Any) -> Array:
            axes = [cut(n, merged.get(x, ())) for n, x in zip(shape, labels, strict=True)]
            return Array(sum(axes, ()), dtype, (*parts(labels),), (*map(len, axes),), *reduction)

        contracted = frozenset(parts(totals[0].summed if totals else ()))
        return LabelledCall(
            operation,
            stages,
            [array(x.shape, x.dtype.name, own) for x, own in zip(avals, labels, strict=True)],
            [array(y.shape, y.dtype, y.labels) for y in totals],
            [array(y.shape, y.dtype, y.labels, y.reducer, y.peak) for y in whole.results],
            [(*parts([x]),) for x in (totals[0].labels if totals else whole.space)],
            contracted,
            [frozenset(parts(y.summed)) - contracted for y in whole.results],
            whole.reduced,
            {x: count // math.prod(merged.get(x, ())) for x, count in whole.blocks.items()},
            devices,
        )

    @property
    def arrays(self) -> list[Array]:
        return [*self.operands, *self.results]

    @property
    def whole(self) -> AxisSplit:
        return AxisSplit.whole(self.devices)

    def sizes(self, label: Hashable) -> list[int]:
        """The sizes of the axes with `label`. The first is the label's own; scales may be fewer."""
        sizes = sizes_of(label, [x.labels for x in self.arrays], [x.shape for x in self.arrays])
        return [*sizes, self.blocks[label]] if label in self.blocks else sizes

    def leading(self) -> list[int]:
        """The positions of the two matrices, or else of the largest operand."""
        sizes = [math.prod(x.shape) for x in self.operands]
        return [0, 1] if self.stages.factors else [sizes.index(max(sizes))]
