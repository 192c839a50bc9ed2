"""How a sweep is cut into tasks for the CPU. Nothing here depends on the number of threads."""

import math
from collections.abc import Sequence

from ck_jax._plan.launch import Buffer, Plan
from ck_jax._plan.rows import reuse
from ck_jax._plan.rows.sweep import Sweep
from ck_jax._plan.rows.task import Task
from ck_jax._plan.rows.tiling import RowTiling, Target
from ck_jax._plan.sizes import Size, ceil_div, maximum, product, typical
from ck_jax._programs.dtypes import bits

BATCH_ROWS = 16  # at most: those that go through a stage together, if they are short
_PIECE = 64  # columns: enough to pay for starting a vectorised loop
_LANES = 8  # as in ffi/cpu/lane_reducers.h
_SHORT_ROW = 256  # columns. At 32, a norm is about three times as fast with its width compiled in
_FEW_SHORT_ROWS = 2**13  # elements, for which the code that serves every width will do
_SEGMENT = 4096  # columns, where rows need not be whole
_LONGEST_WHOLE_ROW = 2**18  # beyond it, a row outgrows the L2 and is worth several threads
_STACK_BYTES = 2**18  # for what a task keeps for every column
_TASK_ELEMENTS = 2**16
_FINISHING_ELEMENTS = 2**12  # partial results are often gathered, one by one
_ROWS_PER_SUM = 64  # at least, so that partial sums are a small share of the traffic
_STREAMED_BYTES = 2**23  # at twice this, streaming saves a third of a norm's time on Zen 3
# In elements. From here on, an elementwise kernel repays its compile in some thousands of calls.
_SMALL = 2**18
# XLA runs our exact statistics at down to 0.3x a plain norm, until the call itself is all the time.
_SMALL_WITH_REDUCTIONS = 2**10
_LONGEST_COMPILE = 4.0  # seconds
_COMPENSATED = ("mean", "offset")  # these also keep what their sums have rounded off


def why_xla_is_faster(task: Task, plan: Plan) -> str | None:
    if task.elements < (_SMALL_WITH_REDUCTIONS if task.reductions else _SMALL):
        return "the problem is too small to repay compiling a CPU kernel"
    if _compile_seconds(task, plan) > _LONGEST_COMPILE:
        return "the function is so long that its CPU kernel would take many seconds to compile"
    if task.reductions or task.blocks or task.has_views:  # XLA would reach views by gathers
        return None
    return _why_elementwise_is_slower(task)


def _why_elementwise_is_slower(task: Task) -> str | None:
    functions = {(n.op, n.dtype) for n in task.program.nodes if n.op in reuse.FUNCTIONS}
    if functions == {("logistic", "float32")}:  # a SiLU gate runs at 1.4 to 4x
        return None
    if not any(result.summed for result in task.program.results):
        return "on the CPU, XLA already runs a function with no reduction in one vectorised pass"
    if ("tanh", "float32") in functions:  # a GELU's step with kernels runs at 0.7 to 0.8x
        return "on the CPU, XLA's tanh is faster, and a step's backward shares the forward's"
    return None


def _compile_seconds(task: Task, plan: Plan) -> float:
    """An estimate, fitted to g++ 12 on Zen 3."""
    operations = reuse.cost(task.program, range(len(task.program.nodes)))
    return 0.3 * len(plan.launches) + 0.2 * len(task.reductions) + 0.003 * operations


def has_many_short_rows(task: Task) -> bool:
    is_last = bool(task.row) and task.row == task.axes[-len(task.row) :]
    return is_last and _is_worth_fixing(task, task.size(task.row))


def fixes_width(sweep: Sweep) -> bool:
    return _is_worth_fixing(sweep.task, sweep.width) and not sweep.task.finishing


def _is_worth_fixing(task: Task, width: Size) -> bool:
    """Whether to compile the width in. Otherwise a short row's time goes to setting up loops."""
    is_short = isinstance(width, int) and width < _SHORT_ROW
    return is_short and task.elements >= _FEW_SHORT_ROWS


def bypasses_caches(results: Sequence[Buffer]) -> bool:
    """Whether to store past the caches, since the next op would not find the results there."""
    return sum(typical(product(b.shape)) * bits(b.dtype) // 8 for b in results) >= _STREAMED_BYTES


def _piece(sweep: Sweep) -> int:
    """Returns the columns of one vectorised loop.

    That is less than `_PIECE` if it keeps each piece within one block, or one run of an operand.
    """
    shapes = [sweep.task.shape, *(buffer.shape for buffer in sweep.operands)]
    runs = [sweep.run_length(shape) for shape in shapes if sweep.straddles(shape, _PIECE)]
    fitting = math.gcd(_PIECE, *runs)
    piece = math.gcd(fitting if fitting >= _PIECE // 4 else _PIECE, *sweep.task.blocks)
    while piece > _LANES and not all(_moves_whole(sweep, view, piece) for view in sweep.views):
        piece //= 2
    return piece


def _moves_whole(sweep: Sweep, view: Buffer, piece: int) -> bool:
    """Whether a piece of `view` is adjacent, or is picked alike in each run of `_LANES` columns."""
    kind, width, picks = sweep.access(view, piece)
    steps = {later - earlier for earlier, later in zip(picks, picks[_LANES:], strict=False)}
    return kind != "scattered" and steps <= {width * _LANES / piece}


def short_piece(tiling: RowTiling, fixed_width: int) -> int:
    """The length of the pieces at a row's end. If the width is known, there is one at most."""
    return fixed_width % tiling.vector // _LANES * _LANES or min(_LANES, tiling.vector)


def cost(sweep: Sweep) -> float:
    """`Sweep.cost`, and more if an operand is gathered element by element for every row."""
    per_row = filter(sweep.varies_by_row, sweep.operands)
    gathers = any(sweep.scatters(buffer, _piece(sweep)) for buffer in per_row)
    return sweep.cost() + 0.1 * (gathers and not sweep.task.finishing)


def _kept_bytes(sweep: Sweep, piece: int) -> int:
    """What a task keeps for each column: sums, block maxima, and operands that it gathers once."""
    gathered = [b for b in sweep.operands if sweep.scatters(b, piece)]
    kept = [b for b in gathered if sweep.task.finishing or not sweep.varies_by_row(b)]
    held = sum(ceil_div(bits(buffer.dtype), 8) for buffer in kept)
    nodes = sweep.task.program.nodes
    sums = sum(
        (output.accumulator_words + (output.op in _COMPENSATED))
        * bits(nodes[output.node].dtype)
        // 8
        for output in sweep.accumulated
    )
    return held + sums + ceil_div(8 * len(sweep.task.blocks), piece)


def _tiling(sweep: Sweep, segment_width: int, single_chunk: bool = False) -> RowTiling:
    piece = _piece(sweep)
    capacity = max(1 << (segment_width - 1).bit_length(), _SEGMENT // 4)
    elements = _FINISHING_ELEMENTS if sweep.task.finishing else _TASK_ELEMENTS
    rows = ceil_div(elements, min(typical(sweep.width), segment_width))
    if sweep.accumulated:  # and not so many that a running sum loses accuracy
        rows = min(max(rows, _ROWS_PER_SUM), 16 * _ROWS_PER_SUM)
    count = sweep.task.size(sweep.rows)
    chunks = ceil_div(typical(count) if sweep.task.finishing else count, rows)
    return RowTiling(
        vector=piece,
        slots=capacity // piece if _kept_bytes(sweep, piece) else 1,
        row_threads=1,
        segments=maximum(ceil_div(sweep.width, segment_width), 1),
        segment_width=segment_width,
        chunks=1 if single_chunk else chunks,
    )


def whole_rows(sweep: Sweep, target: Target) -> RowTiling | None:
    width, piece = sweep.width, _piece(sweep)
    if not isinstance(width, int) or width > _LONGEST_WHOLE_ROW:
        return None
    per_row = [buffer for buffer in sweep.operands if sweep.varies_by_row(buffer)]
    if not sweep.task.finishing and any(sweep.straddles(b.shape, piece) for b in per_row):
        return None
    return _tiling(sweep, width) if 2 * width * _kept_bytes(sweep, piece) <= _STACK_BYTES else None


def segmented(sweep: Sweep, target: Target, *, single_chunk: bool) -> RowTiling:
    width = _SEGMENT if sweep.rows or sweep.merges_across else _TASK_ELEMENTS
    while width * _kept_bytes(sweep, _piece(sweep)) > _STACK_BYTES:
        width //= 2
    return _tiling(sweep, width, single_chunk)
