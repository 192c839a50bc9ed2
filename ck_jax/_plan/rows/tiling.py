"""How a sweep is spread over threads and blocks. The thresholds were measured on an H100."""

import math
from dataclasses import dataclass, replace

from ck_jax._fusion.dtypes import bits
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer
from ck_jax._plan.rows.sweep import Sweep
from ck_jax._plan.sizes import Size, ceil_div, maximum, minimum, typical

MAX_THREADS = 1024
_MAX_CLUSTER = 8
_GENERIC_SLOTS = {True: 4, False: 8}  # by whether accesses are vectors
_ACCUMULATOR_WORDS = {"sum": 1, "max": 1, "min": 1, "mean": 1, "variance": 2}


@dataclass(frozen=True)
class Tiling:
    vector: int
    slots: int  # vectors for each thread and row
    row_threads: int
    block_rows: int = 1
    depth: int = 1  # rows in flight for each thread
    segments: Size = 1  # blocks side by side
    clustered: bool = False  # the segments of a row form a cluster, and reduce together
    chunks: Size = 1  # blocks that share the rows of a group
    loops: bool = True  # a block may get more than `depth` turns
    holds: bool = True  # operands that are the same for every row stay in registers
    keeps_narrow: bool = False
    blocks_per_core: int = 1

    def threads(self, arch: Architecture) -> int:
        return ceil_div(self.row_threads * self.block_rows, arch.wave_size) * arch.wave_size


def _words(sweep: Sweep, tiling: Tiling, buffer: Buffer) -> int:
    """The registers that a thread's part of one row of `buffer` takes."""
    if not sweep.varies_by_column(buffer.shape):
        return ceil_div(bits(buffer.dtype), 32)
    return tiling.slots * ceil_div(tiling.vector * bits(buffer.dtype), 32)


def registers(sweep: Sweep, tiling: Tiling) -> int:
    """An estimate, on the high side, of the registers that a thread needs."""
    nodes = sweep.task.program.nodes
    wide = 2 if any(node.dtype == "float64" for node in nodes) else 1
    moving = sum(_words(sweep, tiling, b) for b in sweep.operands if sweep.varies_by_row(b))
    staying = sum(_words(sweep, tiling, b) for b in sweep.operands if not sweep.varies_by_row(b))
    elements = tiling.slots * tiling.vector
    accumulators = wide * elements * sum(_ACCUMULATOR_WORDS[g.op] for g in sweep.accumulated)
    addresses = 2 * (len(sweep.operands) + len(sweep.goals))
    working = wide * (12 + min(len(nodes), 24))
    return moving * tiling.depth + staying * tiling.holds + accumulators + addresses + working


def _register_limit(threads: int, arch: Architecture) -> int:
    """What each thread may use if one block has a multiprocessor to itself."""
    return min(65536 // (ceil_div(threads, 4 * arch.wave_size) * 4 * arch.wave_size), 248)


def _fitted(sweep: Sweep, tiling: Tiling, arch: Architecture) -> Tiling | None:
    """`tiling`, less what the registers do not allow, with the occupancy that they do."""
    threads = tiling.threads(arch)
    for option in (tiling, replace(tiling, depth=1), replace(tiling, depth=1, holds=False)):
        needed = ceil_div(registers(sweep, option), 8) * 8
        if needed <= _register_limit(threads, arch):
            resident = min(65536 // (needed * threads), 1536 // threads, 16)
            return replace(option, blocks_per_core=max(resident, 1))
    return None


def _row_thread_counts(sweep: Sweep, arch: Architecture) -> list[int]:
    """Rows are merged within a power of two of lanes, or over whole waves."""
    counts = [2**k for k in range(arch.wave_size.bit_length() - 1)]
    counts += range(arch.wave_size, MAX_THREADS + 1, arch.wave_size)
    lengths = [sweep.task.program.nodes[i].param for i in sweep.reductions]
    together = max((n // sweep.vector for n in lengths if isinstance(n, int)), default=1)
    return [count for count in counts if count % together == 0]


def _row_layouts(sweep: Sweep, vectors: int, slots: int, arch: Architecture) -> list[Tiling]:
    """Ways to lay a row of `vectors` over threads, best first: about `slots` each, and few idle."""

    def badness(threads: int) -> float:
        each = ceil_div(vectors, threads)
        scattered = threads < min(vectors, 8 if sweep.vector > 1 else 32)
        return each * threads / vectors + 0.15 * abs(math.log2(each / slots)) + scattered

    return [
        Tiling(sweep.vector, ceil_div(vectors, n), n, block_rows=max(128 // n, 1))
        for n in sorted(_row_thread_counts(sweep, arch), key=badness)
        if ceil_div(vectors, n) <= 4 * slots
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
        return replace(
            tiling, chunks=minimum(turns, max(arch.cores * tiling.blocks_per_core // others, 1))
        )
    chunks = ceil_div(turns, tiling.depth)
    most = max(
        2**31 // (tiling.threads(arch) * others), 1
    )  # HIP counts a grid's threads in 32 bits
    loops = not isinstance(chunks, int) or chunks > most
    return replace(tiling, chunks=minimum(chunks, most), loops=loops)


def whole_rows(sweep: Sweep, arch: Architecture) -> Tiling | None:
    """A tiling that holds each row on chip while it is reduced, if there is one."""
    if not isinstance(sweep.width, int):
        return None
    vectors, slots = sweep.width // sweep.vector, _wanted_slots(sweep)
    persistent = bool(sweep.accumulated)
    cluster = 1
    if arch.family == "hopper":
        while cluster < _MAX_CLUSTER and vectors > cluster * slots * (512 if persistent else 1024):
            cluster *= 2
    for layout in _row_layouts(sweep, ceil_div(vectors, cluster), slots, arch):
        if cluster > 1 and layout.row_threads < 128:
            continue
        wanted = replace(
            layout,
            depth=2 if persistent else 1,
            segments=cluster,
            clustered=cluster > 1,
            keeps_narrow=True,
        )
        if tiling := _fitted(sweep, wanted, arch):
            return _spread(sweep, tiling, arch, persistent)
    return None


def generic_rows(sweep: Sweep, arch: Architecture) -> Tiling | None:
    """As `whole_rows`, in one of two forms that serve all widths: threads are counted at run time."""
    if not isinstance(sweep.width, int) or sweep.accumulated or sweep.groups or sweep.task.blocks:
        return None
    operands = sweep.task.operands_of(sweep.reductions)
    is_wide = any(sweep.vector * bits(buffer.dtype) == 128 for buffer in operands)
    vector, slots = sweep.vector if is_wide else 1, _GENERIC_SLOTS[is_wide]
    needed = ceil_div(sweep.width, vector * slots)
    threads = next((n for n in _row_thread_counts(sweep, arch) if n >= needed), None)
    if threads is None or threads > MAX_THREADS // 2:
        return None
    tiling = Tiling(vector, slots, threads, max(128 // threads, 1), keeps_narrow=True)
    return replace(_spread(sweep, tiling, arch, persistent=False), loops=True)


def segmented(sweep: Sweep, arch: Architecture, *, single_chunk: bool = False) -> Tiling:
    """A tiling for a sweep that needs no row whole."""
    vectors = ceil_div(sweep.width, sweep.vector)
    likely = typical(vectors)
    rows = typical(sweep.task.size(sweep.rows))
    slots = _wanted_slots(sweep)
    if sweep.merges_across:
        pieces = ceil_div(likely, 256 * slots)
        tiling = _row_layouts(sweep, ceil_div(likely, pieces), slots, arch)[0]
        tiling = replace(tiling, depth=2 if sweep.accumulated else 1)
    elif sweep.task.finishing and sweep.accumulated:
        threads = min(likely, 8)  # narrow, since only the columns can fill the chip
        tiling = Tiling(sweep.vector, 1, threads, min(512 // threads, ceil_div(rows, 4)), depth=4)
    elif rows < slots:
        tiling = Tiling(sweep.vector, min(slots, ceil_div(likely, 256)), min(likely, 256))
    else:
        widest = 64 if sweep.accumulated else 256  # each block's partial results are this wide
        threads = ceil_div(likely, ceil_div(likely, widest))
        tiling = Tiling(sweep.vector, 1, threads, min(256 // threads, rows), depth=min(slots, 4))
    segments = maximum(ceil_div(vectors, tiling.row_threads * tiling.slots), 1)
    tiling = replace(tiling, segments=segments)
    tiling = _fitted(sweep, tiling, arch) or replace(tiling, depth=1, holds=False)
    if single_chunk or (sweep.task.finishing and sweep.accumulated):
        # Partial results must shrink from launch to launch.
        return replace(
            tiling, chunks=1 if single_chunk else max(rows // (64 * tiling.block_rows), 1)
        )
    gathers = any(sweep.run_length(buffer.shape) % sweep.vector for buffer in sweep.operands)
    return _spread(sweep, tiling, arch, persistent=bool(sweep.accumulated) or gathers)
