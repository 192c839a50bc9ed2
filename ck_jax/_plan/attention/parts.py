"""Scratch for a sum that several blocks share, and the launches that add up their parts."""

from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.gemm.problem import Matrix
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._plan.rows.partials import reduce_partials
from ck_jax._plan.sizes import product


def with_partial_sums(
    problem: AttentionProblem, plan: Plan, result: Matrix, parts: int
) -> tuple[Plan, Matrix]:
    """Returns the plan with room for that many copies of `result`, and the first of those."""
    shape = parts, product(result.buffer.shape)
    copies = Buffer(problem.first_scratch + len(plan.scratch), shape, problem.accumulate)
    return replace(plan, scratch=(*plan.scratch, copies)), replace(result, buffer=copies)


def with_final_sum(
    problem: AttentionProblem, arch: Architecture, plan: Plan, copies: Matrix, result: Matrix
) -> Plan:
    """Returns the plan, which then adds the copies from `with_partial_sums` into `result`."""
    total = replace(result.buffer, shape=(1, copies.buffer.shape[1]))
    unused = problem.first_scratch + len(plan.scratch)
    rest = reduce_partials([(copies.buffer, total)], "sum", arch, unused)
    return Plan((*plan.launches, *rest.launches), (*plan.scratch, *rest.scratch))
