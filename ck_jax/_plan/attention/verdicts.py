"""When `auto` prefers XLA's tiled loop to an attention kernel."""

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._programs.dtypes import HALVES

# On an H200, a step over 8 tokens took 673 us to XLA's 505, and one over 16 the same time.
_FEWEST_TOKENS = 16


def why_xla_is_faster(problem: AttentionProblem, arch: Architecture) -> str | None:
    # On an H200, a float32 step at the highest precision took 1899 us to XLA's 773.
    if not _has_fast_unit(problem, arch):
        return f"with no fast matrix unit for it on {arch.name}, XLA's products are faster"
    if arch.is_timed:
        is_short = max(problem.m, problem.n) < _FEWEST_TOKENS
        return "XLA is faster on sequences that fill so little of a tile" if is_short else None
    # Only where the traffic decides, even if our products are much the slower. XLA moves at least
    # 12 bytes for each score, which is then three times those of the arrays.
    width = max(problem.head_dim, problem.value_dim)
    if problem.m * problem.n >= (problem.m + problem.n) * width:
        return None
    return f"our kernel has not been timed on {arch.name}, and saves too little to be surely faster"


def _has_fast_unit(problem: AttentionProblem, arch: Architecture) -> bool:
    if problem.q.dtype in HALVES:
        return arch.family != "rdna2"
    return problem.spec.tf32 and (arch.vendor == "nvidia" or arch.family == "cdna3")
