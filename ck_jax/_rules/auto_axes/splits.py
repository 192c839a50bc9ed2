"""How one axis of an array is split over devices, in the terms of XLA's partitioner.

That knows no mesh, only which device holds which tile. All tiles have one size, so the last ones
end in padding, which may hold anything.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ck_jax._internals import HloSharding
from ck_jax._plan.sizes import ceil_div


@dataclass(frozen=True)
class AxisSplit:
    tiles: tuple[int, ...]  # for each device, which tile of the axis it holds

    @staticmethod
    def whole(devices: int) -> "AxisSplit":
        return AxisSplit((0,) * devices)

    @cached_property
    def count(self) -> int:
        return max(self.tiles) + 1

    def tile_size(self, size: int) -> int:
        return ceil_div(size, self.count)

    def refines(self, other: "AxisSplit", size: int) -> bool:
        """Whether each device's tile of an axis of `size` lies within its tile under `other`."""
        if other.count == 1:
            return True
        ratio, rest = divmod(self.count, other.count)
        is_aligned = not rest and ratio * self.tile_size(size) == other.tile_size(size)
        return is_aligned and np.array_equal(np.array(self.tiles) // ratio, other.tiles)


def are_independent(splits: Iterable[AxisSplit]) -> bool:
    """Whether each combination of their tiles is on equally many devices, as with mesh axes."""
    proper = [split for split in splits if split.count > 1]
    if len(proper) < 2:
        return True
    combinations = math.prod(split.count for split in proper)
    _, holders = np.unique([split.tiles for split in proper], axis=1, return_counts=True)
    return len(holders) == combinations and holders.min() == holders.max()


def groups(summed: Sequence[AxisSplit], kept: Sequence[AxisSplit]) -> list[list[int]]:
    """Groups of devices with every tile of `summed` once, and the same tiles of `kept`."""
    keys = np.array([split.tiles for split in (*kept, *summed)])
    size = math.prod(split.count for split in summed)
    tiles = math.prod(split.count for split in kept)
    devices = np.lexsort(keys[::-1]).reshape(tiles, size, -1)  # the last axis runs over copies
    return devices.swapaxes(1, 2).reshape(-1, size).tolist()


def from_sharding(sharding: HloSharding | None, rank: int, devices: int) -> list[AxisSplit]:
    """The split of each axis of an array."""
    if sharding is None or not sharding.is_tiled():
        return [AxisSplit.whole(devices)] * rank
    positions = np.argsort(sharding.tile_assignment_devices())
    tiles = np.unravel_index(positions, sharding.tile_assignment_dimensions())
    return [AxisSplit(tuple(along.tolist())) for along in tiles[:rank]]


def to_sharding(splits: Sequence[AxisSplit]) -> HloSharding:
    """The sharding of an array whose axes have these independent splits."""
    counts = [split.count for split in splits]
    if math.prod(counts) == 1:
        return HloSharding.replicate()
    devices = np.lexsort([split.tiles for split in reversed(splits)])
    copies = len(devices) // math.prod(counts)
    shape, suffix = ([*counts, copies], " last_tile_dim_replicate") if copies > 1 else (counts, "")
    return HloSharding.from_string(f"{{devices={shape}{','.join(map(str, devices))}{suffix}}}")
