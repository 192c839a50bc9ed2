"""Describes the factor A of a convolution's GEMM: a matrix of windows that is never stored.

Its rows are windows, and its columns the channels of each tap. `kernels/gemm/windows.h` is the
other side of this interface.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ck_jax._plan.conv.windows import Pass
from ck_jax._plan.rearrange.geometry import Axis
from ck_jax._plan.sizes import Size, ceil_div, round_up

INSTRUCTION_DEPTH = 16  # the values of K in one `wgmma`


@dataclass(frozen=True)
class Windowing:
    """Says how a `GemmProblem` reads its `a`, which holds (images * pixels, channels).

    The first axis of that problem's batch counts stride phases, and the last counts groups.
    """

    kind: Pass
    axes: tuple[Axis, ...]  # the forward's in every pass
    images: Size
    channels: int  # of `a`, in one group
    tap_columns: int  # the channels with their padding, which reads as zeros or is not stored
    shares_pixels: bool = False  # the taps of a window's row take their pixels from one load

    @property
    def sums_taps(self) -> bool:
        """Whether K runs over the columns. Otherwise M does, and K over the windows."""
        return self.kind != "weight_gradient"

    @property
    def multiplied_columns(self) -> int:
        """The columns of a tap that Hopper's kernel multiplies. It skips a `wgmma` on padding."""
        if not self.sums_taps:
            return self.tap_columns
        return round_up(self.channels, INSTRUCTION_DEPTH)

    @property
    def phases(self) -> int:
        """A strided image gradient is this many dense ones, one for each offset within a stride."""
        return math.prod(axis.stride for axis in self.axes) if self.kind == "image_gradient" else 1

    @cached_property
    def phase_axes(self) -> tuple[tuple[Axis, ...], ...]:
        """For each axis, the windows over `a` of each phase that has taps, most taps first."""
        if self.kind != "image_gradient":
            return tuple((axis,) for axis in self.axes)
        return tuple(
            tuple(_phase(axis, tap) for tap in range(min(axis.tap_step, axis.taps)))
            for axis in self.axes
        )

    @cached_property
    def walked(self) -> tuple[Axis, ...]:
        """The axes that the loader walks: the first phase's, with rows padded if taps share."""
        *outer, width = (phases[0] for phases in self.phase_axes)
        return (*outer, replace(width, windows=_row_pitch(width)) if self.shares_pixels else width)

    @property
    def rows(self) -> Size:
        return self.images * math.prod(axis.windows for axis in self.walked)

    @property
    def columns(self) -> int:
        return math.prod(axis.taps for axis in self.walked) * self.tap_columns

    @property
    def padded_rows(self) -> tuple[int, int] | None:
        """If runs of the product's rows end in padding: their length, and how many are stored."""
        if self.sums_taps:
            pitch, kept = self.walked[-1].windows, self.phase_axes[-1][0].windows
        else:
            pitch, kept = self.tap_columns, self.channels
        return (pitch, kept) if pitch != kept else None

    @property
    def moves_rows(self) -> bool:
        """Whether the product's rows are not those of the results."""
        return self.phases > 1 or bool(self.padded_rows)


def _phase(axis: Axis, first_tap: int) -> Axis:
    """The windows over the output that reach the pixels under this tap and each `tap_step`-th."""
    taps = ceil_div(axis.taps - first_tap, axis.tap_step)
    first_window = -((first_tap * axis.dilation - axis.padding) // axis.stride)
    padding = (taps - 1) * axis.window_step - first_window
    return Axis(axis.windows, ceil_div(axis.size, axis.stride), taps, 1, axis.window_step, padding)


def _row_pitch(axis: Axis) -> int:
    """How far apart rows of pixels must lie in a list, if window w's taps are read from item w on.

    The padding before a row also serves as that after the row above.
    """
    span = axis.span(axis.windows)
    overlapped = max(axis.size + axis.padding, span - axis.padding)
    return max(axis.windows, min(span, overlapped))
