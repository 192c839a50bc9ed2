"""How the matrices of Hopper's epilogue pass through shared memory, in chunks of a few rows.

`kernels/gemm/hopper/tile_epilogue.h` is the other side of this interface.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.views import MatrixView, loaded_operands, operand_views, result_views
from ck_jax._plan.sizes import divides
from ck_jax._programs.dtypes import bits
from ck_jax._programs.index_map import OUTSIDE, IndexMap

CHUNK_ROWS = 16
_CHUNK_COLUMNS = (64, 32)
_BOX_ROW_BYTES = 128  # at most
# With rows of this many pixels, most chunks lie within one. On an H200, storing those by TMA took
# two results of 4x512x512x128 from 474 us to 434, and of 256x56x56x64 from 155 to 150.
_WIDE_IMAGE = 48


@dataclass(frozen=True)
class Staging:
    """The slots of shared memory that one warp has for the epilogue's operands and results."""

    operand_sizes: tuple[int, ...]  # bytes for a column of each; 0 for one that the lanes read
    result_sizes: tuple[int, ...]
    reductions: int  # floats for each column, of the results that are reduced over rows
    columns: int  # of a chunk
    result_slots: int
    operand_slots: int = 2
    borrowers: tuple[int, ...] = ()  # results that use the slots of the one before
    table_repeats: int = 1  # chunks of a tile that read the same values of the tables
    lanes_read_tables: bool = False
    boxed_roles: tuple[str, ...] = ("operand", "result")  # the lanes fill or empty other slots

    def bytes_per_warp(self, tile_n: int) -> int:
        owned = (size for i, size in enumerate(self.result_sizes) if i not in self.borrowers)
        slots = self.operand_slots * sum(self.operand_sizes) + self.result_slots * sum(owned)
        return slots * CHUNK_ROWS * self.columns + self.reductions * tile_n * 4


def loaded_views(problem: GemmProblem) -> list[MatrixView]:
    return loaded_operands(problem.spec.epilogue, operand_views(problem))


def stagings(problem: GemmProblem, tile_n: int, runs_epilogue: bool) -> Iterator[Staging]:
    """The ways to stage the matrices, roomiest first."""
    widths = [columns for columns in _CHUNK_COLUMNS if tile_n % columns == 0]
    ways = _of_epilogue(problem, tile_n, widths) if runs_epilogue else _of_parts(problem, widths)
    for way in ways:
        if way.columns * max(way.operand_sizes + way.result_sizes) <= _BOX_ROW_BYTES:
            yield way


def _of_parts(problem: GemmProblem, widths: Sequence[int]) -> Iterator[Staging]:
    """The stagings of a split's accumulators. Those that are added atomically need no slot."""
    is_aligned = divides(4, problem.n)
    sizes = (4 if is_aligned and problem.spec.deterministic else 0,) * problem.spec.accumulators
    return (Staging((), sizes, 0, columns, slots) for columns in widths for slots in (2, 1))


def _of_epilogue(problem: GemmProblem, tile_n: int, widths: Sequence[int]) -> Iterator[Staging]:
    program = problem.spec.epilogue
    operands, results = loaded_views(problem), result_views(program, problem.results)
    reduced = [i for i, result in enumerate(program.results) if result.summed]
    tables = [i for i, v in enumerate(operands) if v.is_mapped and v.is_two_dimensional]
    over_rows = [program.results[i] for i in reduced if problem.reduced_axis(i) == -2]
    totals = sum(2 if result.reducer == "sum_exp" else 1 for result in over_rows)

    def sizes_for(columns: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        def size(view: MatrixView) -> int:
            return 0 if problem.moves_rows and view.is_mapped else _size(view, columns)

        read = (size(v) * (v.matrix.is_aligned and v.matrix.rows != 1) for v in operands)
        return (*read,), tuple(0 if v.position in reduced else size(v) for v in results)

    (read, stored), boxed = sizes_for(_CHUNK_COLUMNS[-1]), _boxed_roles(problem)
    for columns in widths:
        if columns != _CHUNK_COLUMNS[-1] and sizes_for(columns) != (read, stored):
            continue  # narrower chunks are boxes of more matrices
        borrowers, repeats = _borrowers(results, stored), _repeats(operands, tile_n, columns)
        # One slot is enough for tables, which come from the L2. If even that does not fit, the
        # lanes read them.
        counts = (2, 1) if any(read[i] for i in tables) else (2,)
        unmapped = tuple(0 if i in tables else size for i, size in enumerate(read))
        for sizes in dict.fromkeys((read, unmapped)):
            by_lanes = not all(sizes[i] for i in tables)
            for slots, result_slots in itertools.product(counts, (2, 1)):
                yield Staging(
                    operand_sizes=sizes,
                    result_sizes=stored,
                    reductions=totals,
                    columns=columns,
                    result_slots=result_slots,
                    operand_slots=slots,
                    borrowers=borrowers,
                    table_repeats=repeats,
                    lanes_read_tables=by_lanes,
                    boxed_roles=boxed,
                )


def _boxed_roles(problem: GemmProblem) -> tuple[str, ...]:
    """Returns which of the operands and the results TMA moves.

    With a halo, it can still store the chunks that lie within one row of the image.
    """
    windowing = problem.windowing
    if not (windowing and windowing.moves_rows):
        return "operand", "result"
    _, kept = windowing.padded_rows or (0, 0)
    return ("result",) if windowing.shares_pixels and kept >= _WIDE_IMAGE else ()


def _size(view: MatrixView, columns: int) -> int:
    """The bytes for one column of a matrix that may be staged, and 0 for any other."""
    matrix = view.matrix
    if view.is_mapped and not (matrix.is_aligned and view.has_boxes(CHUNK_ROWS, columns)):
        return 0
    # A lane's two values of 4 bytes fill sectors with its neighbours', so the lanes store any such
    # result that TMA cannot address as it is.
    width = bits(matrix.dtype) // 8
    return (
        width // view.repeat if width <= (4 if matrix.is_aligned else 2) and view.repeat <= 2 else 0
    )


def _borrowers(results: Sequence[MatrixView], sizes: Sequence[int]) -> tuple[int, ...]:
    """Neighbouring results that take different columns, as Q, K and V do, need one set of slots."""
    borrowers: list[int] = []
    sharing: list[IndexMap] = []
    for i, (view, size) in enumerate(zip(results, sizes, strict=True)):
        if not (view.columns and size):
            sharing = []
        elif sharing and size == sizes[i - 1] and all(_are_apart(view.columns, m) for m in sharing):
            borrowers.append(i)
            sharing.append(view.columns)
        else:
            sharing = [view.columns]
    return tuple(borrowers)


@functools.lru_cache(maxsize=64)
def _are_apart(first: IndexMap, second: IndexMap) -> bool:
    return not ((first.table() != OUTSIDE) & (second.table() != OUTSIDE)).any()


def _repeats(operands: Sequence[MatrixView], tile_n: int, columns: int) -> int:
    """Into how many parts a tile's columns divide that read the same values of every matrix."""
    tables = [view.columns for view in operands if view.is_two_dimensional]
    counts = [n for n in range(tile_n // columns, 1, -1) if tile_n // columns % n == 0]
    fitting = (n for n in counts if all(m and _repeats_within(m, tile_n, n) for m in tables))
    return next(fitting, 1) if tables else 1


@functools.lru_cache(maxsize=256)
def _repeats_within(index_map: IndexMap, tile_n: int, count: int) -> bool:
    table = np.pad(index_map.table(), (0, -index_map.extent % tile_n), constant_values=OUTSIDE)
    parts = table.reshape(-1, count, tile_n // count)
    return bool(((parts == parts[:, :1]) | (parts == OUTSIDE)).all())
