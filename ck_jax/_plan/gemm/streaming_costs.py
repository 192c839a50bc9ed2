"""Estimates the time of a layout of the streaming GEMM, in nanoseconds on an H100.

The constants are fitted to measurements there. For other chips they only rank the layouts.
"""

from ck_jax._plan.gemm.groups import rows_per_matrix, used_groups
from ck_jax._plan.gemm.streaming_layout import Layout, Stream
from ck_jax._plan.sizes import ceil_div, typical
from ck_jax._programs.dtypes import bits

_LAUNCH = 1200.0
_MEMORY_RATE = 24.5  # bytes in a nanosecond, for each core of the chip
_SHORT_PIECE = 6.5  # bytes lost on each piece of a row that is shorter than a cache line
_CORE_RATE = 71.0  # the most that one core takes from the L2
_LATENCY = 690.0
_ROUND = 1200.0  # between one block's last load and the first of the block that replaces it
_TAIL = 0.25  # of a block's time
_MORE_GROUPS = 1.1  # than were estimated, which the chip should still hold at once
_DRAIN = 0.0059  # for each byte that a core has in flight at the end
_ISSUE = 0.2  # of one wave's instruction, with a core's four schedulers busy
_LOAD_ISSUE = 2.8  # instructions that a load is worth
_PRODUCT_ISSUE = 2.8  # and a matrix instruction
_REDUCTION = 0.067  # of one wave's sum
_STORE = 0.27  # of one block's sum
_CLUSTER = 8.0  # for each further block of a cluster
_CROWDING = 0.013  # clusters of many small blocks land unevenly on the cores
_OVERLAP = 0.82  # how far the blocks of a core hide each other's reductions
_FIRST_STEP = 13.0  # of a step's instructions, which arrive cold and which nothing hides
_SHARPNESS = 3.6  # of the maximum over limits that overlap only in part

# For waves that read ahead, fitted on an H200.
_AHEAD_START = 890.0
_AHEAD_FIRST_STEP = 5.7
_AHEAD_STEP = 2.4  # of one wave, which moves registers and computes more addresses
_RING_GAIN = 0.075  # of the main loop's time

_CLUSTER_CORES = 120 / 132  # the share of the cores that clusters of more than two blocks reach


def estimated_time(stream: Stream, layout: Layout) -> float:
    problem, step, cores = stream.problem, layout.step, stream.arch.cores
    rows, k = min(rows_per_matrix(problem), step.tile_m), typical(problem.k)
    strip_columns = stream.slots * step.lane_columns
    blocks = stream.tiles(step, layout.strips) * layout.cluster * layout.splits
    core_blocks = ceil_div(blocks, cores if layout.cluster <= 2 else round(_CLUSTER_CORES * cores))
    resident = min(core_blocks, layout.blocks_per_core)
    rounds = ceil_div(core_blocks, resident)
    wave_steps = ceil_div(ceil_div(k, step.depth), layout.parts)
    core_steps = core_blocks * layout.waves * k / step.depth / layout.parts

    weight_bytes = stream.step_bytes(step)
    activation_bytes = rows * step.depth * bits(problem.a.dtype) / 8
    piece = weight_bytes / (strip_columns if problem.spec.transpose_b else step.depth)
    matrices = typical(problem.batch_count) * used_groups(problem) * problem.spec.accumulators
    stored_bytes = matrices * k * typical(problem.n) * stream.weight_bits / 8
    issue = _ISSUE * _instructions(stream, layout)
    step_time = max(_LATENCY, 4 * issue) if step.reads_ahead else _LATENCY + 4 * issue
    limits = (
        stored_bytes * (1 + _SHORT_PIECE / min(piece, 128)) / _MEMORY_RATE / cores,
        core_steps * (weight_bytes + activation_bytes / layout.strips) / _CORE_RATE,
        core_steps * issue,
        rounds * (wave_steps * step_time + _ROUND),
    )
    main_loop = sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS)
    main_loop *= 1 - _RING_GAIN * bool(step.ring_stages)
    # With groups, nobody knows how full the last round is. A few blocks cannot keep memory busy.
    has_tail = problem.spec.ragged and blocks * _MORE_GROUPS > cores * layout.blocks_per_core
    tail = _TAIL * wave_steps * _LATENCY if has_tail else 0
    sums = core_blocks * layout.strips * rows * strip_columns
    return float(
        _LAUNCH * (1 if stream.runs_epilogue(layout) else 2)
        + main_loop * (1 + _CROWDING * max(resident - 2, 0) * (layout.cluster > 1))
        + tail
        + _DRAIN * resident * layout.waves * weight_bytes
        + step.reads_ahead * (_AHEAD_START + _AHEAD_STEP * core_steps)
        + (_AHEAD_FIRST_STEP if step.reads_ahead else _FIRST_STEP) * issue
        + sums * (_REDUCTION * layout.waves_k + _STORE) / resident**_OVERLAP
        + _CLUSTER * (layout.cluster - 1)
    )


def _instructions(stream: Stream, layout: Layout) -> float:
    """Counts the instructions of one wave's step, weighted by how long each kind takes."""
    problem, step, unit = stream.problem, layout.step, stream.unit
    b, lane_depth = problem.b[0], step.depth // stream.k_groups
    values, row_tiles = step.lane_columns * lane_depth, step.tile_m // unit.columns
    load_length = step.k_run if problem.spec.transpose_b else step.lane_columns
    loads = values / min(load_length, b.alignment) + row_tiles * lane_depth / problem.a.alignment
    products = row_tiles * values * stream.slots / unit.rows / unit.k_per_lane
    shuffles = 0.0 if problem.spec.transpose_b else 0.5
    widening = values * (shuffles if b.dtype == unit.b else 2)
    if stream.tables:
        tables = stream.table_cost(step)
        loads += tables.loads
        widening += tables.entries * stream.tables + values / 2 * problem.spec.scales_first
    promotion = step.tile_m * stream.slots * step.lane_columns / stream.arch.wave_size
    return _LOAD_ISSUE * loads + _PRODUCT_ISSUE * products + widening + promotion * stream.promotes
