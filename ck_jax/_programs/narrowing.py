"""Rounds a function's values before they are moved, so that a kernel can store them rounded.

A cast commutes with any step that only moves elements. The gradient keeps its accuracy as long as
no two cotangents of one element are added in the narrow type.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ck_jax._programs import dtypes, moves, steps
from ck_jax._programs.function import Function, Step, Value, makers_of

_CASTS = ("convert_element_type", "ck_convert", "ck_saturate")

# Steps that only move elements. Any inputs after these many are indices.
_MOVES: dict[str, int | None] = {
    **dict.fromkeys(["reshape", "squeeze", "transpose", "rev", "slice", "split", "unstack"]),
    **dict.fromkeys(["concatenate", "stack", "pad", "copy", "stop_gradient"]),
    **dict.fromkeys(["broadcast_in_dim", "sharding_constraint", "ppermute", "all_to_all"]),
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
}


def rounding_first(function: Function, derived: Collection[Value]) -> Function:
    """The same function, in which `derived` values are rounded ahead of the steps that move them.

    A step moves rounded values if all that it gives is rounded in one way, and used for no more.
    """
    joins = {step.outputs[0] for step in function.steps if step.name in moves.JOINS}
    function = replace(function, steps=[_without_sharding(step, joins) for step in function.steps])
    casts = _casts_ahead(function, derived)
    if not casts:
        return function
    rounded: dict[Value, Value] = {}  # what such a step gives in place of each of its outputs
    taken: dict[Value, list[tuple[Step, Value]]] = defaultdict(list)  # readers, and their casts
    reordered = []

    def rounded_for(reader: Step, value: Value) -> Value:
        if value in rounded:
            return rounded[value]
        # Slices that do not overlap share a cast, and so one cotangent.
        shares = taken[value] and _are_disjoint([reader, *(step for step, _ in taken[value])])
        if shares and _is_same_cast(casts[reader], casts[taken[value][0][0]]):
            narrow = taken[value][0][1]
        else:
            narrow = _as_cast(value, casts[reader])
            reordered.append(Step(casts[reader].eqn, [value], [narrow]))
        taken[value].append((reader, narrow))
        return narrow

    results = {step.inputs[0]: step.outputs[0] for step in function.steps if _narrows(step)}
    for step in function.steps:
        if step in casts:
            moved = [rounded_for(step, value) for value in _moved(step)]
            for value in step.outputs:
                rounded[value] = results.get(value) or _as_cast(value, casts[step])
            outputs = [rounded[value] for value in step.outputs]
            reordered.append(Step(step.eqn, [*moved, *step.inputs[len(moved) :]], outputs))
        elif not (_narrows(step) and step.inputs[0] in rounded):
            reordered.append(step)
    return replace(function, steps=reordered)


def _without_sharding(step: Step, joins: Collection[Value]) -> Step:
    """The step, with no sharding if it casts a join to the one that it has, as a transpose does."""
    if step.name != "convert_element_type" or step.inputs[0] not in joins:
        return step
    is_same = step.inputs[0].aval.sharding == step.outputs[0].aval.sharding
    params = {**step.eqn.params, "sharding": None}
    return replace(step, eqn=step.eqn.replace(params=params)) if is_same else step


def _casts_ahead(function: Function, derived: Collection[Value]) -> dict[Step, Step]:
    """For each step that can move rounded values, the cast that rounds them."""
    moved = makers_of(step for step in function.steps if step.name in _MOVES)
    if not any(_narrows(step) and step.inputs[0] in moved for step in function.steps):
        return {}
    readers: dict[Value, list[Step]] = defaultdict(list)
    exact = set(function.outputs)  # the values that are needed as they are
    casts: dict[Step, Step] = {}
    sources = _sources(function)
    for step in reversed(function.steps):
        is_move = step.name in _MOVES and not _may_repeat(step, sources)
        if is_move and step.outputs[0] in derived and exact.isdisjoint(step.outputs):
            groups = [readers[value] for value in step.outputs]
            wanted = [casts.get(reader, reader) for group in groups for reader in group]
            is_one_cast = wanted and all(_is_same_cast(cast, wanted[0]) for cast in wanted)
            if is_one_cast and all(map(_are_disjoint, groups)):
                casts[step] = wanted[0]
        if step in casts:
            exact.update(step.inputs[len(_moved(step)) :])
        elif not _narrows(step):
            exact.update(step.inputs)
        for value in step.inputs:
            readers[value].append(step)
    return casts


def _sources(function: Function) -> Mapping[Value, frozenset[Value]]:
    """For each value, the inputs and the results of collectives from which it is computed."""
    sources = defaultdict(frozenset, {value: frozenset([value]) for value in function.inputs})
    for step in function.steps:
        origin = frozenset(step.outputs) if step.eqn.effects else _sources_read(step, sources)
        sources.update(dict.fromkeys(step.outputs, origin))
    return sources


def _sources_read(step: Step, sources: Mapping[Value, frozenset[Value]]) -> frozenset[Value]:
    return frozenset[Value]().union(*(sources[value] for value in step.inputs))


def _may_repeat(step: Step, sources: Mapping[Value, frozenset[Value]]) -> bool:
    """Whether a move may repeat an element that is no constant, and so add its cotangents."""
    if step.name == "broadcast_in_dim":
        return step.inputs[0].aval.size != step.outputs[0].aval.size
    if step.name == "pad":
        return bool(sources[step.inputs[1]])
    # `vmap` over a source that a value lacks would repeat that value for each example.
    read = _sources_read(step, sources)
    return any(sources[value] and sources[value] != read for value in _moved(step))


def _moved(step: Step) -> list[Value]:
    return step.inputs[: _MOVES[step.name]]


def _narrows(step: Step) -> bool:
    if step.name not in _CASTS or step.eqn.params.get("sharding") is not None:
        return False
    (source,), (result,) = step.inputs, step.outputs
    is_stored = steps.is_loadable(source) and steps.is_loadable(result)
    return is_stored and dtypes.bits(result.dtype) < dtypes.bits(source.dtype)


def _is_same_cast(first: Step, second: Step) -> bool:
    return (first.name, first.eqn.params) == (second.name, second.eqn.params)


def _as_cast(value: Value, cast: Step) -> Value:
    """A new value like `value`, in the type that `cast` gives."""
    result = cast.outputs[0].aval
    return Value(value.aval.update(dtype=result.dtype, weak_type=result.weak_type))


def _are_disjoint(readers: Sequence[Step]) -> bool:
    """Whether these readers of one value are known to take different elements."""

    def ranges(step: Step) -> list[range]:
        params = step.eqn.params
        strides = params["strides"] or itertools.repeat(1)
        bounds = zip(params["start_indices"], params["limit_indices"], strides, strict=False)
        return [range(*b) if all(isinstance(n, int) for n in b) else range(2**62) for b in bounds]

    def are_apart(a: range, b: range) -> bool:
        interleave = a.step == b.step and (a.start - b.start) % a.step != 0
        return a.stop <= b.start or b.stop <= a.start or interleave

    return all(
        first.name == second.name == "slice" and any(map(are_apart, ranges(first), ranges(second)))
        for first, second in itertools.combinations(readers, 2)
    )
