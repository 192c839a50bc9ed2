"""The ways in which the streaming GEMM can spread a problem over lanes, waves and blocks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.dequantizing import (
    PatchCost,
    dequantizes,
    patch_cost,
    with_exact_scales_first,
)
from ck_jax._plan.gemm.groups import busy_row_tiles, rows_per_matrix
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.gemm.sorting import can_sort, sorted_by_index
from ck_jax._plan.gemm.units import Unit, matrix_unit
from ck_jax._plan.launch import MOST_BLOCKS_YZ
from ck_jax._plan.members import Prepass
from ck_jax._plan.sizes import ceil_div, divides, typical
from ck_jax._programs.dtypes import bits

STORE_RUN = 4  # columns of a thread in the epilogue

# The registers that a lane may use when a core holds so many waves.
_REGISTERS = {16: 128, 12: 168, 8: 255}
# The weights that a lane requests at once. On the H100, twice as many words cost up to 9%.
_MOST_WORDS = 32
_FEWEST_VALUES = 32
_TALLEST_GROUP_TILE = 64
_LONGEST_SCALED_RUN = 16

_MOST_ROWS_AHEAD = 16
_MOST_RING_COLUMNS = 16  # of a lane. Twice as many took 3 to 6% longer
_RING_PIECE_BYTES = (64, 128)  # of a row. Half as many take 13 us for 11, on an H200

_SLAB_BYTES = 64 * 1024  # of a core; the rest of its memory is the cache that loads land in


@dataclass(frozen=True)
class Step:
    """What a wave loads at once. The names are those of `kernels/gemm/streaming/lanes.h`."""

    tile_m: int
    lane_columns: int
    k_run: int
    depth: int
    reads_ahead: bool = False  # requests the next step before it multiplies
    ring_stages: int = 0  # of shared memory, if its weights pass through that


@dataclass(frozen=True)
class Layout:
    """How a block's waves, and a cluster's blocks, share out N and K."""

    step: Step
    strips: int  # waves side by side along N, counting those of both accumulators
    waves_k: int  # waves that share a strip, and take turns along K
    cluster: int = 1  # blocks that do so
    blocks_per_core: int = 1
    splits: int = 1  # of K across launches

    @property
    def waves(self) -> int:
        return self.strips * self.waves_k

    @property
    def parts(self) -> int:
        """How many waves take turns along K."""
        return self.waves_k * self.cluster * self.splits


@dataclass(frozen=True)
class Stream:
    """A problem for the streaming GEMM on one chip. It lists the layouts that fit."""

    problem: GemmProblem
    arch: Architecture
    unit: Unit
    sorting: Prepass | None = None  # what precedes the main loop, for a group index

    @classmethod
    def of(cls, problem: GemmProblem, arch: Architecture) -> "Stream":
        problem, sorting = sorted_by_index(problem) if can_sort(problem) else (problem, None)
        problem = with_exact_scales_first(problem, arch)
        return cls(problem, arch, matrix_unit(problem, arch), sorting)

    @property
    def slots(self) -> int:
        """How many lanes lie side by side along N."""
        return 8 if self.unit.kind == "mma_sync" else 16

    @property
    def k_groups(self) -> int:
        return self.unit.depth // self.unit.k_per_lane

    @property
    def weight_bits(self) -> int:
        return bits(self.problem.b[0].dtype)

    @property
    def promotes(self) -> bool:
        """Whether each step's sums join the totals outside the unit."""
        return bool(self.problem.spec.sum_blocks) or self.unit.drops_low_bits

    @property
    def tables(self) -> int:
        """Counts what is applied to each weight itself: its zero point, and perhaps its scale."""
        return self.problem.spec.has_zero_points + self.problem.spec.scales_first

    def width(self, step: Step, strips: int) -> int:
        """The columns of each accumulator that a block covers."""
        return strips // self.problem.spec.accumulators * self.slots * step.lane_columns

    def runs_epilogue(self, layout: Layout) -> bool:
        """Whether the kernel runs the epilogue itself, and so needs no finishing launch."""
        tile_n = self.width(layout.step, layout.strips) // layout.cluster
        return layout.splits == 1 and self.problem.holds_partners(tile_n)

    def tiles(self, step: Step, strips: int) -> int:
        problem = self.problem
        across = ceil_div(problem.n, self.width(step, strips))
        return typical(problem.batch_count * busy_row_tiles(problem, step.tile_m) * across)

    def layouts(self) -> Iterator[Layout]:
        """Yields the layouts that fit the chip, with all blocks running at once if they are few."""
        spec, cores = self.problem.spec, self.arch.cores
        clusters = (1, 2, 4, 8) if self.arch.family == "hopper" else (1,)
        for step, strips, cluster in itertools.product(self.steps(), (1, 2, 4), clusters):
            if strips % spec.accumulators or self.width(step, strips) < cluster * STORE_RUN:
                continue
            core_waves = self.core_waves(step)
            blocks = self.tiles(step, strips) * cluster
            steps = ceil_div(typical(self.problem.k), step.depth)
            if spec.split_k:
                all_splits = {min(spec.split_k, steps, MOST_BLOCKS_YZ)}
            else:
                all_splits = {1, max(min(cores // blocks, steps // 4), 1)}
            for splits, per_core in itertools.product(sorted(all_splits), (1, 2, 3, 4)):
                waves_k = min(core_waves // per_core // strips, ceil_div(steps, cluster * splits))
                layout = Layout(step, strips, waves_k, cluster, per_core, splits)
                is_useful = blocks * splits > (per_core - 1) * cores // 2
                if waves_k and is_useful and self._fits(layout):
                    yield layout

    def steps(self) -> Iterator[Step]:
        """Yields the steps whose loads are 4 to 16 bytes wide, and that fit the registers."""
        spec, unit, weight_bits = self.problem.spec, self.unit, self.weight_bits
        lines = unit.rows // self.slots
        # A step lies within one block of the scales that its sums take.
        deepest = math.gcd(256, *spec.sum_blocks, spec.b_scale_block * bool(self.sorting))
        run_bits = weight_bits if spec.transpose_b else bits(self.problem.a.dtype)
        k_run = max(min(128 // run_bits, deepest // self.k_groups), unit.k_per_lane)
        if spec.transpose_b and spec.b_scale_block % k_run:  # each k may have its own scale
            k_run = max(min(k_run, _LONGEST_SCALED_RUN), unit.k_per_lane)
        if spec.transpose_b:
            widths = [lines * count for count in (1, 2, 4)]
        else:
            widths = [load // weight_bits for load in (128, 64, 32) if load >= lines * weight_bits]
        m = typical(self.problem.m)
        if spec.ragged:  # some groups have more rows than the mean
            m = min(2 * rows_per_matrix(self.problem), m, _TALLEST_GROUP_TILE)
        heights = {unit.columns * ceil_div(m, tiles * unit.columns) for tiles in (1, 2, 4)}
        for tile_m, columns, runs in itertools.product(sorted(heights), widths, (1, 2, 4, 8)):
            step = Step(tile_m, columns, k_run, runs * k_run * self.k_groups)
            values = columns * runs * k_run
            if values * weight_bits > 32 * _MOST_WORDS or step.depth > deepest:
                continue
            if values >= _FEWEST_VALUES or step.depth == deepest:
                yield from filter(self.core_waves, (step, *self._reading_ahead(step)))

    def step_bytes(self, step: Step) -> int:
        """The weights of one wave's step."""
        return self.slots * step.lane_columns * step.depth * self.weight_bits // 8

    def table_cost(self, step: Step) -> PatchCost:
        """What a lane spends on the scales and zero points of a step."""
        is_uniform = self.problem.spec.b_scale_block % step.depth == 0
        patches = 1 if is_uniform else step.depth // self.k_groups // step.k_run
        loads, registers, entries = patch_cost(self.problem, step.lane_columns, step.k_run)
        return PatchCost(loads * patches, registers * patches, entries * patches)

    def core_waves(self, step: Step) -> int:
        """How many waves' registers fit one core. None do if a step is too large."""
        registers = self._registers(step)
        waves = next((waves for waves, most in _REGISTERS.items() if registers <= most), 0)
        return 8 if step.ring_stages and waves == 12 else waves

    def slab_rows(self, layout: Layout) -> int:
        """How many rows the waves of a block add up at a time."""
        room = self.arch.shared_bytes // layout.blocks_per_core - self._fixed_bytes(layout)
        fit = min(_SLAB_BYTES // layout.blocks_per_core, room) // self._slab_row_bytes(layout)
        tile_m = layout.step.tile_m
        return ceil_div(tile_m, ceil_div(tile_m, fit)) if fit > 0 else 0

    def shared_bytes(self, layout: Layout) -> int:
        return self._fixed_bytes(layout) + self.slab_rows(layout) * self._slab_row_bytes(layout)

    def _reading_ahead(self, step: Step) -> Iterator[Step]:
        """Yields the forms of `step` that prefetch the next.

        They pay where weights are widened, and were timed only on Hopper.
        """
        problem, b = self.problem, self.problem.b[0]
        if self.arch.family != "hopper" or b.dtype == self.unit.b or problem.spec.ragged:
            return
        if self.weight_bits > 8 or step.tile_m > _MOST_ROWS_AHEAD:
            return
        yield replace(step, reads_ahead=True)
        if (
            not (problem.spec.transpose_b or self.sorting)
            and b.is_aligned
            and step.lane_columns <= _MOST_RING_COLUMNS
            and self.step_bytes(step) // step.depth in _RING_PIECE_BYTES
            and divides(step.depth, problem.k)
        ):
            ring = replace(step, reads_ahead=True, ring_stages=1)
            yield ring
            if self.core_waves(ring) == 8:  # more loads in flight only delay the last ones
                yield replace(ring, ring_stages=2)

    def _registers(self, step: Step) -> float:
        """Estimates the registers of one lane."""
        problem, unit, b = self.problem, self.unit, self.problem.b[0]
        row_tiles, lane_depth = step.tile_m // unit.columns, step.depth // self.k_groups
        weights, activations = step.lane_columns * lane_depth, row_tiles * lane_depth
        sum_rows = step.tile_m * self.slots // self.arch.wave_size

        count: float = 32 + 2 * row_tiles + sum_rows * step.lane_columns
        count += (weights * _held_bits(b) + activations * _held_bits(problem.a)) / 32
        if self.promotes:
            count += sum_rows * unit.rows // self.slots
        if unit.drops_low_bits:
            count += 24  # Hopper's mma.sync widens fp8 in registers
        if dequantizes(problem.spec):
            # Each pair of entries is widened once, and kept for all the values that share it.
            tables = self.table_cost(step)
            count += tables.registers + min(tables.entries / 2, lane_depth) * self.tables
        elif problem.b_scales:
            count += step.lane_columns
        if self.sorting:
            count += lane_depth
        if step.reads_ahead:  # a second step, whose registers the compiler frees early
            count += activations * _held_bits(problem.a) / 32 - 8
            count += 0 if step.ring_stages else weights * _held_bits(b) / 32
            count += self.table_cost(step).registers if problem.b_scales else 0
        if problem.a_scale:
            count += 2 * sum_rows
        if self.arch.vendor == "amd":
            # Its compiler holds an address for each load, and rearranges and widens values long
            # before their use.
            count += weights * (self.weight_bits / 64 if problem.spec.transpose_b else 0.25)
            count += weights * _widening(b, unit.b) + activations * _widening(problem.a, unit.a)
        return count

    def _fits(self, layout: Layout) -> bool:
        width = self.width(layout.step, layout.strips)
        if layout.step.ring_stages and not divides(width, self.problem.n):
            return False
        row_threads = width // layout.cluster // STORE_RUN
        return layout.waves * self.arch.wave_size % row_threads == 0 and self.slab_rows(layout) > 0

    def _slab_row_bytes(self, layout: Layout) -> int:
        return 4 * layout.waves_k * (layout.strips * self.slots * layout.step.lane_columns + 4)

    def _fixed_bytes(self, layout: Layout) -> int:
        """The shared memory beside the slab: rings, a cluster's exchange, and a sum's scratch."""
        inbox = 4 * layout.step.tile_m * layout.strips * self.slots * layout.step.lane_columns
        has_sums = self.problem.has_sums and self.runs_epilogue(layout)
        scratch = 8 * STORE_RUN * layout.waves * self.arch.wave_size if has_sums else 16
        rings = layout.waves * layout.step.ring_stages * self.step_bytes(layout.step)
        return rings + 128 * bool(rings) + 16 + inbox + scratch


def _held_bits(matrix: Matrix) -> int:
    """The register space of a value in flight: each load takes a word at least."""
    return max(bits(matrix.dtype), 32 // matrix.alignment)


def _widening(matrix: Matrix, multiplied: str) -> float:
    """The registers that AMD's compiler spends on converting one value."""
    if matrix.dtype == multiplied:
        return 0
    return 1.5 if matrix.dtype.startswith("float8") else 0.5
