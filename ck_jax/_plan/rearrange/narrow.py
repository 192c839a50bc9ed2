"""Launches of ffi/kernels/rearrange/narrow.h, for channels last with few or odd channels.

A *strand* is one channel of one tap across one window, which a thread follows down the image.
"""

import math

from ck_jax._plan.launch import Plan
from ck_jax._plan.rearrange.problem import VECTOR_BYTES, RearrangeProblem
from ck_jax._plan.sizes import ceil_div
from ck_jax._programs.dtypes import bits

_THREADS = (128, 256, 512)
_BYTES_PER_THREAD = 96  # of shared memory: a multiprocessor of either vendor holds several blocks
_STRANDS_PER_THREAD = 16  # the kernels unroll them
_MAX_LOADS = 96  # that a summing thread has in flight, each with a register
_MAX_SPAN = 48  # rows of a strand that a thread holds in registers
_WINDOW_ROWS = 4  # in a tile of columns
_IMAGE_ROWS = 8  # in a tile of the image


def _even_part(size: int, limit: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts, of at most `limit`, that cover `size`.

    It is a multiple of `multiple` if the limit allows.
    """
    multiple = multiple if multiple <= limit else 1
    steps = ceil_div(size, multiple)
    return ceil_div(steps, ceil_div(steps, limit // multiple)) * multiple


def _strands_per_window(problem: RearrangeProblem) -> int:
    geometry = problem.geometry
    return geometry.groups * geometry.width.taps * geometry.channels


def _column_tile(problem: RearrangeProblem, threads: int) -> tuple[int, int] | None:
    """The height and width of a tile, in windows."""
    _, height, width = problem.geometry.axes
    patch_bytes = problem.geometry.patch_size * problem.element_bytes
    most_rows = min(_WINDOW_ROWS, (_MAX_SPAN - height.span()) // height.stride + 1)
    if most_rows < 1:
        return None
    rows = _even_part(height.windows, most_rows)
    windows = min(
        (threads * _BYTES_PER_THREAD // rows - 2 * VECTOR_BYTES) // patch_bytes,
        threads * _STRANDS_PER_THREAD // _strands_per_window(problem),
    )
    if not windows:
        return None
    aligned = VECTOR_BYTES // math.gcd(patch_bytes, VECTOR_BYTES)
    return rows, _even_part(width.windows, windows, aligned)


def _image_tile(problem: RearrangeProblem, threads: int) -> tuple[int, int] | None:
    """The height and width of a tile, in strides."""
    _, height, width = problem.geometry.axes
    if max(height.stride, height.span()) > _MAX_SPAN:
        return None
    rows = _even_part(ceil_div(height.size, height.stride), ceil_div(_IMAGE_ROWS, height.stride))
    strand_bytes = rows * height.stride * bits(problem.sum_dtype) // 8
    per_thread = min(ceil_div(_MAX_LOADS, rows * height.taps), _STRANDS_PER_THREAD)
    strands = min(threads * _BYTES_PER_THREAD // strand_bytes, threads * per_thread)
    stride_size = width.stride * problem.geometry.groups * problem.geometry.channels
    windows = min(
        strands // _strands_per_window(problem), threads * _STRANDS_PER_THREAD // stride_size
    )
    # The threads of windows that hang over the tile's sides are partly idle.
    overhang = (width.padding - 1) // width.stride + 1
    overhang += (width.span() - 1 - width.padding) // width.stride
    if windows <= max(2 * overhang, 0):
        return None
    return rows, _even_part(ceil_div(width.size, width.stride), windows - overhang)


def _keeps_tap(problem: RearrangeProblem, threads: int) -> bool:
    """Whether each thread keeps to one tap.

    That pays where a strand is one element: 1-D signals went from 62-78% to 80-90%.
    """
    height = problem.geometry.height
    return height.taps == height.windows == 1 and _strands_per_window(problem) <= threads


def plan(problem: RearrangeProblem) -> Plan | None:
    """The smallest blocks that hold a worthwhile tile, or None if none do."""
    axes = problem.geometry.axes
    if problem.direction == "image_to_column":
        find_tile = _column_tile
        depth, height, width = (axis.windows for axis in axes)
    else:
        find_tile = _image_tile
        depth, height, width = axes[0].size, *(ceil_div(a.size, a.stride) for a in axes[1:])
    found = ((threads, find_tile(problem, threads)) for threads in _THREADS)
    threads, tile = next((pair for pair in found if pair[1]), (0, None))
    if tile is None:
        return None
    tiles = depth * ceil_div(height, tile[0]) * ceil_div(width, tile[1])
    return problem.gpu_plan(
        "narrow",
        blocks=lambda images: images * tiles,
        threads=threads,
        constants={
            "tile_height": tile[0],
            "tile_width": tile[1],
            "keeps_tap": _keeps_tap(problem, threads),
        },
    )
