"""Fits to a problem the Hopper loop that dequantizes weights in registers.

`kernels/gemm/hopper/dequantizing/` is the other side of this interface.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.hopper_groups import can_gather_first
from ck_jax._plan.gemm.hopper_search import splits_of_k
from ck_jax._plan.gemm.hopper_tiling import (
    STAGE_DEPTH_BYTES,
    WARPGROUP_WARPS,
    Configuration,
    WarpgroupTiling,
    configure,
    divide,
)
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.spec import ONE_BLOCK, SCALE_STEP, exceeds_float16
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import Size, round_up
from ck_jax._programs.dtypes import HALVES, SMALL_INTEGERS, bits

TILES = ((256, 128), (128, 256), (128, 128), (64, 256), (64, 128), (64, 64))
TALLEST_TILE = max(rows for rows, _ in TILES)

_WEIGHT_TYPES = (*SMALL_INTEGERS, "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2")
_STEP_DEPTH = STAGE_DEPTH_BYTES // 2
_MOST_SUMS = 256 * 128  # that a block's registers hold
_SPAN = 2  # steps that a warpgroup multiplies in a row
_PANELS = 2
_PANEL_PADDING = 8
_RUN_BITS = 128
_PANEL_RUNS = 256  # about as many loads as the filling warps have in flight


@dataclass(frozen=True)
class Panel:
    """A block's scales and zero points for some steps, as in `scale_panels.h`."""

    entry_columns: int  # the weights that one entry serves
    entry_depth: int
    steps: int
    planes: int
    longest_run: int  # of entries that a thread loads at once

    def bytes(self, width: int) -> int:
        """Returns the shared memory of all panels."""
        across, along = width // self.entry_columns, self.steps * _STEP_DEPTH // self.entry_depth
        rows, length = (across, along) if self.entry_depth == 1 else (along, across)
        return round_up(_PANELS * self.planes * rows * (length + _PANEL_PADDING) * 2, 1024)


@dataclass(frozen=True, kw_only=True)
class DequantizingTiling(WarpgroupTiling):
    """Both consumer warpgroups multiply one tile. `team` of them then finish `rows` rows each."""

    team: int
    multiplied_rows: int  # fewer than the tile's, if the problem has no more
    weight_bits: int
    k_parts: int  # its warpgroups split K if this is over 1, and otherwise the columns
    panel: Panel | None
    promotes: bool  # it scales each block's sums, and so rounds no weight

    @functools.cached_property
    def tile_m(self) -> int:
        return self.rows * self.team

    @property
    def name(self) -> str:
        return f"{super().name}_{'promoting' if self.promotes else 'dequantizing'}"

    @property
    def warps(self) -> int:
        return WARPGROUP_WARPS * self.team

    @property
    def has_busy_producer(self) -> bool:
        return True

    @property
    def round_steps(self) -> int:
        return _SPAN * self.k_parts

    @property
    def loaded_rows(self) -> int:
        return self.multiplied_rows

    @functools.cached_property
    def stage_bytes(self) -> int:
        weights = self.width * _STEP_DEPTH * self.weight_bits // 8
        return self.multiplied_rows * STAGE_DEPTH_BYTES + weights

    def loop_bytes(self, stages: int) -> int:
        transposer = self.k_parts * self.warps * 8 * self.width // 2 * 4
        panels = self.panel.bytes(self.width) if self.panel else 0
        return stages * self.stage_bytes + panels + transposer

    def loop_barriers(self, stages: int) -> int:
        return 2 * (stages + _PANELS * bool(self.panel))


def can_dequantize(problem: GemmProblem) -> bool:
    """Returns whether the loop takes the problem's factors. The rest is as for any Hopper GEMM."""
    spec, weights = problem.spec, problem.b
    if spec.multiply not in HALVES or problem.a_scale or problem.windowing or spec.group_index:
        return False
    if weights[0].dtype not in _WEIGHT_TYPES or not all(matrix.is_aligned for matrix in weights):
        return False
    if spec.ragged == "k" or (spec.gathers and not can_gather_first(problem)):
        return False
    if not problem.b_scales:
        return True
    depth, columns = _block(problem)
    return (
        not (spec.scales_first and _must_promote(problem))
        and (depth % SCALE_STEP == 0 or (depth == 1 and columns % SCALE_STEP == 0))
        and all(_subtracts_exactly(weights[0].dtype, z.dtype) for z in problem.b_zero_points)
    )


def configurations(problem: GemmProblem, arch: Architecture) -> Iterator[Configuration]:
    """Yields each tiling with each split of K that is worth costing."""
    for tiling in _tilings(problem):
        for splits, cluster_k in splits_of_k(problem, arch, tiling):
            if config := configure(problem, arch, divide(problem, tiling, splits, cluster_k)):
                # Only A is worth sharing. That gains 1 to 2% in a long run, and costs 0.4 us.
                is_long = tiling.tiles(problem) > 2 * arch.cores
                shares = is_long and tiling.grid(problem)[1] % 2 == 0
                # Row by row, the tiles that no group needs come last, and leave no block short.
                has_bands = config.band_rows > 1 and not problem.spec.ragged
                rows = config.band_rows * config.cluster_m if has_bands else 1
                yield replace(config, cluster_m=1, cluster_n=1 + shares, band_rows=rows)


def loop_members(
    problem: GemmProblem, tiling: DequantizingTiling, part_steps: Size | None
) -> Members:
    """Returns the constants of `DequantizingLoop`. A split K has `part_steps` in each part."""
    members = Members(
        constants={
            "multiplied_rows": tiling.multiplied_rows,
            "k_parts": tiling.k_parts,
            "promotes": tiling.promotes,
        }
    )
    if not (panel := tiling.panel):
        return members
    constants = {
        "entry_columns": panel.entry_columns,
        "entry_depth": panel.entry_depth,
        "entry_run": _run(problem, panel, part_steps),
        "panel_steps": panel.steps,
    }
    return members | Members(constants=constants)


def _run(problem: GemmProblem, panel: Panel, part_steps: Size | None) -> int:
    """Returns how many entries a thread loads at once: neighbours, from an aligned one on."""
    spec, scales = problem.spec, problem.b_scales[0]
    longest = math.gcd(panel.longest_run, max(scales.alignment, 4))
    if scales.columns == 1:
        return 1
    if not spec.transpose_b:
        return longest if _block(problem)[1] == 1 else 1
    if panel.entry_depth != spec.b_scale_block:
        return 1
    starts = 0 if part_steps is None else part_steps if isinstance(part_steps, int) else 1
    steps = math.gcd(panel.steps, starts)
    return math.gcd(longest, max(steps * _STEP_DEPTH // panel.entry_depth, 1))


def _block(problem: GemmProblem) -> tuple[int, int]:
    """Returns the values of K and of N that share a scale."""
    spec, scales = problem.spec, problem.b_scales[0]
    is_shared = (scales.rows if spec.transpose_b else scales.columns) == 1
    return spec.b_scale_block, ONE_BLOCK if is_shared else spec.b_scale_columns


def _must_promote(problem: GemmProblem) -> bool:
    """Returns whether the weights may lie beyond the range of the type that is multiplied."""
    return any(exceeds_float16(problem.spec.multiply, scale.dtype) for scale in problem.b_scales)


def _subtracts_exactly(values: str, zero_points: str) -> bool:
    """Returns whether all differences are integers that bfloat16 holds."""
    types = {values, zero_points}
    return types <= set(SMALL_INTEGERS) and types not in ({"int8", "uint8"}, {"int4", "uint8"})


def _tilings(problem: GemmProblem) -> Iterator[DequantizingTiling]:
    spec = problem.spec
    # With 64 rows, scaling a block's sums takes less time than scaling its weights.
    may_promote = problem.b_scales and not spec.scales_first and spec.b_scale_block % 128 == 0
    for tile_m, width in TILES:
        rows, team = _multiplied_rows(problem, tile_m), min(tile_m // 64, 2)
        promotes = _must_promote(problem) or bool(may_promote and tile_m == 64)
        sums = rows * width * (1 + promotes)
        if sums > _MOST_SUMS or width // spec.accumulators < 64:
            continue
        k_parts = 2 if width <= 128 and tile_m <= 128 and 2 * sums <= _MOST_SUMS else 1
        yield DequantizingTiling(
            tile_m // team,
            width,
            team=team,
            multiplied_rows=rows,
            weight_bits=bits(problem.b[0].dtype),
            k_parts=k_parts,
            panel=_panel(problem, width, k_parts, promotes) if problem.b_scales else None,
            promotes=promotes,
        )


def _multiplied_rows(problem: GemmProblem, tile_m: int) -> int:
    """Returns the rows of a tile that can exist, in multiples of the narrowest `wgmma`."""
    if problem.spec.transpose_a or not isinstance(problem.m, int):
        return tile_m
    return min(round_up(problem.m, 16), tile_m)


def _panel(problem: GemmProblem, width: int, k_parts: int, promotes: bool) -> Panel:
    spec, scale = problem.spec, problem.b_scales[0].dtype
    depth, columns = _block(problem)
    if depth == 1:
        entry_columns, entry_depth = math.gcd(columns, width // spec.accumulators), 1
    else:
        entry_columns, entry_depth = 1, math.gcd(depth, 2 * _STEP_DEPTH)
    words = 1 if (scale == spec.multiply or bits(scale) == 8) and not promotes else 2
    run = _RUN_BITS // (bits(scale) if words == 1 else 32)
    steps = _PANEL_RUNS * run * entry_columns * entry_depth // (width * _STEP_DEPTH)
    return Panel(
        entry_columns,
        entry_depth,
        max(steps, 2 * _SPAN * k_parts),
        words + spec.has_zero_points,
        run,
    )
