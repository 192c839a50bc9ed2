"""Launches of ffi/kernels/rearrange/direct.h, which takes every geometry."""

import math

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Plan
from ck_jax._plan.rearrange.problem import VECTOR_BYTES, RearrangeProblem
from ck_jax._plan.sizes import ceil_div

_THREADS = 256


def vector_bytes(problem: RearrangeProblem) -> int:
    """The widest access that stays within one pixel's channels."""
    return math.gcd(problem.geometry.channels * problem.element_bytes, VECTOR_BYTES)


def _per_thread(problem: RearrangeProblem, access_bytes: int, generic: bool) -> int:
    """Returns a thread's results: enough that it has several loads in flight."""
    if problem.direction == "column_to_image" and (generic or problem.geometry.overlap > 2):
        return 1
    return 2 if access_bytes == VECTOR_BYTES else 4


def _generic_blocks_per_core(problem: RearrangeProblem, arch: Architecture) -> int:
    """Generic sums have one load in flight a thread, so they want all the threads they can get.

    Eight blocks for six took them from 86% to 94%. AMD's compiler spills under such a cap, and so
    would wider sums.
    """
    is_light = problem.dtype in ("float16", "bfloat16", "float32") and problem.has_32_bit_offsets
    sums = problem.direction == "column_to_image"
    return 8 if sums and is_light and arch.vendor == "nvidia" else 1


def plan(problem: RearrangeProblem, arch: Architecture, *, generic: bool) -> Plan:
    access_bytes = vector_bytes(problem)
    if generic and access_bytes < VECTOR_BYTES:
        access_bytes = problem.element_bytes  # fewer instances
    dtype = problem.dtype
    vectors = problem.geometry.channels * problem.element_bytes // access_bytes
    if problem.copies_bits:
        dtype = f"uint{8 * min(access_bytes, 4)}"
    problem = problem.with_channels(vectors, dtype)

    geometry = problem.geometry
    size = geometry.columns_size if problem.direction == "image_to_column" else geometry.image_size
    per_thread = _per_thread(problem, access_bytes, generic)
    return problem.gpu_plan(
        "direct",
        blocks=lambda images: ceil_div(images * size, _THREADS * per_thread),
        threads=_THREADS,
        constants={"vector": access_bytes // problem.element_bytes, "per_thread": per_thread},
        generic=generic,
        blocks_per_core=_generic_blocks_per_core(problem, arch) if generic else 1,
    )
