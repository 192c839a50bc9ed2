"""Writes the `Problem` of one launch of a kernel in ffi/kernels/rows, or of ffi/cpu/rows.h."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Argument, Buffer, Launch, definition, instantiate
from ck_jax._plan.rows import cpu, gpu, interleaved
from ck_jax._plan.rows.compute import compute_function
from ck_jax._plan.rows.indexing import Indexing
from ck_jax._plan.rows.stages import Stages, stages_of
from ck_jax._plan.rows.sweep import Sweep
from ck_jax._plan.rows.tiling import GENERIC_THREADS, RowTiling
from ck_jax._plan.rows.views import is_table
from ck_jax._plan.sizes import Size, typical
from ck_jax._programs import emit
from ck_jax._programs.dtypes import CPP_TYPES

_SWEEP = "kernels/rows/sweep.h"
_MAX_STAGES = 32  # an input's stages are the bits of a word


def _load(sweep: Sweep, tiling: RowTiling, buffer: Buffer, generic: bool) -> str:
    """Returns the `rows::Load` that says when the kernel reads `buffer`."""
    if is_table(buffer):
        return "looked_up"
    if sweep.places and buffer in interleaved.stashed(sweep):
        return "streamed" if interleaved.is_copied(sweep, tiling, buffer) else "stashed"
    if sweep.places:
        return "per_row" if sweep.varies_by_place(buffer) else "held"
    if generic and not sweep.straddles(buffer.shape, tiling.vector):
        return "per_row"
    if not sweep.varies_by_row(buffer):
        return "held" if tiling.holds or not sweep.varies_by_column(buffer.shape) else "fetched"
    return "streamed" if buffer.shape == sweep.task.shape and tiling.looks_ahead else "per_row"


def _reducer(op: str, dtype: str, pivoted: bool = False) -> str:
    name = "Mean" if op == "offset" else op.removeprefix("block_").capitalize()
    reducer = f"rows::{name}<{CPP_TYPES[dtype]}>"
    return f"rows::Pivoted<{reducer}>" if pivoted else reducer


def _list(items: Sequence[str]) -> str:
    return "rows::List<" + ",".join(f"\n      {item}" for item in items) + ">"


def _descriptors(
    sweep: Sweep, tiling: RowTiling, stages: Stages, buffers: Sequence[Buffer], generic: bool
) -> dict[str, str]:
    nodes = stages.program.nodes
    reads = [
        {nodes[i].param for i in stages.nodes_of(s) if nodes[i].op == "input"}
        for s in range(stages.count)
    ]
    inputs = []
    for k, buffer in enumerate(sweep.operands):
        kind, width, picks = sweep.access(buffer, tiling.vector)
        fields = [
            CPP_TYPES[buffer.dtype],
            f"rows::Access::{kind}",
            f"rows::Load::{_load(sweep, tiling, buffer, generic)}",
            f"{sum(1 << stage for stage, read in enumerate(reads) if k in read):#b}",
        ]
        fields += [f"rows::Picks<{', '.join(map(str, (width, *picks)))}>"] * bool(picks)
        inputs.append(f"rows::Input<{', '.join(fields)}>")
    outputs = []
    for output, buffer, node in zip(sweep.outputs, buffers, stages.output_nodes, strict=True):
        way = sweep.way(output)
        access = "same_element" if output.step > 1 else sweep.access(buffer, tiling.vector).kind
        access = "scattered" if access == "picked" else access
        access = "uniform" if way == "across" else access
        if buffer.dtype == "int4" and (tiling.vector < 2 or access != "contiguous"):
            raise UnsupportedError("an int4 result needs its last axis in pairs")
        fields = [
            emit.value_type(nodes[node].dtype),
            f"rows::Access::{access}",
            str(stages.stage[node]),
        ]
        fields.append(str(output.saturate).lower())
        fields += [_reducer(output.op, nodes[node].dtype, output.pivoted)] * (
            output in sweep.accumulated
        )
        outputs.append(f"rows::Output<{', '.join(fields)}>")
    reductions = [
        f"rows::Reduction<{_reducer(nodes[i].op, nodes[i].dtype)}, {stages.stage[i] - 1}, "
        f"{nodes[i].param or 0!r}>"
        for i in stages.reductions
    ]
    return {"Inputs": _list(inputs), "Outputs": _list(outputs), "Reductions": _list(reductions)}


def _addresses(sweep: Sweep, indexing: Indexing, buffers: Sequence[Buffer]) -> list[str]:
    def member(kind: str, name: str, k: int, value: str) -> str:
        return (
            f"CK_DEVICE {kind} {name}(Index<{k}>, const rows::Site& at) const {{ return {value}; }}"
        )

    lines = []
    for k, buffer in enumerate(sweep.operands):
        lines.append(member("auto", "input", k, indexing.address(f"in{k}", buffer)))
        lines.append(member("bool", "has", k, indexing.existence(buffer)))
    for k, (output, buffer) in enumerate(zip(sweep.outputs, buffers, strict=True)):
        place = (f"out{k}", buffer, sweep.way(output), output.step)
        lines.append(member("auto", "output", k, indexing.address(*place, writable=True)))
        lines.append(member("bool", "owns", k, indexing.ownership(*place)))
    return lines


def _most_columns(tiling: RowTiling, generic: bool) -> int:
    """How many columns one reduction may cover. A standard instance serves many widths."""
    if generic and not tiling.segment_width:
        return replace(tiling, row_threads=GENERIC_THREADS).columns
    return tiling.columns


def _full_slots(sweep: Sweep, tiling: RowTiling) -> int:
    """How many of a thread's slots lie inside the row in every segment."""
    if not isinstance(sweep.width, int) or not isinstance(tiling.segments, int):
        return 0
    slot_width = tiling.row_threads * tiling.vector
    return max(sweep.width // slot_width - (tiling.segments - 1) * tiling.slots, 0)


@dataclass
class _Problem:
    """The struct as it is put together: first what all kernels share, then what one needs."""

    name: str
    arguments: dict[str, Argument]
    constants: dict[str, int]
    types: dict[str, str]
    members: str
    grid: list[Size]
    options: dict[str, Any] = field(default_factory=dict)  # of the launch

    def compile_in(self, names: Sequence[str]) -> None:
        """Turns these arguments into constants, if their values are known."""
        for name in names:
            if isinstance(value := self.arguments.get(name), int):
                self.constants[name] = value
                del self.arguments[name]

    def launch(self, header: str, template: str, **options: Any) -> Launch:
        parts = {key: value for key, value in vars(self).items() if key != "options"}
        return instantiate(header=header, template=template, **parts, **self.options, **options)

    def as_member(self, name: str) -> str:
        struct = definition(name.title(), self.arguments, self.constants, self.types, self.members)
        return f"{struct} {name};"


def _problem_of(
    name: str,
    sweep: Sweep,
    tiling: RowTiling,
    buffers: Sequence[Buffer],
    arch: Architecture,
    generic: bool,
) -> tuple[_Problem, Stages]:
    task, indexing = sweep.task, Indexing(sweep, tiling.row_threads * tiling.vector, generic)
    # A thread of the interleaved kernel has its elements in shared memory, not in registers.
    room = 0 if sweep.places else tiling.segment_width or tiling.slots * tiling.vector
    stages = stages_of(
        indexing, tiling.vector, _most_columns(tiling, generic), room, arch.vendor == "cpu"
    )
    if stages.count > _MAX_STAGES:
        raise UnsupportedError(f"more than {_MAX_STAGES - 1} reductions follow one another")
    members = [*_addresses(sweep, indexing, buffers), *compute_function(stages)]
    problem = _Problem(
        f"ck_{name}",
        arguments={
            **indexing.pointers,
            **{f"constant{i}": value for i, value in stages.row_constants.items()},
            **indexing.arguments,
            "width": sweep.width,
            "row_count": task.size(sweep.rows),
            "chunks": tiling.chunks,
        },
        constants={"vector": tiling.vector, "slots": tiling.slots},
        types=_descriptors(sweep, tiling, stages, buffers, generic),
        members="\n".join([*indexing.functions.values(), *members]),
        grid=[task.size(sweep.groups) * tiling.chunks * tiling.segments],
    )
    if task.is_indirect:  # its tables divide at every row, and many buffers share their strides
        problem.compile_in(list(indexing.arguments))
    if sweep.places:  # with the strides compiled in, a thread's slots share one address register
        inner = (key for key in indexing.arguments if "_group" not in key)
        problem.compile_in(["width", "chunks", *inner])
    return problem, stages


def launch_of(
    name: str,
    sweep: Sweep,
    tiling: RowTiling,
    buffers: Sequence[Buffer],
    arch: Architecture,
    generic: bool,
) -> Launch:
    """The launch that stores the sweep's outputs, or their partial results, in `buffers`."""
    problem, stages = _problem_of(name, sweep, tiling, buffers, arch, generic)
    if arch.vendor == "cpu":
        return _cpu_launch(problem, sweep, tiling, stages, buffers, generic)
    if sweep.places:
        return _interleaved_launch(problem, sweep, tiling, arch)
    _describe_sweep(problem, sweep, tiling, stages, arch, generic)
    # A standard instance is compiled for the most threads, and launched with those that it needs.
    return replace(problem.launch(_SWEEP, "rows::sweep"), block=tiling.threads(arch))


def launch_of_pair(
    name: str, pair: Sequence[tuple[Sweep, RowTiling]], arch: Architecture
) -> Launch:
    """One GPU launch for two sweeps whose blocks are of one size, and store complete results."""
    problems = []
    for sweep, tiling in pair:
        buffers = [output.buffer for output in sweep.outputs if output.buffer]
        problem, stages = _problem_of(name, sweep, tiling, buffers, arch, generic=False)
        _describe_sweep(problem, sweep, tiling, stages, arch, generic=False)
        problems.append(problem)
    first, second = problems
    launch = instantiate(
        first.name,
        _SWEEP,
        "rows::sweep_pair",
        nested=f"{first.as_member('first')}\n{second.as_member('second')}",
        arguments={"first_blocks": first.grid[0]},
        grid=[first.grid[0] + second.grid[0]],
        **first.options,
    )
    nested = (*first.arguments.values(), *second.arguments.values())
    return replace(launch, arguments=(*nested, *launch.arguments))


def _cpu_launch(
    problem: _Problem,
    sweep: Sweep,
    tiling: RowTiling,
    stages: Stages,
    buffers: Sequence[Buffer],
    generic: bool,
) -> Launch:
    one_by_one = stages.count == 1 or stages.holds_one_row or sweep.task.finishing
    is_fixed = not generic and cpu.fixes_width(sweep)
    problem.constants.update(
        stages=stages.count,
        keeps_gathered_rows=sweep.task.finishing,
        batch=1 if one_by_one else cpu.BATCH_ROWS,
        short_piece=cpu.short_piece(tiling, typical(sweep.width) if is_fixed else 0),
        shortest_piece=2 if any(buffer.dtype == "int4" for buffer in buffers) else 1,
    )
    problem.arguments["streams"] = int(cpu.bypasses_caches(buffers))
    sizes = {"segments": tiling.segments, "segment_width": tiling.segment_width}
    if is_fixed:
        del problem.arguments["width"]
        problem.constants |= {k: typical(v) for k, v in {"width": sweep.width, **sizes}.items()}
    else:
        problem.arguments.update(sizes)
    return problem.launch("cpu/rows.h", "cpu::sweep_rows", block=1)


def _describe_blocks(
    problem: _Problem, sweep: Sweep, tiling: RowTiling, arch: Architecture, generic: bool
) -> None:
    """Adds what both GPU kernels know of their blocks."""
    threads = GENERIC_THREADS if generic else tiling.threads(arch)
    # A small launch is all latency, and hides some by starting while the previous one ends.
    overlaps = arch.family == "hopper" and not generic and sweep.task.elements <= gpu.SMALL
    problem.constants.update(
        full_slots=0 if generic else _full_slots(sweep, tiling),
        threads=threads,
        cluster=tiling.cluster,
        prefetch=tiling.prefetch,
        depth=tiling.depth,
        overlaps=overlaps,
    )
    (problem.arguments if generic else problem.constants).update(
        row_threads=tiling.row_threads, block_rows=tiling.block_rows
    )
    problem.options.update(
        block=threads,
        blocks_per_core=tiling.blocks_per_core,
        cluster=tiling.cluster,
        overlaps=overlaps,
    )


def _interleaved_launch(
    problem: _Problem, sweep: Sweep, tiling: RowTiling, arch: Architecture
) -> Launch:
    _describe_blocks(problem, sweep, tiling, arch, generic=False)
    stash = interleaved.stash_bytes(sweep, tiling)
    problem.constants.update(run=sweep.run, stash_bytes=stash)
    dynamic = stash if arch.vendor == "nvidia" else 0
    return problem.launch("kernels/rows/interleaved.h", "rows::interleaved", shared_bytes=dynamic)


def _describe_sweep(
    problem: _Problem,
    sweep: Sweep,
    tiling: RowTiling,
    stages: Stages,
    arch: Architecture,
    generic: bool,
) -> None:
    _describe_blocks(problem, sweep, tiling, arch, generic)
    has_fixed_sizes = not generic and gpu.fixes_sizes(sweep, arch)
    shares_with_others = tiling.block_rows > 1 and tiling.row_threads != arch.wave_size
    problem.constants.update(
        skips_missing_rows=not (stages.reductions and (generic or shares_with_others)),
        grouped=bool(sweep.groups),
        has_fixed_sizes=has_fixed_sizes,
        loops=tiling.loops,
        keeps_narrow=tiling.keeps_narrow,
        double_buffers=tiling.double_buffers,
        # What was read last is still in the cache.
        backwards=sweep.task.rereads and tiling.cluster == 1,
    )
    if tiling.segments == tiling.cluster:
        problem.constants["segments"] = tiling.cluster
    else:
        problem.arguments["segments"] = tiling.segments
    if has_fixed_sizes:
        problem.compile_in(list(problem.arguments))
