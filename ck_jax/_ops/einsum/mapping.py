"""Chooses which axes of a contraction become a GEMM's batch, M, N and K.

A kernel reads each operand as `(*batch, rows, columns)`, transposed or not, and writes
`(*batch, M, N)`. Neighbouring axes merge for free, and a batch axis that one operand lacks
broadcasts. An array whose axes lie in any other order has to be copied, so the mapping that copies
the fewest bytes wins.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ck_jax._ops.einsum.labels import Contraction, Label, Labels


@dataclass(frozen=True)
class Matrices:
    """An array as a kernel takes it: each of these axes is a run of labels, or none for size 1."""

    axes: tuple[Labels, ...]
    is_transposed: bool = False

    @property
    def labels(self) -> Labels:
        return tuple(itertools.chain(*self.axes))


@dataclass(frozen=True)
class GemmMapping:
    left: Matrices
    right: Matrices
    result: Matrices
    k: Labels
    is_swapped: bool = False  # whether the contraction's second operand is the GEMM's first


def choose(
    contraction: Contraction,
    nbytes: tuple[float, float, float],
    sharded: Collection[Label],
    on_the_left: Sequence[float] = (0, 0),
) -> GemmMapping:
    """The best mapping, given the sizes of the operands and the result.

    Each label must be in two of the three arrays, or in all, and at most once in each. An operand
    costs a copy of `on_the_left` bytes if it becomes the GEMM's first.
    """
    a, b, result = contraction

    def cost(mapping: GemmMapping) -> tuple[float, ...]:
        operands = (
            (mapping.right, mapping.left) if mapping.is_swapped else (mapping.left, mapping.right)
        )
        arrays = zip((*operands, mapping.result), contraction, nbytes, strict=True)
        copied = sum(size for matrices, labels, size in arrays if matrices.labels != labels)
        return (
            copied + on_the_left[mapping.is_swapped],
            mapping.result.labels != result,
            mapping.is_swapped,
        )

    candidates = [
        *_candidates(a, b, result),
        *(replace(mapping, is_swapped=True) for mapping in _candidates(b, a, result)),
    ]
    # Merged axes can be sharded only by the first of them.
    return min((m for m in candidates if not any(x in sharded for x in _minor_labels(m))), key=cost)


def _candidates(left: Labels, right: Labels, result: Labels) -> Iterator[GemmMapping]:
    """Those with the longest M and N come first, since they make the best use of a tile."""
    contracted = [_among(labels, set(left) - set(result)) for labels in (left, right)]
    choices = itertools.product(
        _endings(right, result, without=left),
        _endings(left, result, without=right),
        dict.fromkeys([result, left + right, right + left]),
        dict.fromkeys(contracted),
    )
    for n, m, order, k in choices:
        batch = tuple(dict.fromkeys(_among(order, set(result).difference(m, n))))
        is_left_transposed = bool(m and k) and left == _among(batch, left) + k + m
        is_right_transposed = bool(n) and right[-1] in k  # even a copy then moves whole runs
        if not is_left_transposed:  # the planner merges these again, in each device's shard
            batch, m = batch + m[:-1], m[-1:]
        yield GemmMapping(
            _matrices(left, batch, m, k, is_left_transposed),
            _matrices(right, batch, k, n, is_right_transposed),
            _matrices(result, batch, m, n, False),
            k,
        )


def _endings(operand: Labels, result: Labels, without: Labels) -> list[Labels]:
    """The runs of an operand's own labels that could be its M or N.

    None is empty if it has such labels: a batch of matrix-vector products is slower than any copy.
    """
    orders = [_among(labels, set(operand) - set(without)) for labels in (result, operand)]
    runs = [order[start:] for start in range(len(orders[0])) for order in orders]
    return list(dict.fromkeys(runs)) or [()]


def _matrices(
    labels: Labels, batch: Labels, rows: Labels, columns: Labels, is_transposed: bool
) -> Matrices:
    matrix = (columns, rows) if is_transposed else (rows, columns)
    return Matrices((*(_among((label,), labels) for label in batch), *matrix), is_transposed)


def _minor_labels(mapping: GemmMapping) -> Labels:
    return tuple(label for axis in mapping.result.axes for label in axis[1:])


def _among(labels: Labels, wanted: Collection[Label]) -> Labels:
    return tuple(label for label in labels if label in wanted)
