"""Passes a loop, a branch or a call the leaves of its quantized operands, to dequantize inside."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import PartitionSpec

from ck_jax._fusion.shards import mesh_axes
from ck_jax._fusion.trace import Step, splice, type_of
from ck_jax._ops.dequantize import marked
from ck_jax._recognize.weights import moves
from ck_jax._recognize.weights.weight import (
    Form,
    NotFoldedError,
    Weight,
    forms_of,
    leaves_of,
    regrouped,
)

NAMES = ("cond", "jit", "remat2", "scan", "shard_map", "while")

# The parameters of `jit` and `checkpoint` that may have an entry for each operand.
_BY_OPERAND = ("in_shardings", "in_layouts", "donated_invars", "prevent_cse")
_CARRIED = "a loop carries it from one trip to the next"

Weights = Sequence[Weight | None]


def on_leaves(step: Step, weights: Weights) -> list[Step]:
    """Returns the steps for a call, some of whose operands are `weights`."""
    weights = [w if w and not w.is_rows else None for w in weights]
    if not any(weights):
        return [step]
    if step.name == "scan":
        return _scan(step, weights)
    if step.name == "shard_map":
        return _spliced(partial(_shard_map, step, weights), step, weights)
    params = {"cond": _branches, "while": _while}.get(step.name, _call)(step, weights)
    eqn = step.eqn.replace(params={**step.eqn.params, **params})
    return [replace(step, eqn=eqn, inputs=leaves_of(step.inputs, weights))]


def _on_leaves(body: ClosedJaxpr, forms: Sequence[Form | None]) -> Callable[..., list[Any]]:
    """Returns `body` as a function that takes leaves in place of each operand with a form."""
    return lambda *flat: jaxpr_as_fun(body)(
        *regrouped(forms, flat, partial(Form.dense, dequantize=marked))
    )


def _retraced(body: ClosedJaxpr, weights: Weights) -> ClosedJaxpr:
    types = [
        type_of(aval)
        for own, weight in zip(body.in_avals, weights, strict=True)
        for aval in ([leaf.aval for leaf in weight.leaves] if weight else [own])
    ]
    return jax.make_jaxpr(_on_leaves(body, forms_of(weights)))(*types)


def _counts(weights: Weights) -> list[int]:
    return [len(weight.leaves) if weight else 1 for weight in weights]


def _branches(step: Step, weights: Weights) -> dict[str, Any]:
    return {"branches": tuple(_retraced(x, weights[1:]) for x in step.eqn.params["branches"])}


def _while(step: Step, weights: Weights) -> dict[str, Any]:
    params = step.eqn.params
    start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    if any(weights[end:]):
        raise NotFoldedError(_CARRIED)
    return {
        "cond_jaxpr": _retraced(params["cond_jaxpr"], [*weights[:start], *weights[end:]]),
        "body_jaxpr": _retraced(params["body_jaxpr"], weights[start:]),
        "cond_nconsts": sum(_counts(weights[:start])),
        "body_nconsts": sum(_counts(weights[start:end])),
    }


def _call(step: Step, weights: Weights) -> dict[str, Any]:
    params = step.eqn.params
    for name in ("in_shardings", "in_layouts"):
        places = (x for x, weight in zip(params.get(name, ()), weights, strict=False) if weight)
        if any(isinstance(x, jax.sharding.Sharding) or (x and name == "in_layouts") for x in places):
            raise NotFoldedError("a jit gives it a sharding or a layout")
    repeated = {
        name: tuple(x for x, n in zip(params[name], _counts(weights), strict=True) for _ in range(n))
        for name in _BY_OPERAND
        if isinstance(params.get(name), tuple)
    }
    if step.name == "jit":
        return {**repeated, "jaxpr": _retraced(params["jaxpr"], weights)}
    return {**repeated, "jaxpr": _retraced(ClosedJaxpr(params["jaxpr"], ()), weights).jaxpr}


def _spliced(fn: Callable[..., Sequence[Any]], step: Step, weights: Weights) -> list[Step]:
    with step.source():
        return splice(fn, leaves_of(step.inputs, weights), step.outputs)[0]


def _scan(step: Step, weights: Weights) -> list[Step]:
    """Calls `lax.scan` again, since JAX's versions describe its operands in different ways."""
    params, body = step.eqn.params, step.eqn.params["jaxpr"]
    end, carried = (
        sum(len(value.shape) == aval.ndim for value, aval in zip(values, avals, strict=True))
        for values, avals in ((step.inputs, body.in_avals), (step.outputs, body.out_avals))
    )
    start = end - carried
    if any(weights[start:end]):
        raise NotFoldedError(_CARRIED)
    before: list[Step] = []
    stacks, forms = list(weights), list(forms_of(weights))
    for k, weight in enumerate(weights):
        if weight and k >= end:
            with step.source():
                new, stacks[k], forms[k] = moves.in_layers(weight)
            before += new
    constants, count = sum(_counts(stacks[:start])), sum(_counts(stacks[:end]))

    def scan(*flat: jax.Array) -> list[jax.Array]:
        def trip(carry: Any, layer: Any) -> tuple[Any, Any]:
            results = _on_leaves(body, forms)(*flat[:constants], *carry, *layer)
            return results[:carried], results[carried:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(trip, [*flat[constants:count]], flat[count:], **options)
        return [*carry, *stacked]

    return [*before, *_spliced(scan, step, stacks)]


def _shard_map(step: Step, weights: Weights, *flat: jax.Array) -> Sequence[Any]:
    params = step.eqn.params
    operands = regrouped(forms_of(weights), flat, lambda _, leaves: leaves)
    specs: list[PartitionSpec] = []
    for spec, weight, leaves in zip(params["in_specs"], weights, operands, strict=True):
        specs += _leaf_specs(weight, leaves, spec, params["mesh"]) if weight else [spec]
    on_shard = _on_leaves(ClosedJaxpr(params["jaxpr"], ()), forms_of(weights))
    return jax.shard_map(
        lambda *shards: tuple(on_shard(*shards)),
        mesh=params["mesh"],
        in_specs=tuple(specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*flat)


def _leaf_specs(
    weight: Weight, leaves: Sequence[jax.Array], spec: PartitionSpec, mesh: Any
) -> list[PartitionSpec]:
    """Each device gets whole blocks with their scales, and all of a scale that they share."""
    x, along = weight.form.stored(leaves), dict(zip(weight.order, spec, strict=False))
    for axis, entry in along.items():
        devices = math.prod(mesh.shape[name] for name in mesh_axes(entry))
        if devices > 1 and not moves.divides(x, axis, devices):
            raise NotFoldedError("shard_map cuts through its blocks")
    return [
        PartitionSpec(*(along.get(axis) if n != 1 else None for axis, n in enumerate(leaf.shape)))
        for leaf in leaves
    ]
