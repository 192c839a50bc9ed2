"""Makes one product of the dense layers that share an input, as Q, K and V do.

Their input is then read once, and its gradient is one GEMM in place of a chain of them. The price
is a copy of the weights, which only many rows repay.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value, dependents, makers_of, needed
from ck_jax._programs.trace import splice
from ck_jax._recognize.editor import is_float_cast
from ck_jax._recognize.products import before_rounding
from ck_jax._rules.sharding import spans_devices

# Float32 weights are copied anyway, by their cast. Others take about as long as 450 rows do.
_FEWEST_ROWS_IF_CAST, _FEWEST_ROWS = 4096, 16384


class _Dense(NamedTuple):
    product: Step
    weights: Value  # before any cast
    bias: Value | None
    result: Value


def joined(function: Function) -> tuple[Function, list[Step]]:
    """Returns the same function with such layers joined, and the products that join them."""
    siblings = defaultdict(list)
    # Each layer may cast the input anew. In float16 the sum of their gradients could overflow.
    casts = (s for s in function.steps if is_float_cast(s) and s.outputs[0].dtype == "bfloat16")
    sources = {cast.outputs[0]: cast.inputs[0] for cast in casts}
    for step in filter(_is_dense, function.steps):
        (x, weights), (y,) = step.inputs, step.outputs
        key = sources.get(x, x), step.eqn.params["precision"], weights.dtype, y.dtype
        siblings[key].append(step)
    products = []
    for group in siblings.values():
        if len(group) > 1 and _are_independent(function, group):
            layers = [_layer(function, step) for step in group]
            if _repay_a_copy(layers):
                function, product = _with_one_product(function, layers)
                products.append(product)
    return function, products


def _is_dense(step: Step) -> bool:
    """Whether the step contracts the last axis of its left operand with the first of its right."""
    if step.name != "dot_general":
        return False
    x, weights = step.inputs
    is_static = all(isinstance(n, int) and n for n in (*x.shape, *weights.shape))
    contracts = step.eqn.params["dimension_numbers"] == (((len(x.shape) - 1,), (0,)), ((), ()))
    is_whole = not spans_devices(step.outputs[0].aval)  # or joining would move the weights
    is_float = jnp.issubdtype(x.aval.dtype, jnp.floating) and x.dtype == weights.dtype
    return is_static and contracts and is_whole and is_float and not step.outputs[0].aval.weak_type


def _are_independent(function: Function, group: Sequence[Step]) -> bool:
    """Whether none needs another's result, and no two meet in an epilogue, as a gate's do."""
    later = dependents(function, [step.outputs[0] for step in group])
    epilogues = [dependents(function, step.outputs, steps.can_sink) for step in group]
    meet = any(a & b for a, b in itertools.combinations(epilogues, 2))
    is_alike = len({step.outputs[0].aval.manual_axis_type for step in group}) == 1
    return is_alike and not meet and later.isdisjoint(step.inputs[1] for step in group)


def _layer(function: Function, product: Step) -> _Dense:
    makers = makers_of(function.steps)
    weights, (y,) = before_rounding(product.inputs[1], makers), product.outputs
    readers = [step for step in function.steps if y in step.inputs]
    if len(readers) == 1 and readers[0].name == "add" and y not in function.outputs:
        (add,) = readers
        bias = add.inputs[add.inputs[0] is y]
        shape = (*[1] * (len(product.inputs[0].shape) - 1), *weights.shape[1:])
        is_early = not any(step.name == "dot_general" for step in needed(function.steps, [bias]))
        if bias.shape == shape and add.outputs[0].aval == y.aval and is_early:
            return _Dense(product, weights, bias, add.outputs[0])
    return _Dense(product, weights, None, y)


def _repay_a_copy(layers: Sequence[_Dense]) -> bool:
    x = layers[0].product.inputs[0]
    types = {layer.weights.dtype for layer in layers}
    fewest = _FEWEST_ROWS if x.dtype in types else _FEWEST_ROWS_IF_CAST
    return len(types) == 1 and math.prod(x.shape[:-1]) >= fewest


def _with_one_product(function: Function, layers: Sequence[_Dense]) -> tuple[Function, Step]:
    inputs = [layers[0].product.inputs[0], *(layer.weights for layer in layers)]
    inputs += [layer.bias for layer in layers if layer.bias]
    results = [layer.result for layer in layers]
    new, _ = splice(partial(_project, layers), inputs, results)
    late = dependents(function, [layer.product.outputs[0] for layer in layers])
    before = [step for step in function.steps if late.isdisjoint(step.outputs)]
    after = [s for s in function.steps if s not in before and set(results).isdisjoint(s.outputs)]
    early = needed(before, inputs)
    at = function.steps.index(layers[0].product)
    early = [step for step in before if step in early or step in function.steps[:at]]
    rest = [s for s in function.steps if s in after or (s in before and s not in early)]
    body = needed([*early, *new, *rest], function.outputs)
    return replace(function, steps=body), next(s for s in new if s.name == "dot_general")


def _project(layers: Sequence[_Dense], x: jax.Array, *parameters: jax.Array) -> list[Any]:
    first, given = layers[0].product, iter(parameters[len(layers) :])
    matrices = [w.reshape(len(w), -1) for w in parameters[: len(layers)]]
    widths = [w.shape[1] for w in matrices]
    with first.source():
        (y,) = first.bind(x, lax.concatenate(matrices, 1).astype(x.dtype))
        if any(layer.bias for layer in layers):
            biases = [
                next(given).ravel() if layer.bias else jnp.zeros(width, y.dtype)
                for layer, width in zip(layers, widths, strict=True)
            ]
            y += lax.expand_dims(jnp.concatenate(biases), range(y.ndim - 1))
        parts = lax.split(y, widths, y.ndim - 1)
        return [part.reshape(layer.result.shape) for part, layer in zip(parts, layers, strict=True)]
