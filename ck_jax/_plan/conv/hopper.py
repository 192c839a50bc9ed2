"""Plans a pass of a convolution on Hopper's GEMM kernel, whose TMA takes the windows."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.implicit import implicit_gemm, is_supported, with_windowing
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.gemm.hopper import RANKED_PLANS, is_covered
from ck_jax._plan.gemm.hopper_costs import CostModel
from ck_jax._plan.gemm.hopper_launch import configured_plan
from ck_jax._plan.gemm.hopper_search import ranked_configurations
from ck_jax._plan.gemm.hopper_tiling import Configuration
from ck_jax._plan.gemm.hopper_windows import BLOCK_CHANNELS, tma_takes_windows
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.launch import Plan
from ck_jax._plan.sizes import round_up, typical

_FEWEST_CHANNELS = 32  # 113 us to cuDNN's 86 for 16 channels and features, but 72 to 78 for 32
_LONGEST_HALO = 64  # pixels after a tile's own, which its last windows read


def hopper_conv_plans(problem: ConvProblem, arch: Architecture) -> Iterator[Plan]:
    """Yields the most promising configurations, best first; none if another kernel must serve."""
    if arch.family != "hopper":
        return

    def ranked(gemm: GemmProblem) -> Iterator[tuple[float, GemmProblem, Configuration]]:
        return ((time, gemm, c) for time, c in ranked_configurations(CostModel(gemm, arch)))

    merged = heapq.merge(*map(ranked, hopper_gemms(problem)), key=lambda option: option[0])
    for _, gemm, config in itertools.islice(merged, RANKED_PLANS):
        plan = configured_plan(gemm, arch, config)
        yield replace(plan, slower_than_xla=_why_xla_is_faster(gemm))


def _why_xla_is_faster(gemm: GemmProblem) -> str | None:
    """The kernel is level with cuDNN or ahead, unless much of each box is padding."""
    assert gemm.windowing
    channels, program = gemm.windowing.channels, gemm.spec.epilogue
    if min(channels, typical(gemm.n)) < _FEWEST_CHANNELS:
        return "cuDNN is faster with so few channels"
    # cuDNN copies unaligned arrays too. With 36 channels and features, the forward took 61 us to
    # its 95, and the weight gradient 127 to 122. From 96 channels to 192 it took 145 to 128.
    is_aligned = gemm.a.is_aligned and gemm.b[0].is_aligned
    is_behind = is_aligned if gemm.windowing.sums_taps else not is_aligned
    ops = {node.op for node in program.nodes if node.args}
    is_light = len(program.results) == 1 and ops <= {"convert", "add", "maximum"}
    # cuDNN copies larger groups apart: 16 of 48 channels took it 315 us, and this kernel 47.
    is_behind &= gemm.batch[-1] == 1 or channels <= _FEWEST_CHANNELS
    if channels % BLOCK_CHANNELS and is_behind and is_light:
        return "cuDNN is faster on this number of channels, and fuses so short an epilogue too"
    return None


def hopper_gemms(problem: ConvProblem) -> list[GemmProblem]:
    """Returns the forms of the implicit GEMM that TMA can feed.

    The first loads the pixels again for each tap. In the second, a row of taps shares one load.
    """
    gemm = implicit_gemm(problem)
    assert gemm.windowing
    columns = round_up(gemm.windowing.channels, BLOCK_CHANNELS)
    ways = [replace(gemm.windowing, tap_columns=columns)]
    width = ways[0].walked[-1]
    is_dense = ways[0].sums_taps and ways[0].phases == width.stride == 1
    if is_dense and 1 < width.span() <= _LONGEST_HALO + 1 and not gemm.spec.split_k:
        ways.append(replace(ways[0], shares_pixels=True))
    gemms = (with_windowing(gemm, way) for way in ways)
    return [x for x in gemms if is_covered(x) and tma_takes_windows(x) and is_supported(x)]
