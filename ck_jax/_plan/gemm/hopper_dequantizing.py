"""Fits to a problem the Hopper loop that dequantizes weights in registers.

`kernels/gemm/hopper/dequantizing/` is the other side of this interface.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ck_jax._fusion.dtypes import HALVES, SMALL_INTEGERS, bits
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.hopper_costs import DequantizingCosts
from ck_jax._plan.gemm.hopper_search import splits_of_k
from ck_jax._plan.gemm.hopper_tiling import (
    STAGE_DEPTH_BYTES,
    WARPGROUP_WARPS,
    Configuration,
    WarpgroupTiling,
    configure,
    divide,
)
from ck_jax._plan.gemm.members import Members
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.spec import ONE_BLOCK, SCALE_STEP
from ck_jax._plan.sizes import ceil_div

TILES = ((256, 128), (128, 256), (128, 128), (64, 256), (64, 128))

_WEIGHT_TYPES = (*SMALL_INTEGERS, "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2")
_STEP_DEPTH = STAGE_DEPTH_BYTES // 2
_PANELS = 2
_PANEL_PADDING = 8
_PANEL_ENTRIES = 1024  # about as many as the filling warps request at once


@dataclass(frozen=True)
class Panel:
    """A block's scales and zero points for some steps, as in `scale_panels.h`."""

    entry_columns: int  # the weights that one entry serves
    entry_depth: int
    steps: int
    planes: int

    def bytes(self, width: int) -> int:
        """Returns the shared memory of all panels."""
        across, along = width // self.entry_columns, self.steps * _STEP_DEPTH // self.entry_depth
        rows, length = (across, along) if self.entry_depth == 1 else (along, across)
        return ceil_div(_PANELS * self.planes * rows * (length + _PANEL_PADDING) * 2, 1024) * 1024


@dataclass(frozen=True, kw_only=True)
class DequantizingTiling(WarpgroupTiling):
    """Both consumers multiply a tile. Its `rows` are those that each of a `team` then finishes."""

    team: int
    weight_bits: int
    panel: Panel | None

    @functools.cached_property
    def tile_m(self) -> int:
        return self.rows * self.team

    @property
    def name(self) -> str:
        return f"{super().name}_dequantizing"

    @property
    def warps(self) -> int:
        return WARPGROUP_WARPS * self.team

    @property
    def has_busy_producer(self) -> bool:
        return True

    @functools.cached_property
    def stage_bytes(self) -> int:
        return self.tile_m * STAGE_DEPTH_BYTES + self.width * _STEP_DEPTH * self.weight_bits // 8

    def loop_bytes(self, stages: int) -> int:
        transposer = self.warps * 8 * self.width // 2 * 4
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
    if spec.gathers or spec.ragged == "k":
        return False
    if not problem.b_scales:
        return True
    depth, columns = _block(problem)
    # Weights that float16 cannot hold must keep their scales apart.
    fits = spec.multiply == "bfloat16" or problem.b_scales[0].dtype == "float16"
    return (
        fits
        and (depth % SCALE_STEP == 0 or (depth == 1 and columns % SCALE_STEP == 0))
        and all(_subtracts_exactly(weights[0].dtype, z.dtype) for z in problem.b_zero_points)
    )


def dequantizing_configurations(problem: GemmProblem, arch: Architecture) -> list[Configuration]:
    """Returns the best configuration of each tile, fastest first, and then the runners-up."""
    costs = DequantizingCosts(problem, arch)
    ranked = sorted(_configurations(problem, arch), key=costs.time)
    best: dict[WarpgroupTiling, Configuration] = {}
    for config in ranked:
        best.setdefault(config.tiling, config)
    return list(dict.fromkeys([*best.values(), *ranked]))


def panel_members(problem: GemmProblem, panel: Panel | None, is_split: bool) -> Members:
    """Returns the constants of `ScalePanels`."""
    if not panel:
        return Members()
    spec = problem.spec
    # A run's entries are neighbours in memory, and the first is aligned.
    if spec.transpose_b:
        is_aligned = panel.entry_depth == 1 or not is_split
        has_runs = is_aligned and panel.entry_depth == spec.b_scale_block
    else:
        has_runs = _block(problem)[1] == 1
    return Members(
        constants={
            "entry_columns": panel.entry_columns,
            "entry_depth": panel.entry_depth,
            "entry_run": 4 if has_runs and problem.b_scales[0].columns != 1 else 1,
            "panel_steps": panel.steps,
        }
    )


def _block(problem: GemmProblem) -> tuple[int, int]:
    """Returns the values of K and of N that share a scale."""
    spec, scales = problem.spec, problem.b_scales[0]
    is_shared = (scales.rows if spec.transpose_b else scales.columns) == 1
    return spec.b_scale_block, ONE_BLOCK if is_shared else spec.b_scale_columns


def _subtracts_exactly(values: str, zero_points: str) -> bool:
    """Returns whether all differences are integers that bfloat16 holds."""
    types = {values, zero_points}
    return types <= set(SMALL_INTEGERS) and types not in ({"int8", "uint8"}, {"int4", "uint8"})


def _configurations(problem: GemmProblem, arch: Architecture) -> Iterator[Configuration]:
    for tile_m, width in TILES:
        team = min(tile_m // 64, 2)
        tiling = DequantizingTiling(
            tile_m // team,
            width,
            team=team,
            weight_bits=bits(problem.b[0].dtype),
            panel=_panel(problem, width) if problem.b_scales else None,
        )
        for splits, cluster_k in splits_of_k(problem, arch, tiling):
            if config := configure(problem, arch, divide(problem, tiling, splits, cluster_k)):
                # Only A is worth sharing.
                rows = config.band_rows * config.cluster_m if config.band_rows > 1 else 1
                alone = replace(config, cluster_m=1, cluster_n=1, band_rows=rows)
                yield alone
                if cluster_k == 1 and tiling.grid(problem)[1] % 2 == 0:
                    yield replace(alone, cluster_n=2)


def _panel(problem: GemmProblem, width: int) -> Panel:
    spec, scale = problem.spec, problem.b_scales[0].dtype
    depth, columns = _block(problem)
    if depth == 1:
        entry_columns, entry_depth = math.gcd(columns, width // spec.accumulators), 1
    else:
        entry_columns, entry_depth = 1, math.gcd(depth, 2 * _STEP_DEPTH)
    words = 1 if scale == spec.multiply or bits(scale) == 8 else 2
    steps = _PANEL_ENTRIES * entry_columns * entry_depth // (width * _STEP_DEPTH)
    return Panel(entry_columns, entry_depth, max(steps, 4), words + spec.has_zero_points)
