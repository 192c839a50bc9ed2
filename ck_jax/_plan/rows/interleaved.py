"""Tiles a norm whose rows lie among each other in short runs, as in a channels-last group norm.

`kernels/rows/interleaved.h` keeps several such rows in shared memory, its *stash*. The figures in
the comments are an H100's.
"""

import math
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer
from ck_jax._plan.rows.gpu import HUGE
from ck_jax._plan.rows.sweep import Sweep
from ck_jax._plan.rows.tiling import RowTiling, Target, resident_blocks
from ck_jax._plan.rows.views import Vectors, is_table
from ck_jax._plan.sizes import ceil_div, round_up, typical
from ck_jax._programs.dtypes import bits

_KIB = 1024
_WANTED_STASH = 42 * _KIB  # five blocks on a core, whose waits then overlap
_SMALL_STASH = 8 * _KIB  # below it, a block spends its time on what it does once
_MOST_FOR_MERGES = 32 * _KIB
_MAX_THREADS = 1024
_STASH_ALIGNMENT = 128
_COPIED = 16  # bytes at a time
_SECTOR = 32  # a block that stores part of one is slow: 98 us, and 64 with twice the rows


def stashed(sweep: Sweep) -> list[Buffer]:
    """The operands that wait in shared memory for the later stages."""
    reduced = sweep.task.operands_of(sweep.reductions)
    return [
        buffer for buffer in reduced if buffer.shape == sweep.task.shape and not is_table(buffer)
    ]


def stash_bytes(sweep: Sweep, tiling: RowTiling) -> int:
    kept, vectors = stashed(sweep), tiling.slots * tiling.row_threads * tiling.block_rows
    sizes = (
        (vectors if buffer in kept else 1) * tiling.vector * max(bits(buffer.dtype) // 8, 1)
        for buffer in sweep.operands
    )
    return sum(round_up(size, _STASH_ALIGNMENT) for size in sizes)


def is_copied(sweep: Sweep, tiling: RowTiling, buffer: Buffer) -> bool:
    """Whether a block's part of a stashed operand lies in aligned pieces that `cp.async` takes."""
    length = max(8 * _COPIED // bits(buffer.dtype), tiling.vector)
    pieces = Vectors(sweep.task.shape, sweep.rows + sweep.columns[len(sweep.places) :], length)
    is_aligned = tiling.block_rows * sweep.run % length == 0
    return is_aligned and pieces.access(buffer).kind == "contiguous"


def tiling_of(sweep: Sweep, target: Target) -> RowTiling | None:
    """A tiling that holds neighbouring rows on chip, if they fit."""
    rows, widths = sweep.task.size(sweep.rows), [bits(b.dtype) for b in stashed(sweep)]
    if target.generic or not isinstance(rows, int) or not isinstance(sweep.width, int):
        return None
    if not widths or min(widths) < 8:
        return None
    if sweep.vector == 1 and any(result.dtype == "int4" for result in sweep.task.results):
        return None  # two threads would share a byte
    run_bytes = sweep.run * min(widths) // 8
    row_bytes = sweep.width * sum(widths) // 8

    all_rows, cluster = typical(sweep.task.size(sweep.groups)) * rows, _largest_cluster(target.arch)

    def badness(count: int) -> tuple[bool, int, int, int]:
        too_small = count * row_bytes < _SMALL_STASH
        is_long = count * row_bytes > 2 * cluster * _SMALL_STASH
        idle_cores = is_long * max(target.arch.cores // 2 - all_rows // count * cluster, 0)
        # With 128, 64 and 32 bytes at a place, a forward and backward take 151, 162 and 183 us.
        return too_small, idle_cores, -min(count * run_bytes, 128), -count if too_small else count

    counts = [
        count
        for count in range(1, min(rows, _MAX_THREADS) + 1)
        if count == rows or (rows % count == 0 and count * run_bytes % _SECTOR == 0)
    ]
    if sweep.run == 1 and sweep.task.elements > HUGE:  # single sectors lose to three launches
        counts = [count for count in counts if count * run_bytes > _SECTOR]
    for count in sorted(counts, key=badness):
        if tiling := _cluster_tiling(sweep, count, count * row_bytes, target):
            return replace(tiling, chunks=rows // count)
    return None


def _largest_cluster(arch: Architecture) -> int:
    if arch.family != "hopper":
        return 1
    return 16 if arch.cores > 8 * 15 else 8  # a cluster's cores share one of the chip's eight parts


def _cluster_tiling(sweep: Sweep, rows: int, size: int, target: Target) -> RowTiling | None:
    """The tiling in which a cluster holds `rows` rows, of `size` bytes together."""
    arch, vector = target.arch, sweep.vector
    assert isinstance(sweep.width, int)
    clusters = typical(sweep.task.size(sweep.groups + sweep.rows)) // rows
    # Half the cores, since a cluster's size is then rounded up: 4.2 us, and 5.0 with all of them.
    to_fill_chip = min(ceil_div(arch.cores // 2, max(clusters, 1)), size // _SMALL_STASH)
    blocks = max(ceil_div(size, _WANTED_STASH), to_fill_chip)
    cluster = min(1 << (blocks - 1).bit_length(), _largest_cluster(arch))
    run_threads, all_places = sweep.run // vector, sweep.width // sweep.run
    places = arch.wave_size // math.gcd(arch.wave_size, rows * run_threads)
    # More threads where few blocks fit a core, or where each would have over 32 slots.
    is_large = size > cluster * _WANTED_STASH or rows * sweep.width > cluster * 192 * 32 * vector
    wanted_threads = 256 if is_large else 128
    while places * rows * run_threads < wanted_threads and 2 * places <= all_places:
        places *= 2
    threads = places * rows * run_threads
    if threads > _MAX_THREADS or places > all_places:
        return None
    # The threads that share a copy take turns to ask for theirs, so a turn has a slot for each.
    sharers = 8 * _COPIED // (vector * min(bits(buffer.dtype) for buffer in stashed(sweep)))
    depth, slots = max(min(16 // vector, 8), sharers), ceil_div(all_places, places * cluster)
    tiling = RowTiling(
        vector,
        slots=slots,
        row_threads=places * run_threads,
        block_rows=rows,
        depth=depth,
        segments=cluster,
        clustered=cluster > 1,
        # A forward's first stage is only a sum, and gains nothing by starting on the first turns.
        prefetch=2 if len(stashed(sweep)) > 1 else ceil_div(slots, depth),
    )
    nodes = sweep.task.program.nodes
    words = 2 if any(node.dtype == "float64" for node in nodes) else 1
    sums = vector * len(sweep.accumulated)
    merges = 4 * words * (threads + 2 * rows * cluster) * len(sweep.reductions)
    merges += 4 * words * threads * sums
    # A core has 1 KB more than a block may take. Each loses that, and up to 1 KB to alignment.
    fitting = (arch.shared_bytes + _KIB) // (stash_bytes(sweep, tiling) + merges + 2 * _KIB)
    if merges > _MOST_FOR_MERGES or fitting < (2 if arch.vendor == "nvidia" else 1):
        return None
    loaded = sum(
        depth * ceil_div(vector * bits(b.dtype), 32) if sweep.varies_by_place(b) else vector
        for b in sweep.operands
    )
    registers = words * (12 + min(len(nodes) // 2, 20) + sums) + loaded + target.spare_registers
    return replace(tiling, blocks_per_core=min(fitting, resident_blocks(threads, registers, arch)))
