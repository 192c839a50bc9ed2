"""Which of a function's slices, joins and gathers to offer a kernel, from the most to the fewest.

The splitter takes the first choice for which there is a program. The last one always has one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ck_jax._programs import moves, steps
from ck_jax._programs.function import Function, Step, Value, dependents, expanded, makers_of
from ck_jax._programs.lookups import stored_table
from ck_jax._programs.sorter import last_axis_stride
from ck_jax._programs.space import Space, parts_of, regroup, rough_size

# Functions that take tens of instructions. A rotary embedding computes its angles with them.
_COSTLY = frozenset({"sin", "cos", "tan", "pow", "exp", "exp2", "log"})


@dataclass(frozen=True, eq=False)
class Attempt:
    function: Function  # in which the offered steps are spelled out
    space: Space
    shared: set[Step]  # steps that XLA should run once, since many elements read each result
    moves: bool = True  # whether there may be no program for it
    joins_in_place: bool = True


def attempts(
    function: Function, space: Space, own: Sequence[Value], produced: bool
) -> Iterator[Attempt]:
    """The choices for a function of the op's `own` arguments."""
    body = expanded(function.steps)
    flat = replace(function, steps=body)
    offered = [s for s in moves.slices_and_joins(body) if not _is_thinning(s, flat, space)]
    derived = dependents(flat, own)
    on_own = {step for step in offered if step.outputs[0] in derived}
    indices = {step.inputs[1] for step in body if step.name == "gather"}
    gathers = {step for step in body if step.name == "gather"}
    gathers |= {s for s in body if s.name in moves.JOINS and s.outputs[0] in indices}
    # XLA slices a small captured array at next to no cost, and the kernel then needs no map.
    captured = {s for s in offered if on_own or not space.is_small_array(s.outputs[0].shape)}

    def attempt(chosen: set[Step], space: Space = space, in_place: bool = True) -> Attempt:
        spelled = moves.spelled_out(function, lambda step: step in chosen or step.name == "iota")
        angles = _angles(spelled, derived, space) if on_own & chosen else []
        return Attempt(spelled, space, {*angles, *_table_makers(spelled)}, bool(chosen), in_place)

    if on_own:
        merges = {step for step in body if step.name == "reshape" and not steps.can_sink(step)}
        least = on_own | gathers | {step for step in merges if step.outputs[0] in derived}
        least |= {s for s in body if s.name == "transpose" and s.outputs[0] in derived}
        most = least | captured | merges
        if not produced and not space.row:
            others = _smaller_space(function, own, space), _space_of_heads(body, derived, space)
            yield from (attempt(most, other) for other in others if other)
        joins = {step for step in on_own if step.name in moves.JOINS}
        for chosen in [most] if most == least else [most, least]:
            yield attempt(chosen)
            if joins:
                yield attempt(chosen, in_place=False)
        if wide := {step for step in joins if _exceeds(step.outputs[0].shape, space.shape)}:
            yield attempt(least - wide)
        if gathers - on_own:
            yield attempt(least - (gathers - on_own))
    elif captured:
        yield attempt(captured | gathers)
    if gathers:
        yield attempt(gathers)
    yield attempt(set())


def _angles(function: Function, derived: set[Value], space: Space) -> list[Step]:
    """The costly steps on small captured arrays, which every head would compute again.

    To a backward, those arrays are arguments like any other.
    """
    costly = [s for s in function.steps if s.name in _COSTLY and space.dwarfs(s.outputs[0].shape)]
    return costly if space.sums else [step for step in costly if derived.isdisjoint(step.outputs)]


def _is_thinning(step: Step, function: Function, space: Space) -> bool:
    """Whether it is an `x[..., ::n]` that a norm's store does alone, as for quantization scales."""
    if step.name != "slice" or -1 not in space.row or not last_axis_stride(step):
        return False
    is_read = any(step.outputs[0] in other.inputs for other in function.steps)
    return not is_read or any(other.name == "ck_block_max" for other in function.steps)


def _table_makers(function: Function) -> list[Step]:
    """The steps that give the tables of gathers, which must be in memory."""
    makers = makers_of(function.steps)
    takes = (step for step in expanded(function.steps) if step.name == moves.TAKE)
    tables = (stored_table(step.inputs[0], makers)[0] for step in takes)
    return [makers[table] for table in tables if table in makers]


def _exceeds(shape: Sequence[Any], other: Sequence[Any]) -> bool:
    return rough_size(shape) > rough_size(other)


def _smaller_space(function: Function, own: Sequence[Value], space: Space) -> Space | None:
    """A smaller space for an elementwise function, with no idle positions.

    It is that of all the results, as for a gate, or else that of a result and the largest argument.
    """
    shapes = {value.shape for value in function.outputs}
    shape = next(iter(shapes)) if len(shapes) == 1 else max((x.shape for x in own), key=rough_size)
    is_smaller = shape and 0 not in shape and _exceeds(space.shape, shape)
    return Space(shape) if is_smaller and shape in shapes and not space.sums else None


def _space_of_heads(body: Sequence[Step], derived: set[Value], space: Space) -> Space | None:
    """The space as the function cuts it into heads. Only their own axis then needs maps."""
    reshapes = (s for s in body if steps.is_reshape(s) and s.outputs[0] in derived)
    shapes = [value.shape for step in reshapes for value in (*step.inputs, *step.outputs)]
    for shape in sorted(shapes, key=len):
        layout = regroup(space.parts, shape) or ()
        is_cut = len(parts_of(layout)) > len(space.axes) and max(map(len, layout)) == 1
        if is_cut and shape[-1] != 2:  # an axis of pairs would be too short for a vector
            return replace(space, shape=shape, views=(space.shape, *space.views))
    return None
