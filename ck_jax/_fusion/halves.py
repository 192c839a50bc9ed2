"""Rewrites a function that cuts its first argument in two as a function of the two halves.

Packed gate and up weights give one accumulator, which the epilogue splits. A kernel that computes
both halves of a tile side by side can then fuse what follows.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from ck_jax._fusion import steps
from ck_jax._fusion.trace import Function, Step, Traced, Value, trace


def in_halves(traced: Traced, *others: Any) -> Traced | None:
    """The function of `(first half, second half, *others)`, along the first argument's last axis.

    None unless the whole argument goes only through pointwise steps and into such cuts.
    """
    function = traced.function
    whole = function.inputs[0]
    width = whole.shape[-1]
    if not isinstance(width, int) or width % 2 or not _is_only_cut(function):
        return None
    half = whole.aval.update(shape=(*whole.shape[:-1], width // 2))

    def rewritten(first: jax.Array, second: jax.Array, *rest: Any) -> Any:
        results = _run_in_halves(function, (first, second), [*rest, *traced.captured])
        return jax.tree.unflatten(traced.tree, results)

    return trace(rewritten, half, half, *others)


def _sides(step: Step) -> Sequence[int] | None:
    """If the step takes halves of its input's last axis: which one each of its outputs is."""
    if step.name not in ("split", "slice"):
        return None
    params = step.eqn.params
    *lead, width = step.inputs[0].shape
    if any(value.shape != (*lead, width // 2) for value in step.outputs):
        return None
    if step.name == "split":
        return (0, 1)
    if (params["strides"] or (1,))[-1] != 1:
        return None
    return {0: (0,), width // 2: (1,)}.get(params["start_indices"][-1])


def _commutes(step: Step) -> bool:
    """Whether the step can run on each half alone. A custom call's body has fixed shapes."""
    return steps.is_pointwise(step) or steps.is_broadcast(step) or _moves_unit_axes(step)


def _moves_unit_axes(step: Step) -> bool:
    return steps.is_reshape(step) and step.inputs[0].shape[-1:] == step.outputs[0].shape[-1:]


def _adds_last(step: Step) -> bool:
    """Whether the step is a broadcast along a new last axis."""
    last = len(step.outputs[0].shape) - 1
    return steps.is_broadcast(step) and last not in step.eqn.params["broadcast_dimensions"]


def _is_only_cut(function: Function) -> bool:
    width = function.inputs[0].shape[-1]
    uncut, is_cut = {function.inputs[0]}, False
    for step in function.steps:
        if uncut.isdisjoint(step.inputs):
            continue
        if _sides(step):
            is_cut = True
        elif _commutes(step) and step.outputs[0].shape[-1:] == (width,) and not _adds_last(step):
            uncut.update(step.outputs)
        else:
            return False
    return is_cut and uncut.isdisjoint(function.outputs)


def _run_in_halves(function: Function, first: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
    """Computes each value whole and in halves, where it can. Tracing drops what nobody reads.

    So a captured array is cut before it is cast or broadcast, and those steps still fuse.
    """
    width = function.inputs[0].shape[-1]
    wholes = dict(zip(function.inputs[1:], rest, strict=True))
    halves = {function.inputs[0]: first}

    def whole(value: Value) -> Any:
        return wholes[value] if value.constant is None else value.constant

    def half(side: int, value: Value) -> Any:
        if value.shape[-1:] != (width,):
            return whole(value)
        if value not in halves:
            halves[value] = lax.split(whole(value), (width // 2,) * 2, len(value.shape) - 1)
        return halves[value][side]

    def on_half(step: Step, side: int) -> jax.Array:
        shape = (*step.outputs[0].shape[:-1], width // 2)
        if steps.is_broadcast(step):
            dims = step.eqn.params["broadcast_dimensions"]
            read = whole if _adds_last(step) else partial(half, side)
            sharding = step.eqn.params.get("sharding")
            return lax.broadcast_in_dim(read(step.inputs[0]), shape, dims, out_sharding=sharding)
        if steps.is_reshape(step):
            return lax.reshape(half(side, step.inputs[0]), shape)
        return step(*(half(side, value) for value in step.inputs))[0]

    for step in function.steps:
        is_uncut = any(v not in wholes and v.constant is None for v in step.inputs)
        if not is_uncut:
            wholes.update(zip(step.outputs, step(*map(whole, step.inputs)), strict=True))
        elif sides := _sides(step):
            wholes.update(zip(step.outputs, (half(s, step.inputs[0]) for s in sides), strict=True))
            continue
        if _commutes(step) and step.outputs[0].shape[-1:] == (width,):
            halves[step.outputs[0]] = [on_half(step, side) for side in (0, 1)]
    return [whole(value) for value in function.outputs]
