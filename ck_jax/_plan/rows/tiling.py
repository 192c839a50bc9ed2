"""How one launch is spread over threads and blocks, and the registers that this takes."""

from dataclasses import dataclass, replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer
from ck_jax._plan.rows.sweep import Sweep
from ck_jax._plan.sizes import Size, ceil_div, round_up
from ck_jax._programs.dtypes import bits

GENERIC_THREADS = 512  # the most that a standard instance is compiled for
SPARE_REGISTERS = 24  # beyond the estimate, enough that a kernel rarely spills
_REGISTERS_PER_CORE = 65536


@dataclass(frozen=True)
class Target:
    """The chip, and the terms on which one plan is made for it."""

    arch: Architecture
    spare_registers: int = 0  # beyond the estimate
    generic: bool = False  # only the kernels that serve any width, which ship precompiled


@dataclass(frozen=True)
class RowTiling:
    """How a sweep's columns and rows are dealt out to threads and blocks, or to the CPU's tasks.

    In `interleaved.h`, `depth` counts slots and not rows, and `prefetch` fills shared memory.
    """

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
    double_buffers: bool = False  # the next rows wait in registers
    prefetch: int = 0  # or in the L2, this many turns ahead
    keeps_narrow: bool = False  # loaded values are widened at each use, to save registers
    blocks_per_core: int = 1

    def threads(self, arch: Architecture) -> int:
        return round_up(self.row_threads * self.block_rows, arch.wave_size)

    @property
    def cluster(self) -> int:
        return self.segments if self.clustered and isinstance(self.segments, int) else 1

    @property
    def columns(self) -> int:
        """How many columns a task, block or cluster has room for."""
        return self.segment_width or self.vector * self.slots * self.row_threads * self.cluster

    @property
    def looks_ahead(self) -> bool:
        return self.double_buffers or self.prefetch > 0


def loaded_words(sweep: Sweep, tiling: RowTiling, *, by_row: bool) -> int:
    """The registers for a thread's part of the operands that change from row to row, or do not."""
    # What is used again, by a later stage or a later row, stays widened unless that is prevented.
    stays_wide = (
        bool(sweep.reductions if by_row else tiling.looks_ahead) and not tiling.keeps_narrow
    )

    def words(buffer: Buffer) -> int:
        width = max(bits(buffer.dtype), 32 * stays_wide)
        if not sweep.varies_by_column(buffer.shape):
            return ceil_div(width, 32)
        return tiling.slots * ceil_div(tiling.vector * width, 32)

    return sum(words(b) for b in sweep.operands if sweep.varies_by_row(b) == by_row)


def _registers(sweep: Sweep, tiling: RowTiling) -> int:
    """An estimate of what a thread needs."""
    program = sweep.task.program
    loaded = tiling.depth * (1 + tiling.double_buffers) * loaded_words(sweep, tiling, by_row=True)
    held = tiling.holds * loaded_words(sweep, tiling, by_row=False)
    streams = sum(map(sweep.varies_by_row, sweep.operands)) + len(sweep.outputs)
    addresses = 2 * (streams - len(sweep.accumulated))
    sums = tiling.slots * tiling.vector * sum(g.accumulator_words for g in sweep.accumulated)
    steps = len(program.ancestors(output.node for output in sweep.outputs))
    working = 8 + min(steps // 3, 24) + 12 * tiling.looks_ahead
    # If a sum's small last launch spilled, the main one would lose occupancy with it.
    working += 8 * (sweep.task.finishing and bool(sweep.accumulated))
    words = 2 if any(node.dtype == "float64" for node in program.nodes) else 1
    return loaded + held + addresses + words * (sums + working)


def _granule(arch: Architecture) -> int:
    return 4 * arch.wave_size  # a wave on each of a core's four schedulers


def resident_blocks(threads: int, registers: int, arch: Architecture) -> int:
    """How many blocks fit a core if each thread takes so many registers; at least one."""
    granule = _granule(arch)
    room = _REGISTERS_PER_CORE // (round_up(registers, 8) * granule) * granule  # in threads
    return max(min(min(room, 2048) // threads, 16), 1)


def fitted(sweep: Sweep, tiling: RowTiling, target: Target) -> RowTiling | None:
    """Returns `tiling` cut down to fit the registers, with its occupancy; None if it cannot fit.

    Spare registers never decide whether it fits, so they do not change the order of any row's sums.
    """
    threads, granule = tiling.threads(target.arch), _granule(target.arch)
    limit = min(_REGISTERS_PER_CORE // round_up(threads, granule), 248)
    lean = replace(tiling, depth=1, double_buffers=False)
    for option in (tiling, replace(tiling, depth=1), lean):
        needed = round_up(_registers(sweep, option) + target.spare_registers, 8)
        if needed <= limit:
            return replace(option, blocks_per_core=resident_blocks(threads, needed, target.arch))
    leanest = replace(lean, holds=False)
    return leanest if _registers(sweep, leanest) <= limit else None
