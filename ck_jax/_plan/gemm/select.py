"""Picks among the GEMM planners."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.cpu import cpu_plans
from ck_jax._plan.gemm.hopper import hopper_plans
from ck_jax._plan.gemm.hopper_quantized import with_quantized_plans
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.streaming import streaming_plans
from ck_jax._plan.gemm.tiled import tiled_plans
from ck_jax._plan.gemm.untimed import is_timed, why_xla_is_safer
from ck_jax._plan.launch import Plan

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
    if arch.family == "hopper":
        plans = with_quantized_plans(plans, problem, arch)
    if not is_timed(arch):
        verdict = why_xla_is_safer(problem, arch)
        plans = (replace(plan, slower_than_xla=verdict) for plan in plans)
    yield from plans
