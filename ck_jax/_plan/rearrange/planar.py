"""Launches of ffi/kernels/rearrange/planar.h, for channels first."""

import math
from collections.abc import Callable

from ck_jax._plan.launch import Plan
from ck_jax._plan.rearrange.problem import VECTOR_BYTES, Problem
from ck_jax._plan.sizes import ceil_div

_THREADS = 128
_MAX_PIXELS = 96  # that a thread reads into registers
_MAX_SUMS = 64  # likewise
_MAX_TAPS = 48  # that a kernel unrolls
_MAX_STAGED_RUN_BYTES = 8  # staging took 16x16 patches, in runs of 4 bytes, from 73% to 99%
_MAX_STAGED_RUNS = 256
_MAX_STAGED_BYTES = 26 * 1024


def plan(problem: Problem) -> Plan | None:
    """None if a row of the window does not fit a thread's registers."""
    if problem.geometry.channels > 1 or problem.geometry.width.taps > _MAX_TAPS:
        return None
    return _unfold(problem) if problem.direction == "image_to_column" else _fold(problem)


def _largest_divisor(n: int, limit: int) -> int:
    return max(d for d in range(1, min(n, limit) + 1) if n % d == 0)


def _in_registers(problem: Problem, count: int) -> int:
    """How many elements fit `count` registers."""
    return count * 4 // max(problem.element_bytes, 4)


def _longest_run(problem: Problem, fits: Callable[[int], bool]) -> int:
    """The most windows that `fits` allows and that are aligned vectors in the columns; or 0."""
    run = math.gcd(problem.geometry.width.windows, VECTOR_BYTES // problem.element_bytes)
    while run and not fits(run):
        run //= 2
    return run


def _launch(problem: Problem, runs: int, block_runs: int, run: int, **constants: int) -> Plan:
    """A thread takes one of each plane's `runs` runs."""
    width = problem.geometry.width
    vector = math.gcd(width.size, run * width.stride, VECTOR_BYTES // problem.element_bytes)
    return problem.gpu_plan(
        "planar",
        blocks=lambda planes: ceil_div(planes * runs, block_runs),
        threads=ceil_div(block_runs, 64) * 64,
        constants={"run": run, "image_vector": vector, **constants},
    )


def _unfold(problem: Problem) -> Plan | None:
    geometry = problem.geometry
    _, height, width = geometry.axes
    max_pixels = _in_registers(problem, _MAX_PIXELS)
    run = _longest_run(problem, lambda run: width.span(run) <= max_pixels)
    if not run:
        return None
    rows = _largest_divisor(height.taps, max_pixels // width.span(run))
    run_size = run * width.taps * rows
    staged = 0
    if run * problem.element_bytes <= _MAX_STAGED_RUN_BYTES:
        most = min(_MAX_STAGED_RUNS, _MAX_STAGED_BYTES // (run_size * problem.element_bytes))
        staged = most - most % (math.prod(axis.windows for axis in geometry.axes) // run)
    runs = geometry.columns_size // run_size
    return _launch(problem, runs, staged or _THREADS, run, rows=rows, staged_runs=staged)


def _fold(problem: Problem) -> Plan | None:
    depth, height, width = problem.geometry.axes
    run = _longest_run(problem, lambda run: run * width.stride <= _in_registers(problem, _MAX_SUMS))
    if not run:
        return None
    rows = _largest_divisor(height.overlap, _MAX_TAPS // width.taps)
    image_rows = depth.size * ceil_div(height.size, height.stride) * height.stride
    runs = image_rows * ceil_div(width.size, run * width.stride)
    return _launch(problem, runs, _THREADS, run, rows=rows)
