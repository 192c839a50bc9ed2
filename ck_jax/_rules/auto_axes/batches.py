"""Auto mesh axes where a call cannot wait for the partitioner, and is planned for its global shape.

XLA can split a custom call along batch axes that all its buffers share. So the operands' leading
axes become such axes: small operands are broadcast along them, and sums come back in parts. To keep
both small, the last of those axes is cut into only as many pieces as could go to different devices:
x[B, S, N] becomes [B, d, S / d, N], and gamma[1, 1, N] becomes [B, d, 1, N].
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax._programs.reducers import REDUCERS, completed
from ck_jax._rules.operation import Labels, Operation, ResultType, Run, Shape, Signature, sizes_of
from ck_jax._rules.sharding import signature_of

# XLA fuses a broadcast or a sum into its own code for free, and ours then moves these bytes twice.
_MOST_GROWTH = 1.125


@dataclass(frozen=True)
class Batch:
    """The `outer` leading axes as they are, then a new one: the `pieces` of the axis `label`."""

    outer: Shape
    label: Hashable
    pieces: int

    def shape_of(self, shape: Shape, labels: Labels) -> Shape:
        sizes = zip(shape, labels, strict=True)
        shares = [size // self.pieces if label == self.label else size for size, label in sizes]
        return (*self.outer, self.pieces, *shares[len(self.outer) :])

    def spread(self, x: jax.Array, labels: Labels) -> jax.Array:
        if self.label in labels:
            at = labels.index(self.label)
            cut = x.reshape(
                *x.shape[:at], self.pieces, x.shape[at] // self.pieces, *x.shape[at + 1 :]
            )
            y = jnp.moveaxis(cut, at, len(self.outer))
        else:
            y = jnp.expand_dims(x, len(self.outer))
        return jnp.broadcast_to(y, self.shape_of(x.shape, labels))

    def collect(self, parts: Sequence[jax.Array], types: Sequence[ResultType]) -> list[jax.Array]:
        """The reverse of `spread` for a call's results, which completes the reduced ones."""
        count = len(self.outer)

        def reduce(k: int, y: jax.Array, reducer: str) -> jax.Array:
            axes = [axis for axis in range(count) if types[k].shape[axis] != self.outer[axis]]
            axes += [count] * (self.label not in types[k].labels)
            return REDUCERS[reducer].along(y, axes) if axes else y

        def joined(y: jax.Array, result: ResultType) -> jax.Array:
            at = result.labels.index(self.label) if self.label in result.labels else count
            return jnp.moveaxis(y, count, at).reshape(result.shape).astype(result.dtype)

        return list(map(joined, completed(parts, types, reduce), types))


def _buffers(signature: Signature, avals: Sequence[Any]) -> list[tuple[Shape, Labels, Any]]:
    operands = zip(avals, signature.operands, strict=True)
    return [
        *((aval.shape, labels, aval.dtype) for aval, labels in operands),
        *((result.shape, result.labels, jnp.dtype(result.dtype)) for result in signature.results),
    ]


def choose_batch(operation: Operation, avals: Sequence[Any], devices: int) -> Batch | None:
    """The batch axes to give the call, if it has any that devices could share."""
    signature = signature_of(operation, avals)
    buffers = _buffers(signature, avals)
    leading: list[tuple[Any, Hashable]]
    if operation.has_large_weights:
        shape, labels, _ = buffers[0]
        leading = [axis for axis in zip(shape, labels, strict=True) if axis[0] != 1][:1]
    else:
        leading = []
        for axis in range(min(len(shape) for shape, *_ in buffers)):
            spans = {(shape[axis], labels[axis]) for shape, labels, _ in buffers}
            spans = {span for span in spans if span[0] != 1}
            if len(spans) > 1 or any(label in (None, *signature.blocks) for _, label in spans):
                break
            leading.append(next(iter(spans), (1, None)))
    while leading and leading[-1][1] is None:
        leading.pop()
    if not leading:
        return None
    *outer, (last, label) = leading
    whole = devices if last % devices == 0 else 1
    sizes = sizes_of(label, [own for _, own, _ in buffers], [shape for shape, *_ in buffers])
    pieces = (
        math.gcd(*sizes, signature.blocks.get(label, 0), devices)
        if isinstance(last, int)
        else whole
    )
    return Batch(tuple(size for size, _ in outer), label, pieces)


def is_cheap(batch: Batch | None, operation: Operation, avals: Sequence[Any]) -> bool:
    """Whether the kernel, with these batch axes, is no worse than what XLA would make."""
    buffers = _buffers(signature_of(operation, avals), avals)
    if batch is None:  # the kernel would gather any axis that XLA could leave split
        axes = (axis for shape, labels, _ in buffers for axis in zip(shape, labels, strict=True))
        return all(size == 1 or label is None for size, label in axes)
    before = after = 0
    for shape, labels, dtype in buffers:
        before += dtype.itemsize * math.prod(shape)
        after += dtype.itemsize * math.prod(batch.shape_of(shape, labels))
    return not isinstance(before, int) or after <= _MOST_GROWTH * before


def gathers_batch(operation: Operation, avals: Sequence[Any]) -> bool:
    """Whether the kernel needs its first axis whole, but not all others, as a batch norm does."""
    return choose_batch(operation, avals, 1) is None and not is_cheap(None, operation, avals)


def over_batch(
    run: Run, operation: Operation, batch: Batch, *operands: jax.Array
) -> list[jax.Array]:
    """`operation`, as a call that XLA may split along the axes of `batch`, which `run` offers."""
    signature, count = signature_of(operation, operands), len(batch.outer)
    if count or any(batch.label in result.summed for result in signature.results):
        operation = operation.with_wide_sums(trailing=operands[0].ndim - count)
    parts = run(operation, [*map(batch.spread, operands, signature.operands)])
    return batch.collect(parts, signature.results)
