"""Divides a call among devices, given how XLA has sharded its operands and results.

Each label of the operation's signature gets one of the splits that its axes already have. As with
XLA's own dot, a split on which the matrices and the product agree is kept: so FSDP gathers weights,
and tensor parallelism adds partial products. The rest goes by a rough model of the time.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from ck_jax._rules.auto_axes.labelled import Array, LabelledCall, Placement
from ck_jax._rules.auto_axes.splits import AxisSplit, are_independent
from ck_jax._rules.operation import keeps_blocks

# Costs are in bytes sent. This ratio is that of an H100's 16-bit peak to its NVLink's.
_MULTIPLY_ADDS_PER_BYTE = 1000


@dataclass(frozen=True)
class Division:
    """Where the factors lie, and where the other operands and the results do.

    The two differ only if a contracted label is split. The second then refines the first, so that
    the devices which added a total each finish their own part of it.
    """

    call: LabelledCall
    product: Placement
    finish: Placement

    def splits(self) -> list[list[AxisSplit]]:
        """For each operand and result, the split of each of its axes."""
        count, devices = self.call.stages.factors, self.call.devices
        return [
            x.splits(self.product if k < count else self.finish, devices)
            for k, x in enumerate(self.call.arrays)
        ]

    def tile_size(self, label: Hashable) -> int:
        """How much of the axis with `label` a device finishes."""
        return self.finish.get(label, self.call.whole).tile_size(self.call.sizes(label)[0])

    @property
    def adds_products(self) -> bool:
        return not self.call.contracted.isdisjoint(self.product)


def divide(call: LabelledCall, given: Sequence[Sequence[AxisSplit]]) -> Division:
    """The best division, if the axes of the operands and results have the `given` splits."""
    agreed = _agreed(call, given)

    def rank(division: Division) -> tuple[int, float]:
        broken = sum(
            not division.product.get(label, call.whole).refines(split, size)
            for label, split, size in agreed
        )
        return broken, _cost(division, given)

    return min(_divisions(call, given), key=rank)


def data_parallel(call: LabelledCall) -> Division:
    """The division of an operand's leading axes among as many devices as they allow."""
    placement: dict[Hashable, AxisSplit] = {}
    rest = call.devices
    for label in call.operands[call.leading()[0]].labels[:-1]:
        if label not in {None, *call.reduced} and (count := math.gcd(rest, *call.sizes(label))) > 1:
            rest //= count
            placement[label] = AxisSplit(tuple(d // rest % count for d in range(call.devices)))
    free = {label: s for label, s in placement.items() if label not in call.contracted}
    return Division(call, placement, free)


def _agreed(
    call: LabelledCall, given: Sequence[Sequence[AxisSplit]]
) -> list[tuple[Hashable, AxisSplit, int]]:
    """The splits that the leading operands and the largest result share, with label and size."""
    arrays = call.arrays
    results = range(len(call.operands), len(arrays))
    seen: dict[Hashable, list[AxisSplit]] = {}
    for k in (*call.leading(), max(results, key=lambda k: math.prod(arrays[k].shape))):
        for label, split in zip(arrays[k].labels, given[k], strict=True):
            if label is not None:
                seen.setdefault(label, []).append(split)
    agreed = []
    for label, splits in seen.items():
        coarsest, size = min(splits, key=lambda split: split.count), call.sizes(label)[0]
        if all(split.refines(coarsest, size) for split in splits):
            agreed.append((label, coarsest, size))
    return agreed


def _divisions(call: LabelledCall, given: Sequence[Sequence[AxisSplit]]) -> Iterator[Division]:
    options: dict[Hashable, dict[AxisSplit, None]] = {}  # dicts keep the order, which breaks ties
    for x, splits in reversed(list(zip(call.arrays, given, strict=True))):
        for label, split in zip(x.labels, splits, strict=True):
            fits = label is not None and keeps_blocks(call.sizes(label), split.count)
            if fits and split.count > 1:
                options.setdefault(label, {})[split] = None

    def placements(labels: Sequence[Hashable]) -> Iterator[Placement]:
        for choice in itertools.product(*([*options[label], None] for label in labels)):
            placement = {label: s for label, s in zip(labels, choice, strict=True) if s}
            if are_independent(placement.values()):
                yield placement

    free = [label for label in options if label not in call.contracted]
    finishes = list(placements(free))
    for product in placements(list(options)):
        if call.contracted.isdisjoint(product):
            yield Division(call, product, product)
            continue
        for finish in finishes:
            if all(
                label in finish and finish[label].refines(split, call.sizes(label)[0])
                for label, split in product.items()
                if label in free
            ):
                yield Division(call, product, finish)


def _cost(division: Division, given: Sequence[Sequence[AxisSplit]]) -> float:
    call, chosen = division.call, division.splits()
    count, devices = len(call.operands), call.devices
    sources, targets = [*given[:count], *chosen[count:]], [*chosen[:count], *given[count:]]
    cost = sum(map(_moving_cost, call.arrays, sources, targets))
    if division.adds_products:
        cost += sum(y.tile_bytes(y.splits(division.product, devices)) for y in call.totals)
    for y, summed in zip(call.results, call.summed, strict=True):
        if not summed.isdisjoint(division.finish):
            cost += y.tile_bytes(y.splits(division.finish, devices))
    cost += len(call.reduced.intersection(division.finish))  # statistics are small, but not free
    factors = call.operands[: call.stages.factors]
    labels = {label for x in factors for label in x.labels if label is not None}
    tiles = [
        division.product.get(label, call.whole).tile_size(call.sizes(label)[0]) for label in labels
    ]
    return cost + math.prod(tiles) / _MULTIPLY_ADDS_PER_BYTE


def _moving_cost(x: Array, source: Sequence[AxisSplit], target: Sequence[AxisSplit]) -> float:
    """The bytes that a device receives when XLA reshards `x`."""
    axes = list(zip(source, target, x.shape, strict=True))
    if all(new.refines(old, size) for old, new, size in axes):
        return 0
    is_gather = all(old.refines(new, size) for old, new, size in axes)
    is_permutation = all(new.count % old.count == 0 for old, new, _ in axes)
    is_all_to_all = Counter(source) == Counter(target)
    if is_gather or is_permutation or is_all_to_all:
        return x.tile_bytes(target)
    # Anything else takes several steps, and may gather an axis only to cut it again.
    whole = AxisSplit.whole(len(source[0].tiles))
    gathered = [
        old if new.refines(old, size) else new if old.refines(new, size) else whole
        for old, new, size in axes
    ]
    return x.tile_bytes(source) + x.tile_bytes(gathered)
