"""Picks among the attention planners."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.filling import filling_launches
from ck_jax._plan.attention.hopper import hopper_attention_plans
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.attention.tiled import tiled_attention_plans
from ck_jax._plan.attention.verdicts import why_xla_is_faster
from ck_jax._plan.launch import Plan, launchable

# In order of preference. A planner yields nothing for a problem that a later one serves better.
_PLANNERS: tuple[Callable[[AttentionProblem, Architecture], Iterator[Plan]], ...] = (
    hopper_attention_plans,
    tiled_attention_plans,
)


def attention_plans(problem: AttentionProblem, arch: Architecture) -> Iterator[Plan]:
    """Ways to run `problem`, best first."""
    if arch.vendor == "cpu":
        raise UnsupportedError("on the CPU, XLA runs it tile by tile")
    unfilled = problem.without("filling")
    verdict, last = why_xla_is_faster(problem, arch), filling_launches(problem)
    plans = (
        replace(plan, launches=(*plan.launches, *last), slower_than_xla=verdict)
        for planner in _PLANNERS
        for plan in planner(unfilled, arch)
    )
    return launchable(plans, arch)
