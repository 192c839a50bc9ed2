"""Ranks the configurations of Hopper's dequantizing loop by a model of their time, in microseconds.

It is fitted to int4 weights on an H200. Other formats take longer, but rank the tiles alike.
"""

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.groups import used_groups
from ck_jax._plan.gemm.hopper_costs import CostModel, smooth_max
from ck_jax._plan.gemm.hopper_dequantizing import DequantizingTiling, configurations
from ck_jax._plan.gemm.hopper_tiling import STAGE_DEPTH_BYTES, Configuration, WarpgroupTiling
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.sizes import ceil_div, round_up, typical
from ck_jax._programs.dtypes import bits

# In one step: the products of one element of a tile, and the instructions for one column. Those are
# more where a warpgroup has only 64 columns.
_PRODUCTS = 0.572 / (256 * 128)
_COLUMN = 0.15 / 128
_NARROW = 1.6
_EXPOSED = 0.2  # the share of those instructions that products never hide

# For each tile, and for each sum that passes through shared memory.
_TILE = 0.3
_TRANSPOSITION = 1.2 / (256 * 128)


class DequantizingCosts(CostModel):
    """The times of one problem on one chip. Launches, epilogues and splits cost as in any GEMM."""

    def __init__(self, problem: GemmProblem, arch: Architecture) -> None:
        super().__init__(problem, arch)
        columns = typical(problem.batch_count * problem.n) * problem.spec.accumulators
        widened = columns * used_groups(problem) * self._depth_bytes
        self.moved_bytes -= widened * (16 - bits(problem.b[0].dtype)) // 16

    def time(self, config: Configuration) -> float:
        tiling, parts = config.tiling, config.splits * config.cluster_k
        assert isinstance(tiling, DequantizingTiling)
        is_narrow = tiling.width * tiling.k_parts < 256
        step = _EXPOSED * tiling.width * _COLUMN + smooth_max(
            tiling.multiplied_rows * tiling.width * _PRODUCTS,
            tiling.width * _COLUMN * (_NARROW if is_narrow else 1),
        )
        steps = ceil_div(self._depth_bytes, STAGE_DEPTH_BYTES * parts)
        loop = round_up(steps, tiling.round_steps) * step
        loop += _TILE + tiling.k_parts * tiling.tile_m * tiling.width * _TRANSPOSITION
        staged = sum(config.staging.operand_sizes) / config.staging.table_repeats
        return self._time(config, lambda _: loop / steps, staged, config.cluster)


def dequantizing_configurations(problem: GemmProblem, arch: Architecture) -> list[Configuration]:
    """Returns the best configuration of each tile, fastest first, and then the runners-up."""
    ranked = sorted(configurations(problem, arch), key=DequantizingCosts(problem, arch).time)
    best: dict[WarpgroupTiling, Configuration] = {}
    for config in ranked:
        best.setdefault(config.tiling, config)
    return list(dict.fromkeys([*best.values(), *ranked]))
