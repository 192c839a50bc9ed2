"""Plans the three passes of a depthwise convolution, `kernels/conv/depthwise`."""

from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.depthwise_window import SlidingWindow, sliding_windows
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.conv.stencil import (
    PARTIAL_SUMS_TILE,
    pixel_tile,
    stencil_members,
    stencils,
    tile_count,
    with_constant_rows,
)
from ck_jax._plan.gemm.assemble import assemble
from ck_jax._plan.gemm.members import factor_members
from ck_jax._plan.launch import Launch, Plan
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import ceil_div, minimum, typical
from ck_jax._programs.dtypes import bits

_SHARED_BYTES = 16 * 1024  # in which a weight gradient's teams add up their sums
_FEW_PARTS = 8
_WINDOWS_TRIED = 2
_UNTIMED = "our depthwise convolution has not been timed in float64"
_SPILLS = "the window and the epilogue together need too many registers"


def depthwise_plans(problem: ConvProblem, arch: Architecture) -> Iterator[Plan]:
    """Yields nothing unless each channel is a group of its own, whose taps fit in registers."""
    is_depthwise = problem.geometry.channels == problem.features == 1
    if not is_depthwise or bits(problem.gemm.spec.multiply) < 16:
        return
    if not (axes := stencils(problem)):
        return
    if not (ranked := sorted(sliding_windows(problem, arch, axes), key=lambda window: window.time)):
        return
    verdict = _UNTIMED if problem.gemm.spec.multiply == "float64" else None
    # A long epilogue may need more registers than were counted; the compiler has the last word.
    for window, roomy in [*((w, False) for w in ranked[:_WINDOWS_TRIED]), (ranked[0], True)]:
        plan = depthwise_plan(window, roomy=roomy)
        yield replace(plan, slower_than_xla=verdict, unless_it_spills=True)
    smallest = min(ranked, key=lambda window: window.registers)
    yield replace(depthwise_plan(smallest, roomy=True), slower_than_xla=_SPILLS)


def depthwise_plan(window: SlidingWindow, *, roomy: bool = False) -> Plan:
    """Returns the plan for one window. If `roomy`, a thread may take all the registers it can."""
    problem, arch, gemm = window.problem, window.arch, window.problem.gemm
    threads, resident = window.threads, window.resident
    axes = (window.depth, window.walk, window.width)
    tiles = tile_count(problem, axes)
    lanes = window.lanes(typical(tiles))
    teams, slices = threads // lanes, ceil_div(window.vectors, lanes)
    parts = ceil_div(tiles, teams)
    constants = {
        "threads": threads,
        "lanes": lanes,
        "teams": teams,
        "run": window.run,
        "step": window.step,
    }
    template = "depthwise"
    if is_weight_gradient := problem.kind == "weight_gradient":
        template = "depthwise_weight_gradient"
        # More blocks than fit on the chip would only store more parts, so each takes several tiles.
        room = max(arch.cores * resident // (slices * typical(gemm.batch_count)), _FEW_PARTS)
        parts = minimum(parts, ceil_div(typical(parts), ceil_div(typical(parts), room)))
        share = threads * window.run * bits(gemm.spec.accumulate) // 8
        constants["taps_at_once"] = min(max(_SHARED_BYTES // share, 1), problem.taps)
    members = factor_members(gemm) | stencil_members(problem, axes)
    members |= Members({"parts": parts}, constants)

    def main_loop(epilogue: Members, _: object) -> Launch:
        return with_constant_rows(epilogue | members).launch(
            f"conv_depthwise_{problem.kind}_{window.step}x{window.width.tile}x{window.run}",
            f"kernels/conv/depthwise/{'weight_gradient' if is_weight_gradient else 'kernel'}.h",
            f"conv::{template}",
            grid=(gemm.batch_count * parts * slices,),
            block=threads,
            blocks_per_core=1 if roomy else resident,
        )

    if is_weight_gradient:
        return assemble(gemm, arch, main_loop, PARTIAL_SUMS_TILE, splits=parts)
    return assemble(gemm, arch, main_loop, pixel_tile(gemm, tiles))
