"""Plans `kernels/attention/filling.h`, which adds the hidden keys' share after a pass."""

import math

from ck_jax._plan.attention.members import attention_members
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.launch import Launch
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import ceil_div, product

_THREADS = 256


def filling_launches(problem: AttentionProblem) -> tuple[Launch, ...]:
    """Returns what must follow a pass that gave the hidden keys no weight."""
    spec = problem.spec
    if spec.filling is None or spec.kind == "captured":
        return ()
    if spec.kind == "forward":
        template, heads, lines = "fill_output", problem.batch_count, problem.m
    else:
        template, heads, lines = "fill_value_gradient", product(problem.batch[:-1]), problem.n
    blocks = ceil_div(lines, _THREADS)
    members = attention_members(problem.without("score")) | Members(
        arguments={"blocks_per_head": blocks},
        constants={"threads": _THREADS, "run": math.gcd(problem.value_dim, 8)},
    )
    launch = members.launch(
        f"attention_{template}",
        "kernels/attention/filling.h",
        f"filling::{template}",
        grid=(heads * blocks,),
        block=_THREADS,
        overlaps=True,
    )
    return (launch,)
