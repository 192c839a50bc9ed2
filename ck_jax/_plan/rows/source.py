"""Writes the `Problem` of one launch of ffi/kernels/rows/sweep.h."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ck_jax._errors import UnsupportedError
from ck_jax._fusion import emit
from ck_jax._fusion.dtypes import CPP_TYPES, bits
from ck_jax._fusion.program import Builder, Node, Program
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Argument, Buffer, Launch, Pointer, instantiate
from ck_jax._plan.rows.indexing import Indexing
from ck_jax._plan.rows.sweep import Sweep
from ck_jax._plan.rows.task import spanned
from ck_jax._plan.rows.tiling import MAX_THREADS, Tiling

_MAX_STAGES = 32  # an input's stages are the bits of a word
_MERGED = ("sum", "max", "min", "block_max")


@dataclass(frozen=True)
class _Stages:
    """A sweep's work in the kernel's own terms: stages of scalar steps, each ended by reductions."""

    program: Program
    outputs: list[int]  # the node of each goal
    stage: list[int]  # the first stage in which each node is known
    by_column: list[bool]

    @property
    def reductions(self) -> list[int]:
        return [i for i, node in enumerate(self.program.nodes) if node.op in _MERGED]

    @property
    def count(self) -> int:
        return max(self.stage) + 1

    def nodes_of(self, stage: int) -> list[int]:
        """What `stage` computes. It starts afresh from the inputs and the finished reductions."""
        nodes = self.program.nodes
        roots = [node for node in self.outputs if self.stage[node] == stage]
        roots += [nodes[i].args[0] for i in self.reductions if self.stage[i] == stage + 1]
        inner = self.program.ancestors(roots, self.reductions)
        return sorted({*roots, *inner, *(arg for i in inner for arg in nodes[i].args)})


def _reduce_across(builder: Builder, op: str, dtype: str, x: int) -> int:
    """Rows that are on chip get their mean first, and then the squares of the centred values."""
    if op not in ("mean", "variance"):
        return builder.add(Node(op, dtype, (x,)))
    if op == "variance":
        centred = builder.add(Node("sub", dtype, (x, _reduce_across(builder, "mean", dtype, x))))
        x = builder.add(Node("mul", dtype, (centred, centred)))
    total = builder.add(Node("sum", dtype, (x,)))
    return builder.add(Node("true_divide", dtype, (total, builder.add(Node("count", dtype)))))


def _stages(sweep: Sweep) -> _Stages:
    task, builder = sweep.task, Builder()
    known: dict[int, int] = {}
    for index in task.program.ancestors(goal.node for goal in sweep.goals):
        node = task.program.nodes[index]
        if node.op == "input":
            known[index] = builder.input(node.dtype)
        elif index in task.reductions:
            known[index] = _reduce_across(builder, node.op, node.dtype, known[node.args[0]])
        else:
            known[index] = builder.add(replace(node, args=tuple(known[a] for a in node.args)))
    outputs = [
        _reduce_across(builder, goal.op, task.program.nodes[goal.node].dtype, known[goal.node])
        if sweep.way(goal) == "across"
        else known[goal.node]
        for goal in sweep.goals
    ]
    stage: list[int] = []
    by_column: list[bool] = []
    for node in builder.nodes:
        stage.append(max((stage[a] for a in node.args), default=0) + (node.op in _MERGED))
        if node.op == "input" and isinstance(node.param, int):
            by_column.append(sweep.varies_by_column(sweep.operands[node.param].shape))
        else:
            by_column.append(node.op not in _MERGED[:3] and any(by_column[a] for a in node.args))
    return _Stages(builder.finish(()), outputs, stage, by_column)


def _row_constants(stages: _Stages) -> dict[int, int]:
    """The bits of the constants that are used once for each row, such as eps and 1 / N.

    As arguments they cost nothing, and one kernel then serves all their values.
    """
    nodes = stages.program.nodes
    per_element = {a for i, n in enumerate(nodes) if stages.by_column[i] for a in n.args}
    return {
        i: int(np.frombuffer(node.param, f"int{bits(node.dtype)}")[0])
        for i, node in enumerate(nodes)
        if node.op == "constant" and isinstance(node.param, bytes)
        if node.dtype in ("float32", "float64") and i not in per_element
    }


def _stage_function(stages: _Stages, stage: int, constants: dict[int, int]) -> list[str]:
    nodes, reductions = stages.program.nodes, stages.reductions
    lines = []
    for i in stages.nodes_of(stage):
        node = nodes[i]
        kind = emit.value_type(node.dtype)
        if node.op == "input":
            value = f"at.input(Index<{node.param}>{{}})"
        elif i in reductions:
            value = f"at.reduced(Index<{reductions.index(i)}>{{}})"
        elif node.op == "count":
            value = f"static_cast<{kind}>(at.count())"
        elif i in constants:
            value = f"bit_cast<{kind}>(static_cast<i{bits(node.dtype)}>(constant{i}))"
        else:
            names = [f"v{arg}" for arg in node.args]
            value = emit.expression(node, names, [nodes[arg].dtype for arg in node.args])
        lines.append(f"const {kind} v{i} = {value};")
    for k, i in enumerate(reductions):
        if stages.stage[i] == stage + 1:
            lines.append(f"at.reduce(Index<{k}>{{}}, v{nodes[i].args[0]});")
    for k, i in enumerate(stages.outputs):
        if stages.stage[i] == stage:
            lines.append(f"at.output(Index<{k}>{{}}, v{i});")
    head = f"CK_DEVICE void stage(Index<{stage}>, const Element& at) const {{"
    return ["template <class Element>", head, *(f"  {line}" for line in lines), "}"]


def _access(sweep: Sweep, vector: int, buffer: Buffer) -> str:
    if not sweep.varies_by_column(buffer.shape):
        return "rows::Access::same_element"
    if sweep.run_length(buffer.shape) % vector:
        return "rows::Access::scattered"
    spans = sweep.columns[-1] in spanned(buffer.shape)
    return f"rows::Access::{'contiguous' if spans else 'same_element'}"


def _load(sweep: Sweep, tiling: Tiling, buffer: Buffer, generic: bool) -> str:
    if generic:
        return "per_row"
    if not sweep.varies_by_row(buffer):
        return "held" if tiling.holds else "fetched"
    # A vector of more than 16 bytes takes two loads, and the cache serves the second.
    whole = buffer.shape == sweep.task.shape and tiling.vector * bits(buffer.dtype) <= 128
    return "streamed" if whole else "per_row"


def _reducer(op: str, dtype: str) -> str:
    return f"rows::{op.removeprefix('block_').capitalize()}<{CPP_TYPES[dtype]}>"


def _list(items: Sequence[str]) -> str:
    return "rows::List<" + ",".join(f"\n      {item}" for item in items) + ">"


def _descriptors(
    sweep: Sweep, tiling: Tiling, stages: _Stages, buffers: Sequence[Buffer], generic: bool
) -> dict[str, str]:
    nodes = stages.program.nodes
    reads = [
        {nodes[i].param for i in stages.nodes_of(s) if nodes[i].op == "input"}
        for s in range(stages.count)
    ]
    inputs = [
        f"rows::Input<{CPP_TYPES[buffer.dtype]}, {_access(sweep, tiling.vector, buffer)}, "
        f"rows::Load::{_load(sweep, tiling, buffer, generic)}, "
        f"{sum(1 << stage for stage, read in enumerate(reads) if k in read):#b}>"
        for k, buffer in enumerate(sweep.operands)
    ]
    outputs = []
    for goal, buffer, node in zip(sweep.goals, buffers, stages.outputs, strict=True):
        way = sweep.way(goal)
        alike = way == "across" or goal.step > 1
        access = "rows::Access::same_element" if alike else _access(sweep, tiling.vector, buffer)
        if buffer.dtype == "int4" and (tiling.vector < 2 or "contiguous" not in access):
            raise UnsupportedError("an int4 result needs its last axis in pairs")
        fields = [emit.value_type(nodes[node].dtype), access, str(stages.stage[node])]
        fields.append(str(goal.saturate).lower())
        fields += [_reducer(goal.op, nodes[node].dtype)] * (way == "down")
        outputs.append(f"rows::Output<{', '.join(fields)}>")
    reductions = [
        f"rows::Reduction<{_reducer(nodes[i].op, nodes[i].dtype)}, {stages.stage[i] - 1}, "
        f"{nodes[i].param or 0}>"
        for i in stages.reductions
    ]
    return {"Inputs": _list(inputs), "Outputs": _list(outputs), "Reductions": _list(reductions)}


def _addresses(sweep: Sweep, indexing: Indexing, buffers: Sequence[Buffer]) -> list[str]:
    def member(kind: str, name: str, k: int, value: str) -> str:
        return f"CK_DEVICE {kind} {name}(Index<{k}>, const Site& at) const {{ return {value}; }}"

    lines = []
    for k, buffer in enumerate(sweep.operands):
        lines.append(member("auto", "input", k, f"in{k} + ({indexing.offset(f'in{k}', buffer)})"))
    for k, (goal, buffer) in enumerate(zip(sweep.goals, buffers, strict=True)):
        place = (f"out{k}", buffer, sweep.way(goal), goal.step)
        packing = " / 2" if buffer.dtype == "int4" else ""
        lines.append(member("auto", "output", k, f"out{k} + ({indexing.offset(*place)}){packing}"))
        lines.append(member("bool", "owns", k, indexing.ownership(*place)))
    return lines


def _full_slots(sweep: Sweep, tiling: Tiling) -> int:
    """How many of a thread's slots lie inside the row in every segment."""
    if not isinstance(sweep.width, int) or not isinstance(tiling.segments, int):
        return 0
    slot_width = tiling.row_threads * tiling.vector
    return max(sweep.width // slot_width - (tiling.segments - 1) * tiling.slots, 0)


def launch_of(
    name: str,
    sweep: Sweep,
    tiling: Tiling,
    buffers: Sequence[Buffer],
    arch: Architecture,
    generic: bool,
) -> Launch:
    """The launch that stores the sweep's goals, or their partial results, in `buffers`."""
    task, stages, indexing = sweep.task, _stages(sweep), Indexing(sweep, generic)
    if stages.count > _MAX_STAGES:
        raise UnsupportedError(f"more than {_MAX_STAGES - 1} reductions follow one another")
    row_constants = _row_constants(stages)
    members = _addresses(sweep, indexing, buffers)
    for stage in range(stages.count):
        members += _stage_function(stages, stage, row_constants)

    cluster = tiling.segments if tiling.clustered and isinstance(tiling.segments, int) else 1
    threads = MAX_THREADS // 2 if generic else tiling.threads(arch)
    arguments: dict[str, Argument] = {
        **{f"in{k}": Pointer(buffer) for k, buffer in enumerate(sweep.operands)},
        **{f"out{k}": Pointer(buffer, writable=True) for k, buffer in enumerate(buffers)},
        **{f"constant{i}": value for i, value in row_constants.items()},
        **indexing.arguments,
        "width": sweep.width,
        "row_count": task.size(sweep.rows),
        "chunks": tiling.chunks,
    }
    constants = {
        "vector": tiling.vector,
        "slots": tiling.slots,
        "full_slots": 0 if generic else _full_slots(sweep, tiling),
        "depth": tiling.depth,
        "threads": threads,
        "cluster": cluster,
        "stages": stages.count,
        "grouped": bool(sweep.groups),
        "loops": tiling.loops,
        "keeps_narrow": tiling.keeps_narrow,
        # What the last launch read last is still in the cache.
        "backwards": task.repeats and cluster == 1,
    }
    (arguments if generic else constants).update(
        row_threads=tiling.row_threads, block_rows=tiling.block_rows
    )
    if tiling.segments == cluster:
        constants["segments"] = cluster
    else:
        arguments["segments"] = tiling.segments
    column = "int" if isinstance(sweep.width, int) and sweep.width < 2**30 else "i64"
    launch = instantiate(
        f"ck_{name}",
        "kernels/rows/sweep.h",
        "rows::sweep",
        arguments=arguments,
        constants=constants,
        types={
            "Column": column,
            "Site": "rows::Site<Column>",
            **_descriptors(sweep, tiling, stages, buffers, generic),
        },
        members="\n".join(members),
        grid=[task.size(sweep.groups) * tiling.chunks * tiling.segments],
        block=threads,
        blocks_per_core=tiling.blocks_per_core,
        cluster=cluster,
    )
    return replace(launch, block=tiling.threads(arch))
