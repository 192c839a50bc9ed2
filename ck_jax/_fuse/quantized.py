"""Folds the weights that `dequantize` gives, and tells `explain` of those that are made after all.

A GEMM has no derivative by its scales, but the program has one. So a segment whose scales turn out
to be differentiated dequantizes its weights first.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from ck_jax import _source
from ck_jax._backend import Backend
from ck_jax._programs.function import Function, Step, Value, dependents
from ck_jax._programs.steps import passes_tangents
from ck_jax._recognize.weights import folding
from ck_jax._recognize.weights.weight import QuantizedProduct, Weight
from ck_jax._rules.autodiff import Arrays, is_differentiable, of_active, zero_tangent


def folded(
    function: Function, backend: Backend, why_pinned: Callable[[Step], str | None]
) -> Function:
    """Returns the same function, in which products and gathers read the narrow arrays."""
    if not folding.has_any(function):
        return function
    function, made = folding.folded(function, why_pinned)
    for weight, step, reason in made:
        _note(weight, step, reason, backend)
    return function


def note_if_quantized(product: Step, reason: str, backend: Backend) -> None:
    """Tells `explain` that XLA dequantizes the weights of a product that is left to it."""
    for weight in product.weights if isinstance(product, QuantizedProduct) else ():
        _note(weight, product, reason, backend)


def _note(weight: Weight, step: Step, reason: str, backend: Backend) -> None:
    line = _source.line_of(step.eqn.source_info.traceback) or backend.line
    replace(backend, line=line).note(f"{weight} is dequantized into memory: {reason}")


def with_any_derivative(
    run: Callable[..., Arrays], segment: Function, backend: Backend, args: Arrays
) -> Arrays:
    """Returns `run(segment, backend, *args)`, which may be differentiated by the scales too."""
    products = [step for step in segment.steps if isinstance(step, QuantizedProduct)]
    if not products:
        return run(segment, backend, *args)

    @jax.custom_jvp
    def on_narrow_weights(*args: jax.Array) -> Arrays:
        return list(run(segment, backend, *args))

    @partial(on_narrow_weights.defjvp, symbolic_zeros=True)
    def _(args: Arrays, tangents: Sequence[Any]) -> tuple[Arrays, list[Any]]:
        active = [not isinstance(t, SymbolicZero) and is_differentiable(t) for t in tangents]
        dependent = dependents(segment, itertools.compress(segment.inputs, active), passes_tangents)
        body = [new for step in segment.steps for new in _differentiable(step, dependent, backend)]
        fn = of_active(
            lambda *xs: list(run(replace(segment, steps=body), backend, *xs)), args, active
        )
        primals, given = ([*itertools.compress(x, active)] for x in (args, tangents))
        results, pushed = jax.jvp(fn, primals, given)
        outputs = zip(segment.outputs, results, pushed, strict=True)
        return results, [t if value in dependent else zero_tangent(y) for value, y, t in outputs]

    return on_narrow_weights(*args)


def _differentiable(step: Step, dependent: set[Value], backend: Backend) -> list[Step]:
    if not isinstance(step, QuantizedProduct):
        return [step]
    if all(dependent.isdisjoint(weight.leaves) for weight in step.weights):
        return [step]
    note_if_quantized(step, "its scales are differentiated", backend)
    return step.unfolded()
