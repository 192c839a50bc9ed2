"""Decides whether Hopper's GEMM, `kernels/gemm/hopper`, takes a problem, and with which main loop.

`hopper_search.py` ranks the configurations, and `hopper_launch.py` makes a plan of each.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.groups import rows_per_matrix
from ck_jax._plan.gemm.hopper_costs import CostModel, least_time
from ck_jax._plan.gemm.hopper_dequantizing import (
    can_dequantize,
)
from ck_jax._plan.gemm.hopper_dequantizing_costs import (
    DequantizingCosts,
    dequantizing_configurations,
)
from ck_jax._plan.gemm.hopper_groups import (
    covers_groups,
    gather_first,
    gather_first_if_faster,
    preceded_by,
)
from ck_jax._plan.gemm.hopper_launch import configured_plan
from ck_jax._plan.gemm.hopper_operands import (
    needs_copies,
)
from ck_jax._plan.gemm.hopper_search import ranked_configurations
from ck_jax._plan.gemm.hopper_waves import Cut, cut_into_waves, cut_off_last_rows
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.launch import Plan
from ck_jax._plan.sizes import LONGEST_INT32_AXIS, typical
from ck_jax._programs.dtypes import FOUR_BIT_TYPES, HALVES, bits

RANKED_PLANS = 12  # for the tuner to race
# The share of peak at which no other kernel can gain much. It is lower for a problem that is cut
# into waves, whose last wave costs cuBLAS too.
_NEAR_PEAK = (0.925, 0.88)
_FEW_ROWS_FOR_A_COPY = 512
_FEW_COLUMNS_FOR_A_COPY = 128
_HUGE = 1e9  # bytes. The logits of 8192 x 2048 x 128256 take 5.9 ms, and 5.5 in cuBLAS
_TINY = 4.0  # microseconds
_UNSPLIT_IN_XLA = 3 * 2**19  # elements of a result, from which on XLA does not split K


def hopper_plans(problem: GemmProblem, arch: Architecture) -> Iterator[Plan]:
    """The most promising configurations, best first; none if another kernel must serve."""
    if arch.family != "hopper" or not is_covered(problem):
        return
    if can_dequantize(problem) and not _repays_widening(problem):
        yield from _dequantizing_plans(problem, arch)
    elif not problem.is_scaled or _can_promote(problem):
        yield from _ranked_plans(problem, arch)


def _repays_widening(problem: GemmProblem) -> bool:
    """Whether a copy of weights that need no scales costs less than transposing each tile's sums.

    On an H200 the two are level at 16384x4096x4096. 32768x768x3072 takes 201 us, against 257.
    """
    rows = rows_per_matrix(problem)
    return not problem.b_scales and rows > max(4 * typical(problem.k), _FEW_ROWS_FOR_A_COPY)


def _dequantizing_plans(problem: GemmProblem, arch: Architecture) -> Iterator[Plan]:
    # The warps that would gather rows bring the scales.
    if gathered := gather_first(problem):
        copy, remainder = gathered
        yield from (preceded_by(copy, plan) for plan in _dequantizing_plans(remainder, arch))
        return
    if not (ranked := dequantizing_configurations(problem, arch)):
        return
    if cut := cut_off_last_rows(problem, arch, DequantizingCosts(problem, arch).time(ranked[0])):
        yield _cut_plan(cut, arch)
    for config in ranked[:RANKED_PLANS]:
        yield configured_plan(problem, arch, config)


def _ranked_plans(problem: GemmProblem, arch: Architecture) -> Iterator[Plan]:
    """Yields the plans of the plain main loop, which reads the factors or widened copies."""
    if gathered := gather_first_if_faster(problem):
        copy, remainder = gathered
        yield from (preceded_by(copy, plan) for plan in _ranked_plans(remainder, arch))
        return
    costs = CostModel(problem, arch)
    ranked = itertools.islice(ranked_configurations(costs), RANKED_PLANS)
    if (best := next(ranked, None)) is None:
        return
    estimate, _ = best
    if cut := cut_into_waves(problem, arch, estimate):
        reason = _why_xla_is_faster(costs, cut.time, is_cut=True)
        yield replace(_cut_plan(cut, arch), slower_than_xla=reason)
    reason = _why_xla_is_faster(costs, estimate)
    for _, config in itertools.chain([best], ranked):
        yield replace(configured_plan(problem, arch, config), slower_than_xla=reason)


def _cut_plan(cut: Cut, arch: Architecture) -> Plan:
    bulk, rest = (configured_plan(p.problem, arch, p.config) for p in (cut.bulk, cut.rest))
    return replace(rest, launches=bulk.launches + rest.launches)


def _why_xla_is_faster(costs: CostModel, estimate: float, is_cut: bool = False) -> str | None:
    problem = costs.problem
    if problem.is_scaled or problem.spec.ragged:
        return None
    if _copy_dominates(problem):
        return "XLA reads in place an operand that this kernel would spend most of its time copying"
    if problem.spec.gating:
        return None
    is_ragged = needs_copies(problem) or not all(matrix.is_aligned for matrix in problem.results)
    if problem.is_plain:
        is_near_peak = least_time(problem, costs.arch) >= _NEAR_PEAK[is_cut] * estimate
        if is_near_peak and (is_ragged or costs.moved_bytes < _HUGE):
            return None
        return "this GEMM has nothing to fuse, and cuBLAS has more tiles to fit its shape"
    # XLA's own GEMM kernels take in such an epilogue, start sooner, and read any rows in place.
    is_light = not problem.operands and problem.epilogue_steps <= 1 and not problem.has_sums
    is_tiny = estimate < _TINY or typical(problem.k) < 64  # less than one stage
    if is_light and (is_tiny or (is_ragged and problem.has_short_k)):
        return "XLA fuses so short an epilogue too, and is faster on so small or ragged a product"
    # XLA splits K for a small result, and first pads both matrices unless the parts come out even.
    is_padded = typical(problem.k) % 64 and typical(problem.m * problem.n) < _UNSPLIT_IN_XLA
    suits_cublas = problem.spec.multiply in HALVES and not (is_ragged or is_padded)
    if suits_cublas and estimate > 1.03 * costs.unfused_time():
        return "the result is so small that cuBLAS gains more on this shape than fusion saves"
    return None


def _copy_dominates(problem: GemmProblem) -> bool:
    """Whether a copy of one factor outweighs the product, and XLA's kernels would need none."""
    spec, a, b = problem.spec, problem.a, problem.b[0]
    if spec.multiply not in HALVES:
        return False
    # 237 us to XLA's 131 at 192x8192x16320, and level at 1344x16384x1216.
    if bits(b.dtype) == 8 and typical(problem.m) <= _FEW_ROWS_FOR_A_COPY:
        return True
    # 385 us to 197 for 400 products of 1856x218x24. XLA is slow too on rows of odd length.
    columns = typical(problem.n) * spec.accumulators
    is_thin = columns <= min(_FEW_COLUMNS_FOR_A_COPY, typical(problem.k))
    return is_thin and a.dtype == spec.multiply and a.alignment > 1 and not a.is_aligned


def _can_promote(problem: GemmProblem) -> bool:
    """Whether the sums of each block of K can be scaled as in `block_scales.h`."""
    spec = problem.spec
    return (
        spec.multiply != "int8"
        and not (spec.scales_first or spec.has_zero_points or (problem.a_scale and spec.gathers))
        and (spec.b_scale_columns == 1 or spec.b_scale_columns % 8 == 0)
    )


def is_covered(problem: GemmProblem) -> bool:
    """Whether the kernel takes the problem's types, sizes and groups. Scales are checked apart."""
    spec = problem.spec
    dtypes = {problem.a.dtype, problem.b[0].dtype}
    is_half = spec.multiply in HALVES
    if spec.multiply == "float8":
        has_instruction = dtypes <= {"float8_e4m3fn", "float8_e5m2"}
    else:
        has_instruction = is_half or (spec.multiply == "int8" and dtypes.isdisjoint(FOUR_BIT_TYPES))
    program = spec.epilogue
    sums = {program.nodes[result.node].dtype for result in program.results if result.summed}
    m, n, k, batch = map(typical, (problem.m, problem.n, problem.k, problem.batch_count))
    return (
        has_instruction
        and covers_groups(problem)
        and "float64" not in sums
        and max(m, n, k, batch) <= LONGEST_INT32_AXIS
        and max(len(problem.operands), len(problem.results)) < 32  # each has a bit in a mask
        and m * n >= 2048  # half of the smallest tile
    )
