"""Launches of ffi/kernels/rearrange/planar.h, for channels first."""

import math

from ck_jax._plan.launch import Plan
from ck_jax._plan.rearrange.problem import VECTOR_BYTES, Problem
from ck_jax._plan.sizes import ceil_div

_THREADS = 128
_MAX_PIXELS = 96  # that a thread reads into registers, at up to 4 bytes each
_MAX_SUMS = 64
_MAX_TAPS = 128  # that a kernel unrolls
_MAX_OWN_STORES = 2
_RUN_BYTES = VECTOR_BYTES


def _largest_divisor(n: int, limit: int) -> int:
    return max(d for d in range(1, min(n, limit) + 1) if n % d == 0)


def plan(problem: Problem) -> Plan | None:
    """None if a row of the window does not fit a thread's registers."""
    depth, height, width = problem.geometry.axes
    to_columns = problem.direction == "image_to_column"
    vector = VECTOR_BYTES // problem.element_bytes
    max_pixels = (_MAX_PIXELS if to_columns else _MAX_SUMS) * 4 // max(problem.element_bytes, 4)

    def pixels(run: int) -> int:
        return width.span(run) if to_columns else run * width.stride

    run = math.gcd(width.windows, _RUN_BYTES // problem.element_bytes)
    while run and pixels(run) > max_pixels:
        run //= 2
    unrolled_taps = width.taps * (1 if to_columns else height.overlap)
    if not run or unrolled_taps > _MAX_TAPS or problem.geometry.channels > 1:
        return None

    image_vector = math.gcd(width.size, run * width.stride, vector)
    constants = {"run": run, "image_vector": image_vector}
    if to_columns:
        constants["rows"] = rows = _largest_divisor(height.taps, max_pixels // pixels(run))
        threads = problem.geometry.columns_size // (run * width.taps * rows)
    else:
        constants["deals_stores"] = pixels(run) > _MAX_OWN_STORES * image_vector
        rows = ceil_div(height.size, height.stride) * height.stride
        threads = depth.size * rows * ceil_div(width.size, pixels(run))
    return problem.gpu_plan(
        "planar",
        blocks=lambda planes: ceil_div(planes * threads, _THREADS),
        threads=_THREADS,
        constants=constants,
    )
