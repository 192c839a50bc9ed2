"""Places among a problem's plans those of Hopper's loops for quantized factors that no GPU has run.

They are the dequantizing loop, and the promoting loop with any but float32 scales on columns of B.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.groups import rows_per_matrix
from ck_jax._plan.gemm.hopper import (
    can_promote,
    configured_plan,
    has_tried_form,
    is_covered,
    ranked_plans,
)
from ck_jax._plan.gemm.hopper_dequantizing import can_dequantize, dequantizing_configurations
from ck_jax._plan.gemm.hopper_groups import gathering_first, preceded_by
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.launch import Plan

# Why `auto` passes over these plans. With None, they lead wherever there are many rows.
UNTRIED: str | None = (
    "Hopper's kernel for these quantized matrices has not been run on a GPU. "
    "`python -m ck_jax tune --script FILE` checks and times it, and `auto` then takes the fastest"
)

_FEW_ROWS = 32  # the streaming kernel's
_RIVALS = 8  # plans for the tuner to race


def with_quantized_plans(
    others: Iterator[Plan], problem: GemmProblem, arch: Architecture
) -> Iterator[Plan]:
    """Adds these loops' plans to the `others`, early enough for the tuner to race them."""
    own = itertools.islice(quantized_plans(problem, arch), _RIVALS)
    if first := next(others, None):
        # Where `auto` takes no kernel for a form anyway, leading changes only `backend("kernel")`.
        may_lead = not UNTRIED or bool(problem.quantized_forms and first.slower_than_xla)
        others = itertools.chain([first], others)
        if not may_lead or rows_per_matrix(problem) <= _FEW_ROWS:
            yield from _up_to_a_sure_one(others)
    yield from (replace(plan, slower_than_xla=UNTRIED) for plan in own)
    yield from others


def quantized_plans(problem: GemmProblem, arch: Architecture) -> Iterator[Plan]:
    """The most promising configurations of the loop that suits the problem, best first."""
    if arch.family != "hopper" or not is_covered(problem):
        return
    # The warps that would gather rows bring the scales.
    if (gathered := gathering_first(problem)) and can_dequantize(gathered[1]):
        copy, remainder = gathered
        yield from (preceded_by(copy, plan) for plan in quantized_plans(remainder, arch))
    elif can_dequantize(problem):
        for config in dequantizing_configurations(problem, arch):
            yield configured_plan(problem, arch, config)
    elif can_promote(problem) and not has_tried_form(problem):
        yield from ranked_plans(problem, arch)


def _up_to_a_sure_one(plans: Iterator[Plan]) -> Iterator[Plan]:
    """Takes plans until one that lowering accepts even if it spills."""
    for plan in plans:
        yield plan
        if not plan.unless_it_spills:
            return
