"""Passes a loop, a branch or a call the leaves of its quantized operands, to dequantize inside."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.sharding import PartitionSpec

from ck_jax._ops.quantization.dequantize import marked
from ck_jax._programs.function import Step, Value, is_placed
from ck_jax._programs.shards import mesh_axes
from ck_jax._programs.trace import splice, type_of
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


def without_returned(step: Step, operands: Container[Value]) -> tuple[Step, dict[Value, Value]]:
    """Returns the call without the results that are one of those operands, and which each is.

    Flax NNX's transformations return all the state that they are given.
    """
    sources = [k if k is None else step.inputs[k] for k in _returned_operands(step.eqn)]
    same = {y: x for y, x in zip(step.outputs, sources, strict=True) if x and x in operands}
    if not same:
        return step, same

    def kept(entries: Sequence[Any]) -> list[Any]:
        return [x for x, y in zip(entries, step.outputs, strict=True) if y not in same]

    params = dict(step.eqn.params)
    body = params["jaxpr"]
    jaxpr = getattr(body, "jaxpr", body)
    names = jaxpr.debug_info.with_unknown_names()
    jaxpr = jaxpr.replace(outvars=kept(jaxpr.outvars), debug_info=names)
    is_open = step.name in ("remat2", "shard_map")
    params["jaxpr"] = jaxpr if is_open else ClosedJaxpr(jaxpr, body.consts)
    params |= {"out_specs": tuple(kept(params["out_specs"]))} if "out_specs" in params else {}
    eqn = step.eqn.replace(params=params, outvars=kept(step.eqn.outvars))
    return replace(step, eqn=eqn, outputs=kept(step.outputs)), same


def _returned_operands(eqn: JaxprEqn) -> list[int | None]:
    """Returns, for each result, the position of the operand that it is, if it is one."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("jit", "remat2", "scan", "shard_map") or is_placed(eqn):
        return [None] * len(eqn.outvars)
    body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])
    places = {var: k for k, var in enumerate(body.invars)}

    def place(atom: Any) -> int | None:
        return None if isinstance(atom, Literal) else places.get(atom)

    for inner in body.eqns:
        for var, k in zip(inner.outvars, _returned_operands(inner), strict=True):
            if k is not None and (outer := place(inner.invars[k])) is not None:
                places[var] = outer

    def is_whole(j: int, k: int) -> bool:
        if name == "scan":  # a carry is not what went in, but a stack of all the layers is
            return eqn.outvars[j].aval == eqn.invars[k].aval != body.outvars[j].aval
        return name != "shard_map" or params["out_specs"][j] == params["in_specs"][k]

    found = enumerate(map(place, body.outvars))
    return [k if k is not None and is_whole(j, k) else None for j, k in found]


def on_leaves(step: Step, weights: Weights) -> list[Step]:
    """Returns the steps for a call, some of whose operands are `weights`."""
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
        if any(
            isinstance(x, jax.sharding.Sharding) or (x and name == "in_layouts") for x in places
        ):
            raise NotFoldedError("a jit gives it a sharding or a layout")
    repeated = {
        name: tuple(
            x for x, n in zip(params[name], _counts(weights), strict=True) for _ in range(n)
        )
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
