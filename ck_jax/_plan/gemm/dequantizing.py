"""What the few-rows and portable GEMMs spend on the scales and zero points of `b`.

`kernels/gemm/scaling.h` applies them.
"""

from dataclasses import replace
from typing import NamedTuple

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._programs.dtypes import bits


class PatchCost(NamedTuple):
    """What one thread spends on the scales and zero points of a patch of `b`."""

    loads: float
    registers: float
    entries: int  # scales, and as many zero points if there are any


def dequantizes(spec: GemmSpec) -> bool:
    """Whether the values of `b` need more than a cast before they are multiplied."""
    return spec.has_zero_points or spec.scales_first


def with_exact_scales_first(problem: GemmProblem, arch: Architecture) -> GemmProblem:
    """Scales the weights and not their sums, where the scales are powers of two.

    That is exact in bfloat16, and faster on NVIDIA.
    """
    spec = problem.spec
    has_powers = any(scales.dtype == "float8_e8m0fnu" for scales in problem.b_scales)
    if has_powers and spec.multiply == "bfloat16" and arch.vendor == "nvidia":
        return replace(problem, spec=replace(spec, scales_first=True))
    return problem


def patch_cost(problem: GemmProblem, columns: int, depth: int) -> PatchCost:
    """Returns the cost of `columns` by `depth` elements of a `b` that has scales."""
    spec, scales = problem.spec, problem.b_scales[0]
    sides = (columns, depth) if spec.transpose_b else (depth, columns)
    height, width = (
        1 if size == 1 or block % side == 0 else side
        for side, block, size in zip(
            sides, spec.b_blocks, (scales.rows, scales.columns), strict=True
        )
    )
    indices = (height, width)[spec.b_indexed_axis] if spec.group_index else 0
    has_runs = spec.b_blocks[1] == 1 and not (spec.group_index and spec.b_indexed_axis == -1)
    loads, registers = float(indices), float(indices)
    for table in (scales, *problem.b_zero_points[:1]):
        run = min(width, table.alignment) if has_runs else 1
        loads += height * width / run
        registers += height * width * max(bits(table.dtype) / 32, 1 / run)
    return PatchCost(loads, registers, height * width)
