"""Cuts a traced function in three: what XLA runs before the kernel, the kernel, and what follows.

sorter.py finds the steps on the op's arguments that fuse. Other work that those need is sunk into
the kernel where that moves fewer bytes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ck_jax._programs import dtypes, moves, steps
from ck_jax._programs.access import is_in_place
from ck_jax._programs.attempts import Attempt, attempts
from ck_jax._programs.coordinates import View, axes_under, is_plain
from ck_jax._programs.demand import Demand, demand_of
from ck_jax._programs.exponentials import with_running_peaks
from ck_jax._programs.flatten import Flat, flatten
from ck_jax._programs.function import (
    Function,
    Step,
    Value,
    dependents,
    expanded,
    free_values,
    makers_of,
    needed,
    size_in_bits,
)
from ck_jax._programs.narrowing import rounding_first
from ck_jax._programs.region import SHARDED, Frame, NoKernelError, Region
from ck_jax._programs.shards import has_auto_axes, is_on_current_mesh
from ck_jax._programs.softmax_rules import rewriting_inside
from ck_jax._programs.sorter import Sorter, Transposition, closing_reductions
from ck_jax._programs.space import Layout, Space, axes_of, parts_of
from ck_jax._programs.widening import reshaping_first

# Compile time grows with the function; and a kernel's arguments, and its registers, are limited.
MAX_STEPS = 500
MAX_BUFFERS = 48

_SUMS = ("reduce_sum", "dot_general")
_EXACT = ("convert_element_type", "abs", "neg", "max", "min", "select_n")


@dataclass(frozen=True, eq=False)
class Split:
    before: list[Step]
    region: Region
    after: list[Step]
    obstacles: list[str]  # why work on the op's arguments is left to XLA
    flat: Flat | None = None  # the region's, if it took flattening to tell that it has a program


def _worth_sinking(before: Sequence[Step], shared: set[Step]) -> list[Step]:
    """The steps that cost fewer bytes inside the kernel than as a result that XLA writes out.

    An argument is read either way. So a cast of a captured array is sunk, while the last steps of a
    random mask are not: XLA would have to store four bytes an element for them, rather than one.
    The `shared` steps stay with XLA in any case.
    """
    written: dict[Value, float] = {}
    chosen = []
    for step in before:
        sizes = {
            v: size_in_bits(v) if steps.is_loadable(v) and is_on_current_mesh(v.aval) else math.inf
            for v in step.outputs
        }
        if steps.can_sink(step) and step not in shared:
            inside = sum(written.get(value, 0) for value in set(step.inputs))
            if inside <= sum(sizes.values()) and inside < math.inf:
                chosen.append(step)
                sizes = dict.fromkeys(step.outputs, inside / len(step.outputs))
        written.update(sizes)
    return chosen


def _tied_to_selections(before: Sequence[Step], derived: set[Value]) -> set[Step]:
    """The arithmetic that XLA must keep, since it picks elements from its result, as `max` does.

    A kernel's copy could differ in the last bit, and `p == max(p)` would then be false. Since `p`
    may be spelled twice, this takes all arithmetic on the arrays from which it is made.
    """
    light = [step for step in before if steps.can_sink(step) and derived.isdisjoint(step.inputs)]
    sources: list[Value] = []
    for step in filter(_may_select, before):
        chain = needed(light, filter(_is_float, step.inputs))
        sources += free_values(chain, ()) if any(map(_is_inexact, chain)) else []
    tied = dependents(Function((), light, ()), sources)
    return {step for step in light if _is_inexact(step) and step.outputs[0] in tied}


def _may_select(step: Step) -> bool:
    is_other = steps.can_sink(step) or steps.only_arranges(step) or step.name in _SUMS
    return not is_other and any(map(_is_float, step.outputs))


def _is_inexact(step: Step) -> bool:
    is_exact = steps.is_free(step) or step.name in _EXACT or step.name in moves.KINDS
    return not is_exact and _is_float(step.outputs[0])


def _is_float(value: Value) -> bool:
    return steps.is_loadable(value) and dtypes.is_float(value.dtype)


def split(function: Function, space: Space, arguments: int, *, produced: bool = False) -> Split:
    """Splits `function`, whose first `arguments` inputs are the op's own.

    With `produced`, those exist only inside the kernel, as a GEMM's accumulators do: they fill the
    space, and stay the region's first inputs whether it reads them or not.
    """
    own = function.inputs[:arguments]
    function = reshaping_first(moves.without_empty_parts(function), _misfits(own, space))
    function = rounding_first(function, dependents(function, own))
    function = rewriting_inside(with_running_peaks, function) if produced else function
    refusal = None
    for attempt in attempts(function, space, own, produced):
        try:
            parts = _attempted(attempt, own, produced)
        except NoKernelError as error:
            refusal = refusal or str(error)
            continue
        if refusal and parts.obstacles and parts.obstacles[0].endswith("does not fuse"):
            parts.obstacles[0] += f": {refusal}"
        return parts
    raise AssertionError(f"The last attempt moves no elements, but {refusal}.")


def _attempted(attempt: Attempt, own: Sequence[Value], produced: bool) -> Split:
    """The split, with the steps that the attempt has spelled out. May raise `NoKernelError`."""
    function = attempt.function
    shapes = _reshaped_shapes(function, own, _misfits(own, attempt.space))
    if has_auto_axes(value.aval for value in own):  # XLA would gather such an array
        shapes = [shape for shape in shapes if not attempt.space.is_mixed_by(shape)]
    space = attempt.space.viewed_as(shapes)
    seeds, inner = _seeds(own, space), own if produced else ()
    final = set(function.outputs).difference(v for step in function.steps for v in step.inputs)
    closing = closing_reductions(function) if produced else set()

    def sort(bulky: set[Value]) -> Split:
        sorter = Sorter(space, set(own), dict(seeds), final, bulky, attempt.joins_in_place, closing)
        for step in function.steps:
            sorter.add(step)
        frame = sorter.frame(is_gemm=produced)
        sorter.postpone_last_steps(function.outputs, frame)
        return _assemble(attempt, sorter, frame, inner)

    # An operand's layout shows only once it is known which steps sink into the kernel.
    parts = sort(set())
    large = _large_operands(demand := demand_of(parts.region), space)
    if bulky := {value for value, view in large if _is_repeated(view, parts.region)}:
        parts = sort(bulky)
        large = _large_operands(demand := demand_of(parts.region), space)
    parts.obstacles.extend(_transpositions(parts.region, large))
    region = parts.region.function
    size, buffers = len(demand.body), len(region.inputs) + len(region.outputs)
    if attempt.moves and region.outputs:  # which may need a value, or an array, in many places
        flat = flatten(parts.region, len(inner), demand)
        parts, program = replace(parts, flat=flat), flat.program
        size, buffers = len(program.nodes), len(program.inputs) + len(program.results)
        sharded = parts.region.frame.sharded.union(space.merged_axes)
        if any(1 < program.period(axis) >= space.shape[axis] for axis in sharded):
            raise NoKernelError(SHARDED)
    if size <= MAX_STEPS and buffers <= MAX_BUFFERS:
        return parts
    excess = (
        f"the function has {size} operations on {buffers} arrays, and no more than {MAX_STEPS} "
        f"on {MAX_BUFFERS} fuse"
    )
    if attempt.moves:
        raise NoKernelError(excess)
    nothing = Sorter(space, set(), dict(seeds), after=list(function.steps), obstacles=[excess])
    return _assemble(attempt, nothing, nothing.frame(is_gemm=produced), inner)


def _seeds(arguments: Sequence[Value], space: Space) -> dict[Value, Layout]:
    """The arguments that a kernel reads as they are, with their layouts."""
    return {
        value: layout
        for value in arguments
        if steps.is_loadable(value) and (layout := space.filling(value.shape)) is not None
    }


def _misfits(arguments: Sequence[Value], space: Space) -> set[Value]:
    return set(arguments).difference(_seeds(arguments, space))


def _reshaped_shapes(
    function: Function, arguments: Sequence[Value], misfits: set[Value]
) -> list[tuple[Any, ...]]:
    """The shapes between which the function reshapes what it computes from its arguments."""
    derived = dependents(function, arguments)
    own = expanded(step for step in function.steps if not derived.isdisjoint(step.inputs))
    reshapes = [step for step in own if steps.is_reshape(step)]
    return [v.shape for step in reshapes for v in (*step.inputs, *step.outputs) if v not in misfits]


def _large_operands(demand: Demand, space: Space) -> list[tuple[Value, View]]:
    """The arrays that the kernel reads, but for small ones, with their views."""
    made, wanted = {step.outputs[0] for step in demand.body}, demand.wanted
    read = [(value, view) for value in wanted if value not in made for view in wanted[value]]
    return [
        (v, view)
        for v, view in read
        if v.shape and not space.is_small(space.uncut(axes_under(parts_of(view.layout))))
    ]


def _is_repeated(view: View, region: Region) -> bool:
    """Whether XLA must repeat an operand in this view along the rest of its axes."""
    parts = parts_of(view.layout)
    gaps = region.space.gaps(parts) if is_plain(parts) else ()
    return any(region.frame.obstacle_to_mapping([axis]) for axis in axes_of(gaps))


def _transpositions(region: Region, large: Sequence[tuple[Value, View]]) -> list[str]:
    """The copies that XLA makes where a kernel cannot read or write in an array's own order."""
    stored = [
        (value, view)
        for value, way in zip(region.function.outputs, region.exits, strict=True)
        if not way.is_sum
        for view in way.views or [View(way.layout)]
    ]
    copies = [
        Transposition.of(value, when)
        for when, arrays in (("before", large), ("after", stored))
        for value, view in arrays
        if not is_in_place(view, region.frame, is_stored=when == "after")
    ]
    return list(dict.fromkeys(copies))


def _assemble(attempt: Attempt, sorter: Sorter, frame: Frame, produced: Sequence[Value]) -> Split:
    function, from_kernel = attempt.function, {*makers_of(sorter.fused), *produced}
    late = free_values(sorter.after, function.outputs)
    stored = [value for value in late if value in from_kernel]
    passed = [value for value in late if value not in from_kernel]
    shared = attempt.shared.union(_tied_to_selections(sorter.before, sorter.derived))
    if attempt.moves and not sorter.space.sums:
        # If the kernel did an argument's work again, its gradients would be added up once rounded.
        own = (
            s for s in needed(sorter.before, passed) if s.outputs and s.outputs[0] in sorter.derived
        )
        shared = shared.union(own)
    inside = set(sorter.fused).union(_worth_sinking(sorter.before, shared))
    fused = needed([step for step in function.steps if step in inside], stored)
    leaves = [value for value in free_values(fused, ()) if value not in produced]
    leaves.sort(
        key=lambda value: function.inputs.index(value) if value in function.inputs else math.inf
    )
    exits = [sorter.exit_of(value, frame) for value in stored]
    early = [*leaves, *passed]
    # The chain rule goes on after a gradient's sum. That is small work, and so are its factors.
    reported = [v for v in early if not sorter.space.sums or v in (*leaves, *function.outputs)]
    tables = makers_of(attempt.shared)
    reported = [value for value in reported if not (sorter.space.sums and value in tables)]
    placed = {v: layout for v, layout in sorter.placed.items() if v not in sorter.homes}
    return Split(
        needed(sorter.before, early),
        Region(Function([*produced, *leaves], fused, stored), frame, placed, exits),
        sorter.after,
        [*sorter.stranded(needed(sorter.before, reported)), *sorter.obstacles],
    )
