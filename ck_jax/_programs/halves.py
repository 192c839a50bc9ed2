"""Rewrites a function that cuts its first argument in two as a function of the two halves.

Packed gate and up weights give one accumulator, which the epilogue splits. A kernel that computes
both halves of a tile side by side can then fuse what follows. The function may first
reshape that axis, as to `(2, hidden)`, and then take the halves of its leading part.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value
from ck_jax._programs.trace import splice


def in_halves(function: Function) -> Function | None:
    """The function of `(first half, second half, *others)`, along the first argument's last axis.

    None unless the whole argument goes only through pointwise steps and reshapes into such cuts.
    """
    whole, *others = function.inputs
    width = whole.shape[-1]
    if not isinstance(width, int) or width % 2 or (uncut := _uncut_axes(function)) is None:
        return None
    half = whole.aval.update(shape=(*whole.shape[:-1], width // 2))
    inputs = [Value(half), Value(half), *others]
    body, _ = splice(partial(_run_in_halves, function, uncut), inputs, function.outputs)
    return Function(inputs, body, function.outputs)


def _halved_axis(shape: Sequence[Any], width: Any) -> int | None:
    """The axis whose halves are those of each run of `width` elements, if there is one."""
    for axis in reversed(range(len(shape))):
        if math.prod(shape[axis:]) == width:
            return axis if shape[axis] % 2 == 0 else None
    return None


def _halved(shape: Sequence[Any], axis: int) -> tuple[Any, ...]:
    return (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])


def _sides(step: Step, axis: int) -> Sequence[int] | None:
    """If the step takes halves of its input's `axis`: which one each of its outputs is."""
    params, half = step.eqn.params, _halved(step.inputs[0].shape, axis)
    if step.name == "unstack":
        return (0, 1) if params["axis"] == axis and half[axis] == 1 else None
    if step.name not in ("split", "slice") or any(value.shape != half for value in step.outputs):
        return None
    if step.name == "split":
        return (0, 1)
    if params["strides"] and params["strides"][axis] != 1:
        return None
    return {0: (0,), half[axis]: (1,)}.get(params["start_indices"][axis])


def _input_axes(step: Step, axis: int) -> list[int | None] | None:
    """The axis of each input to halve for a half of the output's `axis`, or None to leave it whole.

    None if the step cannot run on each half alone. A custom call's body has fixed shapes.
    """
    source = step.inputs[0].shape if step.inputs else ()
    if steps.is_pointwise(step):
        return [axis if value.shape and value.shape[axis] != 1 else None for value in step.inputs]
    if steps.is_broadcast(step):
        dims = list(step.eqn.params["broadcast_dimensions"])
        return [dims.index(axis) if axis in dims and source[dims.index(axis)] != 1 else None]
    if steps.is_reshape(step):
        found = _halved_axis(source, math.prod(step.outputs[0].shape[axis:]))
        return None if found is None else [found]
    return None


def _uncut_axes(function: Function) -> dict[Value, int] | None:
    """The values between the first argument and its cuts, each with the axis of its halves."""
    whole = function.inputs[0]
    uncut, is_cut = {whole: len(whole.shape) - 1}, False
    for step in function.steps:
        given = [uncut.get(value) for value in step.inputs]
        if all(axis is None for axis in given):
            continue
        if given[0] is not None and _sides(step, given[0]):
            is_cut = True
            continue
        axis = _halved_axis(step.outputs[0].shape, whole.shape[-1]) if step.outputs else None
        if axis is None or (wanted := _input_axes(step, axis)) is None:
            return None
        if any(own not in (None, other) for own, other in zip(given, wanted, strict=True)):
            return None
        uncut[step.outputs[0]] = axis
    return uncut if is_cut and uncut.keys().isdisjoint(function.outputs) else None


def _run_in_halves(function: Function, uncut: dict[Value, int], *args: jax.Array) -> list[Any]:
    """Computes the `uncut` values in halves, and what they read too, as far back as it can.

    So a captured array is cut before it is cast or broadcast, and those steps still fuse.
    """
    wanted = defaultdict(set, {value: {axis} for value, axis in uncut.items()})
    plans: dict[Step, list[tuple[int, list[int | None]]]] = defaultdict(list)
    for step in reversed(function.steps):
        for axis in sorted(wanted[step.outputs[0]]) if step.outputs else ():
            if (axes := _input_axes(step, axis)) is not None:
                plans[step].append((axis, axes))
                for value, own in zip(step.inputs, axes, strict=True):
                    wanted[value].update([] if own is None else [own])

    wholes = dict(zip(function.inputs[1:], args[2:], strict=True))
    first = function.inputs[0]
    halves: dict[tuple[Value, int], Sequence[Any]] = {(first, uncut[first]): args[:2]}

    def whole(value: Value) -> Any:
        return wholes[value] if value.constant is None else value.constant

    def half(side: int, value: Value, axis: int | None) -> Any:
        if axis is None:
            return whole(value)
        if (value, axis) not in halves:
            halves[value, axis] = lax.split(whole(value), (value.shape[axis] // 2,) * 2, axis)
        return halves[value, axis][side]

    for step in function.steps:
        if uncut.keys().isdisjoint(step.inputs):
            wholes.update(zip(step.outputs, step(*map(whole, step.inputs)), strict=True))
        elif uncut.keys().isdisjoint(step.outputs):
            (source,) = step.inputs
            for value, side in zip(step.outputs, _sides(step, uncut[source]) or (), strict=True):
                wholes[value] = half(side, source, uncut[source]).reshape(value.shape)
        for axis, axes in plans[step]:
            halves[step.outputs[0], axis] = [
                _on_half(step, axis, *map(partial(half, side), step.inputs, axes))
                for side in (0, 1)
            ]
    return [whole(value) for value in function.outputs]


def _on_half(step: Step, axis: int, *args: Any) -> jax.Array:
    shape, params = _halved(step.outputs[0].shape, axis), step.eqn.params
    if steps.is_broadcast(step):
        dims = params["broadcast_dimensions"]
        return lax.broadcast_in_dim(args[0], shape, dims, out_sharding=params.get("sharding"))
    if steps.is_reshape(step):
        return lax.reshape(args[0], shape, out_sharding=params.get("sharding"))
    return step(*args)[0]
