"""Describes how a product's factors are read through the windows of a convolution.

A convolution relates three arrays, with channels last and their spatial axes merged:

    image   (*batch, pixels, C)
    kernel  (*batch, taps * C / groups, N)
    output  (*batch, windows, N)

Each of its passes multiplies two of them, and gives an array shaped like the third.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from ck_jax._plan.rearrange.geometry import Axis

Pass: TypeAlias = Literal["forward", "image_gradient", "weight_gradient"]
Role: TypeAlias = Literal["image", "kernel", "output"]


class Roles(NamedTuple):
    a: Role
    b: Role
    result: Role


ROLES: dict[Pass, Roles] = {
    "forward": Roles("image", "kernel", "output"),
    "image_gradient": Roles("output", "kernel", "image"),
    "weight_gradient": Roles("image", "output", "kernel"),
}


@dataclass(frozen=True)
class Windows:
    """One pass of a convolution. Its `axes` are the forward's in every pass."""

    axes: tuple[Axis, ...]  # 1 to 3
    group_size: int | None = None  # the features of a group, if there are several groups
    kind: Pass = "forward"
    channels_first: bool = False  # for the caller, so that XLA transposes the result

    @property
    def pixels(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(axis.windows for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def roles(self) -> Roles:
        return ROLES[self.kind]

    @property
    def transposes(self) -> tuple[bool, bool]:
        """Gives `transpose_a` and `transpose_b` of the GEMM that this pass amounts to."""
        return self.kind == "weight_gradient", self.kind == "image_gradient"

    def giving(self, role: Role) -> "Windows":
        """Returns the pass of the same convolution whose result has `role`."""
        (kind,) = (kind for kind, roles in ROLES.items() if roles.result == role)
        return replace(self, kind=kind)

    def groups(self, b: Sequence[Any]) -> Any:
        """Counts the groups from the second factor's shape, of which a device may have a part."""
        return b[-1] // self.group_size if self.group_size else 1

    def as_matrices(self, a: Sequence[Any], b: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Returns the shapes of that GEMM's matrices, which are never stored, from the factors'.

        With groups, each column of the result has its own `a`, so only the sizes are a GEMM's.
        """
        groups = self.groups(b)
        depth = self.taps * (a[-1] // groups)
        if self.kind != "image_gradient":
            return [(*a[:-2], self.count, depth), tuple(b)]
        return [(*a[:-2], self.pixels, depth), (*b[:-2], b[-2] // self.taps * groups, depth)]
