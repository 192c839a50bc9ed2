"""Picks among the convolution planners."""

from collections.abc import Callable, Iterator

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.implicit import implicit_plans
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.launch import Plan

# In order of preference. A planner yields nothing for a problem that a later one serves better.
_PLANNERS: tuple[Callable[[ConvProblem, Architecture], Iterator[Plan]], ...] = (
    # Sliding windows: depthwise, small groups and few channels.
    implicit_plans,
)


def conv_plans(problem: ConvProblem, arch: Architecture) -> Iterator[Plan]:
    """Yields ways to run `problem`, best first."""
    for planner in _PLANNERS:
        yield from planner(problem, arch)
