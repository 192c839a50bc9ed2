"""When `auto` prefers an attention kernel whose speed on the chip is unknown to XLA's tiled loop.

Only where the traffic that it saves decides the matter, even if its products are much the slower.
"""

from ck_jax._fusion.dtypes import HALVES
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.gemm.untimed import is_timed


def why_xla_is_safer(problem: AttentionProblem, arch: Architecture) -> str | None:
    dtype, width = problem.q.dtype, max(problem.head_dim, problem.value_dim)
    if is_timed(arch) and dtype != "float64":
        return None
    has_fast_units = dtype in HALVES and arch.family != "rdna2"
    has_fast_units |= problem.spec.tf32 and (arch.vendor == "nvidia" or arch.family == "cdna3")
    # XLA moves at least 12 bytes for each score, which is then three times those of the arrays.
    if has_fast_units and problem.m * problem.n >= (problem.m + problem.n) * width:
        return None
    return (
        f"our kernel has not been timed in {dtype} on {arch.name}, and saves too little here to be "
        "sure to be faster"
    )
