"""Chooses between our GEMM and the vendor's library on a chip on which ours has not been timed.

`auto` takes ours only where the bytes or the passes that the kernel saves decide the matter, even
if its main loop is much the slower. `python -m ck_jax tune` overrides this with a measurement.
"""

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.sizes import typical
from ck_jax._programs.dtypes import bits

_FEW_ROWS = 32  # the time is that of reading the weights
# XLA writes narrow weights out in the wider type first, which takes as long as some 400 rows do.
_MOST_ROWS_ON_NARROW_WEIGHTS = 256


def why_xla_is_safer(problem: GemmProblem, arch: Architecture) -> str | None:
    rows = typical(problem.m)
    has_narrow_weights = bits(problem.b[0].dtype) < min(bits(problem.a.dtype), 16)
    if (
        rows <= (_MOST_ROWS_ON_NARROW_WEIGHTS if has_narrow_weights else _FEW_ROWS)
        or problem.spec.ragged  # XLA copies the weights, and multiplies up to twice the rows
        or problem.gains_by_scaling
        or problem.is_bound_by_epilogue
    ):
        return None
    return (
        f"our GEMM has not been timed on {arch.name}, and saves too little here to be sure to beat "
        "the vendor's library. `python -m ck_jax tune --script FILE` measures both for every GEMM "
        "of a program, and `auto` then takes the faster"
    )
