"""What each device runs of a divided call: its kernels, and the sums between devices.

Tiles come and go with an einsum's merged axes apart, and a kernel gets them merged.
A row or column of padding gives only padding. It may hold NaN, and is cleared before any sum.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ck_jax._internals import register_lowering
from ck_jax._plan.gemm.spec import cut
from ck_jax._programs.casts import convert
from ck_jax._programs.reducers import REDUCERS, completed
from ck_jax._rules.auto_axes import splits
from ck_jax._rules.auto_axes.division import Division
from ck_jax._rules.auto_axes.labelled import Array, LabelledCall, Placement
from ck_jax._rules.auto_axes.splits import AxisSplit
from ck_jax._rules.operation import Labels, Operation, Run

_DEVICE_TO_DEVICE = 1  # StableHLO's kind of channel


def run_share(run: Run, division: Division, *operands: jax.Array) -> list[jax.Array]:
    """One device's tiles of the results, from its tiles of the operands."""
    call, stages = division.call, division.call.stages
    merged = list(map(Array.merged, call.operands, operands))
    if not division.adds_products:
        return _with_sums(run, division, call.operation, merged)
    factors = [
        array.merged(_without_padding(x, array.labels, call.contracted, division.product, call))
        for x, array in zip(operands[: stages.factors], call.operands, strict=False)
    ]
    partial_sums = zip(run(stages.product, factors), call.totals, strict=True)
    totals = [_total(y, array, division) for y, array in partial_sums]
    if stages.finish is None:
        return [convert(y, z.dtype) for y, z in zip(totals, call.results, strict=True)]
    inputs = [*map(Array.merged, call.totals, totals), *merged[stages.factors :]]
    return _with_sums(run, division, stages.finish, inputs)


def _total(partial_sum: jax.Array, array: Array, division: Division) -> jax.Array:
    """The part of a product that this device finishes.

    This is the form in which XLA's partitioner writes a dot's sum, and which its GPU compiler turns
    into a reduce-scatter: an all-reduce whose members are in the order of their slices.
    """
    devices = division.call.devices
    coarse, fine = (array.splits(p, devices) for p in (division.product, division.finish))
    starts, padding = [], []
    for old, new, size, held in zip(coarse, fine, array.shape, array.tile(coarse), strict=True):
        ratio, step = new.count // old.count, new.tile_size(size)
        starts.append(tuple(tile % ratio * step for tile in new.tiles))
        padding.append((0, ratio * step - held))
    groups = _groups(division.product, division.call.contracted)
    for group in groups:
        group.sort(key=lambda device: [along[device] for along in starts])
    total = _all_reduce(partial_sum.reshape(array.tile(coarse)), groups)
    if coarse == fine:
        return total
    offsets = [_own(along) if any(along) else np.int32(0) for along in starts]
    padded = jnp.pad(total, padding) if any(high for _, high in padding) else total
    return lax.dynamic_slice(padded, offsets, array.tile(fine), allow_negative_indices=False)


def _with_sums(
    run: Run, division: Division, operation: Operation, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """Runs `operation`, and completes across devices its sums, as of a bias, maxima and minima."""
    call, placement = division.call, division.finish
    shared = [label for label in placement if any(label in own for own in call.summed)]
    # A kernel would sum the padding too. So it stores the terms, and XLA sums those that count.
    has_padding = any(call.sizes(label)[0] % placement[label].count for label in shared)
    if shared:
        operation = operation.with_wide_sums(trailing=0 if has_padding else None)
    if tiles := {x: division.tile_size(x) for x in call.reduced.intersection(placement)}:
        wide = operation.across_devices(tiles, partial(_statistic, division), *operands)
    else:
        wide = run(operation, operands)
    tiles_held = [array.tile(array.splits(placement, call.devices)) for array in call.results]

    def on_device(y: jax.Array, array: Array, summed: Any, tile: Any) -> jax.Array:
        y = _reduced(division, y, array.reducer, summed) if summed else y
        return y[tuple(slice(1 if math.prod(n) == 1 else None) for n in array.grouped(tile))]

    def over_devices(k: int, y: jax.Array, reducer: str) -> jax.Array:
        is_shared = not call.summed[k].isdisjoint(placement)
        return _all_reduce(y, _groups(placement, call.summed[k]), reducer) if is_shared else y

    if has_padding:
        wide = list(map(on_device, wide, call.results, call.summed, tiles_held))
    totals = zip(completed(wide, call.results, over_devices), call.results, tiles_held, strict=True)
    return [convert(y, array.dtype).reshape(tile) for y, array, tile in totals]


def _statistic(division: Division, x: jax.Array, reducer: str, axes: Sequence[int]) -> jax.Array:
    """Reduces the `axes` of a norm's rows, of which other devices have the rest."""
    labels = frozenset(axes)
    y = _reduced(division, x, reducer, labels)
    is_shared = not labels.isdisjoint(division.finish)
    return _all_reduce(y, _groups(division.finish, labels), reducer) if is_shared else y


def _reduced(
    division: Division, terms: jax.Array, reducer: str, summed: frozenset[Hashable]
) -> jax.Array:
    """Reduces this device's `terms`, but for their padding, along the axes with `summed` labels."""
    call, how = division.call, REDUCERS[reducer]
    axes = [axis for axis, labels in enumerate(call.space) if not summed.isdisjoint(labels)]
    shape: list[int] = []
    for (*leading, _), size in zip(call.space, terms.shape, strict=True):
        shape += cut(size, [*map(division.tile_size, leading)])
    apart, labels = terms.reshape(shape), tuple(itertools.chain(*call.space))
    real = _without_padding(apart, labels, summed, division.finish, call, how.identity)
    return how.over_axes(real.reshape(terms.shape), axes, keepdims=True)


def _without_padding(
    x: jax.Array,
    labels: Labels,
    summed: frozenset[Hashable],
    placement: Placement,
    call: LabelledCall,
    filler: float = 0,
) -> jax.Array:
    """The tile `x`, with `filler` for its padding along the `summed` labels."""
    for axis, label in enumerate(labels):
        if label in summed and label in placement:
            split, size = placement[label], call.sizes(label)[0]
            if size % split.count:
                counts = _own(size - tile * split.tile_size(size) for tile in split.tiles)
                is_real = lax.broadcasted_iota(jnp.int32, x.shape, axis) < counts
                x = lax.select(is_real, x, jnp.full_like(x, filler))
    return x


def _groups(placement: Placement, summed: frozenset[Hashable]) -> list[list[int]]:
    def along(is_summed: bool) -> list[AxisSplit]:
        return [split for label, split in placement.items() if (label in summed) == is_summed]

    return splits.groups(along(True), along(False))


# The program is lowered as for one device and has no named axes, so `lax.psum` cannot serve.
def _all_reduce(x: jax.Array, groups: Iterable[Iterable[int]], reducer: str = "sum") -> jax.Array:
    reduce = partial(_all_reduce_p.bind, groups=tuple(map(tuple, groups)), reducer=reducer)
    return REDUCERS[reducer].keeping_nan(reduce, x)


def _own(table: Iterable[int]) -> jax.Array:
    """This device's entry of `table`."""
    return _own_p.bind(table=tuple(table))


def _literal(array: Any) -> ir.DenseElementsAttr:
    return ir.DenseElementsAttr.get(array)


def _lower_all_reduce(_: Any, x: ir.Value, *, groups: Any, reducer: str) -> Any:
    total = stablehlo.AllReduceOp(
        [x.type],
        [x],
        replica_groups=_literal(np.array(groups, np.int64)),
        channel_handle=stablehlo.ChannelHandle.get(1, _DEVICE_TO_DEVICE),
        use_global_device_ids=True,
    )
    scalar = ir.RankedTensorType.get([], ir.RankedTensorType(x.type).element_type)
    body = total.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(body):
        stablehlo.return_([REDUCERS[reducer].in_stablehlo(*body.arguments)])
    return total.results


def _lower_own(_: Any, *, table: Sequence[int]) -> list[ir.Value]:
    entries = stablehlo.constant(_literal(np.array(table, np.int32)))
    entry = stablehlo.dynamic_slice(entries, [stablehlo.partition_id()], [1])
    return [stablehlo.reshape(ir.RankedTensorType.get([], ir.IntegerType.get_signless(32)), entry)]


_all_reduce_p = Primitive("ck_all_reduce")
_all_reduce_p.def_abstract_eval(lambda x, **_: x)
register_lowering(_all_reduce_p, _lower_all_reduce)

_own_p = Primitive("ck_own")
_own_p.def_abstract_eval(lambda table: jax.core.ShapedArray((), jnp.int32))
register_lowering(_own_p, _lower_own)
