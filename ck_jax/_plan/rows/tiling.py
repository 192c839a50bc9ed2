"""How a sweep is spread over threads and blocks. The thresholds were measured on an H100."""

import math
from dataclasses import dataclass, replace

from ck_jax._fusion.dtypes import bits
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer
from ck_jax._plan.rows.sweep import Sweep
from ck_jax._plan.sizes import Size, ceil_div, maximum, minimum, typical

GENERIC_THREADS = 512  # the most that a standard instance is compiled for
_MAX_THREADS = 1024
_MAX_CLUSTER = 8
_GENERIC_SLOTS = {True: 4, False: 8}  # by whether accesses are vectors
_ACCUMULATOR_WORDS = {"sum": 1, "max": 1, "min": 1, "mean": 1, "variance": 2, "count": 0}


@dataclass(frozen=True)
class Target:
    arch: Architecture
    spare_registers: int = 0  # beyond the estimate
    generic: bool = False  # only the forms of the standard instances


@dataclass(frozen=True)
class Tiling:
    vector: int
    slots: int  # vectors for each thread and row
    row_threads: int
    block_rows: int = 1
    depth: int = 1  # rows in flight for each thread
    segments: Size = 1  # blocks side by side
    segment_width: int = 0  # on the CPU; on a GPU it follows from the threads
    clustered: bool = False  # the segments of a row form a cluster, and reduce together
    chunks: Size = 1  # blocks that share the rows of a group
    loops: bool = True  # a block may get more than `depth` turns
    holds: bool = True  # operands that are the same for every row stay in registers
    double_buffers: bool = False
    prefetch: int = 0
    keeps_narrow: bool = False
    blocks_per_core: int = 1

    def threads(self, arch: Architecture) -> int:
        return ceil_div(self.row_threads * self.block_rows, arch.wave_size) * arch.wave_size


def _words(sweep: Sweep, tiling: Tiling, buffer: Buffer) -> int:
    """The registers that a thread's part of one row of `buffer` takes."""
    if not sweep.varies_by_column(buffer.shape):
        return ceil_div(bits(buffer.dtype), 32)
    is_kept = bool(sweep.reductions if sweep.varies_by_row(buffer) else tiling.prefetch)
    if is_kept and not tiling.keeps_narrow:
        return tiling.slots * tiling.vector * ceil_div(bits(buffer.dtype), 32)
    return tiling.slots * ceil_div(tiling.vector * bits(buffer.dtype), 32)


def registers(sweep: Sweep, tiling: Tiling) -> int:
    """An estimate, on the high side, of the registers that a thread needs."""
    nodes = sweep.task.program.nodes
    moving = [buffer for buffer in sweep.operands if sweep.varies_by_row(buffer)]
    held = [buffer for buffer in sweep.operands if buffer not in moving and tiling.holds]
    loaded = (
        tiling.depth * (1 + tiling.double_buffers) * sum(_words(sweep, tiling, b) for b in moving)
    )
    loaded += sum(_words(sweep, tiling, buffer) for buffer in held)
    addresses = 2 * (len(moving) + len(sweep.goals) - len(sweep.accumulated))
    columns = tiling.slots * tiling.vector
    sums = columns * sum(_ACCUMULATOR_WORDS[goal.op] for goal in sweep.accumulated)
    steps = len(sweep.task.program.ancestors(goal.node for goal in sweep.goals))
    working = 8 + min(steps // 3, 24) + (12 if tiling.prefetch else 0)
    wide = 2 if any(node.dtype == "float64" for node in nodes) else 1
    return loaded + addresses + wide * (sums + working)


def _register_limit(threads: int, arch: Architecture) -> int:
    """What each thread may use if one block has a multiprocessor to itself."""
    return min(65536 // (ceil_div(threads, 4 * arch.wave_size) * 4 * arch.wave_size), 248)


def _fitted(sweep: Sweep, tiling: Tiling, target: Target) -> Tiling | None:
    """`tiling`, less what the registers do not allow, with the occupancy that they do.

    Spare registers never decide whether it fits, so they do not change the order of any row's sums.
    """
    threads = tiling.threads(target.arch)
    limit = _register_limit(threads, target.arch)
    leanest = replace(tiling, depth=1, holds=False)
    for option in (tiling, replace(tiling, depth=1)):
        needed = ceil_div(registers(sweep, option) + target.spare_registers, 8) * 8
        if needed <= limit:
            resident = min(65536 // (needed * threads), 2048 // threads, 16)
            return replace(option, blocks_per_core=max(resident, 1))
    return leanest if registers(sweep, leanest) <= limit else None


def _row_thread_counts(sweep: Sweep, arch: Architecture) -> list[int]:
    """Rows are merged within a power of two of lanes, or over whole waves."""
    counts = [2**k for k in range(arch.wave_size.bit_length() - 1)]
    counts += range(arch.wave_size, _MAX_THREADS + 1, arch.wave_size)
    lengths = [sweep.task.program.nodes[i].param for i in sweep.reductions]
    together = max((n // sweep.vector for n in lengths if isinstance(n, int)), default=1)
    return [count for count in counts if count % together == 0]


def _row_layouts(sweep: Sweep, vectors: int, slots: int, arch: Architecture) -> list[Tiling]:
    """Ways to lay a row of `vectors` over threads, best first: about `slots` each, and few idle."""

    block = 128 if sweep.accumulated or vectors > 128 else 256

    def badness(threads: int) -> float:
        each = ceil_div(vectors, threads)
        scattered = threads < min(vectors, 16 if sweep.vector > 1 else 32)
        barrier = 0.25 * (threads > arch.wave_size and sweep.vector > 1)
        distance = 0.15 * abs(math.log2(each / slots))
        return each * threads / vectors + distance + scattered + barrier

    return [
        Tiling(
            sweep.vector,
            ceil_div(vectors, n),
            n,
            block_rows=block // n if n <= arch.wave_size else 1,
        )
        for n in sorted(_row_thread_counts(sweep, arch), key=badness)
        if ceil_div(vectors, n) <= 2.5 * slots
    ]


def _wanted_slots(sweep: Sweep) -> int:
    """About 64 bytes in flight for each thread. As with the vector, rows have no say in this."""
    operands = sweep.task.operands_of(sweep.reductions) or sweep.operands
    streams = sum(sweep.varies_by_column(buffer.shape) for buffer in operands)
    return (4 if streams <= 1 else 2) * (1 if sweep.vector >= 4 else 4 // sweep.vector)


def _spread(sweep: Sweep, tiling: Tiling, arch: Architecture, persistent: bool) -> Tiling:
    """Deals out the rows: to one wave of blocks that loop, or else to a block for each turn."""
    turns = ceil_div(sweep.task.size(sweep.rows), tiling.block_rows)
    others = typical(sweep.task.size(sweep.groups) * tiling.segments)
    if persistent:
        blocks = arch.cores * tiling.blocks_per_core
        if tiling.clustered:  # a cluster stays within one part of the chip, so some room is lost
            blocks = blocks * 9 // 10
        return replace(tiling, chunks=minimum(turns, max(blocks // others, 1)))
    chunks = ceil_div(turns, tiling.depth)
    most = max(
        2**31 // (tiling.threads(arch) * others), 1
    )  # HIP counts a grid's threads in 32 bits
    loops = not isinstance(chunks, int) or chunks > most
    return replace(tiling, chunks=minimum(chunks, most), loops=loops)


def whole_rows(sweep: Sweep, target: Target) -> Tiling | None:
    """A tiling that holds each row on chip while it is reduced, if there is one."""
    if not isinstance(sweep.width, int):
        return None
    arch = target.arch
    if target.generic:
        return _generic_rows(sweep, sweep.width, arch)
    vectors, slots = sweep.width // sweep.vector, _wanted_slots(sweep)
    persistent = bool(sweep.accumulated)
    cluster = 1
    if arch.family == "hopper" and vectors > slots * (512 if persistent else 1024):
        cluster = min(1 << (ceil_div(vectors, 256 * slots) - 1).bit_length(), _MAX_CLUSTER)
    for layout in _row_layouts(sweep, ceil_div(vectors, cluster), slots, arch):
        if cluster > 1 and layout.row_threads < 128:
            continue
        is_light = not persistent and len(sweep.reductions) == 1 and layout.row_threads <= 256
        wanted = replace(
            layout,
            segments=cluster,
            clustered=cluster > 1,
            prefetch=int(persistent),
            keeps_narrow=not is_light,
        )
        if tiling := _fitted(sweep, wanted, target):
            return _spread(sweep, tiling, arch, persistent)
    return None


def _generic_rows(sweep: Sweep, width: int, arch: Architecture) -> Tiling | None:
    """As `whole_rows`, in one of two forms that serve all widths: threads are counted at run time."""
    if sweep.accumulated or sweep.groups or sweep.task.blocks:
        return None
    operands = sweep.task.operands_of(sweep.reductions)
    is_wide = any(sweep.vector * bits(buffer.dtype) == 128 for buffer in operands)
    vector, slots = sweep.vector if is_wide else 1, _GENERIC_SLOTS[is_wide]
    needed = ceil_div(width, vector * slots)
    threads = next((n for n in _row_thread_counts(sweep, arch) if n >= needed), None)
    if threads is None or threads > GENERIC_THREADS:
        return None
    tiling = Tiling(vector, slots, threads, max(128 // threads, 1), keeps_narrow=True)
    return replace(_spread(sweep, tiling, arch, persistent=False), loops=True)


def _even_share(vectors: int, most: int) -> int:
    """The threads for each row of a block: up to `most`, and if possible a divisor of `vectors`."""
    divisors = [n for n in range(most // 2, most + 1) if vectors % n == 0]
    return (
        vectors
        if vectors <= most
        else min(divisors, default=ceil_div(vectors, ceil_div(vectors, most)))
    )


def _rows_for_whole_waves(threads: int, rows: int, arch: Architecture) -> int:
    """The rows of a block of about 128 to 256 threads that leaves the fewest lanes idle."""
    counts = range(ceil_div(128, threads), max(256 // threads, 1) + 1)
    return min(min(counts, key=lambda n: -threads * n % arch.wave_size / (threads * n)), rows)


def segmented(sweep: Sweep, target: Target, *, single_chunk: bool = False) -> Tiling:
    """A tiling for a sweep that needs no row whole."""
    arch = target.arch
    vectors = ceil_div(sweep.width, sweep.vector)
    likely = typical(vectors)
    rows = typical(sweep.task.size(sweep.rows))
    slots = _wanted_slots(sweep)
    gathers = any(sweep.straddles(buffer.shape, sweep.vector) for buffer in sweep.operands)
    is_persistent = bool(sweep.accumulated) or (gathers or sweep.task.repeats) and rows >= slots
    if sweep.merges_across:
        pieces = ceil_div(likely, 256 * slots)
        tiling = _row_layouts(sweep, ceil_div(likely, pieces), slots, arch)[0]
        tiling = replace(tiling, prefetch=int(bool(sweep.accumulated)))
    elif sweep.task.finishing and sweep.accumulated:
        threads = min(likely, 8)  # narrow, since only the columns can fill the chip
        tiling = Tiling(sweep.vector, 1, threads, min(512 // threads, ceil_div(rows, 4)), depth=4)
    elif rows < slots:
        tiling = Tiling(sweep.vector, min(slots, ceil_div(likely, 256)), min(likely, 256))
    else:
        # Narrow blocks have fewer partial results to store, and fewer operands to hold.
        threads = _even_share(likely, 64 if is_persistent else 256)
        tiling = Tiling(sweep.vector, 1, threads, _rows_for_whole_waves(threads, rows, arch))
        if is_persistent:
            tiling = replace(tiling, depth=max(slots // 2, 1), prefetch=2)
        else:
            tiling = replace(tiling, depth=min(slots, 4))
    segments = maximum(ceil_div(vectors, tiling.row_threads * tiling.slots), 1)
    tiling = replace(tiling, segments=segments)
    tiling = _fitted(sweep, tiling, target) or replace(tiling, depth=1, holds=False)
    if single_chunk or (sweep.task.finishing and sweep.accumulated):
        # Partial results must shrink from launch to launch.
        return replace(
            tiling, chunks=1 if single_chunk else max(rows // (64 * tiling.block_rows), 1)
        )
    return _spread(sweep, tiling, arch, is_persistent)
