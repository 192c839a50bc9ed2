"""One launch, before it is tiled: the roles of the space's axes, and what is stored."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ck_jax._plan.launch import Buffer
from ck_jax._plan.rows.task import Task
from ck_jax._plan.rows.views import (
    Access,
    Axes,
    Join,
    Vectors,
    View,
    known_size,
    spanned,
    stored_size,
)
from ck_jax._plan.sizes import Size, typical
from ck_jax._programs.dtypes import bits, is_float

# How a launch serves an output. It reduces "down" the rows that a block visits, "across" the
# columns of a block's segment, or "along" its places; or it stores "each" value and leaves any
# reduction to the next.
Way = Literal["down", "across", "along", "each"]

_FEW_ROWS = 64  # too few to keep a block busy


@dataclass(frozen=True)
class Output:
    """A node to store, after reducing it over `axes` if there are any."""

    node: int
    shape: tuple[Size, ...]  # of the complete result
    buffer: Buffer | None = None  # where that goes; None if only partial results are wanted
    axes: Axes = ()
    op: str = "sum"
    saturate: bool = False
    step: int = 1
    pivoted: bool = False  # down the rows, `op` reduces each value's distance from the first

    @property
    def accumulator_words(self) -> int:
        """How many values it keeps for each column that it reduces down the rows."""
        return {"variance": 2, "count": 0}.get(self.op, 1) + self.pivoted


@dataclass(frozen=True)
class Sweep:
    """Threads lie along `columns` and loop over `rows`. The other axes are groups.

    In a channels-last group norm, memory holds (places, rows, run): a row is one run of columns at
    each place. Only such a sweep has `places`, and `interleaved.py` tiles it.
    """

    task: Task
    outputs: tuple[Output, ...]
    columns: Axes
    rows: Axes
    places: Axes = ()  # the first columns, if the rows come between them and the others in memory

    @property
    def groups(self) -> Axes:
        return tuple(axis for axis in self.task.axes if axis not in self.columns + self.rows)

    @property
    def width(self) -> Size:
        return self.task.size(self.columns)

    @property
    def run(self) -> int:
        """How many columns a row has at each of its places."""
        return typical(self.task.size(self.columns[len(self.places) :]))

    def reduced(self, way: Way) -> Axes:
        return {"down": self.rows, "across": self.columns, "along": self.places, "each": ()}[way]

    def way(self, output: Output) -> Way:
        """Returns the way to reduce `output` that leaves the fewest partial results."""
        if not output.axes:
            return "each"
        if self.places:
            return "along" if set(output.axes) >= set(self.places) else "each"
        ways: list[Way] = ["each"]
        if set(output.axes) >= set(self.columns):
            ways.append("across")
        if self.rows and set(output.axes) >= set(self.rows):
            ways.append("down")
        return min(reversed(ways), key=lambda way: self._partial_share(output, way))

    def _partial_share(self, output: Output, way: Way) -> float:
        """Returns how many partial results this way stores for each element of the space."""
        if way == "each" and output.op != "sum":
            return math.inf
        if way == "each" and output.axes and self.task.finishing:
            return math.inf  # it would leave the same sum to finish, for ever
        collapsed = [a for a in self.task.axes if output.shape[a] == 1 and a not in output.axes]
        # Merging across threads has its price even when the columns are many.
        reduced = self.task.size(self.reduced(way))
        shrink = min(typical(reduced), 256) if way == "across" else typical(reduced)
        return 1 / (shrink * typical(self.task.size(collapsed)))

    @cached_property
    def operands(self) -> list[Buffer]:
        return self.task.operands_of(output.node for output in self.outputs)

    @cached_property
    def reductions(self) -> list[int]:
        """The nodes that the kernel reduces across a row, or across blocks of it."""
        nodes = self.task.program.ancestors(output.node for output in self.outputs)
        is_block = [self.task.program.nodes[i].op == "block_max" for i in nodes]
        return [
            i
            for i, block in zip(nodes, is_block, strict=True)
            if block or i in self.task.reductions
        ]

    @property
    def merges_across(self) -> bool:
        return bool(self.reductions) or any(self.way(output) == "across" for output in self.outputs)

    @property
    def accumulated(self) -> list[Output]:
        """The outputs whose sums a thread keeps in registers until the sweep ends."""
        return [output for output in self.outputs if self.way(output) in ("down", "along")]

    def varies_by_row(self, buffer: Buffer) -> bool:
        if self.rows:
            return not set(self.rows).isdisjoint(spanned(buffer.shape))
        # A single row is treated as one of many, whose gamma and beta would stay.
        return not self.reductions or buffer in self.task.operands_of(self.reductions)

    def varies_by_place(self, buffer: Buffer) -> bool:
        return not set(self.places).isdisjoint(spanned(buffer.shape))

    def varies_by_column(self, shape: tuple[Size, ...]) -> bool:
        return not set(self.columns).isdisjoint(spanned(shape))

    def _adjacent_columns(self, shape: tuple[Size, ...]) -> Axes:
        """The last columns, as far as they are adjacent in a buffer of `shape`, or one element."""
        remaining = list(spanned(shape))
        inside = bool(self.columns) and self.columns[-1] in remaining
        run: Axes = ()
        for axis in reversed(self.columns):
            if (remaining[-1:] != [axis]) if inside else (axis in remaining):
                break
            remaining = remaining[:-1] if inside else remaining
            run = (axis, *run)
        return run

    def run_length(self, shape: tuple[Size, ...]) -> int:
        """How many columns are adjacent in a buffer of `shape`; a divisor, if that is unknown."""
        return known_size(self.task.shape, self._adjacent_columns(shape))

    def straddles(self, shape: tuple[Size, ...], vector: int) -> bool:
        """Whether `vector` neighbouring columns may lie in two runs."""
        return (
            self._adjacent_columns(shape) != self.columns and self.run_length(shape) % vector != 0
        )

    def access(self, buffer: Buffer, vector: int) -> Access:
        """How `vector` neighbouring columns lie in `buffer`."""
        if not self.varies_by_column(buffer.shape):
            return Access("uniform")
        if self.straddles(buffer.shape, vector):
            return Access("scattered")
        if self.columns[-1] not in spanned(buffer.shape):
            return Access("same_element")
        return Vectors(self.task.shape, self.columns, vector).access(buffer)

    def scatters(self, buffer: Buffer, vector: int) -> bool:
        """Whether `vector` neighbouring columns of `buffer` must move one by one."""
        return self.access(buffer, vector).kind == "scattered"

    @property
    def views(self) -> list[Buffer]:
        """The operands and results that it reaches through index maps or gathers."""
        buffers = (*self.operands, *(output.buffer for output in self.outputs))
        return [buffer for buffer in buffers if isinstance(buffer, View | Join)]

    @cached_property
    def vector(self) -> int:
        """How many neighbouring columns a thread takes at once: up to 16 bytes of them.

        The order of a row's sums follows from it, so it does not depend on the rows: only on the
        operands that are reduced, if any are.
        """
        if reduced := self.reductions or [g.node for g in self.outputs if g.buffer is None]:
            moved, pick = self.task.operands_of(reduced), min
        else:  # beside a wider type, fewer elements keep every access of a wave contiguous
            buffers = (*self.operands, *(output.buffer for output in self.outputs if output.buffer))
            moved, pick = [buffer for buffer in buffers if self.varies_by_row(buffer)], max
            if self.task.is_indirect:  # a rotary embedding's float32 tables stay in the cache
                moved = [b for b in moved if 4 * stored_size(b) > self.task.elements]
        wide = [b for b in moved if is_float(b.dtype) and self.varies_by_column(b.shape)]
        longest = 128 // max(pick((bits(buffer.dtype) for buffer in wide), default=16), 16)
        vector = math.gcd(longest, self.run_length(self.task.shape), *self.task.blocks)
        while vector > 2 and any(self.scatters(view, vector) for view in self.views):
            vector //= 2
        return vector

    def cost(self) -> float:
        """A rough time, beyond that of reading each operand once."""
        partials = sum(self._partial_share(g, self.way(g)) for g in self.outputs if g.axes)
        divided = sum(
            0 < len(set(spanned(buffer.shape)).intersection(self.columns)) < len(self.columns)
            for buffer in self.operands
        )
        narrow = 0.2 * (typical(self.width) < 64) + 0.4 / self.vector
        return 4 * partials + 0.02 * divided + narrow


def _row_choices(task: Task, outputs: Sequence[Output], columns: Axes) -> Iterator[Axes]:
    others = tuple(axis for axis in task.axes if axis not in columns)
    reduced = [tuple(a for a in others if a in output.axes) for output in outputs]
    if any(reduced):
        yield tuple(axis for axis in others if all(axis in axes for axes in reduced if axes))
        yield from filter(None, reduced)
    # The last axes along which every operand either runs or stays: their rows need no division.
    shapes = [buffer.shape for buffer in task.operands]
    start = len(others) - 1
    while start > 0 and all((s[others[start - 1]] == 1) == (s[others[-1]] == 1) for s in shapes):
        start -= 1
    last = others[start:]
    yield last if typical(task.size(last)) >= _FEW_ROWS else others


def best_sweep(
    task: Task,
    outputs: Sequence[Output],
    cost: Callable[[Sweep], float],
    columns: Axes | None = None,
) -> Sweep:
    """The cheapest sweep for `outputs`: over the given columns, or over some of the last axes."""
    if columns is not None:
        choices = [columns]
    elif task.blocks or not task.axes:
        choices = [task.axes[-1:]]
    else:
        choices = [task.axes[start:] for start in range(len(task.axes))]
    sweeps = [
        Sweep(task, tuple(outputs), choice, rows)
        for choice in choices
        for rows in _row_choices(task, outputs, choice)
    ]
    return min(sweeps, key=cost)


def interleaved_sweep(task: Task, outputs: Sequence[Output]) -> Sweep | None:
    """The sweep over whole rows that lie in runs, with the neighbouring rows' runs between them."""
    runs = [tuple(run) for _, run in itertools.groupby(task.axes, task.row.__contains__)]
    last = runs.pop() if runs[-1][-1] in task.row else ()
    if len(runs) < 2 or task.blocks or task.finishing:
        return None
    sweep = Sweep(task, tuple(outputs), task.row, runs[-1], task.row[: len(task.row) - len(last)])
    # A sum over the rows alone has all its terms stored here. Without runs, others do it better.
    stores_terms = any(output.axes and sweep.varies_by_column(output.shape) for output in outputs)
    return None if stores_terms and not last else sweep
