"""Writes the `Problem` of one launch of a kernel in ffi/kernels/rows, or of ffi/cpu/rows.h."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Argument, Buffer, Launch, definition
from ck_jax._plan.members import Members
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


def _common_members(
    sweep: Sweep, tiling: RowTiling, buffers: Sequence[Buffer], arch: Architecture, generic: bool
) -> tuple[Members, Stages]:
    """Returns the members that all three kernels read, and the stages that those compute."""
    task, indexing = sweep.task, Indexing(sweep, tiling.row_threads * tiling.vector, generic)
    # A thread of the interleaved kernel has its elements in shared memory, not in registers.
    room = 0 if sweep.places else tiling.segment_width or tiling.slots * tiling.vector
    stages = stages_of(
        indexing, tiling.vector, _most_columns(tiling, generic), room, arch.vendor == "cpu"
    )
    if stages.count > _MAX_STAGES:
        raise UnsupportedError(f"more than {_MAX_STAGES - 1} reductions follow one another")
    methods = [*_addresses(sweep, indexing, buffers), *compute_function(stages)]
    members = Members(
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
        code="\n".join([*indexing.functions.values(), *methods]),
    )
    if task.is_indirect:  # its tables divide at every row, and many buffers share their strides
        members = members.compiled_in(indexing.arguments)
    if sweep.places:  # with the strides compiled in, a thread's slots share one address register
        inner = (key for key in indexing.arguments if "_group" not in key)
        members = members.compiled_in(["width", "chunks", *inner])
    return members, stages


def launch_of(
    name: str,
    sweep: Sweep,
    tiling: RowTiling,
    buffers: Sequence[Buffer],
    arch: Architecture,
    generic: bool,
) -> Launch:
    """The launch that stores the sweep's outputs, or their partial results, in `buffers`."""
    members, stages = _common_members(sweep, tiling, buffers, arch, generic)
    grid = (_blocks(sweep, tiling),)
    if arch.vendor == "cpu":
        members = _for_cpu(members, sweep, tiling, stages, buffers, generic)
        return members.launch(f"ck_{name}", "cpu/rows.h", "cpu::sweep_rows", grid=grid, block=1)
    if sweep.places:
        stash = interleaved.stash_bytes(sweep, tiling)
        members |= _block_members(sweep, tiling, arch, generic=False)
        members |= Members(constants={"run": sweep.run, "stash_bytes": stash})
        return members.launch(
            f"ck_{name}",
            "kernels/rows/interleaved.h",
            "rows::interleaved",
            grid=grid,
            shared_bytes=stash if arch.vendor == "nvidia" else 0,
            **_launch_options(sweep, tiling, arch, generic=False),
        )
    members = _for_sweep(members, sweep, tiling, stages, arch, generic)
    options = _launch_options(sweep, tiling, arch, generic)
    launch = members.launch(f"ck_{name}", _SWEEP, "rows::sweep", grid=grid, **options)
    # A standard instance is compiled for the most threads, and launched with those that it needs.
    return replace(launch, block=tiling.threads(arch))


def launch_of_pair(
    name: str, pair: Sequence[tuple[Sweep, RowTiling]], arch: Architecture
) -> Launch:
    """One GPU launch for two sweeps whose blocks are of one size, and store complete results."""
    structs, arguments = "", list[Argument]()
    for field, (sweep, tiling) in zip(("first", "second"), pair, strict=True):
        buffers = [output.buffer for output in sweep.outputs if output.buffer]
        members, stages = _common_members(sweep, tiling, buffers, arch, generic=False)
        own = _for_sweep(members, sweep, tiling, stages, arch, generic=False)
        struct = definition(field.title(), own.arguments, own.constants, own.types, own.code)
        structs += f"{struct} {field};\n"
        arguments += own.arguments.values()
    first, second = (_blocks(sweep, tiling) for sweep, tiling in pair)
    options = _launch_options(*pair[0], arch, generic=False)
    launch = Members({"first_blocks": first}, nested=structs).launch(
        f"ck_{name}", _SWEEP, "rows::sweep_pair", grid=(first + second,), **options
    )
    return replace(launch, arguments=(*arguments, *launch.arguments))


def _blocks(sweep: Sweep, tiling: RowTiling) -> Size:
    return sweep.task.size(sweep.groups) * tiling.chunks * tiling.segments


def _for_cpu(
    members: Members,
    sweep: Sweep,
    tiling: RowTiling,
    stages: Stages,
    buffers: Sequence[Buffer],
    generic: bool,
) -> Members:
    """Adds what only `cpu/rows.h` reads."""
    one_by_one = stages.count == 1 or stages.holds_one_row or sweep.task.finishing
    is_fixed = not generic and cpu.fixes_width(sweep)
    members |= Members(
        arguments={
            "streams": int(cpu.bypasses_caches(buffers)),
            "segments": tiling.segments,
            "segment_width": tiling.segment_width,
        },
        constants={
            "stages": stages.count,
            "keeps_gathered_rows": sweep.task.finishing,
            "batch": 1 if one_by_one else cpu.BATCH_ROWS,
            "short_piece": cpu.short_piece(tiling, typical(sweep.width) if is_fixed else 0),
            "shortest_piece": 2 if any(buffer.dtype == "int4" for buffer in buffers) else 1,
        },
    )
    return members.compiled_in(["width", "segments", "segment_width"]) if is_fixed else members


def _for_sweep(
    members: Members,
    sweep: Sweep,
    tiling: RowTiling,
    stages: Stages,
    arch: Architecture,
    generic: bool,
) -> Members:
    """Adds what `kernels/rows/sweep.h` reads."""
    has_fixed_sizes = not generic and gpu.fixes_sizes(sweep, arch)
    shares_with_others = tiling.block_rows > 1 and tiling.row_threads != arch.wave_size
    members |= _block_members(sweep, tiling, arch, generic) | Members(
        arguments={"segments": tiling.segments},
        constants={
            "skips_missing_rows": not (stages.reductions and (generic or shares_with_others)),
            "grouped": bool(sweep.groups),
            "has_fixed_sizes": has_fixed_sizes,
            "loops": tiling.loops,
            "keeps_narrow": tiling.keeps_narrow,
            "double_buffers": tiling.double_buffers,
            # What was read last is still in the cache.
            "backwards": sweep.task.rereads and tiling.cluster == 1,
        },
    )
    if tiling.segments == tiling.cluster:
        members = members.compiled_in(["segments"])
    return members.compiled_in(members.arguments) if has_fixed_sizes else members


def _block_members(sweep: Sweep, tiling: RowTiling, arch: Architecture, generic: bool) -> Members:
    """Returns what both GPU kernels know of their blocks."""
    options = _launch_options(sweep, tiling, arch, generic)
    sizes = {"row_threads": tiling.row_threads, "block_rows": tiling.block_rows}
    members = Members(
        constants={
            "full_slots": 0 if generic else _full_slots(sweep, tiling),
            "threads": options["block"],
            "cluster": tiling.cluster,
            "prefetch": tiling.prefetch,
            "depth": tiling.depth,
            "overlaps": options["overlaps"],
        }
    )
    return members | (Members(arguments=sizes) if generic else Members(constants=sizes))


def _launch_options(
    sweep: Sweep, tiling: RowTiling, arch: Architecture, generic: bool
) -> dict[str, Any]:
    return {
        "block": GENERIC_THREADS if generic else tiling.threads(arch),
        "blocks_per_core": tiling.blocks_per_core,
        "cluster": tiling.cluster,
        # A small launch is all latency, and hides some by starting while the previous one ends.
        "overlaps": arch.family == "hopper" and not generic and sweep.task.elements <= gpu.SMALL,
    }
