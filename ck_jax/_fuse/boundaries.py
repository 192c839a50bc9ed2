"""Tells which steps must run as they are written, and in their place."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding

from ck_jax._backend import EXEMPT_SCOPE
from ck_jax._engine.linearize import with_tangents
from ck_jax._engine.parts import Call
from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value, dependents, is_placed, scopes
from ck_jax._programs.shards import mesh_axes
from ck_jax._programs.trace import flat_trace
from ck_jax._rules.autodiff import is_differentiable

# What a kernel would hide from a checkpoint policy or from the partitioner.
_BOUNDARIES = ("name", "reshard", "sharding_constraint")

# For each primitive, which of its operands may be tangents together, if it is to be linear.
_LINEAR = {
    **dict.fromkeys(("add", "add_any", "sub"), ((True, True),)),
    **dict.fromkeys(("neg", "copy", "convert_element_type", "broadcast_in_dim"), ((True,),)),
    "mul": ((True, False), (False, True)),
    "div": ((True, False),),
    "select_n": ((False, True, False), (False, False, True), (False, True, True)),
}


def boundaries_of(body: Sequence[Step]) -> set[Step]:
    return {*filter(_is_boundary, body), *_sums_across_devices(body)}


def is_pinned(step: Step) -> bool:
    """Whether nothing may take the step's place, whatever its kind."""
    if step.eqn.effects or is_placed(step.eqn) or EXEMPT_SCOPE in scopes(step.eqn):
        return True
    return not all(map(is_plain_array, (*step.inputs, *step.outputs)))


def _is_boundary(step: Step) -> bool:
    if isinstance(step, Call) or step.name in _BOUNDARIES or is_pinned(step):
        return True
    if step.is_custom_call:
        return not _is_activation(step)
    return step.name != "gather" and any(True for _ in jaxprs_in_params(step.eqn.params))


def is_plain_array(value: Value) -> bool:
    """Whether `value` is no ref or token, and not of a type that only `jax.enable_x64` allowed."""
    if not isinstance(value.aval, jax.core.ShapedArray):
        return False
    dtype = value.aval.dtype
    return dtype == jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def _sums_across_devices(body: Sequence[Step]) -> Iterator[Step]:
    """Yields the reductions of a sharded axis. A kernel would gather the whole axis for those.

    On Auto mesh axes only a constraint shows it, which pointwise steps pass on.
    """
    constrained: dict[Value, set[int]] = {}
    for step in body:
        if step.name == "sharding_constraint":
            constrained[step.outputs[0]] = _split_axes(step.eqn.params["sharding"])
        elif step.name in steps.REDUCTIONS:
            x = step.inputs[0]
            split = _split_axes(x.aval.sharding).union(constrained.get(x, ()))
            yield from [] if split.isdisjoint(step.eqn.params["axes"]) else [step]
        elif (given := constrained.keys() & step.inputs) and steps.is_pointwise(step):
            constrained[step.outputs[0]] = set[int]().union(*(constrained[x] for x in given))


def _split_axes(sharding: Any) -> set[int]:
    if not isinstance(sharding, NamedSharding):
        return set()
    spec, sizes = sharding.spec, sharding.mesh.shape
    return {
        axis
        for axis, entry in enumerate(spec.partitions)
        if entry is not spec.UNCONSTRAINED and any(sizes[name] > 1 for name in mesh_axes(entry))
    }


def _is_activation(call: Step) -> bool:
    """Whether a function with a derivative rule is pointwise, and its rule a pure linear map.

    The engine may run a rule more than once, and caches it. A `custom_vjp` may do anything.
    """
    if call.name != "custom_jvp_call" or not steps.can_sink(call):
        return False
    avals = [value.aval for value in call.inputs]
    active = list(map(is_differentiable, avals))
    tangents = itertools.compress(avals, active)
    try:
        with call.eqn.ctx.manager:
            rule = flat_trace(with_tangents(call, active), *avals, *tangents)
    except Exception:  # JAX raises it again if the program takes this derivative
        return False
    is_pure = not any(step.eqn.effects for step in rule.function.steps)
    is_closed = not any(isinstance(x, jax.core.Tracer) for x in rule.captured)
    return is_pure and is_closed and _is_linear(rule.function, len(avals), sum(active))


def _is_linear(rule: Function, primals: int, tangents: int) -> bool:
    linear = dependents(rule, rule.inputs[primals : primals + tangents])
    roles = ((step, tuple(value in linear for value in step.inputs)) for step in rule.steps)
    return all(not any(own) or own in _LINEAR.get(step.name, ()) for step, own in roles)
