"""What an op tells the shared rules about itself."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._programs.dtypes import needs_x64

Shape: TypeAlias = tuple[Any, ...]  # dimensions may be symbolic

# One label per dimension, as in an einsum. Dimensions with equal labels are split over devices
# alike. None marks one that each device needs whole, or one of size 1 that broadcasts.
Labels: TypeAlias = tuple[Hashable | None, ...]


def leading_units(shape: Shape, rank: int = 2) -> int:
    """How many axes of size 1 lead the shape of a batch of matrices, or of arrays of `rank`."""
    return len([*itertools.takewhile(lambda size: size == 1, shape[:-rank])])


def sizes_of(label: Hashable, labels: Sequence[Labels], shapes: Sequence[Shape]) -> list[Any]:
    """The sizes of the axes that have `label`, among arrays with these labels and shapes."""
    axes = zip(itertools.chain(*labels), itertools.chain(*shapes), strict=True)
    return [size for own, size in axes if own == label]


def keeps_blocks(sizes: Sequence[Any], parts: int) -> bool:
    """Whether axes of one label can be cut into `parts` that belong together.

    Their sizes differ where one has a scale for each block of another. Blocks must stay whole.
    """
    return len(set(sizes)) == 1 or all(size % parts == 0 for size in sizes)


@dataclass(frozen=True)
class ResultType:
    shape: Shape
    dtype: str
    labels: Labels
    summed: frozenset[Hashable] = frozenset()  # labels whose shards give partial sums
    reducer: str = "sum"  # or another of `REDUCERS`, if they give those
    peak: int | None = None  # for a "sum_exp", the result that is its maximum


@dataclass(frozen=True)
class Signature:
    operands: tuple[Labels, ...]
    results: tuple[ResultType, ...]
    blocks: Mapping[Hashable, int] = field(default_factory=dict)  # how many, that no split may cut
    # For a label whose axis an einsum has merged from several: their sizes, but for the last one's.
    merged: Mapping[Hashable, Shape] = field(default_factory=dict)
    reduced: frozenset[Hashable] = frozenset()  # labels that only `across_devices` can split
    space: Labels = ()  # of the terms of its sums, unless those run over a product

    def sizes(self, label: Hashable, shapes: Sequence[Shape]) -> list[Any]:
        """The sizes of the operands' axes with `label`, and then its number of blocks, if any."""
        counts = [self.blocks[label]] if label in self.blocks else []
        return [*sizes_of(label, self.operands, shapes), *counts]


class Stages(NamedTuple):
    """An operation cut at its contraction, so that devices can add partial products in between.

    `product` takes the first `factors` operands. `finish` takes the totals and the other operands;
    if it is None, the totals need only be cast to the results' types.
    """

    product: "Operation"
    factors: int
    finish: "Operation | None"


class Library(NamedTuple):
    """A vendor's library, and the function that runs an operation in it."""

    name: str
    run: Callable[..., list[jax.Array]]


# Runs an operation on its operands.
Run: TypeAlias = Callable[["Operation", Sequence[jax.Array]], list[jax.Array]]


class Simplified(NamedTuple):
    """An operation as some work of XLA's, and then another operation."""

    work: str  # what XLA does, for `explain`
    run: Callable[[Run, Sequence[jax.Array]], list[jax.Array]]


# Takes the "sum", "max" or "min" over some axes of a shard, and over the devices that share them.
Combine: TypeAlias = Callable[[jax.Array, str, Sequence[int]], jax.Array]


class Operation(ABC):
    """The static part of one custom call. Subclasses are frozen dataclasses.

    An operation holds no batch size, and accepts more leading axes on all its operands at once,
    each of one size or of size 1. Its results then gain those axes. That is all `vmap` needs.
    """

    # The primitive is "ck_" + name, and the custom call's target "ck_jax_" + name.
    name: ClassVar[str]

    # The batch partitioner broadcasts operands along the axes that devices may split. If that is
    # costly, only the first operand's first axis is offered.
    has_large_weights: ClassVar[bool] = False

    @abstractmethod
    def signature(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Signature:
        """The labels of the operands, and the types of the results."""

    @abstractmethod
    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        """The results in plain JAX, for where there is no kernel. It is never differentiated."""

    @abstractmethod
    def plans(
        self, operands: Sequence[Buffer], results: Sequence[Buffer], arch: Architecture
    ) -> Iterator[Plan]:
        """Ways to run it, best first; a later one serves if an earlier one has no code object.

        Raises `UnsupportedError` if there is none. No buffer is known to be empty.
        """

    def library(self, avals: Sequence[Any], arch: Architecture) -> Library | None:
        """The library that runs it faster than its plans do, and that XLA would not call itself."""
        return None

    def simplified(self, dtypes: Sequence[str], arch: Architecture) -> Simplified | None:
        """What `auto` runs in place of the reference, if it takes none of the plans."""
        return None

    def inner_types(self) -> Set[str]:
        """The types in which its fused function computes."""
        return set()

    def needs_x64(self, avals: Sequence[Any]) -> bool:
        """Whether a call with operands and results of `avals` must be lowered with x64."""
        return needs_x64({*self.inner_types(), *(aval.dtype for aval in avals)})

    def pairs(self) -> Sequence[Sequence[int]]:
        """The positions of operands that must have one shape, so that `vmap` maps both or none."""
        return ()

    def keeping(self, used: Sequence[bool]) -> tuple["Operation", Sequence[int]] | None:
        """The operation with only the `used` results, and the operands it reads; None if fixed."""
        return None

    def with_wide_sums(self, trailing: int | None = None) -> "Operation":
        """The operation with its summed results unrounded, to be added across devices.

        With `trailing`, it sums along only that many last axes, and the results span the others.
        """
        return self

    def stages(self) -> Stages | None:
        """The operation as a product and what follows its sum, or None if it contracts nothing."""
        return None

    def with_divisible_rows(self) -> "Operation":
        """The operation with labels for the axes that it normalizes, if it has any."""
        return self

    def across_devices(
        self, tiles: Mapping[Hashable, int], combine: Combine, *operands: jax.Array
    ) -> list[jax.Array]:
        """As `reference`, on a device that has only `tiles` of some axes that are normalized."""
        return self.reference(*operands)

    def narrowest(self, dtypes: Sequence[str]) -> list[str]:
        """The types to which it rounds operands of `dtypes` first, and in which they may travel."""
        return list(dtypes)

    def narrowed(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """The operands in those types."""
        return list(operands)

    def packed(self) -> Sequence[int]:
        """The positions of operands that hold two arrays side by side, along an unlabelled axis."""
        return ()

    def unpacked(self, operands: Sequence[jax.Array]) -> tuple["Operation", list[jax.Array]]:
        """The same operation and operands, with each packed one as two. Their axes have labels."""
        return self, list(operands)

    def counts_positions(self) -> bool:
        """Whether it computes with positions along its axes, which a device's shard cannot tell."""
        return False

    def reading_positions(
        self, operands: Sequence[jax.Array]
    ) -> tuple["Operation", list[jax.Array]]:
        """The same operation and operands, with those positions as vectors that can be sharded."""
        return self, list(operands)

    def expansion(self) -> Callable[[Run, Sequence[jax.Array]], list[jax.Array]] | None:
        """How one device runs it by other operations, or None if it is a custom call itself."""
        return None
