"""Launches of ffi/cpu/rearrange.h. Speedups here are over XLA, on two Zen 3 cores."""

import math
from collections.abc import Sequence

from ck_jax._plan.launch import Plan
from ck_jax._plan.rearrange.problem import RearrangeProblem
from ck_jax._plan.sizes import ceil_div
from ck_jax._programs.dtypes import is_float

_PIECE_BYTES = 16 * 1024  # of columns: half of a first-level cache
_MOST_SUMS = 8192  # on a task's stack
_TASK_BYTES = 512 * 1024  # of traffic. Neighbouring tasks read some of the same cache lines
# At 15 MB, streaming saves a fifth to a third of the time. A smaller result stays in the cache, and
# glibc maps a larger one afresh, after which streaming costs a tenth.
_STREAMED_BYTES = range(2**23, 2**25)

# Elements. A call saves nothing at 2**11 of them, 10 to 50 us at 2**15, and 50 to 570 us near this.
_SMALL = 2**17
# With channels first, each tap of each channel is a loop over the windows. Unfolding 64 of them
# runs at 0.3 to 0.7x, and 144 at 1.1 to 1.9x. Folding 16 takes twice the time of our XLA form.
_FEWEST_WINDOWS = {"image_to_column": 128, "column_to_image": 32}


def plan(problem: RearrangeProblem) -> Plan:
    """One source serves every geometry, since compiling it in gained a sixth at most."""
    geometry = problem.geometry
    depth, height, width = geometry.axes
    if problem.direction == "image_to_column":
        slices, sizes = depth.windows, (height.windows, width.windows, 1)
        # With taps first, each tap of a piece is written by itself.
        window = geometry.channels if geometry.taps_first else geometry.patch_size
        piece = _piece(sizes, _PIECE_BYTES // (window * problem.element_bytes))
    else:
        slices, sizes = depth.size, (height.size, width.size, geometry.groups * geometry.channels)
        piece = _piece(sizes, _MOST_SUMS)
    image_pieces = slices * math.prod(map(ceil_div, sizes, piece))
    image_traffic = (geometry.image_size + geometry.columns_size) * problem.element_bytes
    pieces = problem.images * image_pieces
    task_pieces = ceil_div(_TASK_BYTES * image_pieces, image_traffic)
    launch = problem.launch(
        "cpu",
        "cpu/rearrange.h",
        grid=(ceil_div(pieces, task_pieces),),
        block=1,
        sizes={
            "pieces": pieces,
            "streams": int(_streams(problem)),
            "task_pieces": task_pieces,
            **dict(zip(("piece_height", "piece_width", "piece_elements"), piece, strict=True)),
        },
        constants={"most_sums": _MOST_SUMS, "piece_bytes": _PIECE_BYTES},
        generic=True,
    )
    return Plan((launch,), slower_than_xla=_why_xla_is_faster(problem))


def _streams(problem: RearrangeProblem) -> bool:
    """Whether the columns are put together piece by piece, and written past the caches."""
    geometry = problem.geometry
    return (
        problem.direction == "image_to_column"
        and not geometry.taps_first
        and geometry.patch_size * problem.element_bytes <= _PIECE_BYTES
        and problem.typical_size * problem.element_bytes in _STREAMED_BYTES
    )


def _piece(sizes: Sequence[int], limit: int) -> list[int]:
    """The shape of even, contiguous parts of an array, of at most `limit` elements or else one."""
    piece = []
    for size in reversed(sizes):
        piece.append(ceil_div(size, ceil_div(size, max(limit, 1))))
        limit //= size
    return piece[::-1]


def _why_xla_is_faster(problem: RearrangeProblem) -> str | None:
    geometry = problem.geometry
    if problem.typical_size < _SMALL:
        return "the problem is too small to gain from a CPU kernel"
    if geometry.groups > 1 and geometry.channels < 8:  # 0.6 to 1.1x; with 16 channels, 1.3 to 4x
        return "on the CPU, XLA is faster for groups of a few channels"
    if geometry.overlap == 1 and not _gathers_long_runs(problem):
        return "windows that do not overlap are a reshape or transposition, where XLA is as fast"
    if geometry.taps_first and geometry.windows < _FEWEST_WINDOWS[problem.direction]:
        return "on the CPU, XLA is faster on channels-first images with so few windows"
    if problem.direction == "column_to_image":
        return _why_sums_are_slower(problem)
    if problem.mean:
        return "XLA divides each pixel once, and the kernel once for each window"
    return None


def _run_length(problem: RearrangeProblem) -> int:
    """Counts the elements that adjoin in both a channels-last image and its columns."""
    geometry = problem.geometry
    taps_adjoin = geometry.width.dilation == 1 and geometry.groups == 1
    return geometry.channels * (geometry.width.taps if taps_adjoin else 1)


def _gathers_long_runs(problem: RearrangeProblem) -> bool:
    """Whether it is like cutting a channels-last image into patches, which runs at 1.1 to 17x.

    Other windows that do not overlap reach down to 0.2x.
    """
    depth, height, width = problem.geometry.axes
    transposes = depth.taps * height.taps > 1 and width.windows > 1
    return transposes and not problem.geometry.taps_first and _run_length(problem) >= 8


def _why_sums_are_slower(problem: RearrangeProblem) -> str | None:
    geometry = problem.geometry
    if is_float(problem.dtype) and problem.element_bytes == 1:  # 0.5 to 1.2x
        return "on the CPU, XLA sums fp8 faster"
    if not geometry.taps_first and _run_length(problem) < 4:  # 0.3 to 1.3x
        return "on the CPU, XLA is faster where the columns hold runs of under 4 elements"
    # XLA then needs one pass: 0.7 to 1x. It loses by 2x or more on longer windows with channels
    # last, and mostly on 16-bit sums.
    taps = [axis.taps for axis in geometry.axes if axis.taps > 1]
    is_one_pass = len(taps) == 1 and (geometry.taps_first or taps[0] <= 5)
    if is_one_pass and (problem.element_bytes >= 4 or problem.mean):
        return "on the CPU, XLA is faster at summing windows that extend along one axis"
    return None
