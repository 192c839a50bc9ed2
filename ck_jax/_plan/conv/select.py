"""Picks among the convolution planners."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.cpu import cpu_conv_plans
from ck_jax._plan.conv.depthwise import depthwise_plans
from ck_jax._plan.conv.hopper import hopper_conv_plans
from ck_jax._plan.conv.implicit import implicit_plans
from ck_jax._plan.conv.patch import patch_plans
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.gemm.select import gemm_plans
from ck_jax._plan.launch import Plan, launchable

_UNTIMED = (
    "our convolution has not been timed on {}. `python -m ck_jax tune --script FILE` measures it "
    "and the vendor's library for each pass of a program, and `auto` then takes the faster"
)
_SAVES_NO_PASS = "cuDNN multiplies float32 faster, and XLA applies the epilogue as it transposes"

# For GPUs, in order of preference. Each yields nothing if a later one serves the problem better.
_PLANNERS: tuple[Callable[[ConvProblem, Architecture], Iterator[Plan]], ...] = (
    # Sliding windows: depthwise, small groups and few channels.
    depthwise_plans,
    patch_plans,
    # Implicit GEMMs.
    hopper_conv_plans,
    implicit_plans,
)


def conv_plans(problem: ConvProblem, arch: Architecture, *, rival_widens: bool) -> Iterator[Plan]:
    """Yields ways to run `problem`, best first.

    A planner compares its kernel with the library's convolution in the factors' own type. With
    `rival_widens`, XLA would have to convolve 16-bit factors in float32, which is far slower.
    """
    if problem.is_pointwise:
        plans = gemm_plans(problem.gemm, arch)
        # On an H200, 40x192x24x24 to 384 features with SiLU took 64 us, and 50 in XLA.
        if problem.is_transposed_after and arch.is_timed and problem.gemm.spec.tf32:
            plans = (replace(plan, slower_than_xla=_SAVES_NO_PASS) for plan in plans)
    elif arch.vendor == "cpu":
        plans = cpu_conv_plans(problem, arch)
    else:
        plans = (plan for planner in _PLANNERS for plan in planner(problem, arch))
    for plan in launchable(plans, arch):
        if arch.vendor != "cpu" and not arch.is_timed:
            yield replace(plan, slower_than_xla=_UNTIMED.format(arch.name))
        else:
            yield replace(plan, slower_than_xla=None) if rival_widens and arch.is_timed else plan
