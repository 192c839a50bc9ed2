"""Chooses a GPU's tiling for a sweep. The figures in the comments are an H100's."""

import math
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.rows.moments import exactly_summed
from ck_jax._plan.rows.sweep import Sweep
from ck_jax._plan.rows.task import Task
from ck_jax._plan.rows.tiling import GENERIC_THREADS, RowTiling, Target, fitted, loaded_words
from ck_jax._plan.rows.views import spanned
from ck_jax._plan.sizes import ceil_div, maximum, minimum, typical
from ck_jax._programs.dtypes import bits

_MAX_THREADS = 1024
_FINISHING_THREADS = 256
_MAX_CLUSTER = 8
_MAX_GRID_THREADS = 2**31  # HIP counts them in 32 bits

_SHORT_ROW = 64  # columns
_SHORTEST_PART = 64  # turns, that repay storing a block's partial results
# In elements.
SMALL = 2**20  # such a launch is all latency
_LARGE = 2**22
HUGE = 2**24  # from here on, little of an operand stays in the L2
_LARGE_SUM = 2**19  # XLA's column sums take 6 to 13 us on a million elements
_LONG_IN_XLA = ("tanh", "erf", "erfc", "log", "log1p", "expm1", "index")


def why_xla_is_faster(task: Task, arch: Architecture) -> str | None:
    """Returns why `auto` should leave the task to XLA, if it should.

    XLA's loop over a simple function is as fast as ours, and fuses with its neighbours too.
    A norm is always a kernel: XLA takes several launches for one that is exact at any mean.
    """
    # XLA rounds a division correctly only by way of float64.
    if arch.vendor != "nvidia" or task.row or task.blocks or "true_divide" in task.ops:
        return None
    if task.has_views:  # which it would reach by gathers
        return None
    size, has_sums = task.elements, any(r.summed for r in task.program.results)
    is_vectorised = size % 4 == 0
    if has_sums and size >= _LARGE_SUM:
        return None
    if size >= _LARGE and (not is_vectorised or not task.ops.isdisjoint(_LONG_IN_XLA)):
        return None
    return "XLA runs so small or so simple a function as fast, and can fuse it further"


def fixes_sizes(sweep: Sweep, arch: Architecture) -> bool:
    """Whether to compile a norm's sizes and constants in, at the price of a kernel for each shape.

    A short row's time goes to its addresses and quotients, and a small launch waits for its
    arguments: 1.38 us, not 1.57.
    """
    task = sweep.task
    is_short = bool(sweep.reductions) and typical(sweep.width) < _SHORT_ROW
    is_small = arch.vendor == "nvidia" and task.elements <= 2 * SMALL
    is_worth = is_small or (is_short and task.elements > SMALL)
    return is_worth and bool(task.row) and not task.finishing


def cost(sweep: Sweep) -> float:
    """`Sweep.cost`, and more for each operand whose address takes a division at every row."""
    rows = set(sweep.rows)
    divided = sum(0 < len(rows.intersection(spanned(b.shape))) < len(rows) for b in sweep.operands)
    return sweep.cost() + 0.015 * divided


def whole_rows(sweep: Sweep, target: Target) -> RowTiling | None:
    """A tiling that holds each row on chip while it is reduced, if there is one.

    The layout of a row fixes the order of its sums, so the number of rows has no say in it.
    """
    arch = target.arch
    if not isinstance(sweep.width, int):
        return None
    if target.generic:
        return _generic_rows(sweep, sweep.width, arch)
    vectors, slots = sweep.width // sweep.vector, _wanted_slots(sweep)
    is_single = len(sweep.reductions) == 1
    is_modest = vectors <= 512 if is_single else vectors in (128, 256) and not sweep.accumulated
    if is_modest and sweep.vector > 1:
        slots = 2  # as fast, and its shorter code starts sooner
    if sweep.task.finishing:  # its few rows are all latency, which many threads shorten
        slots = min(slots, ceil_div(vectors, _FINISHING_THREADS))
    cluster = 1
    if arch.family == "hopper" and vectors > slots * (512 if sweep.accumulated else _MAX_THREADS):
        cluster = min(1 << (ceil_div(vectors, 256 * slots) - 1).bit_length(), _MAX_CLUSTER)
    for layout in _row_layouts(sweep, ceil_div(vectors, cluster), slots, arch):
        if cluster > 1 and layout.row_threads < 128:
            continue
        layout = replace(layout, segments=cluster, clustered=cluster > 1)
        if tiling := fitted(sweep, _with_loads_in_flight(sweep, layout, arch), target):
            # So many sums leave too few threads to hide the L2. A gated norm: 126 us, not 155.
            if tiling.prefetch and len(sweep.accumulated) >= 4 and not target.spare_registers:
                tiling = replace(tiling, prefetch=0, double_buffers=True)
            return _spread(sweep, tiling, arch, persistent=bool(sweep.accumulated))
    return None


def side_by_side(
    sweep: Sweep, tiling: RowTiling, arch: Architecture
) -> list[tuple[Sweep, RowTiling]]:
    """Two sweeps that do the work of `sweep` and leave no sums to finish, if that is faster.

    Other blocks then sum whole columns. They read the operands again, but from the cache, and
    that saves a small backward its second launch.
    """
    task, sums, threads = sweep.task, tuple(sweep.accumulated), tiling.threads(arch)
    others = tuple(output for output in sweep.outputs if output not in sums)
    down, across = replace(sweep, outputs=sums), replace(sweep, outputs=others)
    rows = task.size(sweep.rows)
    is_apart = all(g.axes == sweep.rows for g in sums) and not any(g.axes for g in others)
    if not sums or not is_apart or down.reductions or not isinstance(rows, int):
        return []
    if task.elements > SMALL or rows > 4 * threads or tiling.chunks == 1:
        return []
    if tiling.clustered or task.rereads:
        return []
    # The widest block that takes all rows in four loads of each thread, but a sector at least.
    row_threads = next((n for n in (16, 8, 4) if rows <= 4 * threads // n), 2)
    block_rows = threads // row_threads
    columns = RowTiling(down.vector, 1, row_threads, block_rows, min(ceil_div(rows, block_rows), 4))
    columns = replace(
        columns, segments=ceil_div(sweep.width, columns.columns), loops=rows > 4 * block_rows
    )
    # The layout of the rows stays, and with it the order of their sums.
    once = replace(tiling, depth=1, prefetch=0, double_buffers=False)
    return [(across, _spread(across, once, arch, persistent=False)), (down, columns)]


def _with_loads_in_flight(sweep: Sweep, layout: RowTiling, arch: Architecture) -> RowTiling:
    """Chooses how many rows a thread of `layout` has in flight, and how they wait."""
    size = sweep.task.elements
    # Widening anew saves registers, which pays only where occupancy counts for more than latency.
    is_light = len(sweep.reductions) == 1 or size <= _LARGE
    is_light &= not sweep.accumulated and layout.row_threads <= 256
    layout = replace(layout, keeps_narrow=not is_light)
    turns = typical(sweep.task.size(sweep.groups + sweep.rows)) // layout.block_rows
    is_sparse = layout.slots * sweep.vector <= (4 if sweep.accumulated else 8)
    if turns >= 16 * arch.cores and is_sparse:  # a thread needs more than one row's loads in flight
        # With only two elements of each, it also has its start to spread over more rows.
        is_tiny = layout.slots * sweep.vector <= 2 and not sweep.accumulated
        layout = replace(layout, depth=4 if is_tiny and turns >= 64 * arch.cores else 2)
    if sweep.accumulated:
        return _looking_ahead(layout, arch, 1)
    is_few_waves = _LARGE // 2 < size <= 2 * _LARGE and layout.row_threads > arch.wave_size
    if is_few_waves and layout.slots == 2:  # rms of 4096 x 1024: 5.6 us, not 6.1
        return replace(layout, depth=2)
    per_row, held = (loaded_words(sweep, layout, by_row=by_row) for by_row in (True, False))
    if (
        turns >= 16 * arch.cores
        and layout.row_threads <= arch.wave_size
        and held >= 2 * per_row > 32
    ):
        return replace(layout, depth=2)  # per-sample scale and shift of 1152: 106 us, not 117
    return layout


def _generic_rows(sweep: Sweep, width: int, arch: Architecture) -> RowTiling | None:
    """Returns one of two tilings that serve all widths, since they count threads at run time."""
    if sweep.accumulated or sweep.groups or sweep.task.blocks:
        return None
    operands = sweep.task.operands_of(sweep.reductions)
    is_wide = any(sweep.vector * bits(buffer.dtype) == 128 for buffer in operands)
    vector, slots = (sweep.vector, 4) if is_wide else (1, 8)
    needed = ceil_div(width, vector * slots)
    threads = next((n for n in _row_thread_counts(sweep, arch) if n >= needed), None)
    if threads is None or threads > GENERIC_THREADS:
        return None
    tiling = RowTiling(vector, slots, threads, max(128 // threads, 1), keeps_narrow=True)
    return replace(_spread(sweep, tiling, arch, persistent=False), loops=True)


def segmented(sweep: Sweep, target: Target, *, single_chunk: bool) -> RowTiling:
    """A tiling for a sweep that needs no row whole."""
    arch = target.arch
    vectors = ceil_div(sweep.width, sweep.vector)
    likely, rows = typical(vectors), typical(sweep.task.size(sweep.rows))
    slots = _wanted_slots(sweep)
    gathers = any(sweep.scatters(buffer, sweep.vector) for buffer in sweep.operands)
    # Blocks that loop load a row's statistics once, but finish unevenly: 74 us, and 67 without.
    # With few rows, what each column needs is a large share of the bytes: 93 us, and 105 without.
    loops = (sweep.task.elements <= HUGE or rows < 64) if sweep.task.rereads else gathers
    persistent = bool(sweep.accumulated) or (loops and rows >= slots)
    ends_a_sum = sweep.task.finishing and bool(sweep.accumulated)
    if sweep.merges_across:
        per_segment = ceil_div(likely, ceil_div(likely, 256 * slots))
        tiling = _row_layouts(sweep, per_segment, slots, arch)[0]
        tiling = _looking_ahead(tiling, arch, 1) if persistent else tiling
    elif ends_a_sum:
        threads = min(likely, 8)  # narrow, since only the columns can fill the chip
        block_rows = min(512 // threads, ceil_div(rows, 4))
        # Once they do, more blocks only take longer to start: 16 us for 4 rows of 786432.
        while threads * block_rows <= 128 and likely >= 8 * threads * arch.cores:
            threads *= 2
        tiling = RowTiling(sweep.vector, 1, threads, block_rows, depth=4)
    elif rows < slots:
        tiling = RowTiling(sweep.vector, min(slots, ceil_div(likely, 256)), min(likely, 256))
    else:
        tiling = _down_columns(sweep, likely, rows, arch, persistent)
    segments = maximum(ceil_div(vectors, tiling.row_threads * tiling.slots), 1)
    tiling = replace(tiling, segments=segments)
    tiling = fitted(sweep, tiling, target) or replace(tiling, depth=1, holds=False)
    if single_chunk:
        return tiling
    if ends_a_sum:  # partial results must shrink from launch to launch
        turns = rows // tiling.block_rows  # of a single block, a fifth of a microsecond each
        return replace(tiling, chunks=turns // 8 if turns >= 32 else 1)
    return _spread(sweep, tiling, arch, persistent)


def _down_columns(
    sweep: Sweep, vectors: int, rows: int, arch: Architecture, persistent: bool
) -> RowTiling:
    """One vector for each thread, in a block of 128 to 256 threads that leaves few lanes idle."""
    # A narrow block has fewer partial results to store, and fewer operands to gather.
    # But moments in groups have few either way, and gain by long runs: 194 us, not 204.
    has_moments = any(output.op == "variance" for output in sweep.outputs)
    is_wide = has_moments and bool(sweep.groups) and sweep.task.elements > HUGE and vectors >= 128
    most = 64 if persistent and not is_wide else 256
    divisors = (n for n in range(most // 2, most + 1) if vectors % n == 0)
    threads = (
        next(divisors, ceil_div(vectors, ceil_div(vectors, most))) if vectors > most else vectors
    )
    counts = range(ceil_div(128, threads), max(256 // threads, 1) + 1)
    block_rows = min(counts, key=lambda n: -threads * n % arch.wave_size / (threads * n))
    # Where all blocks share the same columns, taller ones leave fewer parts to merge: that launch
    # then takes 3.7 us in a batch norm, not 7.5.
    if not sweep.groups and any(output.buffer is None for output in sweep.accumulated):
        block_rows *= 512 // (threads * block_rows)
    tiling = RowTiling(sweep.vector, 1, threads, min(block_rows, rows))
    if not persistent:
        return replace(tiling, depth=4 if sweep.task.rereads else min(_wanted_slots(sweep), 4))
    streams = sum(map(sweep.varies_by_row, sweep.operands))
    if has_moments:  # 84 MB: 37 us, and 40 by prefetching
        return replace(tiling, depth=4 if streams <= 1 else 2, double_buffers=True)
    if streams == 1:
        return _looking_ahead(replace(tiling, depth=2), arch, 1)
    return _looking_ahead(tiling, arch, 2)


def _wanted_slots(sweep: Sweep) -> int:
    """About 64 bytes in flight for each thread."""
    operands = sweep.task.operands_of(sweep.reductions) or sweep.operands
    streams = sum(sweep.varies_by_column(buffer.shape) for buffer in operands)
    # Each exact quotient has a branch, so that only more threads overlap them: 10.8 us, not 11.6.
    if "true_divide" in sweep.task.ops and not sweep.task.row:
        streams += 1
    return (4 if streams <= 1 else 2) * (1 if sweep.vector >= 4 else 4 // sweep.vector)


def _row_thread_counts(sweep: Sweep, arch: Architecture) -> list[int]:
    """Rows are merged within a power of two of lanes, or over whole waves."""
    counts = [2**k for k in range(arch.wave_size.bit_length() - 1)]
    counts += range(arch.wave_size, _MAX_THREADS + 1, arch.wave_size)
    lengths = [sweep.task.program.nodes[i].param for i in sweep.reductions]
    together = max((n // sweep.vector for n in lengths if isinstance(n, int)), default=1)
    return [count for count in counts if count % together == 0]


def _row_layouts(sweep: Sweep, vectors: int, slots: int, arch: Architecture) -> list[RowTiling]:
    """Ways to lay a row of `vectors` over threads, best first: about `slots` each, and few idle."""
    is_forward = bool(sweep.reductions) and not sweep.accumulated
    block = 128 if sweep.accumulated or is_forward or vectors > 128 else 256
    # Enough threads for a row that their accesses together fill sectors.
    fewest = min(vectors, 16) if sweep.vector >= 4 else min(vectors // 3, 32 // sweep.vector)
    if is_forward and sweep.vector < 4:
        fewest = min(ceil_div(vectors, 3), 32 // sweep.vector)
    elif is_forward:  # 96 wide, 4 threads with 3 vectors each take 0.74 of the time of 16 with one
        fewest = min(vectors, 2 if vectors in (2, 4, 6) else 4)

    most = 2 if arch.vendor == "amd" and sweep.accumulated else 2.5  # beyond it, they spill

    def badness(threads: int) -> float:
        each = ceil_div(vectors, threads)
        scattered = 2 * (threads < fewest)  # 15 wide, one thread takes 151 us and eight take 37
        barrier = 0.25 * (threads > arch.wave_size and sweep.vector > 1)
        # A thread with few elements spends its time on what is done once for each row.
        distance = 0.15 * abs(math.log2(each / slots)) + 0.5 * (each * sweep.vector < 3)
        return each * threads / vectors + distance + scattered + barrier

    return [
        RowTiling(sweep.vector, ceil_div(vectors, n), n, block // n if n <= arch.wave_size else 1)
        for n in sorted(_row_thread_counts(sweep, arch), key=badness)
        if ceil_div(vectors, n) <= most * slots
    ]


def _looking_ahead(tiling: RowTiling, arch: Architecture, turns: int) -> RowTiling:
    """Has a block that loops request its next rows early. AMD has no prefetch instruction."""
    if arch.vendor == "amd":
        return replace(tiling, double_buffers=True)
    return replace(tiling, prefetch=turns)


def _spread(sweep: Sweep, tiling: RowTiling, arch: Architecture, persistent: bool) -> RowTiling:
    """Deals out the rows: to one wave of blocks that loop, or else to a block for each turn."""
    turns = ceil_div(sweep.task.size(sweep.rows), tiling.block_rows)
    others = typical(sweep.task.size(sweep.groups) * tiling.segments)
    if persistent:
        blocks = arch.cores * tiling.blocks_per_core
        if tiling.clustered:  # a cluster stays within one part of the chip, so some room is lost
            blocks = blocks * 9 // 10
        # With no partial results to multiply, more and shorter blocks even out the finish.
        several = 1 if sweep.accumulated else typical(turns) // (16 * tiling.depth)
        chunks = max(blocks // others, several, 1)
        chunks *= _waves_without_pivots(sweep, ceil_div(typical(turns), chunks))
        return replace(tiling, chunks=minimum(turns, chunks))
    needed = ceil_div(turns, tiling.depth)
    most = max(_MAX_GRID_THREADS // (tiling.threads(arch) * others), 1)
    loops = not isinstance(needed, int) or needed > most
    return replace(tiling, chunks=minimum(needed, most), loops=loops)


def _waves_without_pivots(sweep: Sweep, turns: int) -> int:
    """How many waves of blocks keep each part of a variance short enough to need no pivot.

    Pivots double the time of 16-bit moments.
    """
    nodes = sweep.task.program.nodes
    moments = [
        output for output in sweep.accumulated if output.op == "variance" and not output.pivoted
    ]
    longest = min((math.isqrt(exactly_summed(nodes, output.node)) for output in moments), default=1)
    return max(ceil_div(turns, longest), 1) if longest >= _SHORTEST_PART else 1
