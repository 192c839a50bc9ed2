"""Cuts a task into launches.

Where a row fits on chip, one launch reads it once and does everything. Otherwise a first launch
reduces parts of the rows, a small one merges those parts, and the rest of the program follows with
the merged values as operands. Sums over rows always end in such a small launch: there are no
atomics, so results repeat bit for bit.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ck_jax._plan.launch import Buffer, Launch, Plan
from ck_jax._plan.rows import cpu, gpu, interleaved
from ck_jax._plan.rows.moments import Arithmetic, Part, exactly_summed, of_parts
from ck_jax._plan.rows.source import launch_of, launch_of_pair
from ck_jax._plan.rows.sweep import Output, Sweep, best_sweep, interleaved_sweep
from ck_jax._plan.rows.task import Task, TaskBuilder
from ck_jax._plan.rows.tiling import RowTiling, Target
from ck_jax._plan.rows.views import Axes, reshaped, spanned
from ck_jax._plan.sizes import Size, ceil_div
from ck_jax._programs.dtypes import HALVES, bits
from ck_jax._programs.program import MOMENTS, Node, Result

_SHORTEST_RUN_BYTES = 64  # of a row that lies in pieces; below this, most of each fetch is wasted


def reduction_task(pairs: Sequence[tuple[Buffer, Buffer]], reducer: str) -> Task:
    """The task that reduces partial results of one shape into their results."""
    builder = TaskBuilder()
    for partials, result in pairs:
        axes = tuple(axis for axis in spanned(partials.shape) if result.shape[axis] == 1)
        reduced = Result(builder.load(partials), result.dtype, False, axes, axes, reducer=reducer)
        builder.store(reduced, result)
    return builder.finish(pairs[0][0].shape, finishing=True)


def _output(result: Result, buffer: Buffer) -> Output:
    return Output(
        result.node,
        buffer.shape,
        buffer,
        result.summed,
        result.reducer,
        result.saturate,
        result.step,
    )


def _column_sweep(task: Task, output: Output) -> Sweep:
    """The sweep whose rows are the axes that `output` reduces, wherever they lie."""
    return Sweep(task, (output,), tuple(a for a in task.axes if a not in output.axes), output.axes)


class Schedule:
    """Collects one plan's launches and scratch buffers; with no `first_scratch`, only launches."""

    def __init__(self, name: str, target: Target, first_scratch: int | None) -> None:
        self._name, self._target = name, target
        self._tiler = cpu if target.arch.vendor == "cpu" else gpu
        self._cost = self._tiler.cost
        self._first_scratch = first_scratch
        self._launches: list[Launch] = []
        self._scratch: list[Buffer] = []

    def plan(self, task: Task) -> Plan:
        self._run(task)
        return Plan(tuple(self._launches), tuple(self._scratch))

    def _allocate(self, shape: tuple[Size, ...], dtype: str) -> Buffer:
        assert self._first_scratch is not None
        self._scratch.append(Buffer(self._first_scratch + len(self._scratch), shape, dtype))
        return self._scratch[-1]

    def _run(self, task: Task) -> None:
        outputs = list(map(_output, task.program.results, task.results))
        if not task.row:
            sweep = best_sweep(task, outputs, self._cost)
            # Segments of columns whose number is not known would never come down to one.
            is_endless = task.finishing and sweep.merges_across and not isinstance(sweep.width, int)
            # With no scratch, one launch must finish each sum, which only `_column_sweep` does.
            needs_scratch = self._first_scratch is None and any(
                (sweep.way(g), sweep.rows) != ("down", g.axes) for g in outputs if g.axes
            )
            for each in (
                [_column_sweep(task, g) for g in outputs]
                if is_endless or needs_scratch
                else [sweep]
            ):
                self._launch_segmented(each)
            return
        in_runs = interleaved_sweep(task, outputs) if self._tiler is gpu else None
        if in_runs and (tiling := interleaved.tiling_of(in_runs, self._target)):
            self._launch(in_runs, tiling)
            return
        sweep = best_sweep(task, outputs, self._cost, task.row)
        arch = self._target.arch
        tiling = self._tiler.whole_rows(sweep, self._target) if _suits_whole_rows(sweep) else None
        if tiling is None:
            self._run_in_parts(task, outputs)
        elif self._tiler is gpu and (pair := gpu.side_by_side(sweep, tiling, arch)):
            self._launches.append(launch_of_pair(self._name, pair, arch))
        else:
            self._launch(sweep, tiling)

    def _launch_segmented(self, sweep: Sweep) -> list[Buffer]:
        single = self._first_scratch is None
        return self._launch(sweep, self._tiler.segmented(sweep, self._target, single_chunk=single))

    def _launch(self, sweep: Sweep, tiling: RowTiling) -> list[Buffer]:
        """Adds the launch, and those that finish its sums. Returns where it stores each output."""
        buffers = [self._destination(sweep, tiling, output) for output in sweep.outputs]
        name = self._name + ("_finish" if sweep.task.finishing else "")
        generic = (
            self._target.generic and bool(sweep.reductions) and sweep.columns == sweep.task.row
        )
        self._launches.append(launch_of(name, sweep, tiling, buffers, self._target.arch, generic))
        unfinished = defaultdict(list)
        for output, buffer in zip(sweep.outputs, buffers, strict=True):
            if output.buffer not in (None, buffer):
                unfinished[buffer.shape, output.op].append((buffer, output.buffer))
        for (_, reducer), pairs in unfinished.items():
            self._run(reduction_task(pairs, reducer))
        return buffers

    def _destination(self, sweep: Sweep, tiling: RowTiling, output: Output) -> Buffer:
        """Returns the output's own buffer, or scratch if the launch leaves partial results."""
        sizes = {axis: sweep.task.shape[axis] for axis in output.axes}
        way = sweep.way(output)
        if way != "each":
            axes = sweep.reduced(way)
            is_whole = way == "across" and tiling.clustered
            parts = tiling.chunks if way == "down" else 1 if is_whole else tiling.segments
            sizes |= dict.fromkeys(axes, 1) | dict.fromkeys(axes[-1:], parts)
        shape = reshaped(output.shape, sizes)
        if output.buffer is not None and shape == output.buffer.shape:
            return output.buffer
        return self._allocate(shape, sweep.task.program.nodes[output.node].dtype)

    def _run_in_parts(self, task: Task, outputs: Sequence[Output]) -> None:
        """Plans rows that do not fit on chip: reduces parts, merges those, then runs the rest."""
        ready = _first_reductions(task)
        # A sum that needs no reduction is taken now, while its terms are being computed anyway.
        early = [g for g in outputs if g.axes and not _reductions_under(task, g.node)]
        read_back = _worth_reading_back(task, ready)
        early += [output for output in outputs if output.buffer in read_back.values()]
        merging = TaskBuilder()
        known, shape = self._reduce_parts(task, ready, early, merging)

        later = [k for k, output in enumerate(outputs) if output not in early]
        settled = _settled_nodes(task, ready)
        rest = TaskBuilder()
        loaded = {i: rest.load_as(task.program.nodes[i].dtype, b) for i, b in read_back.items()}
        remaining = []
        for k in later:
            result, buffer = task.program.results[k], task.results[k]
            if result.node in settled and buffer.shape == _without(task.row, task.shape):
                merging.store(replace(result, node=merging.copy(task, result.node, known)), buffer)
                is_exact = result.dtype == task.program.nodes[result.node].dtype
                if is_exact and not result.saturate and not result.maps:
                    loaded[result.node] = rest.load(buffer)
            else:
                remaining.append((result, buffer))
        roots = [result.node for result, _ in remaining]
        inner = task.program.ancestors(roots, {*settled, *read_back})
        for node in sorted(
            settled & {*roots, *(a for i in inner for a in task.program.nodes[i].args)}
        ):
            if node not in loaded:
                dtype = task.program.nodes[node].dtype
                buffer = self._allocate(_without(task.row, task.shape), dtype)
                merging.store(Result(merging.copy(task, node, known), dtype), buffer)
                loaded[node] = rest.load(buffer)
        self._run(merging.finish(shape, finishing=True))

        for result, buffer in remaining:
            rest.store(replace(result, node=rest.copy(task, result.node, loaded)), buffer)
        if remaining:
            self._run(rest.finish(task.shape, rereads=True))

    def _reduce_parts(
        self, task: Task, ready: Sequence[int], early: Sequence[Output], merging: TaskBuilder
    ) -> tuple[dict[int, int], tuple[Size, ...]]:
        """Launches the `ready` reductions on parts of the rows, and has `merging` complete them.

        Returns its node for each, and the shape of the partial results.
        """
        outputs = _partial_outputs(task, ready, pivoted=False)
        if self._needs_pivots(best_sweep(task, [*outputs, *early], self._cost)):
            outputs = _partial_outputs(task, ready, pivoted=True)
        buffers = self._launch_segmented(best_sweep(task, [*outputs, *early], self._cost))
        parts = {(g.op, g.node): merging.load(b) for g, b in zip(outputs, buffers, strict=False)}
        axes = tuple(axis for axis in spanned(buffers[0].shape) if axis in task.row)
        nodes = task.program.nodes
        known = {
            i: _merged(merging.arithmetic(nodes[i].dtype, axes), nodes[i], parts) for i in ready
        }
        return known, buffers[0].shape

    def _needs_pivots(self, sweep: Sweep) -> bool:
        """Whether a part is so long that its moments would round away its values' differences."""
        tiling = self._tiler.segmented(sweep, self._target, single_chunk=False)
        turns = ceil_div(sweep.task.size(sweep.rows), tiling.chunks * tiling.block_rows)

        def is_short(output: Output) -> bool:
            exact = exactly_summed(sweep.task.program.nodes, output.node)
            if sweep.way(output) == "across":
                return tiling.columns <= exact
            # After n values, one that differed moves a running mean by 1 / n^2 of that difference.
            return isinstance(turns, int) and turns * max(turns, tiling.block_rows) <= exact

        return not all(is_short(output) for output in sweep.outputs if output.op == "variance")


def _partial_outputs(task: Task, ready: Sequence[int], *, pivoted: bool) -> list[Output]:
    """What each part of a row stores for the `ready` reductions.

    For moments, that is its variance and either its sum or, if `pivoted`, its mean in two floats.
    """
    shape = _without(task.row, task.shape)
    outputs: list[Output] = []
    for node in (task.program.nodes[i] for i in ready):
        output = Output(node.args[0], shape, None, task.row, node.op)
        if node.op not in MOMENTS:
            outputs.append(output)
        elif pivoted:
            outputs += (replace(output, op=op, pivoted=op != "pivot") for op in Part._fields)
        else:
            outputs += (replace(output, op=op) for op in ("sum", "variance"))
    # Parts differ in size, so an average of theirs needs their counts.
    averaged = [output for output in outputs if output.op in ("mean", "variance")]
    outputs += (replace(output, op="count", pivoted=False) for output in averaged[:1])
    return list(dict.fromkeys(outputs))


def _merged(math: Arithmetic, reduction: Node, parts: Mapping[tuple[str, int], int]) -> int:
    """Returns the node that completes `reduction`. `parts` has the outputs', by op and node."""
    op, x = reduction.op, reduction.args[0]
    if op not in ("mean", *MOMENTS):
        return math.reduce(op, parts[op, x])
    (count,) = (math("convert", node) for (name, _), node in parts.items() if name == "count")

    def average(node: int) -> int:
        total = math.reduce("sum", math("mul", count, node))
        return math("true_divide", total, math.reduce("sum", count))

    if op == "mean":
        return average(parts[op, x])
    if ("pivot", x) in parts:
        mean = parts["pivot", x], parts["offset", x]
    else:  # a part may be empty
        mean = math.split_quotient(parts["sum", x], math("maximum", count, math.constant(1)))
    return getattr(of_parts(math, Part(*mean, parts["variance", x]), average), op)


def _without(axes: Axes, shape: tuple[Size, ...]) -> tuple[Size, ...]:
    return reshaped(shape, dict.fromkeys(axes, 1))


def _suits_whole_rows(sweep: Sweep) -> bool:
    task = sweep.task
    if task.finishing:
        return True
    # Its sums would be kept for each column, only to be added up afterwards.
    if any(
        0 < len(set(output.axes).intersection(task.row)) < len(task.row) for output in sweep.outputs
    ):
        return False
    if task.row == task.axes[-len(task.row) :]:
        return True
    narrowest = min((bits(buffer.dtype) for buffer in sweep.operands), default=32)
    return sweep.run_length(task.shape) * narrowest >= 8 * _SHORTEST_RUN_BYTES


def _reductions_under(task: Task, node: int) -> set[int]:
    return set(task.reductions).intersection(task.program.ancestors([node]))


def _first_reductions(task: Task) -> list[int]:
    """The reductions that depend on no other. A value's mean and variance are both among them."""
    nodes = task.program.nodes
    return [i for i in task.reductions if not _reductions_under(task, nodes[i].args[0])]


def _worth_reading_back(task: Task, ready: Sequence[int]) -> dict[int, Buffer]:
    """The results that the first launch should store, since the last then reads fewer arrays.

    One is the cotangent under a ReLU, which takes the place of the cotangent and of the residual.
    """
    program, roots = task.program, [result.node for result in task.program.results]

    def arrays(nodes: Iterable[int], known: Iterable[int] = ()) -> set[int]:
        read = (program.nodes[i].operand for i in program.ancestors(nodes, known))
        return {k for k in read if k is not None and task.operands[k].shape == task.shape}

    chosen: dict[int, Buffer] = {}
    for result, buffer in zip(program.results, task.results, strict=True):
        node = result.node
        is_exact = _is_held_by(result.dtype, program.nodes, node) and not result.saturate
        is_whole = buffer.shape == task.shape and not task.has_views and bits(result.dtype) > 8
        is_at_hand = not _reductions_under(task, node) and arrays([node]) <= arrays(ready)
        saves = len(arrays(roots, [*chosen, node])) + 1 < len(arrays(roots, chosen))
        if is_exact and is_whole and is_at_hand and saves:
            chosen[node] = buffer
    return chosen


def _is_held_by(dtype: str, nodes: Sequence[Node], index: int) -> bool:
    """Whether storing a node as `dtype` rounds nothing: it only widens or masks such values."""
    node = nodes[index]
    if node.dtype == dtype or (node.op == "constant" and node.param == bytes(4)):
        return True
    if node.op == "convert":
        return node.dtype == "float32" and nodes[node.args[0]].dtype == dtype in HALVES
    return node.op == "select_n" and all(_is_held_by(dtype, nodes, k) for k in node.args[1:])


def _settled_nodes(task: Task, ready: Sequence[int]) -> set[int]:
    """The nodes with one value for each row that are known once the `ready` reductions are."""
    settled, waiting = set(ready), set(task.reductions).difference(ready)
    for index, node in enumerate(task.program.nodes):
        if not waiting.isdisjoint(node.args):
            waiting.add(index)
        elif index not in waiting and not settled.isdisjoint(node.args):
            is_per_row = task.varies[index].isdisjoint(task.row) and node.op != "block_max"
            if is_per_row:
                settled.add(index)
    return settled
