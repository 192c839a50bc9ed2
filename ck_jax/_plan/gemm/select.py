"""Picks among the GEMM planners."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.cpu import cpu_plans
from ck_jax._plan.gemm.groups import rows_per_matrix
from ck_jax._plan.gemm.hopper import hopper_plans
from ck_jax._plan.gemm.hopper_dequantizing import can_dequantize
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.streaming import streaming_plans
from ck_jax._plan.gemm.tiled import tiled_plans
from ck_jax._plan.gemm.untimed import why_xla_is_safer
from ck_jax._plan.launch import Plan, launchable

# On an H200 at 4096x14336, XLA dequantizes in 78 us and the dense GEMM takes 40. The portable loop
# takes 0.7 to 1 us for each row.
_MOST_ROWS_ON_RARE_FORMS = 128
# Widening fp8 holds up the matrix units: 4496x5120x1152 takes 150 us, and XLA's two steps 76.
_MOST_ROWS_ON_FP8 = 384

# In order of preference. A planner yields nothing for a problem that a later one serves better.
_PLANNERS: tuple[Callable[[GemmProblem, Architecture], Iterator[Plan]], ...] = (
    streaming_plans,
    hopper_plans,
    tiled_plans,
)


def gemm_plans(problem: GemmProblem, arch: Architecture) -> Iterator[Plan]:
    """Ways to run `problem`, best first."""
    if arch.vendor == "cpu":
        yield from cpu_plans(problem, arch)
        return
    plans: Iterator[Plan] = (plan for planner in _PLANNERS for plan in planner(problem, arch))
    if not arch.is_timed:  # the planners' own reasons were measured on another chip
        verdict = why_xla_is_safer(problem, arch)
        plans = (replace(plan, slower_than_xla=verdict) for plan in plans)
    elif verdict := _why_dense_weights_are_faster(problem):
        plans = (replace(plan, slower_than_xla=verdict) for plan in plans)
    yield from launchable(plans, arch)


def _why_dense_weights_are_faster(problem: GemmProblem) -> str | None:
    """Only Hopper's dequantizing loop keeps up with the dense GEMM, and not on fp8."""
    spec = problem.spec
    if not problem.b_scales or not spec.may_round_b(problem.b_scales[0].dtype):
        return None
    if spec.group_index and spec.b_indexed_axis == -1:  # 141 us to 113, even for one row
        return "16-bit weights are faster where a group index runs along the last axis"
    most_rows: float = _MOST_ROWS_ON_RARE_FORMS
    if can_dequantize(problem):
        most_rows = _MOST_ROWS_ON_FP8 if problem.b[0].dtype.startswith("float8") else math.inf
    if rows_per_matrix(problem) <= most_rows:
        return None
    return "with so many rows, 16-bit weights are faster than this form of quantized ones"
