"""Tells whether two traced functions are the same, with all their derivatives."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend.core import jaxprs_in_params

from ck_jax import _source
from ck_jax._engine.linearize import with_tangents
from ck_jax._programs.function import Function, Step, Value
from ck_jax._programs.trace import flat_trace
from ck_jax._rules.autodiff import is_differentiable, is_op

_DEEPEST_RULE = 3  # of rules that call further functions with rules


@dataclass(frozen=True)
class Fingerprinted:
    """A function that equals those with the same steps."""

    function: Function = field(compare=False)
    fingerprint: Hashable


class _InDoubtError(Exception):
    """The function holds an array or a closure, which a cache must neither trust nor keep."""


def fingerprinted(function: Function) -> Fingerprinted | None:
    """Returns None if it cannot be told which functions are the same as this one."""
    try:
        return Fingerprinted(function, _of(function, ()))
    except _InDoubtError:
        return None


def _of(function: Function, within: tuple[Any, ...]) -> Hashable:
    """`within` are the custom calls whose rules enclose the function."""
    numbers = {value: k for k, value in enumerate(function.inputs)}
    counter = itertools.count(len(function.inputs))

    def name(value: Value) -> Hashable:
        if value.constant is None:
            return numbers[value]
        if value.shape or not isinstance(value.constant, int | float | np.ndarray | np.generic):
            raise _InDoubtError
        return value.aval, np.asarray(value.constant).tobytes()  # which tell 0 from -0

    body = []
    for step in function.steps:
        meaning = _of_custom_call(step, within) if step.is_custom_call else _of_parameters(step)
        body.append((step.eqn.primitive, meaning, step.eqn.ctx, *map(name, step.inputs)))
        numbers.update(zip(step.outputs, counter, strict=False))
    return tuple(v.aval for v in function.inputs), tuple(body), tuple(map(name, function.outputs))


def _of_parameters(step: Step) -> Hashable:
    params = step.eqn.params
    if step.eqn.effects or any(map(callable, params.values())) or [*jaxprs_in_params(params)]:
        raise _InDoubtError
    return tuple(params.items())


def _of_custom_call(step: Step, within: tuple[Any, ...]) -> Hashable:
    """JAX wraps a rule anew for each call, so the rule is traced to see what it does."""
    params = step.eqn.params
    if step.name != "custom_jvp_call" or step.body is None or len(within) == _DEEPEST_RULE:
        raise _InDoubtError
    origins = [params["call_jaxpr"].jaxpr.debug_info, params["jvp_jaxpr_fun"].debug_info]
    # One trace shows all of a rule only if the rule cannot tell which of its tangents are zero.
    has_cases = params["symbolic_zeros"] and (len(step.inputs) > 1 or is_op(params["call_jaxpr"]))
    if has_cases or not all(_source.is_library(x.func_filename or "") for x in origins):
        raise _InDoubtError
    body = _of(Function(step.inputs, step.body, step.outputs), within)
    call = *(x.func_src_info for x in origins), body
    if call in within:  # a rule usually calls its own function
        return within.index(call)
    return call, _of_rule(step, [value.aval for value in step.inputs], (*within, call))


def _of_rule(step: Step, avals: Sequence[Any], within: tuple[Any, ...]) -> Hashable:
    active = [is_differentiable(aval) for aval in avals]
    tangents = itertools.compress(avals, active)
    try:
        traced = flat_trace(with_tangents(step, active), *avals, *tangents)
    except Exception as refusal:  # a program that takes no derivative must not meet it
        if len(avals) > 1:
            raise _InDoubtError from None
        return repr(refusal)
    if traced.captured:
        raise _InDoubtError
    return _of(traced.function, within)
