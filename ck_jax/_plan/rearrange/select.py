"""Picks among the planners of `image_to_column` and `column_to_image`."""

from collections.abc import Iterator

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Plan, launchable
from ck_jax._plan.rearrange import cpu, direct, narrow, planar
from ck_jax._plan.rearrange.problem import VECTOR_BYTES, RearrangeProblem

# Problems of no more elements than this would not win back the time of a compile.
_SMALL_PER_CORE = 2048


def rearrange_plans(problem: RearrangeProblem, arch: Architecture) -> Iterator[Plan]:
    """Ways to run `problem`, best first."""
    problem = problem.simplified()
    if arch.vendor == "cpu":
        yield cpu.plan(problem)
    else:
        yield from launchable(_gpu_plans(problem, arch), arch)


def _gpu_plans(problem: RearrangeProblem, arch: Architecture) -> Iterator[Plan]:
    """A kernel compiled for the geometry where that is faster, then one that takes any."""
    if problem.typical_size > _SMALL_PER_CORE * arch.cores and not _generic_keeps_up(problem):
        yield _specialised(problem) or direct.plan(problem, arch, generic=False)
    yield direct.plan(problem, arch, generic=True)


def _generic_keeps_up(problem: RearrangeProblem) -> bool:
    """Whether traffic hides the run-time index arithmetic: 98% with a load for every other store.

    With fewer loads an H100 still keeps up, but an H200 does not.
    """
    geometry = problem.geometry
    is_wide_copy = problem.copies_bits and direct.vector_bytes(problem) == VECTOR_BYTES
    reads_enough = geometry.columns_size <= 2 * geometry.image_size
    return is_wide_copy and reads_enough and problem.has_32_bit_offsets


def _specialised(problem: RearrangeProblem) -> Plan | None:
    """Returns the planar or the narrow kernel's plan, unless the direct one is the better."""
    if not problem.has_32_bit_offsets:
        return None
    if problem.geometry.taps_first:
        return planar.plan(problem)
    if direct.vector_bytes(problem) >= 8 or _is_dense_sum(problem):
        return None
    return narrow.plan(problem)


def _is_dense_sum(problem: RearrangeProblem) -> bool:
    """Whether a direct thread makes many loads, from cache lines that its neighbours share.

    3x3 windows of 33 channels then run at 93%, and through shared memory at 71%.
    """
    geometry = problem.geometry
    overlap = geometry.overlap
    if problem.direction != "column_to_image" or geometry.width.stride > 1 or overlap < 3:
        return False
    return overlap <= 9 or geometry.groups * geometry.channels * problem.element_bytes >= 12
