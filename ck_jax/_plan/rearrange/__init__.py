"""Chooses the kernels of `image_to_column` and `column_to_image`."""

from collections.abc import Iterator

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Plan
from ck_jax._plan.rearrange import cpu, direct, narrow, planar
from ck_jax._plan.rearrange.problem import Problem
from ck_jax._plan.sizes import typical

# With no more elements than this, a launch costs more than the generic kernel's index arithmetic.
_SMALL_PER_CORE = 2048
# Below this, a thousand calls would not win back the time of a compile.
_SMALL_ON_CPU = 2**20


def plans(problem: Problem, arch: Architecture) -> Iterator[Plan]:
    """A kernel compiled for the geometry where that is faster, then one that takes any."""
    problem = problem.simplified()
    size = typical(problem.images) * max(problem.geometry.columns_size, problem.geometry.image_size)
    if arch.vendor == "cpu":
        if size > _SMALL_ON_CPU:
            yield cpu.plan(problem, generic=False)
        yield cpu.plan(problem, generic=True)
        return
    if size > _SMALL_PER_CORE * arch.cores and not direct.is_as_fast_generic(problem):
        yield _specialised(problem) or direct.plan(problem, arch, generic=False)
    yield direct.plan(problem, arch, generic=True)


def _specialised(problem: Problem) -> Plan | None:
    if not problem.has_32_bit_offsets:
        return None
    if problem.geometry.taps_first:
        return planar.plan(problem)
    return None if direct.is_coalesced(problem) else narrow.plan(problem)
