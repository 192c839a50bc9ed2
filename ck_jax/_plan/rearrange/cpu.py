"""Launches of ffi/cpu/rearrange.h."""

from ck_jax._plan.launch import Plan
from ck_jax._plan.rearrange.problem import Problem
from ck_jax._plan.sizes import ceil_div

_PIECE_BYTES = 16 * 1024  # of columns: half of a first-level cache
_MAX_SUMS = 2048  # on a task's stack
_TASK_BYTES = 256 * 1024  # of traffic, beside which handing out a task costs little


def _why_slower(problem: Problem) -> str | None:
    width = problem.geometry.width
    if problem.mean and problem.direction == "image_to_column":
        return "XLA divides each pixel once, and the kernel once for each window"
    if problem.geometry.taps_first and width.taps == width.stride > 4:
        return "channels-first patches are a transposition, which XLA does faster"
    return None


def plan(problem: Problem, *, generic: bool) -> Plan:
    geometry = problem.geometry
    depth, height, width = geometry.axes
    if problem.direction == "image_to_column":
        rows, length = depth.windows * height.windows, width.windows
        # With taps first, a piece is many short runs, each of them written only once.
        window = geometry.channels if geometry.taps_first else geometry.patch_size
        piece = ceil_div(_PIECE_BYTES, window * problem.element_bytes)
    else:
        rows, length = depth.size * height.size, width.size * geometry.groups * geometry.channels
        piece = _MAX_SUMS
    pieces = rows * ceil_div(length, piece)
    traffic = (geometry.image_size + geometry.columns_size) * problem.element_bytes
    task_pieces = ceil_div(_TASK_BYTES * pieces, traffic)
    sizes = {"piece": piece, "task_pieces": task_pieces}
    launch = problem.launch(
        "cpu",
        "cpu/rearrange.h",
        grid=(ceil_div(problem.images * pieces, task_pieces),),
        block=1,
        sizes=sizes if generic else {},
        constants={"max_piece": _MAX_SUMS, **({} if generic else sizes)},
        generic=generic,
    )
    return Plan((launch,), slower_than_xla=_why_slower(problem))
