"""Has a product read quantized weights as they are stored, and as its right operand."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax import lax

from ck_jax._ops.einsum import labels
from ck_jax._ops.gemm.operands import can_multiply
from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.function import Step, Value
from ck_jax._programs.shards import permuted
from ck_jax._programs.trace import splice
from ck_jax._recognize import products, ragged
from ck_jax._recognize.weights.weight import NotFoldedError, QuantizedProduct, Weight

NAMES = ("dot_general", ragged.NAME)


def on_leaves(step: Step, weights: Sequence[Weight | None]) -> list[Step]:
    """Returns the steps for a product, some of whose operands are `weights`."""
    casts, step, weights = _promoted(step, weights)
    if reason := products.why_no_gemm(step):
        raise NotFoldedError(reason)
    for weight in filter(None, weights):
        if not can_multiply(
            step.outputs[0].aval, weight.form.stored(x.aval for x in weight.leaves), None
        ):
            raise NotFoldedError(f"{step.name}: no kernel computes it from {weight.values.dtype}")
    return [*casts, *(_dot if step.name == "dot_general" else _ragged_dot)(step, weights)]


def _promoted(
    step: Step, weights: Sequence[Weight | None]
) -> tuple[list[Step], Step, list[Weight | None]]:
    """Widens a 16-bit operand beside a float32 one, as the product itself would."""
    inputs, weights, dtype = [*step.inputs], [*weights], step.outputs[0].aval.dtype
    casts: list[Step] = []
    for side, other in ((0, 1), (1, 0)):
        if inputs[side].dtype in HALVES and inputs[other].dtype == dtype.name == "float32":
            with step.source():
                casts, (inputs[side],) = splice(lambda x: [x.astype(dtype)], [inputs[side]])
            weights[side] = (weight := weights[side]) and weight.cast(dtype)
    return casts, replace(step, inputs=inputs), weights


def _dot(step: Step, weights: Sequence[Weight | None]) -> list[Step]:
    params, (result,) = step.eqn.params, step.outputs
    contracted, batch = params["dimension_numbers"]
    # Rows of a table are activations, unless each has its own product, as gathered experts do.
    weights = [w if w and (batch[0] or not w.is_rows) else None for w in weights]
    if not any(weights):
        return [step]
    orders = [
        w.order if w else range(len(x.shape)) for x, w in zip(step.inputs, weights, strict=True)
    ]
    sides = (0, 1) if weights[1] else (1, 0)
    numbers = tuple(
        tuple(tuple(orders[side][axis] for axis in axes[side]) for side in sides)
        for axes in (contracted, batch)
    )
    written = labels.from_dimension_numbers(params["dimension_numbers"], *map(len, orders))
    stored = [
        [own[order.index(d)] for d in sorted(order)]
        for own, order in zip(written, orders, strict=False)
    ]
    free = [x for side in sides for x in stored[side] if x in written.result[len(batch[0]) :]]
    given = [*written.result[: len(batch[0])], *free]
    aval = permuted(result.aval, [written.result.index(label) for label in given])
    product = result if tuple(given) == written.result else Value(aval)
    precision = params["precision"] and tuple(params["precision"][side] for side in sides)
    new = {"dimension_numbers": numbers, "precision": precision}
    new |= {"out_sharding": params["out_sharding"] and aval.sharding}
    operands = [_stored(step.inputs[side], weights[side]) for side in sides]
    body = [_product(step, new, operands, product)]
    if product is not result:
        with step.source():
            order = [given.index(label) for label in written.result]
            body += splice(lambda y: [lax.transpose(y, order)], [product], [result])[0]
    return body


def _ragged_dot(step: Step, weights: Sequence[Weight | None]) -> list[Step]:
    numbers, weight = step.eqn.params["ragged_dot_dimension_numbers"], weights[1]
    (rows_k, own_k), batch = numbers.dot_dimension_numbers
    ranks = [len(value.shape) for value in step.inputs]
    is_plain = ranks == [2, 3, 1] and [*rows_k] == [1] and [*numbers.lhs_ragged_dimensions] == [0]
    if not (weight and is_plain) or (weights[0] and not weights[0].is_rows):
        raise NotFoldedError(
            f"{step.name} has a quantized kernel only for a matrix of floats and a stack of weights"
        )
    if reason := ragged.why_no_groups(step):
        raise NotFoldedError(reason)
    k, groups = ([weight.order[d] for d in axes] for axes in (own_k, numbers.rhs_group_dimensions))
    stored = lax.RaggedDotDimensionNumbers(((rows_k, k), batch), [0], groups)
    operands = [(step.inputs[0], None), _stored(step.inputs[1], weight), (step.inputs[2], None)]
    return [_product(step, {"ragged_dot_dimension_numbers": stored}, operands, step.outputs[0])]


def _stored(value: Value, weight: Weight | None) -> tuple[Value, Weight | None]:
    """Returns an operand and its weight, without the transposes of that weight."""
    if weight is None:
        return value, None
    inverse = [weight.order.index(axis) for axis in sorted(weight.order)]
    return Value(permuted(value.aval, inverse)), weight.as_stored()


def _product(
    like: Step, params: dict[str, Any], operands: Sequence[tuple[Value, Weight | None]], y: Value
) -> Step:
    inputs, weights = zip(*operands, strict=True)
    eqn = like.eqn.replace(params={**like.eqn.params, **params})
    return QuantizedProduct.of(replace(like, eqn=eqn, inputs=[*inputs], outputs=[y]), weights)
