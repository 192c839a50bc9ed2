"""Launches of ffi/kernels/rearrange/planar.h, for channels first."""

import math
from collections.abc import Callable

from ck_jax._plan.launch import Plan
from ck_jax._plan.rearrange.problem import VECTOR_BYTES, RearrangeProblem
from ck_jax._plan.sizes import Size, ceil_div, round_up

_THREADS = 128
_MAX_PIXELS = 96  # that a thread reads into registers
_MAX_SUMS = 64  # likewise
_MAX_TAPS = 48  # that a kernel unrolls
_MAX_STAGED_RUN_BYTES = 8  # staging took 16x16 patches, in runs of 4 bytes, from 73% to 99%
_MAX_STAGED_RUNS = 256
_MAX_STAGED_BYTES = 26 * 1024

# Larger planes are staged in parts. With runs of 2 or 4 bytes that took 50-70% to 71-95%.
_MAX_PART_RUN_BYTES = 4
_MIN_PART_RUNS = 512
_MAX_PART_RUNS = 1024
_PART_THREADS = 256


def plan(problem: RearrangeProblem) -> Plan | None:
    """Returns the plan, or None if a row of the window does not fit a thread's registers."""
    if problem.geometry.channels > 1 or problem.geometry.width.taps > _MAX_TAPS:
        return None
    return _unfold(problem) if problem.direction == "image_to_column" else _fold(problem)


def _largest_divisor(n: int, limit: int) -> int:
    return max(d for d in range(1, min(n, limit) + 1) if n % d == 0)


def _in_registers(problem: RearrangeProblem, count: int) -> int:
    """How many elements fit `count` registers."""
    return count * 4 // max(problem.element_bytes, 4)


def _longest_run(problem: RearrangeProblem, fits: Callable[[int], bool]) -> int:
    """The most windows that `fits` allows and that are aligned vectors in the columns; or 0."""
    run = math.gcd(problem.geometry.width.windows, VECTOR_BYTES // problem.element_bytes)
    while run and not fits(run):
        run //= 2
    return run


def _launch(
    problem: RearrangeProblem,
    blocks: Callable[[Size], Size],
    threads: int,
    run: int,
    **constants: int,
) -> Plan:
    """`blocks(n)` blocks take n planes, and a thread takes `run` windows at a time."""
    width = problem.geometry.width
    vector = math.gcd(width.size, run * width.stride, VECTOR_BYTES // problem.element_bytes)
    return problem.gpu_plan(
        "planar",
        blocks=blocks,
        threads=round_up(threads, 64),
        constants={"run": run, "image_vector": vector, **constants},
    )


def _unfold(problem: RearrangeProblem) -> Plan | None:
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
        staged = most - most % (geometry.windows // run)
    if not staged and (in_parts := _unfold_in_parts(problem, run, rows)):
        return in_parts
    runs, threads = geometry.columns_size // run_size, staged or _THREADS
    return _launch(
        problem,
        lambda planes: ceil_div(planes * runs, threads),
        threads,
        run,
        rows=rows,
        staged_runs=staged,
        splits_planes=False,
    )


def _unfold_in_parts(problem: RearrangeProblem, run: int, most_rows: int) -> Plan | None:
    """Stages a part of a plane in each block. None if the runs are long, or too few of them fit."""
    geometry = problem.geometry
    _, height, width = geometry.axes
    fitting = _MAX_STAGED_BYTES // (run * width.taps * problem.element_bytes)  # for one row of taps
    plane_runs = geometry.windows // run
    is_long = run * problem.element_bytes > _MAX_PART_RUN_BYTES
    if is_long or min(fitting, plane_runs) < _MIN_PART_RUNS:
        return None
    rows = _largest_divisor(height.taps, min(most_rows, fitting // _MIN_PART_RUNS))
    parts = ceil_div(plane_runs, min(_MAX_PART_RUNS, fitting // rows))
    staged = ceil_div(plane_runs, parts)
    blocks = parts * geometry.patch_size // (rows * width.taps)
    return _launch(
        problem,
        lambda planes: planes * blocks,
        ceil_div(staged, ceil_div(staged, _PART_THREADS)),
        run,
        rows=rows,
        staged_runs=staged,
        splits_planes=True,
    )


def _fold(problem: RearrangeProblem) -> Plan | None:
    depth, height, width = problem.geometry.axes
    run = _longest_run(problem, lambda run: run * width.stride <= _in_registers(problem, _MAX_SUMS))
    if not run:
        return None
    rows = _largest_divisor(height.overlap, _MAX_TAPS // width.taps)
    image_rows = depth.size * round_up(height.size, height.stride)
    runs = image_rows * ceil_div(width.size, run * width.stride)
    return _launch(
        problem, lambda planes: ceil_div(planes * runs, _THREADS), _THREADS, run, rows=rows
    )
